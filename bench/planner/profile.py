"""The profile file: one worker's capacity and its step cost models."""

from dataclasses import replace
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, model_validator

from ...core.handshake import PACKAGE_VERSION
from ...core.layout import KVLayout
from ...core.settings.roles import WorkerSettings
from ...scheduler.config import SchedulerConfig
from ..results.versioned_file import VersionedFile
from .cost_model import CostModel, Seconds, StepCostModels

_MAX_SIZE = 1 << 22


class _CostModelV1(BaseModel):
    """Version 1 had one model for all steps. `prices_s[2]` is added if the step has prefill."""

    tokens: list[int]
    seconds: list[Seconds]
    prices_s: tuple[Seconds, Seconds, Seconds, Seconds, Seconds]

    def convert_to_v2(self) -> StepCostModels:
        def build_model(offset_s: float) -> CostModel:
            return CostModel(
                tokens=self.tokens,
                seconds=[value_s + offset_s for value_s in self.seconds],
                prices_s=(*self.prices_s[:2], *self.prices_s[3:]),
            )

        return StepCostModels(decode=build_model(0), mixed=build_model(self.prices_s[2]))


class Profile(VersionedFile):
    """The output of `kvbaton profile`. Every field name is a stored key.

    Attributes:
        settings: The worker's model and its explicitly set settings.
        num_blocks: The size of the KV cache, including the null block.
        median_fit_error: The median relative error of `costs` on the profiled steps.
        jitter: Evenly spaced quantiles of a step's duration relative to the median for its shape.
    """

    format: str = "kvbaton-profile"
    version: int = 2
    build: str = PACKAGE_VERSION
    hardware: str
    settings: dict[str, str | bool | int | float]
    layout: KVLayout
    limits: SchedulerConfig
    num_blocks: int = Field(ge=2, le=1 << 24)
    block_bytes: int = Field(ge=1)
    max_model_len: int = Field(ge=2)
    costs: StepCostModels
    median_fit_error: float
    jitter: list[Annotated[float, Field(ge=0.01, le=1e4)]] = Field(min_length=1)

    @property
    def worker_settings(self) -> WorkerSettings:
        return WorkerSettings.model_validate(self.settings)

    def merge_blocks(self, factor: int) -> Self:
        """Return a copy with `factor` times larger and fewer blocks, which simulates faster."""
        layout, limits = self.layout, self.limits
        update = {
            "layout": replace(layout, block_size_tokens=factor * layout.block_size_tokens),
            "limits": replace(
                limits,
                guaranteed_blocks=limits.guaranteed_blocks // factor,
                spill_blocks=limits.spill_blocks // factor,
            ),
            "num_blocks": 1 + (self.num_blocks - 1) // factor,
            "block_bytes": factor * self.block_bytes,
        }
        return self.model_copy(update=update)

    @classmethod
    def _migrate_document(cls, document: dict[str, Any]) -> dict[str, Any]:
        if document["version"] > 1:
            return document
        costs = _CostModelV1.model_validate(document.get("costs")).convert_to_v2()
        return document | {"version": 2, "costs": costs}

    @model_validator(mode="after")
    def _validate_sizes(self) -> Self:
        sizes = {
            "the length of layout.groups": len(self.layout.groups),
            "layout.block_size_tokens": self.layout.block_size_tokens,
            "limits.max_step_tokens": self.limits.max_step_tokens,
            "limits.max_running_sequences": self.limits.max_running_sequences,
        }
        for name, size in sizes.items():
            if not 1 <= size <= _MAX_SIZE:
                raise ValueError(f"{name} is {size}; expected 1 to {_MAX_SIZE}")
        if self.worker_settings.tensor_parallel_size > 1:
            raise ValueError("the planner supports only tensor_parallel_size=1")
        return self
