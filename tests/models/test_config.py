import json

import pytest
from transformers import AutoConfig

from kvbaton.core.errors import CheckpointError
from kvbaton.core.layout import LayerGroup
from kvbaton.models.config import ExpertConfig, ModelConfig, RopeConfig
from kvbaton.models.config_loader import load_config
from kvbaton.models.generation_config import load_generation_defaults
from kvbaton.models.registry import ARCHITECTURES
from support.checkpoints import get_tiny_checkpoint

# What every released version sends for the tiny gpt-oss checkpoint. Never edit this.
GPT_OSS_HANDSHAKE_FIELDS = {
    "model_type": "gpt_oss",
    "vocab_size": "320",
    "hidden_size": "64",
    "intermediate_size": "128",
    "num_hidden_layers": "2",
    "num_attention_heads": "4",
    "num_key_value_heads": "2",
    "head_dim": "16",
    "max_position_embeddings": "2048",
    "rms_norm_eps": "1e-05",
    "tie_word_embeddings": "False",
    "qkv_bias": "True",
    "output_bias": "True",
    "mlp_bias": "False",
    "qk_norm": "False",
    "sinks": "True",
    "layer_windows": "(24, None)",
    "rope_type": "yarn",
    "rope_theta": "10000.0",
    "factor": "32.0",
    "original_max_position_embeddings": "64",
    "low_freq_factor": "0.0",
    "high_freq_factor": "0.0",
    "beta_fast": "32.0",
    "beta_slow": "1.0",
    "truncate": "False",
    "attention_factor": "1.3465735902799727",
    "num_experts": "4",
    "num_experts_per_tok": "2",
    "moe_intermediate_size": "128",
    "norm_topk_prob": "True",
    "expert_layers": "(0, 1)",
    "swiglu_limit": "1.5",
    "mxfp4": "True",
}


class ExtendedRopeConfig(RopeConfig):
    new_rope_field: int = 0


class ExtendedExpertConfig(ExpertConfig):
    new_expert_field: int = 0


class ExtendedModelConfig(ModelConfig):
    """A later version of the config, with a new field in each section."""

    new_model_field: int = 0
    rope: ExtendedRopeConfig
    experts: ExtendedExpertConfig | None


def parse_config(directory, **fields):
    (directory / "config.json").write_text(json.dumps({"model_type": "llama"} | fields))
    return load_config(directory)


def parse_generation_config(directory, **fields):
    (directory / "config.json").write_text('{"eos_token_id": 2}')
    (directory / "generation_config.json").write_text(json.dumps(fields))
    return load_generation_defaults(directory)


def test_handshake_fields_never_change_between_versions():
    config = load_config(get_tiny_checkpoint("gpt_oss_mxfp4"))
    assert config.get_handshake_fields() == GPT_OSS_HANDSHAKE_FIELDS


def test_new_field_is_in_the_handshake_only_if_it_differs_from_its_default():
    fields = load_config(get_tiny_checkpoint("gpt_oss_mxfp4")).model_dump()
    assert ExtendedModelConfig(**fields).get_handshake_fields() == GPT_OSS_HANDSHAKE_FIELDS
    fields["new_model_field"] = 1
    fields["rope"]["new_rope_field"] = 2
    fields["experts"]["new_expert_field"] = 3
    new_fields = {"new_model_field": "1", "new_rope_field": "2", "new_expert_field": "3"}
    expected = GPT_OSS_HANDSHAKE_FIELDS | new_fields
    assert ExtendedModelConfig(**fields).get_handshake_fields() == expected


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_defaults_match_those_of_transformers(tmp_path, model_type):
    minimal = parse_config(tmp_path, model_type=model_type)
    AutoConfig.for_model(model_type).to_json_file(tmp_path / "config.json", use_diff=False)
    assert load_config(tmp_path).get_handshake_fields() == minimal.get_handshake_fields()


def test_rope_scaling_and_rope_parameters_give_the_same_fields(tmp_path):
    legacy = parse_config(tmp_path, rope_theta=500, rope_scaling={"type": "linear", "factor": 2})
    parameters = {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}
    current = parse_config(tmp_path, rope_parameters=parameters)
    unscaled = parse_config(tmp_path, rope_theta=500)
    assert current.get_handshake_fields() == legacy.get_handshake_fields()
    assert unscaled.get_handshake_fields() != legacy.get_handshake_fields()


def test_layer_groups_have_one_window_and_equal_sizes(tmp_path):
    fields = {"use_sliding_window": True, "num_hidden_layers": 6, "max_window_layers": 4}
    groups = parse_config(tmp_path, model_type="qwen2", **fields).layer_groups
    assert groups == (LayerGroup((0, 1)), LayerGroup((2, 3)), LayerGroup((4, 5), 4096))


@pytest.mark.parametrize(
    ("fields", "error_pattern"),
    [
        ({"model_type": "gpt2"}, "model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type = 'dynamic'"),
        ({"rope_parameters": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "rope_parameters"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"layer_types": ["linear_attention"] * 32}, "layer_types"),
        ({"num_key_value_heads": 5}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"vocab_size": "many"}, "vocab_size"),
    ],
)
def test_invalid_or_unimplemented_value_is_rejected_by_key(tmp_path, fields, error_pattern):
    with pytest.raises(CheckpointError, match=error_pattern):
        parse_config(tmp_path, **fields)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_with_a_byte_order_mark_loads(tmp_path, encoding):
    text = (get_tiny_checkpoint() / "config.json").read_text()
    (tmp_path / "config.json").write_text(text + "\r\n", encoding=encoding)
    assert load_config(tmp_path) == load_config(get_tiny_checkpoint())


@pytest.mark.parametrize("text", [None, "", "[]", '{"model_type": "llama",}'])
def test_error_for_a_missing_or_malformed_config_names_the_file(tmp_path, text):
    if text is not None:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(CheckpointError, match=r"config\.json"):
        load_config(tmp_path)


def test_eos_token_ids_come_from_both_files(tmp_path):
    assert parse_generation_config(tmp_path, eos_token_id=[7, 2, 9]).eos_token_ids == (2, 7, 9)


def test_sampling_defaults_depend_on_do_sample(tmp_path):
    options = {"temperature": 0.6, "top_k": 20, "repetition_penalty": 1.1}
    assert parse_generation_config(tmp_path, do_sample=True, **options).sampling == options
    greedy = parse_generation_config(tmp_path, do_sample=False, **options)
    assert greedy.sampling == {"temperature": 0.0, "repetition_penalty": 1.1}
    assert parse_generation_config(tmp_path).sampling == {}
    with pytest.raises(CheckpointError, match="top_p"):
        parse_generation_config(tmp_path, top_p=7)
