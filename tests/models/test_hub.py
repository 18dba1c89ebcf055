import subprocess
import sys

import huggingface_hub
import pytest

from kvbaton.core.errors import CheckpointError
from kvbaton.models.hub import resolve_model
from support.checkpoints import SMOLLM


@pytest.mark.parametrize(
    ("name", "error_pattern"),
    [("./no/such", "does not exist"), (__file__, "is a file"), ("no such name", "spelling")],
)
def test_invalid_model_name_is_rejected_with_the_reason(name, error_pattern):
    with pytest.raises(CheckpointError, match=error_pattern):
        resolve_model(name, weights=True)


def test_cached_model_resolves_offline_without_importing_torch(monkeypatch):
    model_directory = resolve_model(SMOLLM, weights=False)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    script = f"""
import sys
from kvbaton.models import config_loader, generation_config, hub, tokenizer
print(hub.resolve_model({SMOLLM!r}, weights=False), "torch" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output.strip() == f"{model_directory} False"


@pytest.mark.parametrize("name", ["HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"])
def test_hub_timeout_is_clamped_to_the_maximum_of_epoll(name, monkeypatch, tmp_path):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, name, 1_500_000_000)
    resolve_model(SMOLLM, weights=False)
    assert 86_400 < getattr(huggingface_hub.constants, name) < 2**31 / 1000
    monkeypatch.setattr(huggingface_hub.constants, name, 30)
    resolve_model(SMOLLM, weights=False)
    assert getattr(huggingface_hub.constants, name) == 30
