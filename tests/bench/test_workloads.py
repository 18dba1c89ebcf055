"""Request schedules from synthetic workloads and from datasets."""

import json

import numpy as np
import pytest

from kvbaton.bench.workload.presets import WORKLOAD_PRESETS
from kvbaton.bench.workload.requests import generate_prompt_ids
from kvbaton.bench.workload.schedule import RequestSchedule
from kvbaton.bench.workload.settings import Workload
from kvbaton.core.errors import SettingsError

SHAREGPT_MESSAGES = [
    {"from": "gpt", "value": "An assistant message before any user message."},
    {"from": "human", "value": "Héllo"},
    {"from": "human", "value": "there"},
    {"from": "gpt", "value": "x" * 39},
    {"from": "human", "value": "More?"},
]
ENTRIES = [{"prompt": "Grüße\u2028", "max_tokens": 3}, {"text": "b", "output_len": "4"}]
JSON_LINES = [json.dumps(entry, ensure_ascii=False) for entry in ENTRIES]


def build_users(preset=None, **flags):
    workload = Workload.from_flags(flags, preset, search_goodput=False)
    return RequestSchedule(workload).build_users(workload.rate)


def build_requests(preset=None, **flags):
    return [request for user in build_users(preset, **flags) for request in user.requests]


def generate_prompt(request):
    return generate_prompt_ids(request, seed=[0], vocab_size=30000)


@pytest.fixture
def write_dataset(tmp_path):
    def write_file(content, encoding="utf-8"):
        """`content` is the file's text, or entries to write as JSONL."""
        text = content if isinstance(content, str) else "\n".join(map(json.dumps, content))
        path = tmp_path / "dataset"
        path.write_bytes(text.encode(encoding))
        return path

    return write_file


def test_seed_determines_lengths_and_arrival_times():
    assert build_users(rate=5, seed=1) == build_users(rate=5, seed=1) != build_users(rate=5, seed=2)


@pytest.mark.parametrize("burstiness", [0, 1, 3])
def test_open_loop_has_the_requested_rate_and_burstiness(burstiness):
    intervals_s = np.diff([user.start_s for user in build_users(rate=250, burstiness=burstiness)])
    assert len(intervals_s) == 4999
    assert intervals_s.mean() == pytest.approx(1 / 250, rel=0.01)
    assert intervals_s.std() / intervals_s.mean() == pytest.approx(burstiness, rel=0.1, abs=0.001)


@pytest.mark.parametrize(
    ("spec", "median", "std"),
    [
        ("7", 7, 0),
        ("100:300", 200, 58),
        ("normal:200:20", 200, 20),
        ("lognormal:200:0.5", 200, 121),
    ],
)
def test_lengths_follow_their_distribution(spec, median, std):
    lengths = [request.max_tokens for request in build_requests(output_tokens=spec, requests=4000)]
    assert (np.median(lengths), np.std(lengths)) == pytest.approx((median, std), rel=0.06)


def test_prompts_share_only_their_prefix():
    requests = build_requests(prefix_tokens=20, prefixes=2, prompt_tokens="5", requests=6)
    prompts = [tuple(generate_prompt(request)) for request in requests]
    assert len({prompt[:20] for prompt in prompts}) == 2
    assert len({prompt[20:] for prompt in prompts}) == 6


def test_each_turn_extends_the_history_with_a_synthetic_reply():
    users = build_users(turns=3, requests=5, prompt_tokens="10", output_tokens="4", think_s=2)
    first, second, third = map(generate_prompt, users[0].requests)
    assert (len(first), len(second), len(third)) == (10, 24, 38)
    assert (second[:10], third[:24]) == (first, second)
    think_times_s = [[request.think_time_s for request in user.requests] for user in users]
    assert think_times_s == [[0, 2, 2], [0, 2]]


def test_presets_have_their_published_user_and_request_counts():
    counts = {
        preset: (len(build_users(preset)), len(build_requests(preset)))
        for preset in [*WORKLOAD_PRESETS, "mixed:5"]
    }
    assert counts == {
        "warmup": (16, 16),
        "solo": (1, 3),
        "long": (1, 3),
        "chat": (64, 256),
        "nucleus": (64, 256),
        "flood": (1024, 1024),
        "shared": (128, 256),
        "rollout": (32, 32),
        "mixed": (20, 20),
        "mixed:5": (100, 100),
    }
    assert len(build_requests("chat", requests=5)) == 5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"users": 2, "rate": 2}, "--users is a closed loop"),
        ({"burstiness": 2}, "requires an open loop"),
        ({"requests": 2, "duration_s": 2, "rate": 1}, "not both"),
        ({"dataset": "x", "turns": 2}, "--turns applies only to synthetic prompts"),
        ({"prompt_tokens": "9:3"}, "LOW:HIGH"),
        ({"rate": 1e6}, "exceed the maximum of 1000000"),
        ({"rate": 0.001, "requests": 10000}, "days"),
        ({"turns": 1000, "prompt_tokens": "100000"}, "a prompt would exceed"),
    ],
)
def test_invalid_workload_is_rejected(flags, message):
    with pytest.raises(SettingsError, match=message):
        build_users(**flags)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("\n".join(JSON_LINES), "utf-8"),
        ("\r\n\r\n".join(JSON_LINES) + "\r\n", "utf-8-sig"),
        ("\r\n".join(JSON_LINES), "utf-16"),
        (json.dumps(ENTRIES, indent=2), "utf-8"),
        ("\n".join(json.dumps({"body": entry}, indent=2) for entry in ENTRIES), "utf-8"),
    ],
)
def test_dataset_is_independent_of_encoding_and_json_formatting(write_dataset, text, encoding):
    requests = build_requests(dataset=write_dataset(text, encoding))
    assert [(each.prompt, each.max_tokens) for each in requests] == [("Grüße\u2028", 3), ("b", 4)]


def test_short_dataset_is_repeated_and_flags_override_its_lengths(write_dataset):
    requests = build_requests(
        dataset=write_dataset(ENTRIES), requests=5, users=1, output_tokens="9"
    )
    assert [request.epoch for request in requests] == [0, 0, 1, 1, 2]
    assert [request.max_tokens for request in requests] == [9] * 5


def test_sharegpt_is_replayed_turn_by_turn(write_dataset):
    dataset = write_dataset([[{"conversations": []}, {"conversations": SHAREGPT_MESSAGES}]])
    (user,) = build_users(dataset=dataset)
    first, second = user.requests
    assert (first.prompt, first.max_tokens) == ([{"role": "user", "content": "Héllo\nthere"}], 10)
    assert [message["role"] for message in second.prompt] == ["user", "assistant", "user"]


def test_mooncake_trace_keeps_its_arrival_times_and_shared_blocks(write_dataset):
    trace = write_dataset(
        {"timestamp": time_ms, "input_length": length, "output_length": 5, "hash_ids": hash_ids}
        for time_ms, length, hash_ids in ((4000, 700, [0, 2]), (1000, 600, [0, 1]), (2000, 9, [3]))
    )
    assert [user.start_s for user in build_users(dataset=trace)] == [0, 1, 3]
    rescaled_users = build_users(dataset=trace, rate=2, requests=3)
    assert [user.start_s for user in rescaled_users] == [0, 0.5, 1.5]
    first, _, last = map(generate_prompt, build_requests(dataset=trace))
    assert (len(first), len(last), first[:512]) == (600, 700, last[:512])
    assert first[512:600] != last[512:600]


@pytest.mark.parametrize(
    ("text", "encoding", "message"),
    [
        ("", "utf-8", "contains no prompt"),
        ('{"prompt": "a"}\n{"prompt": "b', "utf-8", "not JSON or JSONL.*line 2"),
        ('{"prompt": "a"}\n\n{"question": "b"}', "utf-8", r"line 3: .*keys are \['question'\]"),
        ('{"prompt": "a", "max_tokens": -1}', "utf-8", "line 1: max_tokens"),
        ('{"input_length": 40, "hash_ids": [1, 2, 3]}', "utf-8", "each must cover 512 tokens"),
        ('{"messages": [{"role": "usr", "content": "a"}]}', "utf-8", "unknown role 'usr'"),
        ('{"prompt": "é"}', "cp1252", "save it as UTF-8"),
        pytest.param("[" * 100_000, "utf-8", "not JSON", id="deeply_nested"),
    ],
)
def test_invalid_dataset_is_rejected_with_location_and_cause(
    write_dataset, text, encoding, message
):
    with pytest.raises(SettingsError, match=message):
        build_users(dataset=write_dataset(text, encoding))
