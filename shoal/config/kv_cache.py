"""The settings of each worker's KV cache."""

import os
import warnings
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import msgpack

from shoal._fields import (
    BOOLEAN,
    NUMBER,
    POSITIVE,
    POSITIVE_SIZE,
    SIZE,
    TEXT,
    Rule,
    Settings,
    choice,
    integer,
    list_of,
    setting,
)
from shoal.errors import ConfigError

_FORMAT_VERSION = 1
# Fields of TensorRT-LLM's cache config that have no counterpart here, and are accepted as hints.
TENSORRT_FIELDS = (
    *("onboard_blocks", "use_kv_cache_manager_v2", "max_util_for_resume", "iteration_stats_interval"),
    *("mamba_ssm_cache_dtype", "mamba_ssm_stochastic_rounding", "mamba_ssm_philox_rounds"),
    *("mamba_state_cache_interval", "mamba_state_config", "block_reuse_policy"),
)
_FRACTION = NUMBER.where("a number between 0 and 1, both excluded", lambda x: 0 < x < 1)
# Made absolute here, because a worker has its own working folder and home.
_FOLDER = Rule("a folder's path", lambda path: os.path.abspath(os.path.expanduser(TEXT.parse(os.fspath(path)))), "DIR")
_BLOCK_SIZE = POSITIVE.where("a power of two from 2 to 4096", lambda x: 2 <= x <= 4096 and x.bit_count() == 1)


@dataclass(frozen=True, kw_only=True)
class KvCacheConfig(Settings):
    """The settings of each worker's KV cache: its size, prefix caching, the host and disk tiers, and KV events.

        config = KvCacheConfig(host_cache_size="4GiB", dtype="fp8")
        engine = Engine(model, kv_cache_config=config)

    The fields are named as in TensorRT-LLM. Each is also an argument of `Engine`, where `max_tokens` is called
    `kv_max_tokens` and `dtype` is called `kv_cache_dtype`. A size is a number of bytes, or text such as "512MiB" or
    "4GB". The smallest of `max_tokens`, `free_gpu_memory_fraction` and `max_gpu_total_bytes` sets the size of the cache
    on the device. A bad value raises `ConfigError`.
    """

    enable_block_reuse: bool = setting(
        True, BOOLEAN, "Prefix caching: reuse the KV blocks of earlier requests with the same prefix."
    )
    tokens_per_block: int = setting(32, _BLOCK_SIZE, "The KV cache's block size, in tokens: a power of two.")
    max_tokens: int | None = setting(
        None, POSITIVE.or_none, "Cap on each worker's KV cache on the device, in tokens.", flag="kv_max_tokens"
    )
    free_gpu_memory_fraction: float = setting(
        0.9,
        _FRACTION,
        "Cap on the KV cache on the device, as a fraction of the memory that weights and activations leave free.",
    )
    max_gpu_total_bytes: int = setting(
        0,
        SIZE,
        "Cap on the KV cache on the device, in bytes. 0 is no cap, except on a CPU with no cap in tokens: then 2GiB.",
    )
    host_cache_size: int | None = setting(
        None,
        SIZE.or_none,
        "Host memory for KV offloading, for each worker or, with tensor parallelism, each shard. Blocks evicted from "
        "the device are kept there. Default: none.",
    )
    secondary_offload_min_priority: int = setting(
        30,
        integer(0, 100),
        "An evicted block with a retention priority below this is dropped, not offloaded to the host.",
    )
    enable_partial_reuse: bool = setting(
        True, BOOLEAN, "Let a prefix cache hit end inside a block, and not only at a block boundary."
    )
    copy_on_partial_reuse: bool = setting(
        True,
        BOOLEAN,
        "Copy a partly matched block. If off, one is reused only by taking it over, which needs it to be the last of "
        "its prefix and not in use.",
    )
    max_attention_window: tuple[int, ...] | None = setting(
        None,
        list_of(POSITIVE, 1024).or_none,
        "Sliding-window sizes in tokens, one for each layer; a shorter list repeats. They can only narrow the model's "
        "own. Default: the model's.",
    )
    sink_token_length: int | None = setting(
        None, integer(0).or_none, "Attention sinks: the number of leading tokens that every sliding window also sees."
    )
    cross_kv_cache_fraction: float = setting(
        0.5, _FRACTION, "The fraction of an encoder-decoder model's KV cache that goes to cross-attention."
    )
    event_buffer_max_size: int = setting(
        10_000,
        integer(0),
        "KV events buffered for a slow reader, beyond which it gets a snapshot instead. 0 turns them off for "
        "readers, but not for routing.",
    )
    attention_dp_events_gather_period_ms: int = setting(
        5, integer(1, 60_000), "Milliseconds between the gathers of KV events from all workers."
    )
    use_uvm: bool = setting(
        False,
        BOOLEAN.where("false (to hold more than the device does, set host_cache_size)", lambda x: not x),
        "Unified memory is not supported, so only false is accepted. Use --host-cache-size.",
    )
    dtype: str = setting(
        "auto",
        choice("auto", "fp8", "nvfp4"),
        "The dtype of cached keys and values. fp8 and nvfp4 quantise them; auto is the model's dtype.",
        flag="kv_cache_dtype",
    )
    cache_reuse: int = setting(
        0,
        integer(0),
        "Also reuse cached runs of at least this many tokens that now stand at other positions. The output is "
        "approximate. 0 is off.",
    )
    disk_cache_dir: str | None = setting(
        None,
        _FOLDER.or_none,
        "The folder of the disk tier on each node. Its KV blocks survive restarts. Default: no disk tier.",
    )
    disk_cache_size: int | None = setting(
        None, POSITIVE_SIZE.or_none, "Cap on the disk tier, which a node's workers share. Default: 16GiB."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for tier in ("host_cache_size", "disk_cache_dir"):
            if getattr(self, tier) and not self.enable_block_reuse:
                raise ConfigError(f"{tier} holds blocks for reuse, so it needs enable_block_reuse")
        if self.cache_reuse and not self.enable_block_reuse:
            raise ConfigError("cache_reuse reuses cached tokens at other positions, so it needs enable_block_reuse")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Construct it from a mapping of field names to values, such as TensorRT-LLM writes. None is the default."""
        if not isinstance(values, Mapping):
            raise TypeError("a KvCacheConfig is made from a mapping")
        values = {name: value for name, value in values.items() if value is not None}
        if not BOOLEAN.parse(values.get("onboard_blocks", True)):
            message = "onboard_blocks=false is ignored: blocks come back whenever host_cache_size is set"
            warnings.warn(message, stacklevel=2)
        if (state_dtype := values.get("mamba_ssm_cache_dtype", "auto")) not in ("auto", "float32"):
            raise ConfigError(f"mamba_ssm_cache_dtype must be auto or float32, not {state_dtype!r:.80}")
        return super().from_dict({name: value for name, value in values.items() if name not in TENSORRT_FIELDS})

    def to_bytes(self) -> bytes:
        """Serialise it as versioned msgpack, which `from_bytes` reads in this and every later release."""
        return bytes(msgpack.packb({"version": _FORMAT_VERSION, "fields": asdict(self)}))

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read what `to_bytes` wrote. Raises `ConfigError` for other bytes, or for a newer format."""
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
