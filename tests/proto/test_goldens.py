"""This package version parses the messages of every earlier one with wire version 1."""

from kvbaton.proto.codec import decode_peer_info, parse_message
from kvbaton.proto.v1 import hello_pb2
from support import goldens


def test_every_field_of_every_message_has_a_golden():
    missing = [
        golden["message"] for golden in goldens.create_missing_goldens(goldens.read_goldens())
    ]
    assert missing == [], "add them with: python tests/support/goldens.py"


def test_every_golden_parses_to_its_recorded_fields():
    classes = goldens.get_message_classes()
    for golden in goldens.read_goldens():
        message = parse_message(classes[golden["message"]], bytes.fromhex(golden["hex"]))
        assert goldens.convert_to_dict(message) == golden["fields"], golden["message"]


def test_oldest_handshake_has_every_required_field():
    oldest = next(
        golden for golden in goldens.read_goldens() if golden["message"] == "kvbaton.proto.v1.Hello"
    )
    peer_info = decode_peer_info(parse_message(hello_pb2.Hello, bytes.fromhex(oldest["hex"])))
    assert peer_info.instance_id == oldest["fields"]["instance_id"]
    assert peer_info.layout.head_dim == oldest["fields"]["kv_layout"]["head_dim"]
