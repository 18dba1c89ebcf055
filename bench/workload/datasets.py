"""Dataset readers: JSONL prompts, ShareGPT conversations and Mooncake traces."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, ValidationError

from ...core.errors import SettingsError
from ...core.sampling import TokenId
from .lengths import MAX_TOKENS
from .requests import BenchmarkRequest, Conversation
from .settings import MAX_TURNS

CHARS_PER_TOKEN = 4
_MAX_FILE_BYTES = 2 << 30
_MOONCAKE_BLOCK_TOKENS = 512
_ENTRY_SEPARATOR = re.compile(r"[\s,\ufeff\x1a]*")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ROLE_ALIASES = (
    dict.fromkeys(("user", "human", "tool"), "user")
    | dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant")
    | dict.fromkeys(("system", "developer"), "system")
)

_TokenCount = Annotated[int, Field(ge=0, le=MAX_TOKENS)]


def _make_aliased_field(*aliases: str) -> Any:
    return Field(default=None, validation_alias=AliasChoices(*aliases))


class _DatasetTextPart(BaseModel):
    text: str


class _DatasetMessage(BaseModel):
    raw_role: str = Field(validation_alias=AliasChoices("role", "from"))
    content: str | Annotated[list[_DatasetTextPart], Field(fail_fast=True)] | None = Field(
        validation_alias=AliasChoices("content", "value")
    )

    @property
    def role(self) -> str:
        if role := _ROLE_ALIASES.get(self.raw_role.strip().lower()):
            return role
        raise ValueError(
            f"unknown role {self.raw_role[:40]!r}; expected one of {', '.join(_ROLE_ALIASES)}"
        )

    @property
    def text(self) -> str:
        if isinstance(self.content, list):
            return _replace_surrogates("\n".join(part.text for part in self.content))
        return _replace_surrogates(self.content or "")


class _DatasetEntry(BaseModel):
    prompt: str | Annotated[list[TokenId], Field(fail_fast=True)] | None = _make_aliased_field(
        "prompt", "text", "prompt_token_ids"
    )
    messages: Annotated[list[_DatasetMessage], Field(fail_fast=True)] | None = _make_aliased_field(
        "messages", "conversations", "conversation"
    )
    input_length: _TokenCount | None = None
    hash_ids: list[int | str] = Field(default=[], fail_fast=True)
    output_length: _TokenCount | None = _make_aliased_field(
        "output_length", "max_tokens", "max_completion_tokens", "output_tokens", "output_len"
    )


class _TraceEntry(_DatasetEntry):
    timestamp: float | None = Field(default=None, allow_inf_nan=False)


def read_dataset(path: Path) -> list[Conversation]:
    """Return the conversations in `path` by timestamp, except those without a user message."""
    segment_ids: dict[object, int] = {}
    conversations = []
    for location, value in _iter_entries(_read_text(path), path):
        try:
            conversations.append(_parse_entry(value, segment_ids))
        except ValidationError as error:
            detail = error.errors(include_input=False, include_url=False)[0]
            field = ".".join(map(str, detail["loc"][:3])) or "the entry"
            raise SettingsError(f"{path}, {location}: {field}: {detail['msg']}") from None
        except ValueError as error:
            raise SettingsError(f"{path}, {location}: {error}") from None
    conversations = [conversation for conversation in conversations if conversation.requests]
    if not conversations:
        raise SettingsError(f"{path} contains no prompt")
    if len({conversation.timestamp_s is None for conversation in conversations}) > 1:
        raise SettingsError(f"{path}: either all entries or none must have a timestamp")
    return sorted(conversations, key=lambda conversation: conversation.timestamp_s or 0)


def _read_text(path: Path) -> str:
    try:
        with path.expanduser().open("rb") as file:
            data = file.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise SettingsError(f"{path} exceeds {_MAX_FILE_BYTES >> 30} GiB; use a subset of it")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SettingsError(
            f"{path} is not UTF-8 text; decompress it, or save it as UTF-8"
        ) from None


def _iter_entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """Yield (location, entry) for concatenated JSON values. A top-level list is flattened."""
    decoder = json.JSONDecoder(strict=False)
    start, end, line_number = 0, 0, 1
    while (separator := _ENTRY_SEPARATOR.match(text, end)) and separator.end() < len(text):
        line_number += text.count("\n", start, separator.end())
        start = separator.end()
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise SettingsError(
                f'{path} is not JSON or JSONL ({error}); expected lines like {{"prompt": "Hello"}}'
            ) from None
        if isinstance(value, list):
            yield from ((f"entry {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line_number}", value


def _parse_entry(value: Any, segment_ids: dict[object, int]) -> Conversation:
    if isinstance(value, str):
        value = {"prompt": value}
    if not isinstance(value, dict):
        raise ValueError("an entry must be a JSON object or a string")
    if isinstance(value.get("body"), dict):  # A line of an OpenAI batch file.
        value = value["body"]
    entry = _DatasetEntry.model_validate(value)
    if entry.messages is not None:
        return Conversation(_split_into_turns(entry.messages, entry.output_length or 0))
    if prompt := entry.prompt:
        prompt = _replace_surrogates(prompt) if isinstance(prompt, str) else prompt
        return Conversation([BenchmarkRequest(entry.output_length or 0, prompt)])
    if entry.input_length:
        trace_entry = _TraceEntry.model_validate(value)
        return _convert_trace_entry(trace_entry, entry.input_length, segment_ids)
    raise ValueError(
        "the entry requires a non-empty prompt, messages, conversations or input_length; "
        f"its keys are {[key[:40] for key in list(value)[:8]]}"
    )


def _convert_trace_entry(
    entry: _TraceEntry, input_length: int, segment_ids: dict[object, int]
) -> Conversation:
    """Map each block to a prompt segment. `segment_ids` accumulates the id of every hash id."""
    block_starts = range(0, input_length, _MOONCAKE_BLOCK_TOKENS)
    if len(entry.hash_ids) > len(block_starts):
        raise ValueError(
            f"{len(entry.hash_ids)} hash_ids are too many for input_length={input_length}; "
            f"each must cover {_MOONCAKE_BLOCK_TOKENS} tokens"
        )
    # A block without a hash id gets a unique key, so that no other prompt shares it.
    unique_keys = [object() for _ in block_starts[len(entry.hash_ids) :]]
    segments = [
        (
            segment_ids.setdefault(key, len(segment_ids)),
            min(_MOONCAKE_BLOCK_TOKENS, input_length - start),
        )
        for key, start in zip([*map(str, entry.hash_ids), *unique_keys], block_starts, strict=True)
    ]
    max_tokens = 0 if entry.output_length is None else max(1, entry.output_length)
    timestamp_s = None if entry.timestamp is None else entry.timestamp / 1000
    return Conversation([BenchmarkRequest(max_tokens, segments=segments)], timestamp_s)


def _split_into_turns(messages: list[_DatasetMessage], max_tokens: int) -> list[BenchmarkRequest]:
    """Return a request for each assistant reply, and one for a trailing user message.

    If `max_tokens` is 0, a request's output length is estimated from the recorded reply.
    """
    if len(messages) > 2 * MAX_TURNS:
        raise ValueError(
            f"the conversation has {len(messages)} messages; the maximum is {2 * MAX_TURNS}"
        )
    history: list[dict[str, str]] = []
    requests = []
    for message in messages:
        role, text = message.role, message.text
        previous_role = history[-1]["role"] if history else None
        if not text or (role == "assistant" and previous_role in (None, "system")):
            continue
        if role == "assistant" and previous_role == "user":
            estimated_tokens = min(len(text) // CHARS_PER_TOKEN + 1, MAX_TOKENS)
            requests.append(BenchmarkRequest(max_tokens or estimated_tokens, history.copy()))
        if role == previous_role:  # Chat templates require alternating roles.
            text = f"{history.pop()['content']}\n{text}"
        history.append({"role": role, "content": text})
    if history and history[-1]["role"] == "user":
        requests.append(BenchmarkRequest(max_tokens, history))
    return requests


def _replace_surrogates(text: str) -> str:
    """Scraped text is often truncated inside a surrogate pair, which UTF-8 cannot encode."""
    return _SURROGATE.sub("\ufffd", text)
