"""Length-prefixed messages on the private socket pair between the driver and another rank."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import AsyncIterator
from typing import Self

from .messages import RANK_MESSAGE_CODEC, RankMessage

_HEADER = struct.Struct("<QI")  # call id, payload length


def encode_message(call_id: int, message: RankMessage) -> bytes:
    payload = RANK_MESSAGE_CODEC.encode(message)
    return _HEADER.pack(call_id, len(payload)) + payload


class RankChannel:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer

    @classmethod
    async def open(cls, connected_socket: socket.socket) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connected_socket))

    def send_message(self, call_id: int, message: RankMessage) -> None:
        """Never blocks. The buffer is bounded, because a rank that stops reading times out."""
        if not self._writer.is_closing():
            self._writer.write(encode_message(call_id, message))

    async def receive_messages(self) -> AsyncIterator[tuple[int, RankMessage]]:
        """Yield (call id, message) until the other process exits."""
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                call_id, length = _HEADER.unpack(await self._reader.readexactly(_HEADER.size))
                yield call_id, RANK_MESSAGE_CODEC.decode(await self._reader.readexactly(length))

    def close(self) -> None:
        self._writer.close()
