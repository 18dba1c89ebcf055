"""The router server: a dispatcher behind the frontend and the control port."""

import asyncio
from contextlib import AsyncExitStack
from typing import Self

from ..core.handshake import PeerInfo
from ..core.network import get_advertised_host, join_host_port
from ..core.settings.roles import RouterSettings
from ..models.config_loader import load_config
from ..models.hub import resolve_model
from ..models.tokenizer import compute_tokenizer_fingerprint, load_tokenizer
from ..proto.rpc import open_server
from ..proto.v1.control_pb2 import StatusResponse
from .control.control_servicer import ControlServicer
from .control.secondary_router_client import SecondaryRouterClient
from .control.weights_coordinator import WeightsCoordinator
from .control.weights_servicer import WeightsServicer
from .dispatch.dispatcher import Dispatcher
from .dispatch.worker_registry import WorkerRegistry
from .frontend_server import Frontend

_TICK_INTERVAL_S = 0.25


class Router:
    """Serves for the duration of an `async with` block.

    Args:
        settings: A port of 0 is replaced by a free one; see `http_port`, `grpc_port` and
            `control_port` after entering.
        token: The cluster token, which authenticates calls to and from the control port.
        primary_address: If set, this is a secondary router. It shares the workers of the primary
            router at this control address, and rejects commands that change the cluster.
    """

    def __init__(
        self, settings: RouterSettings, token: str, primary_address: str | None = None
    ) -> None:
        self._settings = settings
        self._token = token
        self._primary_address = primary_address

    async def __aenter__(self) -> Self:
        await asyncio.to_thread(self._build_components)
        async with AsyncExitStack() as stack:
            await self._start_control_server(stack)
            await self._frontend.start()
            stack.push_async_callback(self._frontend.close)
            if self._primary_address:
                registration = await self._register_with_primary(self._primary_address)
                stack.callback(registration.cancel)
            self._exit_stack = stack.pop_all()
        self.http_port, self.grpc_port = self._frontend.http_port, self._frontend.grpc_port
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._exit_stack.aclose()

    @property
    def is_healthy(self) -> bool:
        return self.dispatcher.is_healthy

    @property
    def has_chat_template(self) -> bool:
        return self._frontend.has_chat_template

    def get_status(self) -> StatusResponse:
        return self.dispatcher.get_status()

    def _build_components(self) -> None:
        settings = self._settings
        model_directory = resolve_model(settings.model, weights=False)
        config, tokenizer = load_config(model_directory), load_tokenizer(model_directory)
        fingerprint = compute_tokenizer_fingerprint(tokenizer)
        registry = WorkerRegistry(PeerInfo(config.get_handshake_fields(), fingerprint))
        self.dispatcher = Dispatcher(settings, registry)
        self._frontend = Frontend(settings, model_directory, config, tokenizer, self.dispatcher)

    async def _start_control_server(self, stack: AsyncExitStack) -> None:
        settings, primary_address = self._settings, self._primary_address
        server, self.control_port = open_server(settings, settings.control_port, self._token)
        coordinator = WeightsCoordinator(settings, self._token, self.dispatcher.registry)
        server.add_generic_rpc_handlers(
            [
                ControlServicer(settings, self.dispatcher, primary_address).build_rpc_handler(),
                WeightsServicer(settings, coordinator, primary_address).build_rpc_handler(),
            ]
        )
        await server.start()
        stack.push_async_callback(server.stop, None)
        stack.push_async_callback(coordinator.close)
        stack.callback(asyncio.create_task(self._run_tick_loop(coordinator)).cancel)

    async def _register_with_primary(self, primary_address: str) -> asyncio.Task[None]:
        control_address = join_host_port(get_advertised_host(self._settings), self.control_port)
        client = SecondaryRouterClient(
            self._settings, self._token, self.dispatcher.registry, primary_address, control_address
        )
        return await client.start()

    async def _run_tick_loop(self, coordinator: WeightsCoordinator) -> None:
        while True:
            await asyncio.sleep(_TICK_INTERVAL_S)
            self.dispatcher.tick()
            if not self._primary_address:
                coordinator.tick()
