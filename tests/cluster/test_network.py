import socket

import pytest

from kvbaton.core.network import is_loopback


@pytest.mark.parametrize(
    ("host", "expected"),
    [("127.0.0.2", True), ("::1", True), ("localhost", True), ("0.0.0.0", False), ("::", False)],
)
def test_is_loopback(host, expected):
    assert is_loopback(host) == expected


def test_name_with_one_external_address_is_not_loopback(monkeypatch):
    addresses = [(socket.AF_INET, 0, 0, "", (ip, 0)) for ip in ("127.0.0.1", "192.0.2.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: addresses)
    assert not is_loopback("localhost")
