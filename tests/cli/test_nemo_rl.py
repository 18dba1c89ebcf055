import pytest

from kvbaton.core.errors import SettingsError
from kvbaton.core.settings.launch import load_settings

BASE_CONFIG = """\
trainer:
  lr: 1e-6
  run_name: ${unknown_resolver:x}
  start_date: 2026-01-01
policy:
  model_name: org/base
  precision: float32
  max_total_sequence_length: 512
  tokenizer:
    name: ${policy.model_name}
  megatron_cfg:
    some_trainer_option: 1
  generation:
    backend: megatron
    max_new_tokens: ${policy.max_total_sequence_length}
    temperature: 0.8
    top_p: 0.95
    top_k: null
    stop_strings: null
    stop_token_ids: [7]
    mcore_generation_config:
      buffer_size_gb: 3
      buffer_guaranteed_fraction: 0.1
      num_cuda_graphs: 6
      block_size_tokens: 256
      use_cuda_graphs_for_non_decode_steps: true
      enable_chunked_prefill: false
      unified_memory_level: 1
      max_tokens: ${mul:${policy.max_total_sequence_length}, 4}
"""


@pytest.fixture
def load_recipe(tmp_path):
    (tmp_path / "base.yaml").write_text(BASE_CONFIG)
    (tmp_path / "recipes").mkdir()

    def load(text="", engine=None, defaults="../base.yaml", **flags):
        if engine:
            text = f"policy: {{generation: {{mcore_generation_config: {{{engine}}}}}}}"
        path = tmp_path / "recipes" / "recipe.yaml"
        path.write_text(f"defaults: {defaults}\n{text}")
        return load_settings(flags, path)

    return load


def test_every_engine_key_maps_to_its_setting(load_recipe):
    settings = load_recipe()
    assert settings.ctx_worker == settings.gen_worker
    assert settings.gen_worker.model_dump(exclude_unset=True) == {
        "model": "org/base",
        "dtype": "float32",
        "max_model_len": 512,
        "buffer_size_gb": 3,
        "buffer_guaranteed_fraction": 0.1,
        "num_cuda_graphs": 6,
        "block_size_tokens": 256,
        "use_cuda_graphs_for_non_decode_steps": True,
        "enable_chunked_prefill": False,
        "unified_memory_level": 1,
        "max_step_tokens": 2048,
    }


def test_sampling_defaults_come_from_the_file_not_the_checkpoint(load_recipe):
    router = load_recipe().router
    expected = {"max_tokens": 512, "temperature": 0.8, "top_p": 0.95, "stop_token_ids": [7]}
    assert router.default_sampling == expected
    assert not router.use_generation_config


def test_recipe_overrides_apply_to_parent_interpolations(load_recipe):
    settings = load_recipe("policy: {max_total_sequence_length: 100, model_name: org/other}")
    assert (settings.router.model, settings.gen_worker.max_step_tokens) == ("org/other", 400)
    assert settings.router.default_sampling["max_tokens"] == 100


def test_last_parent_has_priority(load_recipe, tmp_path):
    (tmp_path / "long.yaml").write_text("policy: {max_total_sequence_length: 900}")
    assert load_recipe(defaults="[../base.yaml, ../long.yaml]").gen_worker.max_model_len == 900


def test_override_key_replaces_its_whole_section(load_recipe):
    worker = load_recipe(engine="_override_: true, buffer_size_gb: 2").gen_worker
    assert worker.buffer_size_gb == 2
    assert "block_size_tokens" not in worker.model_fields_set


def test_flag_overrides_the_file(load_recipe):
    assert load_recipe(buffer_size_gb="1").gen_worker.buffer_size_gb == 1


@pytest.mark.parametrize(
    ("engine", "name", "value"),
    [
        ("enable_prefix_caching: false", "enable_prefix_caching", False),
        ("max_requests: 9", "max_running_sequences", 9),
        ("max_model_len: 300", "max_model_len", 300),
        ("num_cuda_graphs: -1", "num_cuda_graphs", None),
        ("num_cuda_graphs: null", "max_cudagraph_capture_size", 0),
        ("cuda_graph_impl: none", "max_cudagraph_capture_size", 0),
    ],
)
def test_newer_keys_are_mapped(load_recipe, engine, name, value):
    assert getattr(load_recipe(engine=engine).gen_worker, name) == value


def test_raw_logprobs_mode_is_mapped(load_recipe):
    router = load_recipe(engine="logprobs_mode: raw_logprobs").router
    assert router.default_sampling["logprobs_mode"] == "raw"


def test_ignored_keys_are_logged_and_not_resolved(load_recipe, caplog):
    load_recipe(engine="refit_backend: '${nowhere}', some_trainer_option: 2")
    assert "are ignored: refit_backend, some_trainer_option" in caplog.text


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"engine": "bufer_size_gb: 1"}, "'bufer_size_gb'; the nearest is 'buffer_size_gb'"),
        ({"engine": "max_tokens: '${nowhere}'"}, "max_tokens.*nowhere"),
        ({"text": "policy:\n  model_name: ???"}, "policy.model_name"),
        ({"defaults": "absent.yaml"}, "cannot read .*absent.yaml"),
        ({"defaults": "recipe.yaml"}, "loop"),
        ({"defaults": "[]"}, "sets no policy.model_name"),
    ],
)
def test_invalid_file_raises_an_error_that_names_the_cause(load_recipe, recipe, message):
    with pytest.raises(SettingsError, match=message):
        load_recipe(**recipe)
