"""A model's hyperparameters, normalized to one schema for all architectures."""

import math
from functools import cached_property
from typing import ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from ..core.errors import CheckpointError
from ..core.layout import LayerGroup


class _ConfigSection(BaseModel):
    """Field names and the `str` of their values are wire protocol: never change either.

    Peers compare the union of their handshake keys, so a key that only one of them sends is a
    mismatch. `HANDSHAKE_KEYS` is therefore frozen: these are the keys that every version sends. A
    new field needs a default that means the previous behavior, and is sent only if it differs.
    """

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    HANDSHAKE_KEYS: ClassVar[tuple[str, ...]]

    def dump_handshake_fields(self, *excluded: str) -> dict[str, str]:
        values = {key: getattr(self, key) for key in self.HANDSHAKE_KEYS}
        values |= self.model_dump(exclude={*values, *excluded}, exclude_defaults=True)
        return {key: str(value) for key, value in values.items()}


class RopeConfig(_ConfigSection):
    """Fields that `rope_type` does not use keep their defaults."""

    HANDSHAKE_KEYS = (
        "rope_type", "rope_theta", "factor", "original_max_position_embeddings", "low_freq_factor",
        "high_freq_factor", "beta_fast", "beta_slow", "truncate", "attention_factor",
    )  # fmt: skip

    rope_type: str
    rope_theta: PositiveFloat
    factor: PositiveFloat = 1.0
    original_max_position_embeddings: int = Field(0, ge=0)
    low_freq_factor: float = 0.0
    high_freq_factor: float = 0.0
    beta_fast: float = 0.0
    beta_slow: float = 0.0
    truncate: bool = False
    attention_factor: float = 1.0


class ExpertConfig(_ConfigSection):
    """`expert_layers` lists the MoE layers; the other layers have a dense MLP."""

    HANDSHAKE_KEYS = (
        "num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob",
        "expert_layers", "swiglu_limit", "mxfp4",
    )  # fmt: skip

    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt
    moe_intermediate_size: PositiveInt
    norm_topk_prob: bool
    expert_layers: tuple[int, ...]
    swiglu_limit: PositiveFloat | None
    mxfp4: bool


class ModelConfig(_ConfigSection):
    """`layer_windows` has each layer's sliding window in tokens, or None for full attention."""

    HANDSHAKE_KEYS = (
        "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
        "num_attention_heads", "num_key_value_heads", "head_dim", "max_position_embeddings",
        "rms_norm_eps", "tie_word_embeddings", "qkv_bias", "output_bias", "mlp_bias", "qk_norm",
        "sinks", "layer_windows",
    )  # fmt: skip

    model_type: str
    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: int = Field(gt=0, multiple_of=2)
    max_position_embeddings: PositiveInt
    rms_norm_eps: PositiveFloat
    tie_word_embeddings: bool
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    sinks: bool
    layer_windows: tuple[PositiveInt | None, ...]
    rope: RopeConfig
    experts: ExpertConfig | None
    dtype: Literal["float32", "bfloat16", "float16"] | None

    @cached_property
    def layer_groups(self) -> tuple[LayerGroup, ...]:
        """The fewest equal-sized groups of layers such that each group has one window size."""
        layers_by_window: dict[int | None, list[int]] = {}
        for layer, window in enumerate(self.layer_windows):
            layers_by_window.setdefault(window, []).append(layer)
        group_size = math.gcd(*map(len, layers_by_window.values()))
        return tuple(
            LayerGroup(tuple(layers[start : start + group_size]), window)
            for window, layers in layers_by_window.items()
            for start in range(0, len(layers), group_size)
        )

    def get_handshake_fields(self) -> dict[str, str]:
        """Return the fields that determine the model's output, which peers must agree on."""
        fields = self.dump_handshake_fields("rope", "experts", "dtype")
        fields |= self.rope.dump_handshake_fields()
        if self.experts:
            fields |= self.experts.dump_handshake_fields()
        return fields

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise CheckpointError("num_attention_heads must be a multiple of num_key_value_heads")
        if len(self.layer_windows) != self.num_hidden_layers:
            raise CheckpointError("layer_types must have num_hidden_layers entries")
        if self.experts and self.experts.num_experts_per_tok > self.experts.num_experts:
            raise CheckpointError("num_experts_per_tok exceeds the number of experts")
        return self
