"""Helpers shared by the servicers on the control port."""

from typing import Any

import grpc

RpcContext = grpc.aio.ServicerContext[Any, Any]


async def abort_if_secondary(context: RpcContext, primary_address: str | None) -> None:
    """Abort the RPC if this router is a secondary, that is, if `primary_address` is set."""
    if primary_address:
        await context.abort(
            grpc.StatusCode.FAILED_PRECONDITION,
            "this is a secondary router; send the command to the primary router at "
            f"{primary_address}",
        )
