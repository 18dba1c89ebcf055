import pytest

from kvbaton.core.errors import SettingsError
from kvbaton.core.settings.config_file import MAX_CONFIG_BYTES
from kvbaton.core.settings.launch import load_settings

CONFIG_TEXT = """\
model: some/model
gen: 3
port: 9000
buffer_size_gb: 1e1
max_step_tokens: 100
ctx_worker:
  max_step_tokens: 200
  block_size_tokens: 32
gen_worker:
"""


@pytest.fixture
def load_config_text(tmp_path):
    def load(content, **flags):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(flags, path)

    return load


def test_each_key_applies_to_the_processes_that_define_it(load_config_text):
    settings = load_config_text(CONFIG_TEXT)
    assert (settings.launcher.gen, settings.router.port) == (3, 9000)
    assert settings.router.model == settings.ctx_worker.model == "some/model"
    assert settings.ctx_worker.buffer_size_gb == settings.gen_worker.buffer_size_gb == 10
    assert (settings.ctx_worker.max_step_tokens, settings.gen_worker.max_step_tokens) == (200, 100)


def test_flag_overrides_the_file_and_its_role_sections(load_config_text):
    settings = load_config_text(CONFIG_TEXT, max_step_tokens="50")
    assert settings.ctx_worker.max_step_tokens == settings.gen_worker.max_step_tokens == 50
    assert settings.ctx_worker.block_size_tokens == 32


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(load_config_text, encoding):
    content = CONFIG_TEXT.replace("\n", "\r\n").encode(encoding)
    assert load_config_text(content) == load_config_text(CONFIG_TEXT)


def test_empty_file_gives_default_settings(load_config_text):
    assert load_config_text("# nothing yet\n") == load_settings({})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("max_modle_len: 5", "'max_modle_len'; the nearest is 'max_model_len'"),
        ("max-model-len: 5", "the nearest is 'max_model_len'"),
        ("gen_worker:\n  dtpye: float32", "gen_worker: unknown setting 'dtpye'.*'dtype'"),
        ("gen_worker:\n  port: 1", "port belongs at the top level"),
        ("gen_worker:\n  model: other", "model belongs at the top level"),
        ("gen_worker: 2", "for a count, use gen"),
        ("gen: 2\nport: 1\ngen: 3", "line 3: 'gen' is already set on line 1"),
        ("ctx_worker:\n  dtype: auto\n  dtype: auto", "line 3: 'dtype' is already set"),
        ("port: 1\n\tgen: 2", "line 2"),
        ("port:8000", "name: value"),
        ("- port", "name: value"),
        ("port: 99999", "port: .*65535"),
        ("buffer_size_gb: 1,5", "buffer_size_gb: .*number"),
        ("gen: !!python/name:os.getpid ''", "line 1"),
        ("model: caf\xe9".encode("latin-1"), "UTF-8"),
        pytest.param("[" * 5000, "config.yaml", id="deep"),
        pytest.param("#" * (MAX_CONFIG_BYTES + 1), "exceeds", id="huge"),
    ],
)
def test_invalid_file_raises_a_one_line_error(load_config_text, content, message):
    with pytest.raises(SettingsError, match=message) as raised:
        load_config_text(content)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(("text", "value"), [("010", 10), ("0800", 800), ("8_192", 8192)])
def test_integers_are_parsed_as_decimal(load_config_text, text, value):
    assert load_config_text(f"port: {text}").router.port == value
