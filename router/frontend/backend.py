"""The dispatcher interface that the frontend depends on."""

from typing import Protocol

from ...core.request import TokenizedRequest
from ...proto.v1.control_pb2 import StatusResponse
from ..dispatch.token_stream import TokenStream


class GenerationBackend(Protocol):
    @property
    def max_model_len(self) -> int | None:
        """None until a worker has registered."""

    @property
    def is_healthy(self) -> bool: ...

    @property
    def num_failovers(self) -> int: ...

    def submit(self, request: TokenizedRequest) -> TokenStream:
        """Start generating. The caller must close the returned stream."""

    def get_status(self) -> StatusResponse: ...
