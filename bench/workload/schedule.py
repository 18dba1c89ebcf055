"""Expands a workload into virtual users and their requests, deterministically for its seed."""

import itertools
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from ...core.errors import SettingsError
from .datasets import read_dataset
from .lengths import MAX_TOKENS, parse_length_spec
from .requests import BenchmarkRequest, Conversation, VirtualUser
from .settings import MAX_DURATION_S, MAX_REQUESTS, Workload

_DEFAULT_NUM_REQUESTS = 64
_DEFAULT_NUM_USERS = 8
_DEFAULT_OUTPUT_TOKENS = "32:96"
# Independent random streams, so that changing one distribution leaves the others' samples intact.
_PROMPT_STREAM, _OUTPUT_STREAM, _ARRIVAL_STREAM = range(3)


class RequestSchedule:
    """Reads the workload's dataset once, and schedules its requests at any rate."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self._dataset = read_dataset(workload.dataset) if workload.dataset else []
        self._is_trace = bool(self._dataset) and self._dataset[0].timestamp_s is not None
        if self._is_trace and "burstiness" in workload.model_fields_set:
            raise SettingsError("a trace has its own arrival times; remove --burstiness")

    def build_users(self, rate: float | None) -> list[VirtualUser]:
        """`rate` is in requests per second. None means a closed loop, or a trace's own times."""
        num_requests = self._count_requests(rate)
        conversations = list(self._generate_conversations(num_requests))
        if rate is None and (self.workload.users or not self._is_trace):
            return _build_closed_loop(conversations, self.workload.users or _DEFAULT_NUM_USERS)
        starts_s = self._compute_arrival_times(conversations, num_requests / rate if rate else None)
        if starts_s[-1] > MAX_DURATION_S:
            raise SettingsError(
                f"the run would take {starts_s[-1] / 86400:.0f} days; raise --rate or lower "
                "--requests. A trace's timestamps are in milliseconds"
            )
        return [
            VirtualUser(start_s, conversation.requests)
            for start_s, conversation in zip(starts_s.tolist(), conversations, strict=True)
        ]

    def _count_requests(self, rate: float | None) -> int:
        workload = self.workload
        count_at_rate = rate and max(1, round(rate * workload.duration_s))
        dataset_count = sum(len(conversation.requests) for conversation in self._dataset)
        default_count = max(_DEFAULT_NUM_REQUESTS, workload.users or 0)
        count = int(workload.requests or count_at_rate or dataset_count or default_count)
        if count > MAX_REQUESTS:
            raise SettingsError(
                f"{count} requests exceed the maximum of {MAX_REQUESTS}; set --requests"
            )
        return count

    def _generate_conversations(self, num_requests: int) -> Iterator[Conversation]:
        """The last conversation is truncated so that the total is `num_requests`."""
        workload = self.workload
        output_spec = workload.output_tokens or _DEFAULT_OUTPUT_TOKENS
        output_lengths = self._sample_lengths(output_spec, num_requests, _OUTPUT_STREAM)
        if self._dataset:
            source = self._cycle_dataset(output_lengths)
        else:
            source = self._generate_synthetic(num_requests, output_lengths)
        num_remaining = num_requests
        while num_remaining:
            requests, timestamp_s = next(source)
            first_turn, *later_turns = requests[:num_remaining]
            num_remaining -= 1 + len(later_turns)
            later_turns = [turn._replace(think_time_s=workload.think_s) for turn in later_turns]
            yield Conversation([first_turn, *later_turns], timestamp_s)

    def _generate_synthetic(
        self, num_requests: int, output_lengths: Iterator[int]
    ) -> Iterator[Conversation]:
        """Histories have synthetic replies, so that every server receives the same prompts."""
        workload = self.workload
        prompt_lengths = self._sample_lengths(workload.prompt_tokens, num_requests, _PROMPT_STREAM)
        segment_ids = itertools.count(workload.prefixes)
        for index in itertools.count():
            history = [(index % workload.prefixes, workload.prefix_tokens)]
            requests = []
            for _ in range(workload.turns):
                history.append((next(segment_ids), next(prompt_lengths)))
                requests.append(BenchmarkRequest(next(output_lengths), segments=history.copy()))
                history.append((next(segment_ids), requests[-1].max_tokens))
            if sum(length for _, length in requests[-1].segments) > MAX_TOKENS:
                raise SettingsError(
                    f"a prompt would exceed {MAX_TOKENS} tokens; lower --prompt-tokens, "
                    "--prefix-tokens or --turns"
                )
            yield Conversation(requests)

    def _cycle_dataset(self, output_lengths: Iterator[int]) -> Iterator[Conversation]:
        dataset = self._dataset
        first_s, last_s = dataset[0].timestamp_s or 0.0, dataset[-1].timestamp_s or 0.0
        epoch_s = (last_s - first_s) * len(dataset) / max(1, len(dataset) - 1)

        def get_output_length(request: BenchmarkRequest) -> int:
            if request.max_tokens and self.workload.output_tokens is None:
                return request.max_tokens
            return next(output_lengths)

        for epoch in itertools.count():
            for requests, timestamp_s in dataset:
                turns = [
                    request._replace(max_tokens=get_output_length(request), epoch=epoch)
                    for request in requests
                ]
                yield Conversation(turns, (timestamp_s or 0.0) - first_s + epoch * epoch_s)

    def _compute_arrival_times(
        self, conversations: list[Conversation], duration_s: float | None
    ) -> NDArray[np.float64]:
        """Times are scaled to `duration_s`, so that even a short run has the requested rate."""
        if self._is_trace:
            times_s = np.array([each.timestamp_s for each in conversations], np.float64)
            return times_s * (duration_s / times_s[-1] if duration_s and times_s[-1] else 1.0)
        gamma_shape = max(self.workload.burstiness, 1e-6) ** -2
        rng = self._create_rng(_ARRIVAL_STREAM)
        times = np.cumsum(rng.gamma(gamma_shape, size=len(conversations) + 1) + 1e-300)
        fractions = (times[:-1] - times[0]) / (times[-1] - times[0] or 1.0)
        return np.asarray(fractions * (duration_s or 0.0))

    def _sample_lengths(self, spec: str, count: int, stream: int) -> Iterator[int]:
        rng = self._create_rng(stream)
        samples: NDArray[np.number]
        match parse_length_spec(spec):
            case "uniform", (low, high):
                samples = rng.integers(int(low), int(high) + 1, count)
            case "normal", (mean, std):
                samples = rng.normal(mean, std, count)
            case _, (median, sigma):
                samples = rng.lognormal(np.log(median), sigma, count)
        return itertools.cycle(samples.round().clip(1, MAX_TOKENS).astype(int).tolist())

    def _create_rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.workload.seed, stream])


def _build_closed_loop(conversations: list[Conversation], num_users: int) -> list[VirtualUser]:
    """Assign `conversations` to users round-robin."""
    return [
        VirtualUser(
            None, [turn for each in conversations[index::num_users] for turn in each.requests]
        )
        for index in range(min(num_users, len(conversations)))
    ]
