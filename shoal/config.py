"""Every setting, defined once. A field is a Python argument, a flag, and a key in a config file."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Self

import msgpack

from shoal._fields import (
    BOOLEAN,
    NUMBER,
    SIZE,
    TEXT,
    Checked,
    Rule,
    choice,
    integer,
    listed,
    nested,
    number,
    refuse_unknown,
    setting,
)
from shoal.errors import ConfigError


def _parse_key(key: Any) -> str:
    if not isinstance(key, str) or not re.fullmatch("[!-~]+", key):
        raise ConfigError("a key must be printable ASCII text without spaces")  # which, unlike others, is not shown
    return key


_FORMAT_VERSION = 1
_POSITIVE = integer(1)
_FRACTION = NUMBER.where("a number between 0 and 1, both excluded", lambda x: 0 < x < 1)
_SOME_BYTES = SIZE.where("a size above 0, such as 128KiB", bool)
_ENDPOINT = TEXT.where(
    "an address such as tcp://127.0.0.1:5557 or, to connect to a reader, >tcp://HOST:PORT",
    lambda text: text.startswith(("tcp://", ">tcp://")) and 0 < int(text.rpartition(":")[2]) < 2**16,
).or_none
_KEY = Rule("printable ASCII without spaces", _parse_key).or_none
_BODY_SIZE = SIZE.where("a size from 1KiB to 1GiB", lambda x: 2**10 <= x <= 2**30)
# Workers have a working folder and a home of their own.
_FOLDER = Rule("a folder's path", lambda path: os.path.abspath(os.path.expanduser(TEXT.parse(os.fspath(path)))), "DIR")
_ARGUMENTS = Rule("a JSON object", lambda x: json.loads(json.dumps({**(json.loads(x) if isinstance(x, str) else x)})))
_BLOCK_SIZE = _POSITIVE.where("a power of two from 2 to 4096", lambda x: 2 <= x <= 4096 and x.bit_count() == 1)


@dataclass(frozen=True, kw_only=True)
class KvCacheConfig(Checked):
    """How each worker's KV cache is sized, shared and reported."""

    enable_block_reuse: bool = setting(True, BOOLEAN, "Share cached blocks between requests.")
    tokens_per_block: int = setting(32, _BLOCK_SIZE, "Tokens in a block: a power of two.")
    max_tokens: int | None = setting(
        None, _POSITIVE.or_none, "Cap on each worker's device pool, in tokens.", flag="kv_max_tokens"
    )
    free_gpu_memory_fraction: float = setting(
        0.9, _FRACTION, "Cap on the device pool, as a share of the memory that is free after loading."
    )
    max_gpu_total_bytes: int = setting(
        0, SIZE, "Cap on the device pool, in bytes. 0 is none, but 2GiB on a CPU with no cap in tokens."
    )
    host_cache_size: int | None = setting(
        None, SIZE.or_none, "Host memory for each worker, to which evicted blocks are offloaded."
    )
    secondary_offload_min_priority: int = setting(
        30, integer(0, 100), "An evicted block of lower priority is dropped, not offloaded."
    )
    enable_partial_reuse: bool = setting(True, BOOLEAN, "Reuse the leading part of a block too.")
    copy_on_partial_reuse: bool = setting(
        True, BOOLEAN, "Copy a partly matched block. Otherwise only an idle last block is taken over."
    )
    max_attention_window: tuple[int, ...] | None = setting(
        None, listed(_POSITIVE, 1024).or_none, "Narrow each layer's window. The list repeats. Default: the model's."
    )
    sink_token_length: int | None = setting(None, integer(0).or_none, "Leading tokens that every window sees as well.")
    cross_kv_cache_fraction: float = setting(
        0.5, _FRACTION, "An encoder-decoder model's share of the pool for its inputs."
    )
    event_buffer_max_size: int = setting(
        10_000, integer(0), "KV events kept for a reader before it gets a snapshot. 0 turns events off."
    )
    attention_dp_events_gather_period_ms: int = setting(
        5, integer(1, 60_000), "Time between gathers of KV events from all ranks."
    )
    use_uvm: bool = setting(
        False,
        BOOLEAN.where("false (to hold more than the device does, set host_cache_size)", lambda x: not x),
        "Only false is accepted: use --host-cache-size.",
    )
    dtype: str = setting(
        "auto",
        choice("auto", "fp8", "nvfp4"),
        "The type of cached keys and values. auto: the weights'.",
        flag="kv_cache_dtype",
    )
    cache_reuse: int = setting(
        0, integer(0), "Also reuse runs of at least so many tokens at other positions, which is not exact. 0 is off."
    )

    disk_cache_dir: str | None = setting(
        None, _FOLDER.or_none, "A folder on each node, in which blocks outlive the workers."
    )
    disk_cache_size: int | None = setting(
        None, _SOME_BYTES.or_none, "Cap on that folder, which a node's workers share. Default: 16GiB."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for tier in ("host_cache_size", "disk_cache_dir"):
            if getattr(self, tier) and not self.enable_block_reuse:
                raise ConfigError(f"{tier} holds blocks for reuse, so it needs enable_block_reuse")
        if self.cache_reuse and not self.enable_block_reuse:
            raise ConfigError("cache_reuse moves cached tokens, so it needs enable_block_reuse")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Also reads TensorRT-LLM's retired `onboard_blocks`."""
        if "onboard_blocks" in values:
            values = dict(values)
            if not BOOLEAN.parse(values.pop("onboard_blocks")):
                message = "onboard_blocks=false is ignored: blocks come back whenever host_cache_size is set"
                warnings.warn(message, stacklevel=2)
        return super().from_dict(values)

    def to_bytes(self) -> bytes:
        """A versioned msgpack form, which every later release reads."""
        return bytes(msgpack.packb({"version": _FORMAT_VERSION, "fields": asdict(self)}))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            stored = msgpack.unpackb(data)
            version, values = stored["version"], dict(stored["fields"])
        except (ValueError, TypeError, KeyError):
            raise ConfigError("these bytes did not come from KvCacheConfig.to_bytes()") from None
        if version != _FORMAT_VERSION:
            raise ConfigError(f"this KvCacheConfig has format {version!r}; upgrade Shoal to read it")
        return cls.from_dict(values)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_bytes, (self.to_bytes(),)


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Checked):
    """What to run, and where."""

    model: str = setting("", TEXT)
    revision: str | None = setting(None, TEXT.or_none, "A branch, tag or commit of a hub model.")
    served_model_name: str | None = setting(None, TEXT.or_none, "The name that clients use. Default: MODEL.")
    load_format: str = setting("auto", choice("auto", "dummy"), "dummy makes random weights from the config.")
    dtype: str = setting(
        "auto", choice("auto", "float32", "bfloat16", "float16"), "The weights' type. auto: the checkpoint's."
    )
    device: str = setting("auto", choice("auto", "cuda", "cpu"), "auto: cuda if the cluster has a GPU.")
    workers: int | None = setting(
        None, integer(1, 4096).or_none, "Ranks, each with its own requests. Default: for all free GPUs, else one."
    )
    tensor_parallel_size: int = setting(1, integer(1, 256), "Processes, one for each GPU, that make up a worker.")
    expert_parallel: bool = setting(False, BOOLEAN, "Divide a model's experts among the workers.")
    prefill_workers: int = setting(0, integer(0, 4095), "How many of the workers only prefill long prompts.")
    prefill_min_tokens: int = setting(512, _POSITIVE, "Uncached tokens from which a prompt goes to one of those.")
    cpu_threads: int | None = setting(
        None, integer(1, 1024).or_none, "Threads for each CPU worker. Default: its share of the node's cores."
    )
    ray_address: str | None = setting(
        None, TEXT.or_none, "A Ray cluster to join. Default: the enclosing Ray job's, else a private one."
    )
    placement_timeout: float = setting(
        120.0, number(1, 86_400), "Seconds to wait for the cluster to find room for the workers."
    )
    worker_timeout: float = setting(
        15.0, number(2, 86_400), "Seconds that a worker may neither step nor compute, before it is replaced."
    )
    step_timeout: float = setting(300.0, number(2, 86_400), "Seconds that a worker may compute one step.")
    max_model_len: int | None = setting(
        None, integer(2).or_none, "Most tokens in a prompt and its answer. Default: all that fit."
    )
    max_num_seqs: int | None = setting(
        None, integer(1, 8192).or_none, "Most running requests on a worker. Default: 256 (GPU), 64 (CPU)."
    )
    max_num_batched_tokens: int | None = setting(
        None, integer(1, 2**20).or_none, "Most tokens in a step. Default: 8192 (GPU), 512 (CPU)."
    )
    speculative_tokens: int = setting(
        0, integer(0, 64), "Most tokens to guess ahead, from repeats in a request's own text. Answers do not change."
    )
    stream_period_ms: float | None = setting(
        None, number(0, 600_000).or_none, "Least time between a stream's middle pieces. Default: 0 (GPU), 30 (CPU)."
    )
    exact: bool | None = setting(
        None, BOOLEAN.or_none, "Bit-equal answers in any batch. Default: on for CPUs, off for GPUs."
    )
    enforce_eager: bool = setting(False, BOOLEAN, "Launch steps op by op, without graphs.")
    routing: str = setting(
        "cache-aware", choice("cache-aware", "least-loaded", "round-robin"), "How a request's worker is chosen."
    )
    peer_bytes_per_second: int = setting(
        10**9, SIZE, "The speed at which blocks move between workers, to weigh against computing them. 0: never."
    )
    kv_connector: str | None = setting(
        None, TEXT.or_none, "An outside store of blocks, as package.module:Class. See shoal.cache.Connector."
    )
    kv_connector_extra_config: dict[str, Any] | None = setting(None, _ARGUMENTS.or_none, "Its arguments, as JSON.")
    kv_cache_config: KvCacheConfig = setting(KvCacheConfig(), nested(KvCacheConfig))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.routing == "cache-aware" and not self.kv_cache_config.event_buffer_max_size:
            raise ConfigError("cache-aware routing needs KV events: raise event_buffer_max_size, or "
                              "set routing to least-loaded")  # fmt: skip
        if self.exact and self.kv_cache_config.cache_reuse:
            raise ConfigError("cache_reuse is approximate, so it cannot go with exact: leave one of them out")
        self._check_travel()

    def _check_travel(self) -> None:
        cache = self.kv_cache_config
        if self.kv_connector_extra_config and not self.kv_connector:
            raise ConfigError("kv_connector_extra_config needs kv_connector")
        if self.kv_connector and cache.disk_cache_dir:
            raise ConfigError("kv_connector takes the place of the disk tier: leave out it or disk_cache_dir")
        if (self.kv_connector or self.prefill_workers) and not cache.enable_block_reuse:
            raise ConfigError("kv_connector and prefill_workers move blocks for reuse, so they need enable_block_reuse")
        if self.expert_parallel and self.workers == 1:
            raise ConfigError("expert_parallel divides the experts among the workers: set workers to 2 or more")
        if self.prefill_min_tokens != EngineConfig.prefill_min_tokens and not self.prefill_workers:
            raise ConfigError("prefill_min_tokens needs prefill_workers")
        if self.prefill_workers and self.expert_parallel:
            raise ConfigError("expert_parallel ranks step together, so prefill_workers would spare none of them")
        if self.prefill_workers and not self.peer_bytes_per_second:
            raise ConfigError("prefill_workers move blocks between workers: set peer_bytes_per_second above 0")
        if self.workers and self.prefill_workers >= self.workers:
            raise ConfigError(f"prefill_workers are among the workers: set workers above {self.prefill_workers}")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Cache settings may also stand at the top, under their flags' names. There they win."""
        flat = {field.metadata["flag"] or field.name: field.name for field in fields(KvCacheConfig)}
        flat["onboard_blocks"] = "onboard_blocks"
        refuse_unknown(values, [*(field.name for field in fields(cls)), *flat], ConfigError)
        own = {key: value for key, value in values.items() if key not in flat}
        cache = own.get("kv_cache_config") or {}
        cache = asdict(cache) if isinstance(cache, KvCacheConfig) else cache
        if isinstance(cache, Mapping):
            cache = {**cache, **{flat[key]: value for key, value in values.items() if key in flat}}
        own["kv_cache_config"] = cache
        return cls(**own)


@dataclass(frozen=True, kw_only=True)
class ServerConfig(Checked):
    """Where `shoal serve` listens."""

    host: str = setting("127.0.0.1", TEXT, "The address to listen on.")
    port: int = setting(8000, integer(0, 65535), "The HTTP port. 0 takes any free one.")
    grpc_port: int = setting(50051, integer(0, 65535), "The gRPC port. 0 takes any free one.")
    api_key: str | None = setting(
        None, _KEY, "Require this key of every call but health checks. Also from SHOAL_API_KEY."
    )
    admin_key: str | None = setting(
        None, _KEY, "Require this key for scaling and KV events. Also from SHOAL_ADMIN_KEY."
    )
    ssl_certfile: str | None = setting(None, TEXT.or_none, "Serve both doors over TLS, with this PEM certificate.")
    ssl_keyfile: str | None = setting(None, TEXT.or_none, "Its private key, unless that file holds it too.")
    max_queued_requests: int = setting(
        1024, integer(0), "Requests that may wait, beyond those that the workers run at once. More get 429."
    )
    max_body_size: int = setting(32 << 20, _BODY_SIZE, "The largest HTTP body or gRPC message.")
    reader_timeout: float = setting(300.0, number(0.1, 86_400), "Seconds that a stream waits for a client to read on.")
    drain_timeout: float = setting(30.0, number(0, 86_400), "Seconds that open requests get after SIGTERM.")
    kv_events_endpoint: str | None = setting(
        None, _ENDPOINT, "Publish KV events in vLLM's format here, on the port plus the rank. They reveal prompts."
    )
    kv_events_replay_endpoint: str | None = setting(None, _ENDPOINT, "Answer requests for missed events here.")
    kv_events_topic: str | None = setting(None, TEXT.or_none, "The topic of published events. Default: none.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ssl_keyfile and not self.ssl_certfile:
            raise ConfigError("ssl_keyfile needs ssl_certfile")
        if (self.kv_events_replay_endpoint or self.kv_events_topic) and not self.kv_events_endpoint:
            raise ConfigError("a topic or a replay endpoint needs kv_events_endpoint, such as tcp://127.0.0.1:5557")


@dataclass(frozen=True, kw_only=True)
class SimulationConfig(Checked):
    """The figures that stand in for a GPU and a model in `shoal simulate`."""

    prefill_tokens_per_second: float = setting(20_000, number(1, 1e12), "Prompt tokens that a worker computes.")
    decode_step_ms: float = setting(15, number(0, 1e6), "The time for each token of an answer.")
    kv_bytes_per_token: int = setting(128 << 10, _SOME_BYTES, "What a token takes in the host tier.")
    host_bytes_per_second: int = setting(25 * 10**9, _SOME_BYTES, "The speed of a load from the host tier.")
