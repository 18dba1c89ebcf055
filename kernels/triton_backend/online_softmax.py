# mypy: allow-untyped-decorators
"""The inner loop of all attention kernels: an online softmax over paged keys, in base 2."""

import math

import triton
import triton.language as tl

LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, so that a query whose keys are all masked so far does not compute inf - inf.
INITIAL_ROW_MAX = tl.constexpr(-1e30)

# Triton cannot evaluate these aliases, so annotations quote them.
# (row_max, exp_sum, accumulator) of each query.
SoftmaxState = tuple[tl.tensor, tl.tensor, tl.tensor]
# (key_cache, value_cache, block_table, kv_start, kv_end, qk_scale). The caches point to one KV head
# in block 0, and only positions from `kv_start` to `kv_end` (exclusive) may be read.
KVRange = tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]


@triton.jit
def create_state(BLOCK_M: tl.constexpr, PADDED_HEAD_DIM: tl.constexpr) -> "SoftmaxState":
    row_max = tl.full((BLOCK_M,), INITIAL_ROW_MAX, tl.float32)
    exp_sum = tl.zeros((BLOCK_M,), tl.float32)
    return row_max, exp_sum, tl.zeros((BLOCK_M, PADDED_HEAD_DIM), tl.float32)


@triton.constexpr_function
def get_key_alignment(block_size: int, block_n: int) -> int:
    """A tile of `block_n` keys must start at a position that is a multiple of the result."""
    return math.gcd(block_size, block_n)


@triton.jit
def accumulate_keys(
    state: "SoftmaxState",
    query: tl.tensor,
    kv_range: "KVRange",
    block_ids: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    query_positions: tl.tensor,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> "SoftmaxState":
    """Accumulate the keys at positions from `start` to `stop`, in tiles of `BLOCK_N`.

    `block_ids` is the result of `load_block_ids` at `start`, or None. Unless `MASKED`, every query
    attends to every key of every tile. Otherwise a query attends to the keys of `kv_range` up to
    its position and within `WINDOW`, or to all of them if `query_positions` is None. Masked keys
    leave its state bitwise unchanged.
    """
    row_max, exp_sum, accumulator = state
    key_cache, value_cache, _block_table, kv_start, kv_end, qk_scale = kv_range
    dims, columns = tl.arange(0, query.shape[1])[None, :], tl.arange(0, BLOCK_N)
    if block_ids is None:
        block_ids = load_block_ids(kv_range, start, MASKED, BLOCK_SIZE, BLOCK_N)
    SEGMENT: tl.constexpr = get_key_alignment(BLOCK_SIZE, BLOCK_N)
    offsets = (columns % SEGMENT)[:, None] * HEAD_DIM + dims
    for tile_start in range(start, stop, BLOCK_N):
        segments = block_ids.to(tl.int64) * (KV_HEADS * BLOCK_SIZE // SEGMENT)
        segments += _get_segment_indices(tile_start, SEGMENT, BLOCK_N) % (BLOCK_SIZE // SEGMENT)
        tile_offsets = (segments if SEGMENT == BLOCK_N else segments[:, None]) * (
            SEGMENT * HEAD_DIM
        )
        # Loaded one iteration ahead; otherwise Triton spends half of the pipeline stages on them.
        block_ids = load_block_ids(kv_range, tile_start + BLOCK_N, MASKED, BLOCK_SIZE, BLOCK_N)
        mask = dims < HEAD_DIM
        if MASKED:
            in_range = _is_in_range(tile_start, kv_start, kv_end, BLOCK_N)
            mask = mask & in_range[:, None]
        key = tl.load(key_cache + offsets + tile_offsets, mask, 0.0).to(query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if MASKED:
            is_visible = in_range[None, :]
            if query_positions is not None:
                is_visible = columns[None, :] <= query_positions - tile_start
            if WINDOW is not None:
                is_visible &= columns[None, :] > query_positions - (WINDOW + tile_start)
            scores = tl.where(is_visible, scores, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1) * qk_scale)
        weights = tl.exp2(tl.fma(scores, qk_scale, -new_max[:, None]))
        rescale = tl.exp2(row_max - new_max)
        row_max, exp_sum = new_max, exp_sum * rescale + tl.sum(weights, 1)
        value = tl.load(value_cache + offsets + tile_offsets, mask, 0.0).to(query.dtype)
        accumulator *= rescale[:, None]
        accumulator = tl.dot(weights.to(query.dtype), value, accumulator, input_precision="ieee")
    return row_max, exp_sum, accumulator


@triton.jit
def load_block_ids(
    kv_range: "KVRange",
    tile_start: tl.tensor,
    MASKED: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Return the block id of each key of a tile, or a scalar if the tile lies in one block."""
    _, _, block_table, kv_start, kv_end, _ = kv_range
    SEGMENT: tl.constexpr = get_key_alignment(BLOCK_SIZE, BLOCK_N)
    table_indices = _get_segment_indices(tile_start, SEGMENT, BLOCK_N) // (BLOCK_SIZE // SEGMENT)
    if SEGMENT == BLOCK_N:
        mask = tile_start < kv_end
    elif MASKED:
        mask = _is_in_range(tile_start, kv_start, kv_end, BLOCK_N)
    else:
        mask = tile_start + BLOCK_N <= kv_end
    return tl.load(block_table + table_indices, mask, 0)


@triton.jit
def _get_segment_indices(
    tile_start: tl.tensor, SEGMENT: tl.constexpr, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """Return each key's position divided by `SEGMENT`, or a scalar if the tile is one segment.

    A segment lies within one block and one tile, so most of a key's address is loop-invariant.
    """
    first_index = tile_start // SEGMENT
    return first_index if SEGMENT == BLOCK_N else first_index + tl.arange(0, BLOCK_N) // SEGMENT


@triton.jit
def _is_in_range(
    tile_start: tl.tensor, kv_start: tl.tensor, kv_end: tl.tensor, BLOCK_N: tl.constexpr
) -> tl.tensor:
    """One unsigned comparison checks both bounds."""
    offsets = (tile_start - kv_start + tl.arange(0, BLOCK_N)).to(tl.uint32)
    return offsets < tl.cast(kv_end - kv_start, tl.uint32)


@triton.jit
def compute_qk_scale(scale: tl.tensor, kv_scales: tl.tensor) -> tl.tensor:
    """Fold the keys' quantization scale and the change to base 2 into the softmax `scale`."""
    if kv_scales is not None:
        scale *= tl.load(kv_scales)
    return scale * LOG2_E


@triton.jit
def normalize_output(
    state: "SoftmaxState", heads: tl.tensor, sinks: tl.tensor, kv_scales: tl.tensor
) -> tl.tensor:
    """Return the attention output, which is zero for a query that attended to no key."""
    row_max, exp_sum, accumulator = state
    if sinks is not None:
        exp_sum += tl.exp2(tl.load(sinks + heads).to(tl.float32) * LOG2_E - row_max)
    factor = 1 / tl.where(exp_sum == 0, 1.0, exp_sum)
    if kv_scales is not None:
        factor *= tl.load(kv_scales + 1)
    return accumulator * factor[:, None]
