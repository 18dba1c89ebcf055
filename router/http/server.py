"""Serves the routes of each HTTP protocol, /health and /metrics."""

import asyncio
import logging
import ssl
from collections.abc import Sequence
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from ...core.errors import InvalidRequestError, KvbatonError, UnavailableError
from ...core.settings.frontend import FrontendSettings
from ..frontend.pipeline import RequestContext, RequestPipeline
from .body_writer import HttpBodyWriter
from .errors import BodyTooLargeError, build_error_headers, get_error_status
from .listener import TcpListener
from .protocol import (
    ErrorFormat,
    GenerationRoute,
    HttpProtocol,
    MetadataRoute,
    ParsedRequest,
    map_error_fields,
)


class HttpServer:
    """An aiohttp server in front of `pipeline`.

    Args:
        protocols: The first also formats the errors of /health, /metrics and unknown routes.
        shutdown_timeout_s: How long `close` waits for running handlers.
    """

    def __init__(
        self,
        settings: FrontendSettings,
        pipeline: RequestPipeline,
        protocols: Sequence[HttpProtocol],
        ssl_context: ssl.SSLContext | None,
        shutdown_timeout_s: float,
    ) -> None:
        self._settings = settings
        self._pipeline = pipeline
        self._ssl_context = ssl_context
        self._default_error_format = protocols[0].error_format
        self._listener: TcpListener | None = None
        routes = [route for protocol in protocols for route in self._build_routes(protocol)]
        routes += [
            web.get("/health", self._handle_health),
            web.get("/metrics", self._handle_metrics),
        ]
        self._route_summary = ", ".join(
            f"{route.method} {route.path}" for route in routes if "{" not in route.path
        )
        app = web.Application(
            client_max_size=settings.max_request_mb << 20, middlewares=[self._convert_errors]
        )
        app.add_routes(routes)
        self._runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            # aiohttp logs the bytes of a malformed request, which may contain a key or a prompt.
            logger=logging.Logger("kvbaton.http", logging.CRITICAL),
            keepalive_timeout=settings.client_timeout_s,
            shutdown_timeout=shutdown_timeout_s,
        )

    async def start(self) -> int:
        """Start listening, and return the bound port."""
        await self._runner.setup()
        assert self._runner.server is not None
        self._listener = TcpListener(
            self._settings.host, self._settings.port, self._runner.server, self._ssl_context
        )
        return self._listener.port

    def stop_accepting(self) -> None:
        if self._listener:
            self._listener.close()
            self._listener = None

    async def close(self) -> None:
        """Close the open connections. Call `stop_accepting` first."""
        if self._runner.server:
            await self._runner.cleanup()

    def _build_routes(self, protocol: HttpProtocol) -> list[web.RouteDef]:
        error_format = protocol.error_format
        return [
            web.post(route.path, partial(self._handle_generation, route, error_format))
            for route in protocol.generation_routes
        ] + [
            web.get(route.path, partial(self._handle_metadata, route, error_format))
            for route in protocol.metadata_routes
        ]

    @web.middleware
    async def _convert_errors(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Format the errors of routes that belong to no protocol."""
        try:
            return await handler(request)
        except KvbatonError as error:
            return _build_error_response(self._default_error_format, error)
        except web.HTTPClientError as error:
            routing_error = KvbatonError(f"{error.reason}; the routes are {self._route_summary}")
            return _build_error_response(self._default_error_format, routing_error, error.status)

    async def _handle_health(self, _request: web.Request) -> web.Response:
        if not self._pipeline.backend.is_healthy:
            raise UnavailableError("no generation worker is ready")
        return web.json_response({"status": "ok"})

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        self._pipeline.authenticator.authenticate(request.headers)
        body = self._pipeline.metrics.render_exposition()
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    async def _handle_metadata(
        self, route: MetadataRoute, error_format: ErrorFormat, request: web.Request
    ) -> web.Response:
        try:
            self._pipeline.authenticator.authenticate(request.headers)
            return web.json_response(route.build_response(request.match_info))
        except KvbatonError as error:
            return _build_error_response(error_format, error)

    async def _handle_generation(
        self, route: GenerationRoute[Any], error_format: ErrorFormat, request: web.Request
    ) -> web.StreamResponse:
        body_writer = HttpBodyWriter(request, self._settings.client_timeout_s)
        try:
            try:
                with self._pipeline.open_request("http", request.headers) as context:
                    await self._generate_response(route, context, request, body_writer)
            except KvbatonError as error:
                if not body_writer.headers_sent:
                    return _build_error_response(error_format, error)
                await body_writer.write(error_format.format_event(error, get_error_status(error)))
        except (ConnectionError, TimeoutError):
            body_writer.abort_connection()
        return body_writer.response

    async def _generate_response[RequestT: ParsedRequest](
        self,
        route: GenerationRoute[RequestT],
        context: RequestContext,
        request: web.Request,
        body_writer: HttpBodyWriter,
    ) -> None:
        pipeline = self._pipeline
        body = await self._read_body(request)
        parsed = await pipeline.parse_request(context, body, route.parse_request)
        with map_error_fields(parsed.field_aliases):
            inputs = await pipeline.process_inputs(
                context, parsed.prompts, parsed.sampling, parsed.default_max_tokens
            )
            parsed.validate_response_size(sum(len(item.request.prompt) for item in inputs))
            output_processors = await pipeline.submit_inputs(context, inputs)
        await route.write_response(parsed, output_processors, body_writer)

    async def _read_body(self, request: web.Request) -> bytes:
        if (request.content_length or 0) > request.client_max_size:
            raise BodyTooLargeError(self._settings.max_request_mb)
        try:
            async with asyncio.timeout(self._settings.client_timeout_s):
                return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise BodyTooLargeError(self._settings.max_request_mb) from None
        except web.RequestPayloadError:
            problem = "does not match its Transfer-Encoding or Content-Encoding"
            raise InvalidRequestError("body", problem) from None


def _build_error_response(
    error_format: ErrorFormat, error: KvbatonError, status: int | None = None
) -> web.Response:
    status = status or get_error_status(error)
    text = error_format.format_body(error, status)
    response = web.Response(status=status, text=text, content_type="application/json")
    response.headers.update(build_error_headers(error))
    return response
