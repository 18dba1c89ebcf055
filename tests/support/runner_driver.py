"""Drives a model runner with hand-built scheduler outputs."""

import numpy as np
import pytest
import torch

from kvbaton.core.layout import count_blocks
from kvbaton.core.settings.device import DeviceSettings
from kvbaton.engine.executor import Executor
from kvbaton.engine.sampling.metadata import SamplerParams, SamplingMetadata, SparseLogitEdits
from kvbaton.scheduler.output import LAST_SAMPLED, BlockTableUpdate, Chunk, SchedulerOutput

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GREEDY = SamplerParams(temperature=0.0, top_k=0, top_p=1.0, min_p=0.0, seed=0)
DEFAULT_SETTINGS = {"device": "cpu", "buffer_size_gb": 0.004, "max_model_len": 512}


def make_random_prompt(length, seed=0, vocab_size=320):
    generator = torch.Generator().manual_seed(1000 * seed + length)
    return torch.randint(vocab_size, (length,), generator=generator).tolist()


def make_edits(edits_by_token):
    """`edits_by_token` maps a token id to (bias, repetition penalty, offset)."""
    columns = np.array([*edits_by_token.values()], np.float32).reshape(-1, 3).T
    return SparseLogitEdits(np.array([*edits_by_token], np.int32), *columns)


def make_mask(allowed_tokens, vocab_size=320):
    is_allowed = np.isin(range(vocab_size), allowed_tokens)
    return np.packbits(is_allowed, bitorder="little").view(np.int32)


def load_executor(model_directory, **settings):
    """Return an executor whose KV cache is filled with NaN, to expose reads of unwritten KV."""
    executor = Executor(DeviceSettings(**DEFAULT_SETTINGS | settings), model_directory)
    executor.kv_cache.paged_cache.pages.fill_(torch.nan)
    if executor.model.is_gpu:
        torch.cuda.synchronize()
    return executor


class RunnerDriver:
    """Prompt i uses sequence slot i + 1."""

    def __init__(self, executor, partitions=(), prefill_only=False):
        self.executor = executor
        self.runner = executor.create_runner(partitions=partitions, prefill_only=prefill_only)

    def run_step(self, scheduler_output):
        self.runner.execute_model(scheduler_output)
        return self.runner.sample_tokens(SamplingMetadata()).get_output()

    def allocate_blocks(self, lengths):
        """Discard earlier allocations, and assign blocks in descending order of id."""
        kv_cache = self.executor.kv_cache
        free_blocks, layout = list(range(1, kv_cache.num_blocks)), kv_cache.layout
        self.block_tables = [
            BlockTableUpdate(group, slot, 0, [free_blocks.pop() for _ in range(num_blocks)])
            for slot, length in enumerate(lengths, 1)
            for num_blocks in [count_blocks(length, layout.block_size_tokens)]
            for group in range(len(layout.groups))
        ]
        self.run_step(SchedulerOutput(block_table_updates=self.block_tables))

    def prefill(self, prompts, max_tokens=1, chunk_tokens=64, num_top_logprobs=None):
        """Compute all but each prompt's last token, and return the first decode step."""
        self.allocate_blocks([len(prompt) + max_tokens for prompt in prompts])
        self.prompt_logprobs = [[] for _ in prompts]
        pending_chunks = [
            Chunk(slot, start, prompt[start:end], prompt[end], num_top_logprobs)
            for start in range(0, max(map(len, prompts)), chunk_tokens)
            for slot, prompt in enumerate(prompts, 1)
            if start < (end := min(start + chunk_tokens, len(prompt) - 1))
        ]
        while pending_chunks:
            self._run_prefill_step(pending_chunks)
        return SchedulerOutput(
            decode_sequence_slots=list(range(1, len(prompts) + 1)),
            decode_positions=[len(prompt) - 1 for prompt in prompts],
            decode_tokens=[prompt[-1] for prompt in prompts],
        )

    def _run_prefill_step(self, pending_chunks):
        chunks_by_slot, token_budget = {}, self.executor.limits.max_step_tokens
        for chunk in pending_chunks:
            if chunk.sequence_slot in chunks_by_slot or len(chunk.tokens) > token_budget:
                break
            chunks_by_slot[chunk.sequence_slot] = chunk
            token_budget -= len(chunk.tokens)
        chunks = [*chunks_by_slot.values()]
        del pending_chunks[: len(chunks)]
        output = self.run_step(SchedulerOutput(chunks=chunks))
        assert not output.failed_chunks
        for chunk_index, entries in output.prompt_logprobs.items():
            self.prompt_logprobs[chunks[chunk_index].sequence_slot - 1] += entries

    def decode(self, step, num_steps, params=GREEDY, **metadata_fields):
        """Launch all steps before reading any output, so that tokens pass through the device."""
        pending_outputs, slots = [], step.decode_sequence_slots
        for step_index in range(num_steps):
            self.runner.execute_model(step)
            params_by_slot = {} if step_index else dict.fromkeys(slots, params)
            metadata = SamplingMetadata(params_by_slot, **metadata_fields)
            pending_outputs.append(self.runner.sample_tokens(metadata))
            positions = [position + 1 for position in step.decode_positions]
            step = SchedulerOutput(slots, positions, [LAST_SAMPLED] * len(slots))
        return [pending.get_output() for pending in pending_outputs]

    def generate(self, prompts, max_tokens, chunk_tokens=64):
        outputs = self.decode(self.prefill(prompts, max_tokens, chunk_tokens), max_tokens)
        return [
            [token for output in outputs for token in output.tokens[batch_index]]
            for batch_index in range(len(prompts))
        ]

    def compute_prompt_logprobs(self, tokens):
        """Return the logprob of each token after the first."""
        self.prefill([tokens], num_top_logprobs=0)
        return torch.tensor([entry.logprob for entry in self.prompt_logprobs[0]])
