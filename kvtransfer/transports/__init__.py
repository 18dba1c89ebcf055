"""The transports that carry frame payloads."""

from .base import WEIGHTED_SUM, TransportSpec
from .cuda_ipc import CudaIpcReceiver, CudaIpcSender
from .grpc_stream import GrpcReceiver, GrpcSender
from .nixl_read import NixlReceiver, NixlSender
from .shared_memory import SharedMemoryReceiver, SharedMemorySender
from .tcp import TcpReceiver, TcpSender

# In order of preference.
TRANSPORTS = {
    "cuda_ipc": TransportSpec(CudaIpcSender, CudaIpcReceiver, WEIGHTED_SUM),
    "shm": TransportSpec(SharedMemorySender, SharedMemoryReceiver),
    "nixl": TransportSpec(NixlSender, NixlReceiver),
    "tcp": TransportSpec(TcpSender, TcpReceiver),
    "grpc": TransportSpec(GrpcSender, GrpcReceiver),
}
