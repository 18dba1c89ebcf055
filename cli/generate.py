"""The command that sends one prompt."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ..core.settings.roles import RouterSettings

_DEFAULT_TARGET = f"127.0.0.1:{RouterSettings().grpc_port}"


def generate_text(
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="The text, or - to read stdin.")],
    target: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A router's public gRPC port.")
    ] = _DEFAULT_TARGET,
    max_tokens: Annotated[int, typer.Option(metavar="N", help="Maximum tokens to generate.")] = 256,
    temperature: Annotated[
        float | None, typer.Option(metavar="T", help="0 is greedy. Default: the model's.")
    ] = None,
    seed: Annotated[
        int | None, typer.Option(metavar="N", help="Makes sampling reproducible.")
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, without the chat template.")
    ] = False,
    tls: Annotated[bool, typer.Option("--tls", help="Connect with TLS.")] = False,
    tls_ca: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Connect with TLS, trusting this CA.")
    ] = None,
) -> None:
    """Send a prompt over gRPC and stream the output."""
    from ..client.blocking import Client
    from ..core.sampling import SamplingConfig

    text = sys.stdin.read() if prompt == "-" else prompt
    sampling = SamplingConfig.parse(
        {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    )
    with Client(target, tls=tls_ca or tls) as client:
        for delta in client.stream(text if raw else [{"role": "user", "content": text}], sampling):
            for output in delta.outputs:
                print(output.reasoning, end="", file=sys.stderr, flush=True)
                print(output.text, end="", flush=True)
    print()
