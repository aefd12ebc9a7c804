"""The settings of `shoal serve` that are not the engine's."""

import re
from dataclasses import dataclass
from typing import Any

from shoal._fields import (
    BOOLEAN,
    SIZE,
    TEXT,
    Rule,
    Settings,
    choice,
    integer,
    list_of,
    number,
    setting,
)
from shoal.errors import ConfigError


def _parse_api_key(key: Any) -> str:
    if not isinstance(key, str) or not re.fullmatch("[!-~]+", key):
        raise ConfigError("a key must be printable ASCII text without spaces")  # never echo a secret
    return key


_ZMQ_ENDPOINT = TEXT.where(
    "an address such as tcp://127.0.0.1:5557 or, to connect to a reader, >tcp://HOST:PORT",
    lambda text: text.startswith(("tcp://", ">tcp://")) and 0 < int(text.rpartition(":")[2]) < 2**16,
).or_none
_API_KEY = Rule("printable ASCII without spaces", _parse_api_key).or_none
_ORIGIN = TEXT.where(
    "* or one origin such as https://app.example:8080, without a path",
    lambda text: bool(re.fullmatch(r"\*|[A-Za-z][\w+.-]*://[^\s/?#,*\"']+/?", text)),
)
_CLUSTER_NAME = TEXT.where(
    "1 to 63 letters, digits, dots, dashes or underscores",
    lambda text: bool(re.fullmatch(r"[\w.-]{1,63}", text, re.ASCII)),
).or_none
_BODY_SIZE = SIZE.where("a size from 1KiB to 1GiB", lambda x: 2**10 <= x <= 2**30)


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Settings):
    """The settings of `shoal serve`: addresses, authentication, admission limits and the publishing of KV events."""

    host: str = setting("127.0.0.1", TEXT, "The address to listen on.")
    port: int = setting(8000, integer(0, 65535), "The HTTP port. 0 takes any free one.")
    grpc_port: int = setting(50051, integer(0, 65535), "The gRPC port. 0 takes any free one.")
    api_server_count: int | None = setting(
        None,
        integer(1, 256).or_none,
        "Run this many front ends on the same ports, each in a process of its own that is replaced if it dies. "
        "Default: one, in the command's own process unless the cluster is named.",
    )
    name: str | None = setting(
        None,
        _CLUSTER_NAME,
        "Give the cluster this name. Its workers then outlive this command, until `shoal stop NAME`. It needs a Ray "
        "cluster.",
    )
    join: str | None = setting(
        None, _CLUSTER_NAME, "Add front ends to the running cluster of this name. It takes no MODEL."
    )
    api_key: str | None = setting(
        None, _API_KEY, "Require this key on every call but health checks. Default: SHOAL_API_KEY."
    )
    admin_key: str | None = setting(
        None,
        _API_KEY,
        "Require this key for scaling, rolls, KV events, LoRA adapters and weight updates. Default: SHOAL_ADMIN_KEY.",
    )
    ssl_certfile: str | None = setting(None, TEXT.or_none, "Serve HTTP and gRPC over TLS, with this PEM certificate.")
    ssl_keyfile: str | None = setting(
        None, TEXT.or_none, "The certificate's private key, if it is in a file of its own."
    )
    allowed_origins: tuple[str, ...] = setting(
        (), list_of(_ORIGIN, 256), "Let web pages from this origin call the HTTP API (CORS). * allows all."
    )
    max_queued_requests: int = setting(
        1024,
        integer(0),
        "The most requests that may wait, beyond those that the workers run at once. Further ones get HTTP 429.",
    )
    max_body_size: int = setting(32 << 20, _BODY_SIZE, "The largest HTTP body or gRPC message.")
    reader_timeout: float = setting(
        300.0, number(0.1, 86_400), "End a stream whose client has read nothing for this many seconds."
    )
    drain_timeout: float = setting(
        30.0, number(0, 86_400), "Seconds that requests in flight get to finish after SIGTERM."
    )
    kv_events_endpoint: str | None = setting(
        None,
        _ZMQ_ENDPOINT,
        "Publish KV events over ZeroMQ, as vLLM does. The events reveal prompts.",
    )
    kv_events_replay_endpoint: str | None = setting(
        None, _ZMQ_ENDPOINT, "The ZeroMQ endpoint from which subscribers can replay KV events that they missed."
    )
    kv_events_topic: str | None = setting(None, TEXT.or_none, "The ZeroMQ topic of published KV events. Default: none.")
    kv_events_format: str = setting(
        "vllm",
        choice("vllm", "llm-d"),
        "vllm publishes each worker's KV events on the endpoint's port plus its rank. llm-d publishes those of all "
        "workers on that one port, as if they had one cache.",
    )
    kv_events_salts: bool = setting(
        False, BOOLEAN, "Also publish the blocks that have a cache_salt, and reveal their salts in extra_keys."
    )

    @property
    def has_frontend_processes(self) -> bool:
        """Whether the front ends run apart from the command's own process."""
        return bool(self.api_server_count or self.name or self.join)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name and self.join:
            raise ConfigError("name starts a cluster and join finds a running one: leave one of them out")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ConfigError("ssl_keyfile needs ssl_certfile")
        if (self.kv_events_replay_endpoint or self.kv_events_topic) and not self.kv_events_endpoint:
            raise ConfigError("a topic or a replay endpoint needs kv_events_endpoint, such as tcp://127.0.0.1:5557")
        if (self.kv_events_format != "vllm" or self.kv_events_salts) and not self.kv_events_endpoint:
            raise ConfigError("kv_events_format and kv_events_salts need kv_events_endpoint")
        if self.kv_events_format == "llm-d" and not re.fullmatch("kv@[^@]+@[^@]+", self.kv_events_topic or ""):
            raise ConfigError("llm-d takes the model's name from the topic: set kv_events_topic to kv@POD@MODEL")
