"""The receiver reads each payload from the sender's buffers with NIXL, over RDMA if available."""

import asyncio
import ipaddress
import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from torch import Tensor

from ...core.errors import TransferError
from ...core.settings.transfer import TransferSettings
from ...proto.v1.transfer_pb2 import NixlMemory, Offer
from .base import (
    HOST_BUFFER_BYTES,
    NUM_HOST_BUFFERS,
    TransportContext,
    TransportReceiver,
    TransportSender,
)

# NIXL's progress thread would spin on a core permanently. It is disabled, and the agent is polled
# instead, at the short interval only while payloads are in flight.
BUSY_POLL_INTERVAL_S = 0.0001
IDLE_POLL_INTERVAL_S = 0.02
BUSY_PERIOD_S = 0.25


class _NixlAgent:
    """A NIXL agent and its registered buffers. After setup, only `executor` may call `api`."""

    def __init__(self, context: TransportContext, num_buffers: int, buffer_bytes: int) -> None:
        context.require_plaintext("nixl")
        ucx_options = _get_ucx_options(context.settings)
        try:
            import nixl
        except ImportError:
            raise TransferError("NIXL is not installed; pip install 'kvbaton[nixl]'") from None
        logging.getLogger("nixl").setLevel(logging.WARNING)
        self.buffers = context.allocate_host_buffers(num_buffers, buffer_bytes)
        with _convert_nixl_errors():
            config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
            self.api: Any = nixl.nixl_agent(secrets.token_hex(8), config)
            self.api.create_backend("UCX", {"engine_config": ucx_options})
            self.api.register_memory(self.buffers)
        self.close_event = threading.Event()
        self.executor = ThreadPoolExecutor(1, "kv-nixl")
        context.cleanup.callback(self._close)

    def _close(self) -> None:
        self.close_event.set()
        self.executor.shutdown()
        del self.api  # Its destructor closes the endpoints, which must precede freeing the buffers.


class NixlSender(TransportSender):
    def __init__(self, context: TransportContext) -> None:
        super().__init__(context)
        self._agent = _NixlAgent(context, NUM_HOST_BUFFERS, HOST_BUFFER_BYTES)
        self.buffers = self._agent.buffers
        metadata = self._agent.api.get_agent_metadata()
        self.offer.nixl_memory.CopyFrom(
            NixlMemory(agent_metadata=metadata, address=self.buffers.data_ptr())
        )
        self._busy_deadline = 0.0
        self._send_event = threading.Event()
        self._agent.executor.submit(self._run_progress_loop)

    async def send_payload(self, buffer_index: int, num_bytes: int) -> None:
        self._busy_deadline = time.monotonic() + BUSY_PERIOD_S
        self._send_event.set()

    def _run_progress_loop(self) -> None:
        while not self._agent.close_event.is_set():
            self._agent.api.get_new_notifs()  # Progresses UCX, which serves the remote reads.
            is_busy = time.monotonic() < self._busy_deadline
            self._send_event.wait(BUSY_POLL_INTERVAL_S if is_busy else IDLE_POLL_INTERVAL_S)
            self._send_event.clear()


class NixlReceiver(TransportReceiver):
    def __init__(self, context: TransportContext, offer: Offer) -> None:
        super().__init__(context, offer)
        self._agent = _NixlAgent(context, offer.num_slots, offer.slot_bytes)
        self.buffers = self._agent.buffers
        self._remote_base_address = offer.nixl_memory.address
        with _convert_nixl_errors():
            self._remote_agent = self._agent.api.add_remote_agent(offer.nixl_memory.agent_metadata)

    async def wait_for_payload(self, buffer_index: int, num_bytes: int) -> Tensor:
        payload = await super().wait_for_payload(buffer_index, num_bytes)
        remote_address = self._remote_base_address + buffer_index * self.buffers.shape[1]
        await asyncio.get_running_loop().run_in_executor(
            self._agent.executor, self._read_remote_memory, remote_address, payload
        )
        return payload

    def _read_remote_memory(self, remote_address: int, payload: Tensor) -> None:
        api = self._agent.api
        deadline = time.monotonic() + self.context.settings.peer_timeout_s
        with _convert_nixl_errors():
            remote = api.get_xfer_descs([(remote_address, payload.nbytes, 0)], "DRAM")
            local = api.get_xfer_descs(payload)
            handle = api.initialize_xfer("READ", local, remote, self._remote_agent)
            state = api.transfer(handle)
            while state == "PROC" and time.monotonic() < deadline:
                if self._agent.close_event.wait(BUSY_POLL_INTERVAL_S):
                    break
                state = api.check_xfer_state(handle)
            handle.release()
        if state != "DONE":
            raise TransferError(f"a NIXL read failed or timed out in state {state}")


def _has_rdma() -> bool:
    return any(Path("/sys/class/infiniband").glob("*"))


def _get_ucx_options(settings: TransferSettings) -> str:
    """UCX's TCP listener cannot check the cluster token, so only `transport=nixl` enables it."""
    if _has_rdma():
        return "TLS=^tcp"
    if settings.transport != "nixl":
        raise TransferError("there is no RDMA device")
    hosts = {str(address_info[4][0]) for address_info in socket.getaddrinfo(settings.host, 0)}
    if any(ipaddress.ip_address(host).is_unspecified for host in hosts):
        return "NET_DEVICES=all"
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address in hosts for address in addresses):
            return f"NET_DEVICES={interface}"
    raise TransferError(f"no network interface has the address {settings.host}")


@contextmanager
def _convert_nixl_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's exceptions have no narrower common base class.
        raise TransferError(f"NIXL failed: {error}") from None
