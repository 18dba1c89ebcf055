"""Connection setup: the handshake, then transport negotiation.

The sender offers its transports in order of preference. The first one that the receiver accepts,
and that delivers a probe payload intact, is used for the rest of the connection.
"""

import secrets
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from functools import partial

import torch

from ..core.errors import IncompatiblePeerError, TransferError
from ..proto.codec import encode_peer_info, parse_message, require_fields
from ..proto.compatibility import validate_worker_peer
from ..proto.v1.transfer_pb2 import Answer, CarryRequest, CarryResponse, Greeting, Offer, Probe
from .context import TransceiverContext
from .stream import MessageStream
from .transports import TRANSPORTS
from .transports.base import TransportContext, TransportReceiver, TransportSender

PROBE_BYTES = 32
MAX_BUFFERS = 64
MAX_STAGING_BYTES = 1 << 30


async def initiate_handshake(
    context: TransceiverContext, stream: MessageStream, peer_instance_id: str
) -> None:
    """Run the sender's side. Raises unless the receiver is compatible and `peer_instance_id`."""
    # The receiver writes first: gRPC loses an error status that races with a client write.
    hello = parse_message(CarryResponse, await stream.read()).hello
    local_info = context.get_peer_info()
    greeting = Greeting(hello=encode_peer_info(local_info), destination_id=peer_instance_id)
    await _send_request(stream, CarryRequest(greeting=greeting))
    remote_info = validate_worker_peer(
        local_info, hello, local_name="the sender", remote_name="the receiver"
    )
    _validate_instance_id(remote_info.instance_id, peer_instance_id)


async def accept_handshake(context: TransceiverContext, stream: MessageStream) -> str:
    """Run the receiver's side, and return the sender's instance id."""
    local_info = context.get_peer_info()
    await stream.write(CarryResponse(hello=encode_peer_info(local_info)).SerializeToString())
    greeting = (await _read_request(stream, "greeting")).greeting
    remote_info = validate_worker_peer(
        local_info, greeting.hello, local_name="the receiver", remote_name="the sender"
    )
    _validate_instance_id(local_info.instance_id, greeting.destination_id)
    await _write_answer(stream, Answer())
    return remote_info.instance_id


async def negotiate_transport(
    context: TransceiverContext, stream: MessageStream, address: str, exit_stack: AsyncExitStack
) -> TransportSender:
    """Return the first transport that works with the receiver at `address`.

    It stays open until `exit_stack` closes.
    """
    errors = []
    for name in _get_enabled_transports(context):
        try:
            async with _open_transport_context(context, stream, exit_stack) as transport_context:
                transport = await context.copier.run(
                    partial(TRANSPORTS[name].sender_type, transport_context)
                )
                await _offer_transport(name, transport, stream, address)
                return transport
        except (TransferError, OSError) as error:
            errors.append(f"{name}: {error}")
    raise TransferError(
        f"no transport works ({'; '.join(errors)}); set transport to auto on both workers"
    )


async def accept_transport(
    context: TransceiverContext, stream: MessageStream, exit_stack: AsyncExitStack
) -> tuple[TransportReceiver, Offer]:
    """Return the first offered transport that works, and its offer.

    It stays open until `exit_stack` closes.
    """
    request = await _read_request(stream, "offer")
    while True:
        offer, next_request = request.offer, None
        try:
            async with _open_transport_context(context, stream, exit_stack) as transport_context:
                _validate_offer(context, offer)
                transport = await context.copier.run(
                    partial(TRANSPORTS[offer.transport].receiver_type, transport_context, offer)
                )
                await _write_answer(stream, transport.answer)
                next_request = parse_message(CarryRequest, await stream.read())
                if not next_request.HasField("probe"):
                    raise TransferError("the sender could not connect")
                await _verify_probe(transport, next_request.probe)
                await _write_answer(stream, Answer())
                return transport, offer
        except (TransferError, OSError) as error:
            # A sender that could not connect has sent its next offer, and expects no rejection.
            if next_request is None or next_request.HasField("probe"):
                await _write_answer(stream, Answer(refusal=str(error) or repr(error)))
                next_request = parse_message(CarryRequest, await stream.read())
        require_fields(next_request, "offer")
        request = next_request


def _validate_instance_id(actual: str, expected: str) -> None:
    if actual != expected:
        raise IncompatiblePeerError(
            f"instance id differs: the KV is addressed to {expected!r}, but {actual!r} listens at "
            "its address; that worker has restarted"
        )


def _get_enabled_transports(context: TransceiverContext) -> list[str]:
    return [name for name in TRANSPORTS if context.settings.transport in ("auto", name)]


@asynccontextmanager
async def _open_transport_context(
    context: TransceiverContext, stream: MessageStream, exit_stack: AsyncExitStack
) -> AsyncIterator[TransportContext]:
    """Run the transport's cleanup at once if the block raises, else when `exit_stack` closes."""
    transport_context = TransportContext(context, stream, ExitStack())
    async with AsyncExitStack() as attempt_stack:
        # On the copier's thread, so it is ordered after every copy that uses the buffers.
        attempt_stack.push_async_callback(context.copier.run, transport_context.cleanup.close)
        yield transport_context
        exit_stack.push_async_exit(attempt_stack.pop_all())


async def _offer_transport(
    name: str, transport: TransportSender, stream: MessageStream, address: str
) -> None:
    offer = transport.offer
    offer.transport, offer.checksum = name, TRANSPORTS[name].checksum
    offer.num_slots, offer.slot_bytes = transport.buffers.shape
    await transport.connect(address, await _send_request(stream, CarryRequest(offer=offer)))
    expected = secrets.token_bytes(PROBE_BYTES)
    probe = torch.tensor(list(expected), dtype=torch.uint8)
    await transport.context.copier.run(lambda: transport.buffers[0, :PROBE_BYTES].copy_(probe))
    await stream.write(CarryRequest(probe=Probe(expected=expected)).SerializeToString())
    await transport.send_payload(0, PROBE_BYTES)
    await _read_answer(stream)


def _validate_offer(context: TransceiverContext, offer: Offer) -> None:
    enabled_transports = _get_enabled_transports(context)
    if offer.transport not in enabled_transports:
        raise TransferError(f"the receiver accepts only {', '.join(enabled_transports)}")
    if offer.checksum != (checksum := TRANSPORTS[offer.transport].checksum):
        raise TransferError(f"the receiver accepts only the checksum {checksum}")
    if not (
        1 <= offer.num_slots <= MAX_BUFFERS
        and PROBE_BYTES <= offer.slot_bytes <= MAX_STAGING_BYTES // offer.num_slots
        and offer.slot_bytes % PROBE_BYTES == 0
    ):
        raise TransferError(
            f"the offer has num_slots={offer.num_slots} and slot_bytes={offer.slot_bytes}; "
            f"expected 1 to {MAX_BUFFERS} buffers, each a multiple of {PROBE_BYTES} bytes, "
            f"of at most {MAX_STAGING_BYTES} bytes in total"
        )


async def _verify_probe(transport: TransportReceiver, probe: Probe) -> None:
    await transport.connect()
    await transport.start_receive(0, PROBE_BYTES)
    payload = await transport.wait_for_payload(0, PROBE_BYTES)
    if bytes(await transport.context.copier.run(payload.tolist)) != probe.expected:
        raise TransferError("the probe payload differs from Probe.expected")


async def _send_request(stream: MessageStream, request: CarryRequest) -> Answer:
    await stream.write(request.SerializeToString())
    return await _read_answer(stream)


async def _read_answer(stream: MessageStream) -> Answer:
    """Raises TransferError if the answer is a rejection."""
    response = parse_message(CarryResponse, await stream.read())
    require_fields(response, "answer")
    if response.answer.refusal:
        raise TransferError(response.answer.refusal)
    return response.answer


async def _read_request(stream: MessageStream, required_field: str) -> CarryRequest:
    request = parse_message(CarryRequest, await stream.read())
    require_fields(request, required_field)
    return request


async def _write_answer(stream: MessageStream, answer: Answer) -> None:
    await stream.write(CarryResponse(answer=answer).SerializeToString())
