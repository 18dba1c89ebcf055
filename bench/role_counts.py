"""The numbers of context and generation workers in a deployment."""

import re
from typing import NamedTuple, Self

from ..core.errors import SettingsError


class RoleCounts(NamedTuple):
    """With `ctx` 0 the deployment is aggregated: generation workers also run prefill."""

    ctx: int
    gen: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := re.fullmatch(r"(\d{1,4}):0*([1-9]\d{0,3})", text.strip())):
            raise SettingsError(
                "--layout must be CTX:GEN, such as 1:3, or 0:4 for four aggregated workers"
            )
        return cls(int(match[1]), int(match[2]))

    @property
    def num_workers(self) -> int:
        return self.ctx + self.gen

    def __str__(self) -> str:
        return f"{self.ctx} ctx : {self.gen} gen" if self.ctx else f"{self.gen} aggregated"


def enumerate_role_counts(num_workers: int) -> list[RoleCounts]:
    return [RoleCounts(num_ctx, num_workers - num_ctx) for num_ctx in range(num_workers)]
