"""Blocks LocalCluster workers at a chosen step, so that a test can inject a fault exactly there."""

import asyncio
import random
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from kvbaton.core.reply import join_outputs
from support import oracle
from support.cluster import LocalCluster
from support.polling import wait_until

_MAX_BLOCK_S = 60


def make_prompt(length, seed=0):
    """Return `length` random token ids, which the tiny tokenizer decodes as printable ASCII."""
    return random.Random(f"{length} {seed}").choices(range(32, 127), k=length)


def match_prefill(position):
    """Return a `block_step` predicate for a step that prefills `position` or a later one."""
    return lambda step: any(chunk.start + len(chunk.tokens) > position for chunk in step.chunks)


def match_decode(position):
    """Return a `block_step` predicate for a step that decodes `position` or a later one."""
    return lambda step: any(decoded >= position for decoded in step.decode_positions)


class StepGate:
    def __init__(self):
        self.blocked_worker = None
        self.released = threading.Event()

    async def wait_until_blocked(self):
        """Return the worker whose step is blocked."""
        return await wait_until(lambda: self.blocked_worker)


@contextmanager
def block_step(workers, predicate):
    """Block the first step on any of `workers` whose SchedulerOutput satisfies `predicate`.

    Yields a StepGate. The step resumes when the `with` block exits.
    """
    gate, first_match_lock = StepGate(), threading.Lock()

    def install_gate(worker):
        runner = worker.runtime.engine.runner
        execute_model = runner.execute_model

        def execute_model_gated(step):
            is_match = not gate.released.is_set() and predicate(step)
            if is_match and first_match_lock.acquire(blocking=False):
                gate.blocked_worker = worker
                gate.released.wait(_MAX_BLOCK_S)
            execute_model(step)

        runner.execute_model = execute_model_gated

    for worker in workers:
        install_gate(worker)
    try:
        yield gate
    finally:
        gate.released.set()


class BackgroundStream:
    """Reads a streaming request in a background task. Awaiting it returns the merged reply."""

    def __init__(self, client, prompt, sampling, timeout_s=60):
        self.chunks = []
        self.task = asyncio.create_task(self._read_stream(client, prompt, sampling, timeout_s))

    def __await__(self):
        return self.task.__await__()

    @property
    def token_ids(self):
        outputs = (output for chunk in self.chunks for output in chunk.outputs)
        return [token_id for output in outputs for token_id in output.token_ids]

    async def cancel(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def _read_stream(self, client, prompt, sampling, timeout_s):
        async with client.stream(prompt, sampling, timeout_s=timeout_s) as stream:
            async for chunk in stream:
                self.chunks.append(chunk)
        outputs = [output for chunk in self.chunks for output in chunk.outputs]
        indices = sorted({output.index for output in outputs})
        merged = [join_outputs([o for o in outputs if o.index == index]) for index in indices]
        return replace(self.chunks[0], outputs=merged, usage=self.chunks[-1].usage)


async def generate_baseline(model_directory, prompt, sampling):
    """Return the reply of a single aggregated worker with an empty cache and no faults."""
    async with LocalCluster(model_directory, ctx=0) as cluster:
        return await cluster.client.generate(prompt, sampling)


async def assert_output_matches_oracle(cluster, prompt, max_tokens):
    token_ids = await cluster.generate_tokens(prompt, max_tokens)
    assert token_ids == oracle.generate_greedy(cluster.model_directory, prompt, max_tokens)


def assert_same_reply(actual, expected):
    def get_outputs(reply):
        return [(list(o.token_ids), o.text, o.finish_reason) for o in reply.outputs]

    def flatten_logprobs(reply):
        entries = [entry for output in reply.outputs for entry in output.logprobs]
        return [
            value
            for entry in [*entries, *(reply.prompt_logprobs or ())]
            for token_and_logprob in ((0, entry.logprob), *entry.top)
            for value in token_and_logprob
        ]

    assert get_outputs(actual) == get_outputs(expected)
    assert flatten_logprobs(actual) == pytest.approx(flatten_logprobs(expected), abs=1e-3)
    assert actual.usage.completion_tokens == expected.usage.completion_tokens


def count_prefilled_tokens(workers):
    return sum(worker.runtime.engine.num_prefilled_tokens for worker in workers)


def count_used_blocks(worker):
    return worker.runtime.engines.block_pool.num_used_blocks


def count_transfer_failures(cluster):
    return sum(worker.runtime.transceiver.num_failures for worker in cluster.workers)
