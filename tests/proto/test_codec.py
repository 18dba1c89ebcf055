"""Values round-trip through the codecs, and corrupt input decodes or raises a typed error."""

import contextlib
import random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kvbaton.core.errors import IncompatiblePeerError, InvalidRequestError, WireError
from kvbaton.core.handshake import PeerInfo, WeightsVersion
from kvbaton.core.layout import KVLayout, LayerGroup, TokenRange
from kvbaton.core.request import TokenizedRequest, TokenLogprob
from kvbaton.core.sampling import GRAMMAR_FIELDS, SamplingConfig
from kvbaton.proto import codec
from kvbaton.proto.compatibility import validate_worker_peer
from kvbaton.proto.v1 import hello_pb2, sampling_pb2, work_pb2
from support import goldens

hypothesis_settings = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)


def small_tuples(elements, min_size=0):
    return st.lists(elements, min_size=min_size, max_size=3).map(tuple)


names = st.text(min_size=1, max_size=8)
counts = st.integers(0, 2**31 - 1)
sizes = st.integers(1, 2**32 - 1)
tokens = st.integers(0, 2**20 - 1)
fractions = st.floats(0, 1, exclude_min=True)
biases = st.floats(-1e9, 1e9)
logprobs = st.floats(max_value=0, width=32)

groups = st.builds(LayerGroup, small_tuples(counts, 1), st.none() | sizes)
peer_infos = st.builds(
    PeerInfo,
    model_config=st.dictionaries(names, st.text(max_size=8), min_size=1, max_size=3),
    tokenizer_fingerprint=names,
    weights=st.none() | st.builds(WeightsVersion, names, names, st.integers(0, 2**64 - 1)),
    layout=st.none() | st.builds(KVLayout, small_tuples(groups, 1), sizes, sizes, names, sizes),
    offered_features=st.frozensets(names, max_size=3),
    required_features=st.frozensets(names, max_size=3),
    instance_id=names,
    wire_version=counts,
    package_version=st.text(max_size=8),
)

COMMON_OPTIONS = {
    "min_tokens": st.integers(0, 9),
    "repetition_penalty": st.floats(1e-6, 1e6),
    "presence_penalty": biases,
    "frequency_penalty": biases,
    "prompt_ignore_length": counts,
    "no_repeat_ngram_size": st.integers(0, 128),
    "bad_words": small_tuples(names, 1),
    "logit_bias": st.dictionaries(tokens, biases, min_size=1, max_size=3),
    "embedding_bias": small_tuples(biases, 1),
    "stop": small_tuples(names, 1),
    "stop_token_ids": small_tuples(tokens, 1),
    "logprobs": st.integers(0, 128),
    "prompt_logprobs": st.integers(0, 128),
    "logprobs_mode": st.sampled_from(["raw", "processed"]),
    "cache_salt": st.text(max_size=8),
}
SAMPLER_OPTIONS = {
    "num_return_sequences": st.integers(1, 256),
    "temperature": st.floats(0, 1e6),
    "top_k": counts,
    "top_p_reset_ids": tokens,
    **dict.fromkeys(["top_p", "top_p_min", "top_p_decay", "min_p"], fractions),
}
BEAM_OPTIONS = {
    "beam_width_array": small_tuples(st.integers(1, 4)).map(lambda widths: (*widths, 4)),
    "length_penalty": st.floats(-16, 16),
    "early_stopping": st.integers(0, 2),
    "beam_search_diversity_rate": biases,
}
EXCLUSIVE_OPTIONS = dict(
    zip(GRAMMAR_FIELDS, [names, st.booleans(), names, small_tuples(names, 1)], strict=True)
)
EXCLUSIVE_OPTIONS["ignore_eos"] = st.booleans()
REQUIRED_OPTIONS = {
    "max_tokens": st.integers(9, 2**31 - 1),
    "seed": st.integers(-(2**63), 2**63 - 1),
}
sampling_configs = st.builds(
    lambda common, decoding, exclusive: SamplingConfig(**common, **decoding, **exclusive),
    st.fixed_dictionaries(REQUIRED_OPTIONS, optional=COMMON_OPTIONS),
    st.fixed_dictionaries({}, optional=SAMPLER_OPTIONS)
    | st.fixed_dictionaries({"beam_width": st.just(4)}, optional=BEAM_OPTIONS),
    st.one_of(st.fixed_dictionaries({name: value}) for name, value in EXCLUSIVE_OPTIONS.items()),
)
prompts = small_tuples(tokens, 1).map(list)
requests = st.builds(
    TokenizedRequest,
    prompts,
    sampling_configs,
    small_tuples(small_tuples(tokens, 1)),
    st.text(max_size=8),
)
ranges = st.builds(
    lambda group, start, length: TokenRange(group, start, start + length),
    counts,
    counts,
    st.integers(1, 99),
)
entries = st.lists(st.builds(TokenLogprob, logprobs, small_tuples(st.tuples(tokens, logprobs))))

CODECS = {
    "peer_info": (peer_infos, codec.encode_peer_info, codec.decode_peer_info),
    "request": (requests, codec.encode_tokenized_request, codec.decode_tokenized_request),
    "range": (ranges, codec.encode_token_range, codec.decode_token_range),
    "logprobs": (entries, codec.encode_logprobs, codec.decode_logprobs),
}
PEER_INFO = PeerInfo(
    {"rope": "1"},
    "tokenizer",
    WeightsVersion("fingerprint", "float32"),
    KVLayout((LayerGroup((0, 1)), LayerGroup((2, 3), 24)), 2, 16, "float32", 16),
)


def serialize_and_parse(message):
    return codec.parse_message(type(message), message.SerializeToString())


@pytest.mark.parametrize("name", CODECS)
@hypothesis_settings
@given(data=st.data())
def test_value_round_trips(name, data):
    values, encode, decode = CODECS[name]
    value = data.draw(values)
    assert decode(serialize_and_parse(encode(value))) == value


@hypothesis_settings
@given(sampling_configs)
def test_option_explicitly_set_to_its_default_stays_set(sampling):
    decoded = codec.decode_sampling(serialize_and_parse(codec.encode_sampling(sampling)))
    assert decoded.model_fields_set == sampling.model_fields_set


def test_message_class_and_strategies_have_the_same_options():
    strategy_options = {
        *REQUIRED_OPTIONS,
        *COMMON_OPTIONS,
        *SAMPLER_OPTIONS,
        *BEAM_OPTIONS,
        *EXCLUSIVE_OPTIONS,
        "beam_width",
    }
    message_fields = set(sampling_pb2.SamplingConfig.DESCRIPTOR.fields_by_name)
    assert message_fields == set(SamplingConfig.model_fields) == strategy_options


def corrupt_bytes(data, rng):
    """Mutate a few ranges of valid `data`, because fully random bytes seldom parse."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        length = rng.choice([0, 1, 1, 1, 2, 8, len(data)])
        data[start : start + length] = rng.randbytes(rng.choice([length, length, 0]))
    return bytes(data)


SAMPLING = SamplingConfig(max_tokens=3, seed=1, top_p=0.5, logit_bias={1: 2}, stop=["a"])


@pytest.mark.parametrize(
    ("message", "decode", "expected_error"),
    [
        (
            codec.encode_peer_info(PEER_INFO),
            lambda message: validate_worker_peer(
                PEER_INFO, message, local_name="local", remote_name="remote"
            ),
            IncompatiblePeerError,
        ),
        (codec.encode_peer_info(PEER_INFO), codec.decode_peer_info, WireError),
        (
            codec.encode_tokenized_request(TokenizedRequest([1], SAMPLING, ((2, 3),))),
            codec.decode_tokenized_request,
            InvalidRequestError,
        ),
        (codec.encode_token_range(TokenRange(1, 2, 3)), codec.decode_token_range, WireError),
        (codec.encode_logprobs([TokenLogprob(-1, ((2, -1),))]), codec.decode_logprobs, WireError),
    ],
    ids=["validated_peer_info", "peer_info", "request", "range", "logprobs"],
)
def test_corrupt_bytes_decode_or_raise_a_typed_error(message, decode, expected_error):
    rng, decoded = random.Random(0), 0
    for _ in range(2000):
        with contextlib.suppress(WireError, expected_error):
            decode(
                codec.parse_message(type(message), corrupt_bytes(message.SerializeToString(), rng))
            )
            decoded += 1
    assert 0 < decoded < 2000


def test_corrupt_bytes_of_any_message_parse_or_raise_wire_error():
    rng, classes, num_rejected = random.Random(0), goldens.get_message_classes(), 0
    for golden in goldens.read_goldens() * 50:
        try:
            codec.parse_message(
                classes[golden["message"]], corrupt_bytes(bytes.fromhex(golden["hex"]), rng)
            )
        except WireError:
            num_rejected += 1
    assert num_rejected > 1000


@pytest.mark.parametrize(
    "path",
    [
        *("wire_version", "instance_id", "model_config", "tokenizer_fingerprint"),
        *(f"weights.{field.name}" for field in hello_pb2.Weights.DESCRIPTOR.fields),
        *(f"kv_layout.{field.name}" for field in hello_pb2.KVLayout.DESCRIPTOR.fields),
        *(f"group.{field.name}" for field in hello_pb2.LayerGroup.DESCRIPTOR.fields),
    ],
)
def test_missing_handshake_field_is_not_read_as_zero(path):
    message = codec.encode_peer_info(PEER_INFO)
    parent, _, name = path.rpartition(".")
    parts = {"weights": message.weights, "kv_layout": message.kv_layout, "": message}
    (parts | {"group": message.kv_layout.groups[0]})[parent].ClearField(name)
    with pytest.raises(WireError, match=rf"\.{name} is missing"):
        codec.decode_peer_info(message)


@pytest.mark.parametrize("name", ["max_tokens", "seed"])
def test_request_requires_max_tokens_and_seed(name):
    message = work_pb2.Start(prompt=[1], sampling=codec.encode_sampling(SAMPLING))
    message.sampling.ClearField(name)
    with pytest.raises(WireError, match=name):
        codec.decode_tokenized_request(message)
