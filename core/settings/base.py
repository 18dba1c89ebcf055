"""The base class of all settings, and the settings that every process has."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field


class SettingsModel(BaseModel):
    """Each field is both a `--flag` and a key of the config file."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class NodeSettings(SettingsModel):
    """Settings of every process. Admin clients use `peer_timeout_s` and `cluster_tls_ca`."""

    model: str = Field(
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        description="A Hugging Face model name or a local directory.",
    )
    host: str = Field(default="127.0.0.1", description="The address to listen on.")
    advertised_host: str | None = Field(
        default=None,
        description="The address that peers connect to. Default: host, or this machine's.",
    )
    peer_timeout_s: float = Field(
        default=10.0,
        gt=0,
        description="A peer that does not respond for this long is considered dead.",
    )
    start_timeout_s: float = Field(
        default=600.0, gt=0, description="Timeout for loading the model and joining the router."
    )
    cluster_tls_cert: Path | None = Field(
        default=None, description="PEM certificate chain for the control port and the workers."
    )
    cluster_tls_key: Path | None = Field(
        default=None, description="Private key of cluster_tls_cert."
    )
    cluster_tls_ca: Path | None = Field(
        default=None,
        description="PEM certificate of the cluster's certificate authority; enables TLS.",
    )
