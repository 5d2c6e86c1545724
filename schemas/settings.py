"""Settings, from options or `TOKENTAPE_*` variables. Each role reads only its own class."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, FilePath, SecretStr, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="TOKENTAPE_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )


class LogSettings(Settings):
    kafka: str | None = Field(None, description="Kafka bootstrap servers, as HOST:PORT,...")
    data: Path = Field(
        Path("~/.local/share/tokentape"),
        description="Folder for the embedded log and the edge's index.",
    )
    topic_prefix: str = Field(
        "tokentape",
        pattern=r"^[A-Za-z0-9_-]{1,64}$",
        description="Start of every topic and group name, so deployments can share a cluster.",
    )
    partitions: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="Partitions of a new model's topics, which caps its workers. "
        "Default: 4 on Kafka, 1 embedded.",
    )
    retention_hours: float = Field(
        168, gt=0, description="How long requests, raw tokens and deltas stay on the log."
    )
    compaction_hours: float = Field(
        1, gt=0, description="Erased and replaced values leave the disk within about this long."
    )
    replication: int | None = Field(
        None, ge=1, description="Copies of a new Kafka topic. Default: 3, or all brokers if fewer."
    )
    kafka_tls: bool = Field(False, description="Reach Kafka over TLS.")
    kafka_ca_file: FilePath | None = Field(
        None, description="Trust these PEM certificates, not the system's. Implies --kafka-tls."
    )
    kafka_cert_file: FilePath | None = Field(
        None, description="PEM client certificate, for mutual TLS. Implies --kafka-tls."
    )
    kafka_key_file: FilePath | None = Field(
        None, description="The client certificate's key, if it is in a file of its own."
    )
    kafka_username: str | None = Field(None, description="Log in to Kafka with SASL as this user.")
    kafka_password: SecretStr | None = Field(None, description="That user's password.")
    kafka_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = Field(
        "SCRAM-SHA-512", description="The SASL mechanism."
    )

    @model_validator(mode="after")
    def _check_credentials(self) -> Self:
        if (self.kafka_username is None) != (self.kafka_password is None):
            raise ValueError("--kafka-username and --kafka-password go together")
        if self.kafka_key_file and not self.kafka_cert_file:
            raise ValueError("--kafka-key-file needs --kafka-cert-file")
        return self


class EngineSettings(Settings):
    model: str = Field(DEFAULT_MODEL, description="A Hugging Face model name, or a folder.")
    format: str | None = Field(
        None, description="Output format: a name or a file. Default: detected."
    )
    upstream: str | None = Field(
        None, description="Drive the vLLM or SGLang at this URL, such as http://host:8000/v1."
    )
    upstream_api_key: SecretStr | None = Field(None, description="Key for the upstream engine.")
    upstream_model: str | None = Field(
        None, description="The model's name at the upstream engine. Default: --model, or its only."
    )
    chat_template: Path | None = Field(
        None, description="A Jinja file to use in place of the checkpoint's chat template."
    )
    hold_tool_shape: bool = Field(
        True, description="Hold calls to the format's shape even when tool choice is auto."
    )
    context_length: int | None = Field(
        None, ge=16, description="Most tokens of prompt plus output. Default: the model's own."
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="Where torch runs.")
    dtype: Literal["auto", "float32", "bfloat16"] = Field(
        "auto", description="Precision. Default: bfloat16 where the hardware has it."
    )
    threads: int | None = Field(
        None, ge=1, description="CPU threads for the model. Default: as many as cores are idle."
    )
    cache_tokens: int | None = Field(
        None,
        ge=32,
        description="Size of the key-value cache. Default: 16384 on a CPU, free memory on a GPU.",
    )
    max_batch: int | None = Field(
        None, ge=1, description="Sequences generated at once. Default: 32 on a CPU, else 256."
    )
    prefill_tokens: int | None = Field(
        None,
        ge=1,
        description="Most prompt tokens per step while streams wait. Default: 96 on a CPU, "
        "else 2048.",
    )
    drafts: bool = Field(
        True, description="Guess tokens from earlier text and check them. Output is unchanged."
    )


class WorkerSettings(Settings):
    max_open: int = Field(
        2048, ge=1, description="Responses that a worker holds at once; more wait on the log."
    )
    abandon_seconds: float = Field(
        30, gt=0, description="Foreground work is cancelled after this long with no subscriber."
    )


class JobSettings(Settings):
    batch_window: int | None = Field(
        None,
        ge=1,
        description="Batch lines that generate at once in each partition. "
        "Default: 256, or 1024 shared between more than four.",
    )


class EdgeSettings(Settings):
    host: str = Field("127.0.0.1", description="Address to bind.")
    port: int = Field(8000, ge=0, le=65535, description="Port to bind.")
    api_keys: SecretStr | None = Field(
        None, description="API keys, as TENANT:KEY,... Needed for any address but loopback."
    )
    api_keys_file: FilePath | None = Field(None, description="More keys, one TENANT:KEY a line.")
    allowed_origins: str | None = Field(
        None, description="Web pages that may call the edge, as https://HOST,..."
    )
    reasoning_field: Literal["reasoning", "reasoning_content"] = Field(
        "reasoning", description="The field in which Chat Completions gives reasoning."
    )
    audit_unstored: bool = Field(
        False, description="Keep audit records of responses sent with store=false too."
    )
    max_in_flight: int = Field(
        2048, ge=1, description="Unfinished responses of a model, batches aside; more get a 429."
    )
    max_subscriptions: int = Field(1024, ge=1, description="Subscriptions on one websocket.")
    heartbeat_seconds: float = Field(15, gt=0, description="How often open streams are pinged.")
    slow_reader_seconds: float = Field(
        30, gt=0, description="A subscriber that reads nothing for this long is dropped."
    )
    worker_timeout_seconds: float = Field(
        15, gt=1, description="With no sign of a worker for this long, new requests get a 503."
    )
    stall_seconds: float = Field(
        300, gt=1, description="Begun foreground responses wait this long for a worker to return."
    )
    drain_seconds: float = Field(
        20, ge=0, description="How long open streams may go on once the edge is told to stop."
    )
    audit_key_file: FilePath | None = Field(
        None, description="Ed25519 private key that signs audit exports. Default: one under --data."
    )


class MonitorSettings(Settings):
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="Serve /metrics, /health and /ready on this port."
    )
    metrics_host: str = Field("127.0.0.1", description="Address for that port, which needs no key.")
    log_format: Literal["text", "json"] = Field("text", description="Form of the log output.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="At info there is a line for each response."
    )


class ClientSettings(Settings):
    url: str = Field("http://127.0.0.1:8000", description="Where the edge is.")
    api_key: SecretStr | None = Field(None, description="API key, if the edge asks for one.")
