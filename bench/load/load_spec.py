"""The input of the load generators for one run."""

import secrets
from typing import Any, NamedTuple, Self

from ..workload.requests import BenchmarkRequest, VirtualUser
from ..workload.settings import Workload
from .endpoint import ServerEndpoint


class LoadSpec(NamedTuple):
    """`seed` and `vocab_size` determine the synthetic prompts. `timeout_s` is per request."""

    endpoint: ServerEndpoint
    users: list[VirtualUser]
    sampling: dict[str, Any]
    seed: list[int]
    vocab_size: int
    cache_salt: str
    timeout_s: float

    @classmethod
    def from_message(cls, endpoint: list[Any], users: list[Any], *other_fields: Any) -> Self:
        """Restore the named tuples, which msgpack decodes as lists."""
        virtual_users = [
            VirtualUser(start_s, [BenchmarkRequest(*request) for request in requests])
            for start_s, requests in users
        ]
        return cls(ServerEndpoint(*endpoint), virtual_users, *other_fields)


def build_load_spec(
    endpoint: ServerEndpoint,
    workload: Workload,
    rate: float | None,
    users: list[VirtualUser],
    timeout_s: float,
) -> LoadSpec:
    sampling = {
        "temperature": workload.temperature,
        "top_p": workload.top_p,
        "logprobs": workload.logprobs,
        "num_return_sequences": workload.choices if workload.choices > 1 else None,
    }
    return LoadSpec(
        endpoint,
        users,
        sampling={name: value for name, value in sampling.items() if value is not None},
        # Prompts differ between rates, to prevent cache hits on servers that ignore cache_salt.
        seed=[workload.seed, round(1e6 * (rate or 0))],
        vocab_size=workload.vocab_size,
        cache_salt=secrets.token_hex(8),
        timeout_s=timeout_s,
    )
