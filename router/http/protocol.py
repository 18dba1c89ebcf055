"""The interface between the HTTP server and a protocol, such as the OpenAI API.

A protocol supplies routes, a request parser and a response writer for each generation route, and
an error format. The server handles authentication, body limits, timeouts and metrics.
"""

import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ...core.chat import Prompt
from ...core.errors import InvalidRequestError, KvbatonError
from ...core.sampling import SamplingConfig
from ..frontend.output_processor import OutputProcessor
from .body_writer import HttpBodyWriter


@dataclass(frozen=True)
class ParsedRequest:
    """The result of a parser. A protocol subclasses it to add its response options.

    Attributes:
        default_max_tokens: The protocol's default for `max_tokens`; None fills the context.
        field_aliases: The client's name for each renamed field, for error messages.
    """

    prompts: Sequence[Prompt]
    sampling: SamplingConfig
    default_max_tokens: int | None
    field_aliases: Mapping[str, str]

    def validate_response_size(self, num_prompt_tokens: int) -> None:
        """Hook to reject the request after tokenization, before it is submitted."""


@dataclass(frozen=True)
class GenerationRoute[RequestT: ParsedRequest]:
    """A POST route that generates tokens.

    Attributes:
        parse_request: Parses the body, or raises InvalidRequestError. May run in a thread.
        write_response: Writes the whole response, given one output processor per prompt.
    """

    path: str
    parse_request: Callable[[bytes], RequestT]
    write_response: Callable[[RequestT, list[OutputProcessor], HttpBodyWriter], Awaitable[None]]


@dataclass(frozen=True)
class MetadataRoute:
    """An authenticated GET route. `build_response` maps the path variables to a JSON object."""

    path: str
    build_response: Callable[[Mapping[str, str]], dict[str, Any]]


class ErrorFormat(Protocol):
    def format_body(self, error: KvbatonError, status: int) -> str:
        """Return the JSON body of an error response."""

    def format_event(self, error: KvbatonError, status: int) -> str:
        """Return the server-sent event for an error that occurs after the headers were sent."""


@dataclass(frozen=True)
class HttpProtocol:
    generation_routes: Sequence[GenerationRoute[Any]]
    metadata_routes: Sequence[MetadataRoute]
    error_format: ErrorFormat


@contextlib.contextmanager
def map_error_fields(field_aliases: Mapping[str, str]) -> Iterator[None]:
    """Rename the field of an InvalidRequestError to the alias that the client sent."""
    try:
        yield
    except InvalidRequestError as error:
        field = field_aliases.get(error.field, error.field)
        raise InvalidRequestError(field, error.problem) from None
