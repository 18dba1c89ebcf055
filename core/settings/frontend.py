"""Settings of the public HTTP and gRPC servers."""

from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from ..errors import InvalidRequestError
from ..sampling import SamplingConfig
from .base import NodeSettings

API_KEY_VARIABLE = "KVBATON_API_KEY"
# The other options change the structure of a reply, or can conflict with a request's options.
_FIELDS_WITH_SERVER_DEFAULT = (
    *("temperature", "top_k", "top_p", "min_p", "max_tokens", "stop", "stop_token_ids"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logprobs_mode"),
)


class FrontendSettings(NodeSettings):
    port: int = Field(default=8000, ge=0, le=65535, description="The OpenAI-compatible HTTP port.")
    grpc_port: int = Field(default=50051, ge=0, le=65535, description="The public gRPC port.")
    served_model_name: str | None = Field(
        default=None, description="The model name in the API. Default: the model as given."
    )
    use_generation_config: bool = Field(
        default=True,
        description="Take unset sampling options from the model's generation_config.json.",
    )
    default_sampling: dict[str, Any] = Field(
        default={}, description="Values for sampling options that a request leaves unset."
    )
    max_request_mb: int = Field(
        default=32,
        ge=1,
        le=1024,
        description="Maximum size of an HTTP body or gRPC request, in MiB.",
    )
    client_timeout_s: float = Field(
        default=300.0,
        gt=0,
        description="A client that stalls this long, sending or reading, is disconnected.",
    )
    api_key_file: Path | None = Field(
        default=None,
        description=f"A file of API keys, one on each line; {API_KEY_VARIABLE} adds one.",
    )
    allow_anonymous: bool = Field(
        default=False, description="Serve without API keys on an address other than loopback."
    )
    share_cache_across_keys: bool = Field(
        default=False,
        description="Let callers with different API keys reuse each other's cached prefixes.",
    )
    tls_cert: Path | None = Field(
        default=None, description="PEM certificate chain for the public ports."
    )
    tls_key: Path | None = Field(default=None, description="Private key of tls_cert.")
    otlp_endpoint: str | None = Field(
        default=None,
        pattern=r"^https?://",
        description="Send OpenTelemetry spans to this OTLP/HTTP URL, such as "
        "http://localhost:4318/v1/traces.",
    )

    @field_validator("default_sampling")
    @classmethod
    def _validate_default_sampling(cls, defaults: dict[str, Any]) -> dict[str, Any]:
        if unsupported := sorted(defaults.keys() - set(_FIELDS_WITH_SERVER_DEFAULT)):
            supported = ", ".join(_FIELDS_WITH_SERVER_DEFAULT)
            raise ValueError(f"{unsupported[0]} cannot have a default; only {supported}")
        try:
            return SamplingConfig.parse(defaults).model_dump(mode="json", exclude_unset=True)
        except InvalidRequestError as error:
            raise ValueError(str(error)) from None
