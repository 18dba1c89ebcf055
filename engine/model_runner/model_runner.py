"""Runs the forward pass and the sampler for each scheduler output."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from ...kernels.attention_metadata import AttentionMetadata, count_max_query_tiles
from ...scheduler.output import PADDING_SLOT, Chunk, SchedulerOutput
from ..device.cpu_threads import create_thread_allocator
from ..device.cuda_graph_runner import CudaGraphRunner
from ..device.device_stream import DeviceStream, SmPartition
from ..device.input_buffers import InputBuffers, MixedBatchShape
from ..device.kv_cache_storage import KVCacheStorage
from ..device.loaded_model import LoadedModel
from ..device.memory_planning import BatchLimits
from ..outputs import ModelRunnerOutput, OutputCallback, PendingOutput
from ..sampling.metadata import SamplingMetadata
from ..sampling.sampler import Sampler
from .capture_sizes import plan_decode_captures, plan_mixed_captures
from .prompt_logprobs import PromptLogprobsComputer

# Bounds the scratch memory of block copies, in int16 elements.
_MAX_COPY_ELEMENTS = 1 << 27
# Prefill attention leaves most SMs idle if it has fewer (token, head) pairs than this and a long
# prefix. Decode attention splits the prefix across SMs, so such chunks run as decode tokens.
_MIN_PREFILL_QUERIES = 6144
_LONG_PREFIX_TOKENS = 1024
# Decode attention reads a shared prefix once, but a sliding window once for each token.
_MAX_SHORT_WINDOW_TOKENS = 256


class _AsyncOutput:
    def __init__(self, synchronize: Callable[[], None], callbacks: list[OutputCallback]) -> None:
        self._synchronize = synchronize
        self._callbacks = callbacks

    def get_output(self) -> ModelRunnerOutput:
        self._synchronize()
        output = ModelRunnerOutput()
        for callback in self._callbacks:
            callback(output)
        return output


class ModelRunner:
    """The `StepRunner` of one rank. On a GPU, its methods only enqueue work.

    The constructor compiles kernels and captures CUDA graphs for the whole GPU and for each of
    `partitions`; build one runner at a time. A `prefill_only` runner accepts only chunks, and
    relies on an earlier runner to have compiled the kernels. Sequence slots range from 1 to
    `limits.max_running_sequences`.

    A subclass can replace the device computation by overriding `run_model`, `compute_logits`,
    `run_decode` and `sampler_class`.
    """

    sampler_class: type[Sampler] = Sampler

    def __init__(
        self,
        model: LoadedModel,
        kv_cache: KVCacheStorage,
        limits: BatchLimits,
        partitions: Sequence[SmPartition] = (),
        *,
        prefill_only: bool = False,
    ) -> None:
        self._model = model
        self._kv_cache = kv_cache
        self._stream = stream = DeviceStream(model.device, partitions)
        # The thread count can change a reduction's order, and non-driver ranks are never told that
        # the engine is idle.
        has_fixed_threads = model.is_gpu or model.settings.deterministic or model.parallel.size > 1
        self._thread_allocator = None if has_fixed_threads else create_thread_allocator()
        self._max_step_tokens = limits.max_step_tokens
        self._max_decode_tokens = 0 if prefill_only else limits.max_running_sequences
        self._max_chunk_tokens_as_decode = _get_max_chunk_tokens_as_decode(model)
        self._prompt_logprobs = PromptLogprobsComputer(model, stream, self.compute_logits)
        # State that `execute_model` leaves for `sample_tokens`.
        self._decode_slots: list[int] = []
        self._prefill_callbacks: list[OutputCallback] = []

        decode_sizes = plan_decode_captures(
            model.settings, self._max_decode_tokens, len(partitions)
        )
        mixed_sizes = plan_mixed_captures(
            model, limits.max_step_tokens, len(partitions), prefill_only=prefill_only
        )
        self.decode_graphs = CudaGraphRunner(self.run_decode, stream, decode_sizes)
        self.mixed_graphs = CudaGraphRunner(self._run_padded_mixed, stream, mixed_sizes)
        with stream.activate():
            self._inputs = InputBuffers(kv_cache.layout, limits, stream)
            self._sampler = self.sampler_class(
                model, stream, self._inputs, self._max_decode_tokens, decode_sizes
            )
        if model.is_gpu:
            self.warm_up()

    @property
    def logits(self) -> Tensor:
        """The logits of the last forward pass. `sample_tokens` edits them in place."""
        return self._sampler.logits[: len(self._decode_slots)]

    def execute_model(self, scheduler_output: SchedulerOutput) -> None:
        self._decode_slots = list(scheduler_output.decode_sequence_slots)
        self._prefill_callbacks = []
        if self._thread_allocator:
            self._thread_allocator.acquire()
        with self._stream.activate():
            if scheduler_output.block_table_updates:
                self._inputs.update_block_tables(scheduler_output.block_table_updates)
            if scheduler_output.block_copies:
                self._copy_blocks(scheduler_output.block_copies)
            pages, host_blocks = self._kv_cache.paged_cache.pages, self._kv_cache.host_blocks
            for host_block, block in scheduler_output.block_loads:
                pages[:, :, block].copy_(host_blocks[host_block], non_blocking=True)
            if self._decode_slots:
                padded_size = self.decode_graphs.get_padded_size(len(self._decode_slots))
                self._inputs.load_decode_batch(scheduler_output, padded_size)
                if not scheduler_output.chunks:
                    self.decode_graphs.run(padded_size)
            if scheduler_output.chunks:
                self._execute_mixed(scheduler_output)
            for block, host_block in scheduler_output.block_saves:
                host_blocks[host_block].copy_(pages[:, :, block], non_blocking=True)
            if scheduler_output.block_saves and self._model.parallel.size > 1:
                # A device-side barrier: the driver may lease these blocks to a KV transfer as soon
                # as its own step completes.
                self._model.parallel.all_reduce(torch.zeros(1, device=pages.device))

    def sample_tokens(self, metadata: SamplingMetadata) -> PendingOutput:
        with self._stream.activate():
            callbacks = self._sampler.launch(metadata, self._decode_slots)
            return _AsyncOutput(self._stream.record_event(), callbacks + self._prefill_callbacks)

    def switch_partition(self, partition_index: int) -> None:
        self._stream.switch_partition(partition_index)

    def release_cpu_cores(self) -> None:
        if self._thread_allocator:
            self._thread_allocator.release()

    def run_model(
        self, tokens: Tensor, metadata: AttentionMetadata, *, chunks_need_output: bool = True
    ) -> Tensor:
        """Return hidden states. Unless `chunks_need_output`, chunks need only write their KV."""
        return self._model.module.forward(
            tokens, metadata, self._kv_cache.paged_cache, needs_prefill_output=chunks_need_output
        )

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self._model.module.compute_logits(hidden_states, out)

    def run_decode(self, num_tokens: int) -> None:
        """Compute the logits of the loaded decode batch. `num_tokens` includes padding."""
        hidden_states = self.run_model(*self._inputs.build_decode_batch(num_tokens))
        self.compute_logits(hidden_states, self._sampler.logits[:num_tokens])

    def warm_up(self) -> None:
        """Compile the kernels and capture the graphs, with padding-only steps that access no KV."""
        stream = self._stream
        if self._max_decode_tokens:
            with stream.activate():
                with self._model.backend.compile_in_parallel():
                    self._launch_all_kernels()
                self._launch_all_kernels()
        for partition_index in reversed(range(len(stream.partitions))):
            stream.switch_partition(partition_index)
            memory_pool = torch.cuda.graph_pool_handle()
            with stream.activate(), stream.limit_cublas_sms():
                if sizes := self.mixed_graphs.capture_sizes:
                    shape = self._get_graph_shape(sizes[0])
                    self._inputs.load_mixed_batch(SchedulerOutput(), shape)
                for graphs in (self.mixed_graphs, self.decode_graphs, self._sampler.graphs):
                    graphs.capture(memory_pool)
        synchronize = stream.record_event()
        synchronize()
        self._model.synchronize_ranks()

    def _launch_all_kernels(self) -> None:
        max_tokens = self._max_step_tokens
        # Kernel variants are selected by step size, and each one's range includes a power of two.
        for size in {max_tokens, *(2**power for power in range(max_tokens.bit_length()))}:
            hidden_states = self._run_eagerly(SchedulerOutput(), self._get_graph_shape(size))
        self._prompt_logprobs.launch(0, Chunk(PADDING_SLOT, 0, [0], 0, 1), hidden_states[:1])
        self.decode_graphs.run(self._max_decode_tokens)
        self._sampler.graphs.run(self._max_decode_tokens)

    def _execute_mixed(self, output: SchedulerOutput) -> None:
        """Run a step that has prefill chunks, and possibly decode tokens before them."""
        num_decode_tokens = len(output.decode_tokens)
        chunk_lengths = (len(chunk.tokens) for chunk in output.chunks)
        offsets = list(accumulate(chunk_lengths, initial=num_decode_tokens))
        num_tokens = offsets[-1]
        as_decode = self._should_run_chunks_as_decode(output, num_tokens)
        num_tiled_chunks = 0 if as_decode else len(output.chunks)
        size = self.mixed_graphs.get_padded_size(num_tokens)
        if size in self.mixed_graphs.capture_sizes and num_tiled_chunks <= _get_max_chunks(size):
            shape = self._get_graph_shape(size)
            self._inputs.load_mixed_batch(output, shape, chunks_as_decode=as_decode)
            hidden_states = self.mixed_graphs.run(size)
        else:
            shape = MixedBatchShape(
                num_tokens,
                num_tokens if as_decode else num_decode_tokens,
                count_max_query_tiles(num_tokens, num_tiled_chunks),
            )
            hidden_states = self._run_eagerly(output, shape, chunks_as_decode=as_decode)
        if num_decode_tokens:
            self.compute_logits(hidden_states[:num_decode_tokens], self.logits)
        self._prefill_callbacks.append(self._launch_finite_check(hidden_states, offsets[1:]))
        for index, chunk in enumerate(output.chunks):
            if chunk.num_top_logprobs is not None:
                chunk_states = hidden_states[offsets[index] : offsets[index + 1]]
                callback = self._prompt_logprobs.launch(index, chunk, chunk_states)
                self._prefill_callbacks.append(callback)

    def _should_run_chunks_as_decode(self, output: SchedulerOutput, num_tokens: int) -> bool:
        return (
            num_tokens <= self._max_decode_tokens
            and num_tokens - len(output.decode_tokens) <= self._max_chunk_tokens_as_decode
            and any(chunk.start >= _LONG_PREFIX_TOKENS for chunk in output.chunks)
        )

    def _get_graph_shape(self, num_tokens: int) -> MixedBatchShape:
        num_tiles = count_max_query_tiles(num_tokens, _get_max_chunks(num_tokens))
        return MixedBatchShape(num_tokens, min(num_tokens, self._max_decode_tokens), num_tiles)

    def _run_padded_mixed(self, num_tokens: int) -> Tensor:
        return self.run_model(*self._inputs.build_mixed_batch(self._get_graph_shape(num_tokens)))

    def _run_eagerly(
        self, output: SchedulerOutput, shape: MixedBatchShape, *, chunks_as_decode: bool = False
    ) -> Tensor:
        self._inputs.load_mixed_batch(output, shape, chunks_as_decode=chunks_as_decode)
        # A step without chunks is a warm-up step, which must launch the kernels of every layer.
        needs_output = not output.chunks or any(
            chunk.num_top_logprobs is not None for chunk in output.chunks
        )
        tokens, metadata = self._inputs.build_mixed_batch(shape)
        return self.run_model(tokens, metadata, chunks_need_output=needs_output)

    def _launch_finite_check(self, hidden_states: Tensor, chunk_ends: list[int]) -> OutputCallback:
        last_indices = self._stream.copy_to_device(np.array(chunk_ends) - 1)
        last_states = hidden_states.index_select(0, last_indices)
        sums = self._stream.copy_to_host(last_states.sum(1, dtype=torch.float32))

        def set_failed_chunks(output: ModelRunnerOutput) -> None:
            output.failed_chunks = [
                index for index, total in enumerate(sums.tolist()) if not math.isfinite(total)
            ]

        return set_failed_chunks

    def _copy_blocks(self, copies: list[tuple[int, int]]) -> None:
        """Read every source block before writing any target block."""
        sources, targets = self._stream.copy_to_device(np.array(copies).T.copy())
        pages = self._kv_cache.paged_cache.pages.view(torch.int16)
        layers_per_copy = max(1, _MAX_COPY_ELEMENTS // (len(copies) * pages[0, :, 0].numel()))
        for layers in torch.split(pages, layers_per_copy):
            layers.index_copy_(2, targets, layers.index_select(2, sources))


def _get_max_chunks(num_tokens: int) -> int:
    """Return a mixed graph's chunk capacity. It is small, because empty query tiles cost time."""
    return 16 + num_tokens // 128


def _get_max_chunk_tokens_as_decode(model: LoadedModel) -> int:
    window_tokens = max(group.window_tokens or 0 for group in model.config.layer_groups)
    if not model.is_gpu or model.settings.deterministic or window_tokens > _MAX_SHORT_WINDOW_TOKENS:
        return 0
    return _MIN_PREFILL_QUERIES * model.parallel.size // model.config.num_attention_heads
