"""Copies KV between the paged cache and staging buffers, on a dedicated thread and CUDA stream."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
import xxhash
from torch import Tensor

from ..core.errors import TransferError
from ..core.handshake import TransferKey
from ..core.tasks import wait_shielded
from ..kernels.kv_cache import KVLocation, PagedKVCache
from ..kernels.selection import select_backend
from ..proto.v1 import transfer_pb2
from .frames import FrameHeader, KVRegion, encode_frame

logger = logging.getLogger(__name__)


class KVCopier:
    """Packs and unpacks the frames of one rank's `cache`.

    Call `warm_up`, `pack_frame` and `unpack_frame` through `run`. In their parameters, `blocks[0]`
    holds the first token of the region.
    """

    def __init__(self, cache: PagedKVCache) -> None:
        # The specs of the layer groups differ only in their window, which transfers do not use.
        self.spec = cache.specs[0]
        self.device = cache.pages.device
        self.is_gpu = self.device.type == "cuda"
        self._cache = cache
        self._backend = select_backend(self.device)
        self._executor = ThreadPoolExecutor(1, "kv-copier", initializer=self._bind_thread)

    async def run[T](self, function: Callable[[], T]) -> T:
        """Run `function` on the copier's thread, in FIFO order.

        A cancellation takes effect only after `function` returns, so no copy outlives its caller.
        """
        future = asyncio.get_running_loop().run_in_executor(self._executor, function)
        try:
            return await wait_shielded(future)
        except (TransferError, OSError):
            raise
        except Exception as error:  # For example CUDA OOM, which must fail only this transfer.
            logger.exception("copying KV failed")
            raise TransferError(repr(error)) from error

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile the GPU kernels before the first request, by copying within the null block."""
        if self.is_gpu:
            null_block = KVLocation(group=0, layer=0, head=0, token_in_block=0, blocks=[0])
            buffer = self._cache.pages.new_empty(self.spec.get_contiguous_shape(1, 1, 1))
            self._backend.gather_kv(self._cache, null_block, buffer)
            self._backend.scatter_kv(self._cache, null_block, buffer, None)

    def close(self) -> None:
        self._executor.shutdown()

    @torch.inference_mode()
    def pack_frame(
        self,
        key: TransferKey,
        region: KVRegion,
        blocks: list[int],
        buffers: Tensor,
        buffer_index: int,
    ) -> transfer_pb2.Frame:
        """Copy `region` into `buffers[buffer_index]`, wait for the copy, and return its header."""
        header = FrameHeader(key, region, self.spec.dtype, self._get_scales(region))
        payload = buffers[buffer_index, : header.count_payload_bytes(self.spec)]
        is_on_device = payload.device == self.device
        device_payload = payload if is_on_device else torch.empty_like(payload, device=self.device)
        kernel_digest = self._backend.gather_kv(
            self._cache, self._locate_region(region, blocks), self._view_kv(header, device_payload)
        )
        if not is_on_device:
            payload.copy_(device_payload)
        digest = self._get_payload_digest(payload, kernel_digest)
        return encode_frame(header, buffer_index, payload.nbytes, digest)

    @torch.inference_mode()
    def unpack_frame(
        self, header: FrameHeader, checksum: int, blocks: list[int], payload: Tensor
    ) -> None:
        """Copy `payload` into `blocks`, wait for the copy, and verify `checksum`.

        Corrupt values can reach the blocks, but then the transfer fails and they are never read.
        """
        kernel_digest = self._backend.scatter_kv(
            self._cache,
            self._locate_region(header.region, blocks),
            self._view_kv(header, payload.to(self.device)),
            self._compute_scale_factors(header),
        )
        if header.compute_checksum(self._get_payload_digest(payload, kernel_digest)) != checksum:
            raise TransferError(f"checksum mismatch for {header.region}")

    def _bind_thread(self) -> None:
        if self.is_gpu:
            from .cuda_memory import bind_thread

            bind_thread(self.device)

    def _view_kv(self, header: FrameHeader, payload: Tensor) -> Tensor:
        return payload.view(header.dtype).view(header.region.get_payload_shape(self.spec))

    def _get_payload_digest(self, payload: Tensor, kernel_digest: int) -> int:
        """A payload in host memory uses xxh3, which a GPU kernel does not compute."""
        if payload.is_cuda == self.is_gpu:
            return kernel_digest
        return xxhash.xxh3_64_intdigest(payload.numpy().data)

    def _locate_region(self, region: KVRegion, blocks: list[int]) -> KVLocation:
        return KVLocation(
            group=region.tokens.group,
            layer=region.layers.start,
            head=region.heads.start - self.spec.kv_heads.start,
            token_in_block=region.tokens.start % self.spec.block_size_tokens,
            blocks=blocks,
        )

    def _get_scales(self, region: KVRegion) -> tuple[float, ...]:
        if not self.spec.is_quantized:
            return ()
        scales = self._cache.scales[region.tokens.group, region.layers.start : region.layers.stop]
        return tuple(scales.flatten().tolist())

    def _compute_scale_factors(self, header: FrameHeader) -> Tensor | None:
        """Return the factors from the sender's scales to the local ones, or None if they match."""
        local_scales = self._get_scales(header.region)
        if header.scales == local_scales:
            return None
        factors = torch.tensor(header.scales or 1.0) / torch.tensor(local_scales or 1.0)
        return factors.view(-1, 2).to(self.device)
