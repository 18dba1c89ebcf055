"""MXFP4 expert weights, stored as in gpt-oss checkpoints."""

import torch

from ...kernels.moe import MXFP4_GROUP_SIZE, ExpertWeights
from ..weights import WeightStore

_GROUP_BYTES = MXFP4_GROUP_SIZE // 2


def create_mxfp4_expert_weights(
    store: WeightStore, name: str, shape: tuple[int, int, int], dim: int, local_range: range
) -> ExpertWeights:
    """Allocate `local_range`, along `dim`, of stacked expert weights of `shape` [experts, out, in].

    The checkpoint has `{name}_blocks` and `{name}_scales`. A range of the input dimension must be
    aligned to `MXFP4_GROUP_SIZE`.
    """
    num_experts, output_size, input_size = shape
    if dim == 2:
        local_range = range(
            local_range.start // MXFP4_GROUP_SIZE, local_range.stop // MXFP4_GROUP_SIZE
        )
    scales_shape = (num_experts, output_size, input_size // MXFP4_GROUP_SIZE)
    blocks_shape = (*scales_shape, _GROUP_BYTES)
    blocks = store.add_sharded(f"{name}_blocks", blocks_shape, dim, local_range, torch.uint8)
    scales = store.add_sharded(f"{name}_scales", scales_shape, dim, local_range, torch.uint8)
    return ExpertWeights(blocks.flatten(2), scales)
