"""The protocol-independent steps of a request: authenticate, preprocess, submit and record."""

import asyncio
import contextlib
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from ...core import errors
from ...core.chat import Chat, Prompt
from ...core.handshake import PACKAGE_VERSION
from ...core.reply import ModelInfo
from ...core.sampling import GRAMMAR_FIELDS, SamplingConfig
from ...core.settings.frontend import FrontendSettings
from .authenticator import Authenticator
from .backend import GenerationBackend
from .input_processor import InputProcessor, ProcessedInput, requires_tool_grammar
from .metrics import RouterMetrics
from .output_processor import OutputProcessor
from .preprocessing_executor import (
    GRAMMAR_COMPILE_S,
    PARSE_S_PER_BYTE,
    TOKENIZE_S_PER_CALL,
    TOKENIZE_S_PER_CHAR,
    PreprocessingExecutor,
)

if TYPE_CHECKING:
    from .tracing import RequestTracer

# Protocols truncate error messages to this length, since they may quote the request.
MAX_ERROR_CHARS = 1000

_OUTCOME_BY_ERROR: dict[type[errors.KvbatonError], str] = {
    errors.InvalidRequestError: "invalid",
    errors.AuthenticationError: "unauthenticated",
    errors.OverloadedError: "overloaded",
    errors.UnavailableError: "unavailable",
}

logger = logging.getLogger(__name__)


class RequestContext:
    """The state of one client request, which has one output processor per prompt."""

    def __init__(self) -> None:
        self.arrival_time = monotonic()
        self.key_digest = b""
        self.request_bytes = 0
        self.output_processors: list[OutputProcessor] = []


class RequestPipeline:
    """A server calls the parse, process and submit methods in order, inside `open_request`."""

    def __init__(
        self,
        settings: FrontendSettings,
        input_processor: InputProcessor,
        backend: GenerationBackend,
        authenticator: Authenticator,
    ) -> None:
        self.model_name = settings.served_model_name or settings.model
        self.backend = backend
        self.authenticator = authenticator
        self.vocabulary = input_processor.vocabulary
        self.metrics = RouterMetrics(backend)
        self.executor = PreprocessingExecutor()
        self._input_processor = input_processor
        self._open_requests: set[RequestContext] = set()
        self._tracer = _create_tracer(settings.otlp_endpoint, self.model_name)

    def get_model_info(self) -> ModelInfo:
        return ModelInfo(
            model=self.model_name,
            max_model_len=self.backend.max_model_len,
            vocab_size=self.vocabulary.size,
            eos_token_ids=self._input_processor.eos_token_ids,
            has_chat_template=self._input_processor.chat_template is not None,
            supports_tools=self._input_processor.chat_format.supports_tools,
            build=PACKAGE_VERSION,
        )

    @contextlib.contextmanager
    def open_request(self, protocol: str, headers: Mapping[str, str]) -> Iterator[RequestContext]:
        """Authenticate and admit a request. On exit, cancel its streams and record its outcome.

        An unexpected exception in the block is logged and replaced by a GenerationError.

        Args:
            protocol: The metric label value, "http" or "grpc".
            headers: HTTP headers or gRPC metadata, with the API key and the trace context.
        """
        context, outcome = RequestContext(), "cancelled"
        self._open_requests.add(context)
        self.metrics.num_open_requests += 1
        try:
            context.key_digest = self.authenticator.authenticate(headers)
            self.executor.check_capacity()
            yield context
            outcome = "ok"
        except errors.KvbatonError as error:
            outcome = _classify_error(error)
            raise
        except (ConnectionError, TimeoutError):  # The client disconnected or timed out.
            raise
        except Exception as error:
            outcome = "failed"
            # Omit the exception's message, which may contain the prompt.
            stack = "".join(traceback.format_tb(error.__traceback__))
            logger.error("a request failed with %s\n%s", type(error).__name__, stack)
            raise errors.GenerationError("internal error; see the router's log") from None
        finally:
            self._finish_request(context, protocol, outcome, headers)

    async def parse_request[T](
        self, context: RequestContext, data: bytes, parse: Callable[[bytes], T]
    ) -> T:
        """Return `parse(data)`, computed in a thread if `data` is large."""
        context.request_bytes = len(data)
        return await self.executor.run(len(data) * PARSE_S_PER_BYTE, partial(parse, data))

    async def process_inputs(
        self,
        context: RequestContext,
        prompts: Sequence[Prompt],
        sampling: SamplingConfig,
        default_max_tokens: int | None = None,
    ) -> list[ProcessedInput]:
        """Derive the API key's cache salt, and run `InputProcessor.process_prompts`."""
        if (max_model_len := self.backend.max_model_len) is None:
            raise errors.UnavailableError("no worker has joined yet; retry when /health is OK")
        if salt := self.authenticator.derive_cache_salt(context.key_digest, sampling.cache_salt):
            sampling = sampling.model_copy(update={"cache_salt": salt})
        process_prompts = self._input_processor.process_prompts
        return await self.executor.run(
            _estimate_processing_cost_s(prompts, sampling, context.request_bytes),
            partial(process_prompts, prompts, sampling, max_model_len, default_max_tokens),
        )

    async def submit_inputs(
        self, context: RequestContext, inputs: list[ProcessedInput]
    ) -> list[OutputProcessor]:
        for index, processed_input in enumerate(inputs):
            if index:
                await asyncio.sleep(0)  # Yield, so that a large batch does not stall other streams.
            stream = self.backend.submit(processed_input.request)
            context.output_processors.append(
                OutputProcessor(
                    processed_input, stream, self.vocabulary, self.metrics, context.arrival_time
                )
            )
        return context.output_processors

    def fail_open_requests(self) -> None:
        for context in self._open_requests:
            for processor in context.output_processors:
                processor.stream.fail(errors.UnavailableError("the router is shutting down"))

    async def close(self) -> None:
        await asyncio.to_thread(self.executor.close)
        self._input_processor.close()
        if self._tracer:
            await asyncio.to_thread(self._tracer.close)

    def _finish_request(
        self, context: RequestContext, protocol: str, outcome: str, headers: Mapping[str, str]
    ) -> None:
        self._open_requests.remove(context)
        self.metrics.num_open_requests -= 1
        self.metrics.request_counts[protocol, outcome] += 1
        processors = context.output_processors
        for processor in processors:
            processor.stream.close()
            self.metrics.record_generation(processor.usage, processor.stage_times)
        if self._tracer and outcome != "unauthenticated":
            self._tracer.record_request(headers, context.arrival_time, outcome, processors)


def _create_tracer(endpoint: str | None, model_name: str) -> "RequestTracer | None":
    if endpoint is None:
        return None
    try:
        from .tracing import RequestTracer
    except ImportError:
        raise errors.SettingsError("otlp_endpoint requires `pip install 'kvbaton[otel]'`") from None
    return RequestTracer(endpoint, model_name)


def _classify_error(error: errors.KvbatonError) -> str:
    for error_class, outcome in _OUTCOME_BY_ERROR.items():
        if isinstance(error, error_class):
            return outcome
    return "failed"


def _estimate_processing_cost_s(
    prompts: Sequence[Prompt], sampling: SamplingConfig, request_bytes: int
) -> float:
    has_text = sampling.bad_words or not all(isinstance(prompt, list) for prompt in prompts)
    cost_s = request_bytes * (TOKENIZE_S_PER_CHAR if has_text else PARSE_S_PER_BYTE)
    has_tool_grammar = any(
        isinstance(prompt, Chat) and requires_tool_grammar(prompt) for prompt in prompts
    )
    if has_tool_grammar or any(getattr(sampling, name) for name in GRAMMAR_FIELDS):
        cost_s += GRAMMAR_COMPILE_S
    return cost_s + (len(prompts) + len(sampling.bad_words)) * TOKENIZE_S_PER_CALL
