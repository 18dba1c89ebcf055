"""A regression model of step duration, fitted to timed steps."""

from bisect import bisect_left
from collections.abc import Sequence
from operator import mul
from typing import Annotated, NamedTuple, Self

import numpy as np
from pydantic import BaseModel, Field, model_validator

from ...core.layout import KVLayout
from ...scheduler.output import SchedulerOutput

Seconds = Annotated[float, Field(ge=0, le=3600)]

# A step within this factor of the minimum duration may be host-bound, so it is not fitted.
_HOST_BOUND_FACTOR = 1.1
_MIN_FIT_SAMPLES = 12
_UNBOUNDED_WINDOW_TOKENS = 1 << 30


class StepFeatures(NamedTuple):
    """The regressors of a step's duration. The last three are summed over the layer groups.

    Attributes:
        num_tokens: Decode and prefill tokens together.
        decode_kv_tokens: The context tokens that decode attention reads.
        prefill_kv_tokens: The context tokens that precede the prefill chunks.
        prefill_attention_pairs: The query-key pairs of prefill attention.
    """

    num_tokens: int
    num_decode_tokens: int
    decode_kv_tokens: int
    prefill_kv_tokens: int
    prefill_attention_pairs: int

    @classmethod
    def from_scheduler_output(cls, output: SchedulerOutput, layout: KVLayout) -> Self:
        num_decode_tokens, context_tokens = (
            len(output.decode_positions),
            sum(output.decode_positions),
        )
        decode_kv_tokens = prefill_kv_tokens = attention_pairs = 0
        for group in layout.groups:
            window = group.window_tokens or _UNBOUNDED_WINDOW_TOKENS
            decode_kv_tokens += min(context_tokens, num_decode_tokens * window)
            for chunk in output.chunks:
                length = len(chunk.tokens)
                prefill_kv_tokens += min(chunk.start, window)
                attention_pairs += length * min(chunk.start + length // 2, window)
        num_tokens = num_decode_tokens + sum([len(chunk.tokens) for chunk in output.chunks])
        return cls(
            num_tokens, num_decode_tokens, decode_kv_tokens, prefill_kv_tokens, attention_pairs
        )

    @property
    def has_prefill(self) -> bool:
        return self.num_tokens > self.num_decode_tokens


# A step and its measured duration in seconds.
StepSample = tuple[StepFeatures, float]


class CostModel(BaseModel):
    """Piecewise linear in `num_tokens`, and linear in the other features. Fields are stored keys.

    Attributes:
        tokens: The knots of the piecewise linear term.
        seconds: Its value at each knot.
        prices_s: The coefficients of the other fields of `StepFeatures`, in their order.
        least_s: The minimum duration. The host launches a step while the device runs the previous
            one, so the launch time is a lower bound and not an additive term.
    """

    tokens: list[int] = Field(min_length=2)
    seconds: list[Annotated[Seconds, Field(ge=1e-6)]]
    prices_s: tuple[Seconds, Seconds, Seconds, Seconds]
    least_s: Seconds = 0.0

    @classmethod
    def fit(cls, samples: Sequence[StepSample]) -> Self:
        """Fit with and without a minimum duration, and keep the lower squared relative error."""
        models = [cls._fit_least_squares(samples, 0.0)]
        min_duration_s = float(np.quantile([duration_s for _, duration_s in samples], 0.1))
        device_bound = [each for each in samples if each[1] > _HOST_BOUND_FACTOR * min_duration_s]
        if len(device_bound) >= _MIN_FIT_SAMPLES:
            models.append(cls._fit_least_squares(device_bound, min_duration_s))
        return min(models, key=lambda model: model._compute_loss(samples))

    def predict_duration_s(self, features: StepFeatures) -> float:
        knots, knot_values_s = self.tokens, self.seconds
        upper = bisect_left(knots, features.num_tokens, 1, len(knots) - 1)
        lower = upper - 1
        fraction = (features.num_tokens - knots[lower]) / (knots[upper] - knots[lower])
        base_s = knot_values_s[lower] + fraction * (knot_values_s[upper] - knot_values_s[lower])
        return max(self.least_s, base_s + float(sum(map(mul, self.prices_s, features[1:]))))

    def _compute_loss(self, samples: Sequence[StepSample]) -> float:
        return sum(
            (self.predict_duration_s(features) / duration_s - 1) ** 2
            for features, duration_s in samples
        )

    @classmethod
    def _fit_least_squares(cls, samples: Sequence[StepSample], min_duration_s: float) -> Self:
        """Minimize the relative error, with non-negative slopes and coefficients."""
        features, durations_s = (np.array(each, np.float64) for each in zip(*samples, strict=True))
        max_tokens = max(2, int(features[:, 0].max()))
        knots = [*(4**power for power in range(16) if 4**power <= max_tokens / 2), max_tokens]
        ramps = np.clip(features[:, :1] - knots[:-1], 0, np.diff(knots))
        design = np.column_stack([np.ones(len(durations_s)), ramps, features[:, 1:]])
        design /= durations_s[:, None]
        column_norms = np.linalg.norm(design, axis=0) + 1e-30
        weights = _solve_nonnegative(design / column_norms) / column_norms
        knot_values_s = np.cumsum(weights[: len(knots)] * [1, *np.diff(knots)]).clip(min=1e-6)
        return cls(
            tokens=knots,
            seconds=knot_values_s.tolist(),
            prices_s=weights[len(knots) :].tolist(),
            least_s=min_duration_s,
        )

    @model_validator(mode="after")
    def _validate_knots(self) -> Self:
        if (
            self.tokens != sorted({1, *self.tokens})
            or self.seconds != sorted(self.seconds)
            or len(self.tokens) != len(self.seconds)
        ):
            raise ValueError(
                "tokens must increase from 1, and seconds must be non-decreasing and equally long"
            )
        return self


class StepCostModels(BaseModel):
    """Decode-only steps use other CUDA graphs and kernels, so they are modeled separately."""

    decode: CostModel
    mixed: CostModel

    @classmethod
    def fit(cls, samples: Sequence[StepSample]) -> Self:
        return cls(
            decode=CostModel.fit([sample for sample in samples if not sample[0].has_prefill]),
            mixed=CostModel.fit([sample for sample in samples if sample[0].has_prefill]),
        )

    def predict_duration_s(self, features: StepFeatures) -> float:
        return (self.mixed if features.has_prefill else self.decode).predict_duration_s(features)


def _solve_nonnegative(design: np.ndarray) -> np.ndarray:
    """Solve `design @ weights = 1` by least squares, dropping columns until no weight is < 0."""
    columns, targets = list(range(design.shape[1])), np.ones(len(design))
    while (solution := np.linalg.lstsq(design[:, columns], targets)[0]).min() < 0:
        del columns[solution.argmin()]
    weights = np.zeros(design.shape[1])
    weights[columns] = solution
    return weights
