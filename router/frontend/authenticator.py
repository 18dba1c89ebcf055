"""API key authentication, and prefix cache isolation between keys."""

import hashlib
import hmac
import os
from collections.abc import Mapping
from pathlib import Path

from ...core.errors import AuthenticationError, SettingsError
from ...core.network import is_loopback
from ...core.settings.frontend import API_KEY_VARIABLE, FrontendSettings


class Authenticator:
    def __init__(self, settings: FrontendSettings) -> None:
        self._key_digests = [_hash_key(key) for key in _load_api_keys(settings.api_key_file)]
        self._share_cache_across_keys = settings.share_cache_across_keys
        if self._key_digests and settings.allow_anonymous:
            raise SettingsError("allow_anonymous conflicts with the API keys; set only one of them")
        if not (self._key_digests or settings.allow_anonymous or is_loopback(settings.host)):
            raise SettingsError(
                f"host {settings.host!r} is not a loopback address, and no API key is set; "
                f"set {API_KEY_VARIABLE} or api_key_file, or pass --allow-anonymous"
            )

    def authenticate(self, headers: Mapping[str, str]) -> bytes:
        """Return the digest of the bearer key in `headers`; empty if the server has no keys."""
        if not self._key_digests:
            return b""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key_digest = _hash_key(key.strip())
        # No short-circuit, so that the timing does not reveal which key matched.
        num_matches = sum(hmac.compare_digest(key_digest, digest) for digest in self._key_digests)
        if scheme.lower() != "bearer" or not num_matches:
            raise AuthenticationError(
                "the API key is missing or invalid; send `Authorization: Bearer KEY`, "
                f"or set {API_KEY_VARIABLE} for the kvbaton client"
            )
        return key_digest

    def derive_cache_salt(self, key_digest: bytes, requested_salt: str) -> str:
        """Return a salt that is equal on all routers, and that no other API key can produce."""
        if not key_digest or self._share_cache_across_keys:
            return requested_salt
        return hmac.new(key_digest, requested_salt.encode(), "sha256").hexdigest()


def _hash_key(key: str) -> bytes:
    # Comparing fixed-length digests does not leak the length of a key.
    return hashlib.sha256(key.encode(errors="replace")).digest()


def _load_api_keys(api_key_file: Path | None) -> list[str]:
    keys = [key] if (key := os.environ.get(API_KEY_VARIABLE, "").strip()) else []
    if api_key_file:
        keys += _read_key_file(api_key_file)
    if not all(key.isascii() and key.isprintable() and " " not in key for key in keys):
        raise SettingsError("an API key must be printable ASCII without spaces, one per line")
    return keys


def _read_key_file(path: Path) -> list[str]:
    try:
        lines = [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines()]
    except OSError as error:
        raise SettingsError(f"cannot read api_key_file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"api_key_file {path} is not valid UTF-8; re-encode it") from None
    keys = [line for line in lines if line and not line.startswith("#")]
    if not keys:
        raise SettingsError(f"api_key_file {path} contains no key; write one key per line")
    return keys
