"""Per-request sampling options, shared by the gRPC, HTTP and Python APIs."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from .errors import InvalidRequestError

MAX_CHOICES = 256
MAX_BEAMS = 64
MAX_TOP_LOGPROBS = 128
MAX_NGRAM = 128
MAX_LIST_ITEMS = 1024
MAX_SHORT_TEXT_CHARS = 1024
MAX_GRAMMAR_CHARS = 1 << 20
MAX_VOCAB_SIZE = 1 << 20

Count = Annotated[int, Field(ge=0, lt=2**31)]
TokenId = Annotated[int, Field(ge=0, lt=MAX_VOCAB_SIZE)]
PositiveFraction = Annotated[float, Field(gt=0, le=1)]
Bias = Annotated[float, Field(ge=-1e9, le=1e9)]
ShortText = Annotated[str, Field(min_length=1, max_length=MAX_SHORT_TEXT_CHARS)]
BeamWidth = Annotated[int, Field(ge=1, le=MAX_BEAMS)]
TopLogprobsCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
GrammarText = Annotated[str, Field(min_length=1, max_length=MAX_GRAMMAR_CHARS)]

GRAMMAR_FIELDS = ("json_schema", "json_object", "regex", "choice")
_SAMPLER_FIELDS = ("top_k", "top_p", "top_p_min", "top_p_decay", "top_p_reset_ids", "min_p")
_BEAM_FIELDS = ("length_penalty", "early_stopping", "beam_search_diversity_rate")


class SamplingConfig(BaseModel):
    """A field that is unset or None takes the model's default, or else the default shown here."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: Count | None = None
    min_tokens: Count = 0
    num_return_sequences: int = Field(default=1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**63)

    temperature: float = Field(default=1.0, ge=0, le=1e6)
    top_k: Count = 0
    top_p: PositiveFraction = 1.0
    top_p_min: PositiveFraction = 1e-6
    top_p_decay: PositiveFraction = 1.0
    top_p_reset_ids: TokenId | None = None
    min_p: float = Field(default=0.0, ge=0, le=1)

    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    presence_penalty: Bias = 0.0
    frequency_penalty: Bias = 0.0
    prompt_ignore_length: Count | None = None
    no_repeat_ngram_size: int = Field(default=0, ge=0, le=MAX_NGRAM)
    bad_words: tuple[ShortText, ...] = Field(default=(), max_length=MAX_LIST_ITEMS, fail_fast=True)
    logit_bias: dict[TokenId, Bias] = Field(default={}, max_length=MAX_VOCAB_SIZE, fail_fast=True)
    embedding_bias: tuple[Bias, ...] = Field(default=(), max_length=MAX_VOCAB_SIZE, fail_fast=True)

    beam_width: BeamWidth = 1
    beam_width_array: tuple[BeamWidth, ...] = Field(
        default=(), max_length=MAX_LIST_ITEMS, fail_fast=True
    )
    length_penalty: float = Field(default=1.0, ge=-16, le=16)
    early_stopping: int = Field(default=0, ge=0, le=2)
    beam_search_diversity_rate: Bias = 0.0

    stop: tuple[ShortText, ...] = Field(default=(), max_length=MAX_LIST_ITEMS, fail_fast=True)
    stop_token_ids: tuple[TokenId, ...] = Field(
        default=(), max_length=MAX_LIST_ITEMS, fail_fast=True
    )
    ignore_eos: bool = False

    json_schema: GrammarText | None = None
    json_object: bool = False
    regex: GrammarText | None = None
    choice: tuple[ShortText, ...] = Field(default=(), max_length=MAX_LIST_ITEMS, fail_fast=True)

    logprobs: TopLogprobsCount | None = None
    prompt_logprobs: TopLogprobsCount | None = None
    logprobs_mode: Literal["processed", "raw"] = "processed"
    cache_salt: str = Field(default="", max_length=MAX_SHORT_TEXT_CHARS)

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        """Like the constructor, but an invalid value raises InvalidRequestError."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise convert_validation_error(error) from None

    @property
    def widest_beam(self) -> int:
        return max(self.beam_width_array, default=self.beam_width)

    @property
    def searches_beams(self) -> bool:
        return self.widest_beam > 1

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in fields.items() if value is not None}

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequestError("min_tokens", f"exceeds max_tokens ({self.max_tokens})")
        grammars = self._list_non_default(*GRAMMAR_FIELDS)
        if conflicts := grammars and grammars[1:] + self._list_non_default("ignore_eos"):
            raise InvalidRequestError(conflicts[0], f"cannot be combined with {grammars[0]}")
        if self.beam_width_array and self.beam_width not in (1, self.widest_beam):
            raise InvalidRequestError("beam_width", "must equal the maximum of beam_width_array")
        if self.searches_beams:
            self._validate_beam_search()
        elif unused := self._list_non_default(*_BEAM_FIELDS):
            raise InvalidRequestError(unused[0], "requires beam_width > 1")
        return self

    def _validate_beam_search(self) -> None:
        conflicts = self._list_non_default(*_SAMPLER_FIELDS)
        if self.temperature not in (0, 1):
            conflicts.append("temperature")
        if conflicts:
            raise InvalidRequestError(
                conflicts[0], "beam search does not sample; remove beam_width"
            )
        last_width = (self.beam_width_array or (self.beam_width,))[-1]
        if self.num_return_sequences > last_width:
            raise InvalidRequestError("num_return_sequences", f"exceeds beam_width ({last_width})")

    def _list_non_default(self, *names: str) -> list[str]:
        fields = SamplingConfig.model_fields
        return [name for name in names if getattr(self, name) != fields[name].default]


def convert_validation_error(error: ValidationError) -> InvalidRequestError:
    """Convert the first of pydantic's errors, without the input value."""
    problem = error.errors(include_input=False, include_url=False)[0]
    field = ".".join(str(part) for part in problem["loc"])
    is_unknown = problem["type"] == "extra_forbidden"
    return InvalidRequestError(field, "is not a supported option" if is_unknown else problem["msg"])
