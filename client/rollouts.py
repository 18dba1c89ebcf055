"""A blocking client for reinforcement-learning trainers: rollouts, weight updates and sleep."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..core.errors import InvalidRequestError, UnavailableError
from ..core.reply import Output, OutputFinishReason
from ..core.sampling import SamplingConfig
from ..core.settings.base import NodeSettings
from .admin import DEFAULT_ROUTER
from .blocking import Client
from .common import DEFAULT_TARGET, BatchSampling, broadcast_sampling
from .weights import WeightsAdmin, WeightSource

# Sent even at their defaults, so that generation_config.json cannot change the sampled policy.
_ALWAYS_EXPLICIT_FIELDS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
)


@dataclass(frozen=True)
class Rollout:
    """One completion. The three lists are parallel, and end with the EOS or stop token, if any."""

    token_ids: list[int]
    logprobs: list[float]
    weight_versions: list[int]
    finish_reason: OutputFinishReason | None
    text: str


class Rollouts(contextlib.AbstractContextManager["Rollouts"]):
    """`api_key` and `tls` are for `target`, as in Client; `token` and `settings` for `router`.

    Within an event loop, use WeightsAdmin and AsyncClient, or call this from a thread.
    """

    def __init__(
        self,
        target: str = DEFAULT_TARGET,
        router: str = DEFAULT_ROUTER,
        *,
        api_key: str | None = None,
        tls: bool | str | Path = False,
        token: str | None = None,
        settings: NodeSettings | None = None,
    ) -> None:
        self._client = Client(target, api_key=api_key, tls=tls)
        self._create_admin = partial(WeightsAdmin, router, token, settings)

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: BatchSampling = None,
        *,
        timeout_s: float | None = None,
    ) -> list[list[Rollout]]:
        """Return `num_return_sequences` rollouts for each prompt.

        `max_tokens` is clamped to fit `max_model_len`. The prompt's index is added to `seed`, so
        that repeated prompts get independent samples.
        """
        max_model_len = self._client.model_info().max_model_len
        if max_model_len is None:
            raise UnavailableError("no worker has joined yet; try again later")
        if any(isinstance(prompt, str) for prompt in prompts):
            raise InvalidRequestError("prompts", "must be lists of token ids")
        configs = [
            _adjust_sampling(
                config, index, remaining_tokens=max(0, max_model_len - len(prompts[index]))
            )
            for index, config in enumerate(broadcast_sampling(prompts, sampling))
        ]
        replies = self._client.generate_batch(prompts, configs, timeout_s=timeout_s)
        return [[_convert_output(output) for output in reply.outputs] for reply in replies]

    def update_weights(self, source: WeightSource, **options: Any) -> int:
        """Blocking form of WeightsAdmin.update_weights, with the same `options`."""
        return self._run_admin_action(lambda admin: admin.update_weights(source, **options))

    def sleep(self, **options: Any) -> None:
        self._run_admin_action(lambda admin: admin.sleep(**options))

    def wake(self, **options: Any) -> None:
        self._run_admin_action(lambda admin: admin.wake(**options))

    def close(self) -> None:
        self._client.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_admin_action[T](self, action: Callable[[WeightsAdmin], Awaitable[T]]) -> T:
        """Run on the caller's thread, whose CUDA device and stream a tensor generator may use."""

        async def run() -> T:
            async with self._create_admin() as admin:
                return await action(admin)

        return asyncio.run(run())


def _adjust_sampling(sampling: SamplingConfig, index: int, remaining_tokens: int) -> SamplingConfig:
    overrides = {name: getattr(sampling, name) for name in _ALWAYS_EXPLICIT_FIELDS}
    overrides |= {
        "logprobs": sampling.logprobs or 0,
        "min_tokens": min(sampling.min_tokens, remaining_tokens),
    }
    if sampling.max_tokens is not None or not remaining_tokens:
        overrides["max_tokens"] = min(sampling.max_tokens or 0, remaining_tokens)
    if sampling.seed is not None:
        overrides["seed"] = (sampling.seed + index) % 2**63
    return sampling.model_copy(update=overrides)


def _convert_output(output: Output) -> Rollout:
    return Rollout(
        token_ids=list(output.token_ids),
        logprobs=[entry.logprob for entry in output.logprobs],
        weight_versions=list(output.weight_versions),
        finish_reason=output.finish_reason,
        text=output.text,
    )
