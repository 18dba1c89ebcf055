"""The shared secret that authenticates calls to the control port and to workers."""

import contextlib
import os
import secrets
import tempfile
from pathlib import Path

from .errors import SettingsError

TOKEN_VARIABLE = "KVBATON_TOKEN"


def get_cluster_token() -> str:
    """Return KVBATON_TOKEN, or else the content of a token file that is created on first use."""
    token = os.environ.get(TOKEN_VARIABLE, "").strip() or _read_or_create_token()
    if not (token and token.isascii() and token.isprintable()):
        raise SettingsError(f"the cluster token must be printable ASCII; set {TOKEN_VARIABLE}")
    return token


def _read_or_create_token() -> str:
    directory = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config") / "kvbaton"
    path = directory / "token"
    if not path.exists():
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        # link() is atomic and never overwrites, so concurrent processes all read the same token.
        with tempfile.NamedTemporaryFile("w", dir=directory) as temporary_file:
            temporary_file.write(secrets.token_urlsafe(32))
            temporary_file.flush()
            with contextlib.suppress(FileExistsError):
                os.link(temporary_file.name, path)
    return path.read_text().strip()
