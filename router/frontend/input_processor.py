"""Validates and tokenizes requests for one model."""

import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ...core.chat import Chat, Prompt
from ...core.errors import InvalidRequestError
from ...core.request import TokenizedRequest
from ...core.sampling import GRAMMAR_FIELDS, SamplingConfig
from ...core.settings.frontend import FrontendSettings
from ...models.generation_config import load_generation_defaults
from ..text import grammar
from ..text.chat_template import load_chat_template
from ..text.formats.base import OutputParser, RenderedChat
from ..text.formats.detection import detect_chat_format
from ..text.vocabulary import Vocabulary

MAX_BIAS_ENTRIES = 1 << 22
MAX_BURST_ENTRIES = 1 << 20

_SAMPLER_FIELDS = ("temperature", "top_k", "top_p", "min_p")
# Workers receive these as `banned_sequences`, `logit_bias` and `grammar`.
_CONVERTED_FIELDS = {"bad_words", "embedding_bias", *GRAMMAR_FIELDS}


@dataclass(frozen=True)
class ProcessedInput:
    """The request for one prompt, and the parameters for detokenizing and parsing its output."""

    request: TokenizedRequest
    # Whether the output starts a text instead of continuing the prompt; see `Detokenizer`.
    starts_text: bool
    create_parser: Callable[[], OutputParser | None]


class InputProcessor:
    """Converts prompts and sampling options to `TokenizedRequest`s. Thread-safe."""

    def __init__(
        self,
        settings: FrontendSettings,
        model_directory: Path,
        tokenizer: Tokenizer,
        vocab_size: int,
    ) -> None:
        generation_defaults = load_generation_defaults(model_directory)
        self.eos_token_ids = generation_defaults.eos_token_ids
        self.vocabulary = Vocabulary(tokenizer, vocab_size, self.eos_token_ids)
        self.chat_template = load_chat_template(model_directory)
        self.chat_format = detect_chat_format(
            self.chat_template.source if self.chat_template else "", self.vocabulary.added_token_ids
        )
        model_defaults = generation_defaults.sampling if settings.use_generation_config else {}
        self._defaults = model_defaults | settings.default_sampling
        self._validate_token_ids(
            "default_sampling.stop_token_ids", self._defaults.get("stop_token_ids", [])
        )
        self._default_max_tokens = self._defaults.pop("max_tokens", None)
        self._grammar_compiler = grammar.GrammarCompiler(self.vocabulary.grammar_tokenizer)

    def process_prompts(
        self,
        prompts: Iterable[Prompt],
        sampling: SamplingConfig,
        max_model_len: int,
        default_max_tokens: int | None,
    ) -> list[ProcessedInput]:
        """Return one input per prompt, or raise InvalidRequestError.

        `default_max_tokens` applies if neither `sampling` nor the server's defaults set
        `max_tokens`. If it is None too, generation may fill the context.
        """
        self._validate_against_vocabulary(sampling)
        banned_sequences = self._encode_bad_words(sampling.bad_words)
        content_expression = grammar.build_content_expression(sampling)
        default_max_tokens = self._default_max_tokens or default_max_tokens
        inputs = []
        shared_sampling = None
        for prompt in prompts:
            rendered = None
            if isinstance(prompt, Chat):
                rendered = self._render_chat(prompt, content_expression is not None)
            token_ids = self._tokenize_prompt(rendered or prompt, max_model_len)
            max_tokens = _resolve_max_tokens(
                sampling, len(token_ids), max_model_len, default_max_tokens
            )
            _validate_burst_size(sampling, len(token_ids), max_tokens)
            compiled_grammar = self._compile_grammar(sampling, content_expression, rendered)
            if shared_sampling is None:
                shared_sampling = self._resolve_sampling(sampling, bool(compiled_grammar))
            seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
            resolved = shared_sampling.model_copy(update={"max_tokens": max_tokens, "seed": seed})
            request = TokenizedRequest(token_ids, resolved, banned_sequences, compiled_grammar)
            inputs.append(self._build_processed_input(request, rendered))
        return inputs

    def close(self) -> None:
        self._grammar_compiler.close()

    def _build_processed_input(
        self, request: TokenizedRequest, rendered: RenderedChat | None
    ) -> ProcessedInput:
        # A grammar matches a leading space as part of the text, so it must not be stripped.
        starts_text = not request.grammar and (
            rendered is not None or self.vocabulary.special_token_ids.issuperset(request.prompt)
        )
        if rendered is None:
            return ProcessedInput(request, starts_text, lambda: None)
        create_parser = partial(self.chat_format.create_parser, rendered)
        return ProcessedInput(request, starts_text, create_parser)

    def _encode_bad_words(self, words: Iterable[str]) -> tuple[tuple[int, ...], ...]:
        sequences = sorted(
            {sequence for word in words for sequence in self.vocabulary.encode_word_variants(word)}
        )
        token_ids = [token_id for sequence in sequences for token_id in sequence]
        self._validate_token_ids("bad_words", token_ids)
        return tuple(sequences)

    def _render_chat(self, chat: Chat, has_structured_output: bool) -> RenderedChat:
        if self.chat_template is None:
            problem = "this model has no chat template; send a text prompt"
            raise InvalidRequestError("messages", problem)
        if chat.offered_tools and not self.chat_format.supports_tools:
            problem = "require a model with the chat template of Qwen, Llama 3 or gpt-oss"
            raise InvalidRequestError("tools", problem)
        prompt = self.chat_template.render(self.chat_format.adapt_chat(chat))
        return RenderedChat(chat, prompt, has_structured_output)

    def _tokenize_prompt(self, prompt: RenderedChat | Prompt, max_model_len: int) -> list[int]:
        field = "messages" if isinstance(prompt, RenderedChat) else "prompt"
        content = prompt.prompt if isinstance(prompt, RenderedChat) else prompt
        if not content:
            raise InvalidRequestError(field, "is empty")
        limit = f"the model's context (max_model_len) is {max_model_len} tokens; shorten it"
        if isinstance(content, list):
            token_ids = content
        elif self.vocabulary.exceeds_token_limit(str(content), max_model_len):
            raise InvalidRequestError(field, f"is too long: {limit}")
        elif isinstance(prompt, RenderedChat):
            token_ids = self.vocabulary.encode(prompt.prompt)
        else:
            token_ids = self.vocabulary.encode_prompt(str(content))
        if not 0 < len(token_ids) <= max_model_len:
            raise InvalidRequestError(field, f"has {len(token_ids)} tokens, but {limit}")
        self._validate_token_ids(field, token_ids)
        return token_ids

    def _compile_grammar(
        self,
        sampling: SamplingConfig,
        content_expression: str | None,
        rendered: RenderedChat | None,
    ) -> str:
        """Return the serialized grammar, or an empty string if the output is unconstrained."""
        fields = [name for name in GRAMMAR_FIELDS if getattr(sampling, name)]
        format_rules = {"start": "answer"}
        user_rules = {"answer": content_expression} if content_expression else {}
        if rendered and (content_expression or requires_tool_grammar(rendered.chat)):
            functions = rendered.chat.callable_functions
            if fields and rendered.chat.must_call:
                raise InvalidRequestError(fields[0], "cannot be combined with this tool_choice")
            if sampling.ignore_eos:
                raise InvalidRequestError("ignore_eos", "cannot be combined with enforced tools")
            fields += ["tools"] if functions else []
            format_rules = self.chat_format.build_grammar_rules(rendered)
            for index, function in enumerate(functions):
                user_rules[f"arguments_{index}"] = grammar.build_arguments_expression(function)
        if not user_rules:
            return ""
        return self._grammar_compiler.compile(format_rules, user_rules, " or ".join(fields))

    def _resolve_sampling(self, sampling: SamplingConfig, has_grammar: bool) -> SamplingConfig:
        """Apply the defaults, fold `embedding_bias` into `logit_bias`, and add EOS tokens."""
        fields = self._select_defaults(sampling, has_grammar)
        for name in sampling.model_fields_set - _CONVERTED_FIELDS:
            fields[name] = getattr(sampling, name)
        if sampling.embedding_bias:
            bias = {index: value for index, value in enumerate(sampling.embedding_bias) if value}
            for token_id, value in sampling.logit_bias.items():
                bias[token_id] = bias.get(token_id, 0.0) + value
            fields["logit_bias"] = bias
        num_sequences = max(sampling.num_return_sequences, sampling.widest_beam)
        if len(fields.get("logit_bias", ())) * num_sequences > MAX_BIAS_ENTRIES:
            raise InvalidRequestError(
                "embedding_bias" if sampling.embedding_bias else "logit_bias",
                f"biased tokens times choices or beams exceed the limit of {MAX_BIAS_ENTRIES}",
            )
        stop_token_ids = set(fields.get("stop_token_ids", ()))
        if not sampling.ignore_eos:
            eos_token_ids = (*self.eos_token_ids, *self.chat_format.stop_token_ids)
            vocab_size = self.vocabulary.size
            stop_token_ids.update(token_id for token_id in eos_token_ids if token_id < vocab_size)
        return SamplingConfig.parse(fields | {"stop_token_ids": sorted(stop_token_ids)})

    def _select_defaults(self, sampling: SamplingConfig, has_grammar: bool) -> dict[str, Any]:
        """Return the default options, except those that conflict with `sampling` or a grammar."""
        excluded: set[str] = {"no_repeat_ngram_size"} if has_grammar else set()
        implies_random_sampling = sampling.num_return_sequences > 1 or any(
            getattr(sampling, name) != SamplingConfig.model_fields[name].default
            for name in _SAMPLER_FIELDS
        )
        if sampling.searches_beams:
            excluded.update(_SAMPLER_FIELDS)
        elif implies_random_sampling and self._defaults.get("temperature") == 0:
            excluded.add("temperature")
        return {name: value for name, value in self._defaults.items() if name not in excluded}

    def _validate_against_vocabulary(self, sampling: SamplingConfig) -> None:
        vocab_size = self.vocabulary.size
        self._validate_token_ids("stop_token_ids", list(sampling.stop_token_ids))
        self._validate_token_ids("logit_bias", list(sampling.logit_bias))
        self._validate_token_ids("top_p_reset_ids", [sampling.top_p_reset_ids or 0])
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(sampling, name) or 0) > vocab_size:
                raise InvalidRequestError(name, f"exceeds the vocabulary of {vocab_size} tokens")
        if len(sampling.embedding_bias) not in (0, vocab_size):
            problem = f"must have one value for each of the {vocab_size} tokens in the vocabulary"
            raise InvalidRequestError("embedding_bias", problem)

    def _validate_token_ids(self, field: str, token_ids: list[int]) -> None:
        vocab_size = self.vocabulary.size
        for token_id in (min(token_ids, default=0), max(token_ids, default=0)):
            if not 0 <= token_id < vocab_size:
                problem = f"token id {token_id} is outside the vocabulary (0 to {vocab_size - 1})"
                raise InvalidRequestError(field, problem)


def requires_tool_grammar(chat: Chat) -> bool:
    """Return whether the tool options of `chat` can be enforced only by constrained decoding."""
    functions = chat.callable_functions
    is_strict = any(function.strict for function in functions)
    return bool(functions) and (is_strict or chat.must_call or not chat.parallel_tool_calls)


def _validate_burst_size(sampling: SamplingConfig, num_prompt_tokens: int, max_tokens: int) -> None:
    """Bound prompt logprobs and beams: each arrives in one message, which blocks other streams."""
    limit = f"exceed the limit of {MAX_BURST_ENTRIES}"
    if num_prompt_tokens * (sampling.prompt_logprobs or 0) > MAX_BURST_ENTRIES:
        raise InvalidRequestError("prompt_logprobs", f"prompt tokens times top logprobs {limit}")
    num_beam_tokens = sampling.searches_beams * sampling.num_return_sequences * max_tokens
    if num_beam_tokens * (sampling.logprobs or 1) > MAX_BURST_ENTRIES:
        raise InvalidRequestError(
            "max_tokens", f"returned beams times max_tokens ({max_tokens}) times logprobs {limit}"
        )


def _resolve_max_tokens(
    sampling: SamplingConfig, num_prompt_tokens: int, max_model_len: int, default: int | None
) -> int:
    remaining_tokens = max_model_len - num_prompt_tokens
    if sampling.max_tokens is not None:
        field, required_tokens = "max_tokens", sampling.max_tokens
    elif sampling.min_tokens:
        field, required_tokens = "min_tokens", sampling.min_tokens
    else:
        field, required_tokens = "prompt", 1
    if required_tokens > remaining_tokens:
        raise InvalidRequestError(
            field,
            f"{num_prompt_tokens} prompt tokens and {required_tokens} output tokens exceed the "
            f"model's context (max_model_len) of {max_model_len} tokens; request fewer tokens or "
            "shorten the prompt",
        )
    if sampling.max_tokens is not None:
        return sampling.max_tokens
    return max(required_tokens, min(remaining_tokens, default or remaining_tokens))
