"""A rank's view of tensor parallelism: its shard of each dimension, and the collectives."""

from torch import Tensor

from ..core.errors import SettingsError
from ..kernels.moe import MXFP4_GROUP_SIZE
from .config import ModelConfig


class ParallelContext:
    """A single rank that holds the whole model. The engine subclasses it for several ranks."""

    rank = 0
    size = 1

    def get_shard_range(self, count: int, alignment: int = 1) -> range:
        """Return this rank's range of `count` items, which starts at a multiple of `alignment`.

        The last ranks may get fewer items than the others.
        """
        shard_size = self.get_max_shard_size(-(-count // alignment)) * alignment
        return range(count)[self.rank * shard_size :][:shard_size]

    def get_max_shard_size(self, count: int) -> int:
        return -(-count // self.size)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all ranks. `tensor` may be overwritten."""
        return tensor

    def all_gather(self, tensor: Tensor) -> list[Tensor]:
        """Return every rank's `tensor`, in rank order."""
        return [tensor]

    def validate_model_config(self, config: ModelConfig) -> None:
        """Raise `SettingsError` unless the model can be sharded over `size` ranks."""
        num_heads, num_kv_heads = config.num_attention_heads, config.num_key_value_heads
        valid_sizes = [size for size in range(1, num_heads + 1) if _can_shard(config, size)]
        if self.size not in valid_sizes:
            raise SettingsError(
                f"tensor_parallel_size {self.size} cannot split this model, which has {num_heads} "
                f"heads and {num_kv_heads} KV heads; use one of {valid_sizes}"
            )


def _can_shard(config: ModelConfig, num_ranks: int) -> bool:
    num_kv_heads = config.num_key_value_heads
    if config.num_attention_heads % num_ranks:
        return False
    if num_kv_heads % num_ranks and num_ranks % num_kv_heads:
        return False
    counts = [config.vocab_size, config.intermediate_size]
    if config.experts:
        counts.append(-(-config.experts.moe_intermediate_size // MXFP4_GROUP_SIZE))
    # The last rank's shard must not be empty.
    return all(-(-count // num_ranks) * (num_ranks - 1) < count for count in counts)
