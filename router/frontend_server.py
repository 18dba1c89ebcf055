"""The router's public HTTP and gRPC servers.

A request enters through `http.server`, which calls the parser of an HTTP protocol such as
`protocols.openai`, or through `protocols.grpc_server`. `frontend.pipeline` authenticates it,
`frontend.input_processor` validates and tokenizes it, and the dispatcher runs it on workers.
`frontend.output_processor` converts its tokens to deltas, which the protocol serializes.
"""

import asyncio
from pathlib import Path

import grpc
from tokenizers import Tokenizer

from ..core.settings.frontend import FrontendSettings
from ..models.config import ModelConfig
from .frontend.authenticator import Authenticator
from .frontend.backend import GenerationBackend
from .frontend.input_processor import InputProcessor
from .frontend.pipeline import RequestPipeline
from .http.listener import create_ssl_context
from .http.server import HttpServer
from .protocols.grpc_server import create_grpc_server
from .protocols.openai.routes import create_openai_protocol

# Time for open requests to send their shutdown error to clients.
_SHUTDOWN_GRACE_S = 1.0


class Frontend:
    """Serves `backend` between `start` and `close`. `start` updates the two port attributes."""

    def __init__(
        self,
        settings: FrontendSettings,
        model_directory: Path,
        config: ModelConfig,
        tokenizer: Tokenizer,
        backend: GenerationBackend,
    ) -> None:
        self.http_port = settings.port
        self.grpc_port = settings.grpc_port
        self._settings = settings
        ssl_context = create_ssl_context(settings)
        authenticator = Authenticator(settings)
        input_processor = InputProcessor(settings, model_directory, tokenizer, config.vocab_size)
        self.has_chat_template = input_processor.chat_template is not None
        self._pipeline = RequestPipeline(settings, input_processor, backend, authenticator)
        protocols = [create_openai_protocol(self._pipeline)]
        self._http_server = HttpServer(
            settings, self._pipeline, protocols, ssl_context, _SHUTDOWN_GRACE_S
        )
        self._grpc_server: grpc.aio.Server | None = None

    async def start(self) -> None:
        try:
            self.http_port = await self._http_server.start()
            self._grpc_server, self.grpc_port = create_grpc_server(self._settings, self._pipeline)
            await self._grpc_server.start()
        except BaseException:
            await self.close()
            raise

    async def close(self) -> None:
        self._http_server.stop_accepting()
        self._pipeline.fail_open_requests()
        shutdowns = [self._http_server.close()]
        if self._grpc_server:
            shutdowns.append(self._grpc_server.stop(_SHUTDOWN_GRACE_S))
        await asyncio.gather(*shutdowns)
        await self._pipeline.close()
