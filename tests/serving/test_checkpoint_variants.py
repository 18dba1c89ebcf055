"""Equivalent checkpoints of one model can exchange KV, and ambiguous ones fail at startup."""

import pytest
from safetensors.numpy import load_file, save_file

from kvbaton.core.errors import CheckpointError
from support.checkpoints import copy_checkpoint, get_tiny_checkpoint
from support.cluster import LocalCluster, make_greedy_config
from support.decoding import make_random_prompt
from support.deployments import send_and_verify

ROPE_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def create_checkpoint(parent_directory, *, is_tied, lm_head_scale):
    """Store the embedding times `lm_head_scale` as the LM head, or no LM head if that is None."""
    checkpoint = copy_checkpoint(get_tiny_checkpoint(tie_word_embeddings=is_tied), parent_directory)
    tensors = load_file(checkpoint / "model.safetensors")
    tensors.pop("lm_head.weight", None)
    if lm_head_scale is not None:
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * lm_head_scale
    save_file(tensors, checkpoint / "model.safetensors", metadata={"format": "pt"})
    return checkpoint


@pytest.mark.parametrize(
    "create_variants",
    [
        lambda directory: (
            create_checkpoint(directory, is_tied=True, lm_head_scale=None),
            create_checkpoint(directory, is_tied=True, lm_head_scale=1),
        ),
        lambda _: (
            get_tiny_checkpoint(rope_theta=500.0, rope_scaling=ROPE_SCALING),
            get_tiny_checkpoint(rope_parameters=ROPE_SCALING | {"rope_theta": 500.0}),
        ),
    ],
    ids=["tied lm_head absent and stored", "rope_scaling and rope_parameters"],
)
async def test_kv_transfer_between_equivalent_checkpoints(tmp_path, create_variants):
    ctx_checkpoint, gen_checkpoint = create_variants(tmp_path)
    async with LocalCluster(ctx_checkpoint, gen=0) as cluster:
        gen_worker = await cluster.add_worker("gen", model=str(gen_checkpoint))
        await send_and_verify(cluster, (make_random_prompt(300), make_greedy_config(4, logprobs=1)))
        assert gen_worker.runtime.engine.num_prefilled_tokens == 0


@pytest.mark.parametrize(
    ("create_variant", "error_pattern"),
    [
        (
            lambda directory: create_checkpoint(directory, is_tied=True, lm_head_scale=-1),
            "tie_word_embeddings",
        ),
        (
            lambda directory: create_checkpoint(directory, is_tied=False, lm_head_scale=None),
            "lm_head",
        ),
        (lambda _: get_tiny_checkpoint(rope_scaling={"rope_type": "spiral"}), "spiral"),
    ],
    ids=["tied with different lm_head", "untied without lm_head", "unknown rope_type"],
)
async def test_ambiguous_checkpoint_is_rejected_at_startup(tmp_path, create_variant, error_pattern):
    with pytest.raises(CheckpointError, match=error_pattern):
        async with LocalCluster(create_variant(tmp_path)):
            pass
