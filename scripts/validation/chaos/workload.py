"""Seeded requests that cover the sampling options, and the comparison of their outputs."""

import random
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvbaton import AsyncClient, SamplingConfig
from kvbaton.core.reply import Output, join_outputs

OPTION_SETS: tuple[dict[str, Any], ...] = (
    {"temperature": 0},
    {"temperature": 0, "logprobs": 0},
    {"temperature": 0, "prompt_logprobs": 0},
    {"temperature": 0, "frequency_penalty": 1.0},
    {"top_p": 0.9, "logprobs": 0},
    {"num_return_sequences": 3, "stop": ["e", "t1"]},
    {"beam_width": 2, "logprobs": 0},
    {"regex": "[a-z]{12}-[0-9]{12}", "ignore_eos": False},
)
_LOGPROB_TOLERANCE = 1e-3
_REQUEST_TIMEOUT_S = 120.0


@dataclass
class CaseResult:
    # The token ids, text and finish reason of each choice.
    outputs: list[tuple[list[int], str, str | None]]
    logprobs: list[float]

    def matches(self, expected: "CaseResult") -> bool:
        if self.outputs != expected.outputs or len(self.logprobs) != len(expected.logprobs):
            return False
        pairs = zip(self.logprobs, expected.logprobs, strict=True)
        return all(abs(actual - reference) <= _LOGPROB_TOLERANCE for actual, reference in pairs)


class ChaosWorkload:
    """Sends numbered cases, each of which is a function of `seed` and its index.

    Args:
        client: A client of the router.
        seed: Seeds the prompts and the output lengths.
        on_chunk_interval: Called with the arrival times of consecutive chunks of a stream.
    """

    def __init__(
        self, client: AsyncClient, seed: int, on_chunk_interval: Callable[[float, float], None]
    ) -> None:
        self._client = client
        self._seed = seed
        self._on_chunk_interval = on_chunk_interval

    async def run_case(self, case_index: int, cache_salt: str) -> CaseResult:
        prompt, sampling = self._build_request(case_index, cache_salt)
        deltas: dict[int, list[Output]] = defaultdict(list)
        logprobs, last_chunk_time = [], None
        async with self._client.stream(prompt, sampling, timeout_s=_REQUEST_TIMEOUT_S) as stream:
            async for chunk in stream:
                now = time.monotonic()
                if last_chunk_time is not None:
                    self._on_chunk_interval(last_chunk_time, now)
                last_chunk_time = now
                logprobs += chunk.prompt_logprobs or []
                for output in chunk.outputs:
                    deltas[output.index].append(output)
        outputs = [join_outputs(deltas[index]) for index in sorted(deltas)]
        logprobs += (entry for output in outputs for entry in output.logprobs)
        return CaseResult(
            [(list(output.token_ids), output.text, output.finish_reason) for output in outputs],
            [entry.logprob for entry in logprobs],
        )

    def _build_request(self, case_index: int, cache_salt: str) -> tuple[list[int], SamplingConfig]:
        rng = random.Random(f"{self._seed} case {case_index}")
        # Each prompt starts with a part of one of five shared prefixes.
        prefix = random.Random(f"{self._seed} prefix {case_index % 5}").choices(range(256), k=64)
        prompt = prefix[: rng.randrange(65)] + rng.choices(range(256), k=rng.randint(1, 200))
        fields = {"ignore_eos": True, "max_tokens": rng.randint(8, 64), "seed": case_index}
        options = OPTION_SETS[case_index % len(OPTION_SETS)]
        return prompt, SamplingConfig.parse({**fields, **options, "cache_salt": cache_salt})
