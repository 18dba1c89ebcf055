"""Tunes Python's garbage collector so that its pauses do not add inter-token latency."""

import gc

# Each token's futures live for one step. At the default threshold they are promoted to the older
# generations, whose collections traverse every open stream and all of torch's objects.
_GENERATION_0_THRESHOLD = 100_000


def freeze_gc_heap() -> None:
    """Exempt existing objects from collection, and collect less often. Call once, after startup."""
    gc.freeze()
    gc.set_threshold(_GENERATION_0_THRESHOLD, 10, 100)
