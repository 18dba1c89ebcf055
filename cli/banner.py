"""The startup banner: a server's addresses, and example commands that can be pasted."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from ..cluster.endpoints import Cluster
from ..core.settings.frontend import API_KEY_VARIABLE
from ..core.settings.roles import RouterSettings
from .admin import DEFAULT_CONTROL_PORT

_CHAT_PROMPT = "What is the capital of France?"
_COMPLETION_PROMPT = "The capital of France is"
_MAX_TOKENS = 32


def print_listening(cluster: Cluster) -> None:
    print(f"Listening at {_format_addresses(cluster)}", flush=True)


def print_ready(cluster: Cluster, settings: RouterSettings) -> None:
    lines = [
        f"Ready at {_format_addresses(cluster)}. Try:",
        f"  {_format_curl_command(cluster, settings)}",
        f"  {_format_generate_command(cluster, settings)}",
    ]
    print("\n".join(lines), flush=True)


def print_detached(cluster: Cluster) -> None:
    port = cluster.control_port
    option = "" if port == DEFAULT_CONTROL_PORT else f" --control-port {port}"
    print(f"To stop it:\n  {_format_program()} down{option}")


def _format_addresses(cluster: Cluster) -> str:
    return f"{cluster.url} (gRPC {cluster.grpc_address}, control {cluster.control_address})"


def _format_curl_command(cluster: Cluster, settings: RouterSettings) -> str:
    path, body = (
        ("chat/completions", {"messages": [{"role": "user", "content": _CHAT_PROMPT}]})
        if cluster.chats
        else ("completions", {"prompt": _COMPLETION_PROMPT})
    )
    arguments = ["curl", f"{cluster.url}/v1/{path}", "-H", "Content-Type: application/json"]
    arguments += ["-d", json.dumps({**body, "max_tokens": _MAX_TOKENS})]
    requires_api_key = settings.api_key_file or os.environ.get(API_KEY_VARIABLE)
    # A here-string keeps the key off curl's command line.
    header = f' -H @- <<< "Authorization: Bearer ${API_KEY_VARIABLE}"' if requires_api_key else ""
    return shlex.join(arguments) + header


def _format_generate_command(cluster: Cluster, settings: RouterSettings) -> str:
    arguments = [_CHAT_PROMPT] if cluster.chats else [_COMPLETION_PROMPT, "--raw"]
    arguments += ["--target", cluster.grpc_address, "--max-tokens", str(_MAX_TOKENS)]
    if settings.tls_cert:
        arguments.append("--tls")
    return f"{_format_program()} generate {shlex.join(arguments)}"


def _format_program() -> str:
    """Return the shell command that runs this installation of kvbaton."""
    script = Path(sys.executable).with_name("kvbaton")
    if not script.exists():
        return shlex.join([sys.executable, "-m", "kvbaton.cli"])
    return "kvbaton" if shutil.which("kvbaton") == str(script) else shlex.quote(str(script))
