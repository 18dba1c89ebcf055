"""Builds llguidance grammars in Lark syntax, and validates them before they reach a worker."""

import json
import re
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from ...core.chat import Function
from ...core.errors import InvalidRequestError
from ...core.sampling import MAX_GRAMMAR_CHARS, SamplingConfig
from ...core.user_json import parse_json_object
from . import grammar_sandbox

ANY_TEXT = "/(?s:.)+/"
_GRAMMAR_CACHE_SIZE = 32
# With flexible whitespace, a model can generate only whitespace until it reaches max_tokens.
_FIXED_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS_SCHEMA = {"type": "object", "additionalProperties": False}
# The source location and excerpt in llguidance's errors refer to the generated grammar, which the
# client never sees.
_ERROR_CONTEXT = re.compile(r"^at \d+\(\d+\): |\n *\d+ \|.*|\n<state>.*", re.DOTALL)


def format_literal(text: str) -> str:
    return json.dumps(text)


def format_token(token_id: int) -> str:
    return f"<[{token_id}]>"


def build_content_expression(sampling: SamplingConfig) -> str | None:
    """Return the Lark expression for the structured output option, or None if none is set."""
    if sampling.json_schema:
        return _build_json_expression(parse_json_object(sampling.json_schema, "json_schema"))
    if sampling.json_object:
        return _build_json_expression({"type": "object"})
    if sampling.regex:
        return f"/{regex_to_lark(sampling.regex, '')}/"
    return " | ".join(map(format_literal, sampling.choice)) or None


def build_arguments_expression(function: Function) -> str:
    schema = {"type": "object"} | (function.parameters or _NO_ARGUMENTS_SCHEMA)
    # Keywords that llguidance cannot enforce are an error only for a strict tool.
    expression = _build_json_expression(schema, lenient=not function.strict)
    if len(expression) > MAX_GRAMMAR_CHARS:
        raise InvalidRequestError(
            "tools",
            f"the schema of {function.name} exceeds the limit of {MAX_GRAMMAR_CHARS} characters",
        )
    return expression


class GrammarCompiler:
    """Thread-safe; llguidance releases the GIL while it compiles."""

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._sandbox = grammar_sandbox.GrammarSandbox()
        self._compile_cached = lru_cache(_GRAMMAR_CACHE_SIZE)(self._compile_lark)

    def compile(self, format_rules: dict[str, str], user_rules: dict[str, str], field: str) -> str:
        """Return the serialized grammar.

        Args:
            format_rules: Trusted rules, including `start`, that refer to `user_rules`.
            user_rules: Rules derived from the request. They are first compiled in the sandbox.
            field: The request field that an InvalidRequestError names.
        """
        user_lark = _format_lark({"start": " | ".join(user_rules)} | user_rules)
        return self._compile_cached(_format_lark(format_rules | user_rules), user_lark, field)

    def close(self) -> None:
        self._sandbox.close()

    def _compile_lark(self, lark: str, user_lark: str, field: str) -> str:
        if not self._sandbox.compiles_within_limits(user_lark):
            raise InvalidRequestError(
                field,
                f"is too complex: compilation exceeded {grammar_sandbox.MAX_CPU_S:g} s of CPU "
                f"time, {grammar_sandbox.MAX_MEMORY_BYTES >> 30} GiB of memory or the maximum "
                "reference depth; simplify it",
            )
        grammar = LLMatcher.grammar_from_lark(lark)
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()
        if matcher.is_error():
            reason = " ".join(_ERROR_CONTEXT.sub("", matcher.get_error()).split())
            raise InvalidRequestError(
                field, reason.replace("NoExtensionBias", "nothing matches it")
            )
        return grammar


def _format_lark(rules: dict[str, str]) -> str:
    return "\n".join(f"{name}: {expression}" for name, expression in rules.items())


def _build_json_expression(schema: dict[str, Any], *, lenient: bool = False) -> str:
    options = _FIXED_WHITESPACE | {"lenient": lenient}
    if isinstance(user_options := schema.get("x-guidance"), dict):
        options |= user_options
    return "%json " + json.dumps(schema | {"x-guidance": options}, ensure_ascii=False)
