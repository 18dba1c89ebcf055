"""The cost model, the profiler and the profile file."""

import json
import random
from pathlib import Path

import pytest

from kvbaton.bench.planner.cost_model import CostModel, StepCostModels, StepFeatures
from kvbaton.bench.planner.profile import Profile
from kvbaton.bench.planner.profiler import measure_profile
from kvbaton.core.errors import SettingsError
from kvbaton.core.settings.roles import WorkerSettings
from support.checkpoints import get_tiny_checkpoint

GOLDEN_V1 = Path(__file__).with_name("golden") / "profile.json"
GOLDEN_V2 = GOLDEN_V1.with_name("profile-2.json")


def write_v1_profile(directory, overrides):
    path = directory / "profile.json"
    path.write_text(json.dumps(json.loads(GOLDEN_V1.read_text()) | overrides))
    return path


@pytest.mark.parametrize("min_duration_s", [0, 0.06])
def test_fit_recovers_the_model_that_generated_the_samples(min_duration_s):
    knots = {"tokens": [1, 64, 900], "seconds": [0.01, 0.01, 0.2]}
    expected = StepCostModels(
        decode=CostModel(**knots, prices_s=(1e-4, 1e-6, 0, 0)),
        mixed=CostModel(**knots, prices_s=(2e-4, 2e-6, 0, 1e-8), least_s=min_duration_s),
    )
    draw = random.Random(0).randrange
    steps = [StepFeatures(size, size, draw(9999), 0, 0) for size in range(1, 257, 5)]
    steps += [
        StepFeatures(draw(9, 900), draw(9), draw(9999), draw(999), draw(10**6)) for _ in range(99)
    ]
    samples = [(features, expected.predict_duration_s(features)) for features in steps]
    fitted = StepCostModels.fit(samples)
    for features, duration_s in samples:
        assert fitted.predict_duration_s(features) == pytest.approx(duration_s, rel=0.01)


def test_version_1_profile_predicts_the_same_durations_after_migration(tmp_path):
    v1_costs = {"tokens": [1, 101], "seconds": [1, 2], "prices_s": [1e-1, 1e-2, 10, 1e-3, 1e-4]}
    costs = Profile.read(write_v1_profile(tmp_path, {"costs": v1_costs})).costs
    assert costs.predict_duration_s(StepFeatures(1, 1, 2, 0, 0)) == pytest.approx(1.12)
    assert costs.predict_duration_s(StepFeatures(51, 1, 2, 3, 4)) == pytest.approx(11.6234)
    assert Profile.read(GOLDEN_V1) == Profile.read(GOLDEN_V2)


def test_profile_of_a_real_engine_round_trips_through_its_file(tmp_path):
    model = str(get_tiny_checkpoint("gpt_oss"))
    settings = {"model": model, "device": "cpu", "buffer_size_gb": 0.002, "max_model_len": 256}
    profile = measure_profile(WorkerSettings(**settings), duration_s=0)
    profile.write(tmp_path / "profile.json")
    assert Profile.read(tmp_path / "profile.json") == profile
    assert profile.settings == settings
    # A group has one layer: 16 tokens of K and V for two heads of 16 float32 values.
    assert (len(profile.layout.groups), profile.block_bytes) == (2, 16 * 2 * 2 * 16 * 4)


def test_profile_covers_steps_with_several_prompts_of_max_model_len():
    sizes = {"max_model_len": 128, "max_step_tokens": 512, "buffer_size_gb": 0.02}
    settings = WorkerSettings(model=str(get_tiny_checkpoint("llama")), device="cpu", **sizes)
    assert 256 < measure_profile(settings, duration_s=0).costs.mixed.tokens[-1] <= 512


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"version": 7}, "has version 7 of kvbaton-profile"),
        ({"costs": {"tokens": [1, 1], "seconds": [1, 1], "prices_s": [0] * 5}}, "must increase"),
        ({"costs": None}, "is invalid"),
        ({"settings": {"rm": "-rf"}}, "is invalid"),
    ],
)
def test_invalid_profile_is_rejected(tmp_path, overrides, message):
    with pytest.raises(SettingsError, match=message):
        Profile.read(write_v1_profile(tmp_path, overrides))
