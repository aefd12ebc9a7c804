"""The settings of an engine: the model, the workers, scheduling and routing."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

from shoal._fields import (
    BOOLEAN,
    POSITIVE,
    SIZE,
    TEXT,
    Rule,
    Settings,
    choice,
    integer,
    list_of,
    nested,
    number,
    refuse_unknown,
    setting,
)
from shoal.config.kv_cache import TENSORRT_FIELDS, KvCacheConfig
from shoal.errors import ConfigError

PATH_SETTINGS = ("model", "chat_template", "response_template", "speculative_model")  # each may be a path
MTP = "mtp"  # the `speculative_model` that is the checkpoint's own multi-token-prediction head
_DEFAULT_DRAFT_TOKENS = 5  # with a `speculative_model`
_NAME_LIST = list_of(TEXT, 64).where("a name, or a list of 1 to 64 names", bool)
_NAMES = Rule(_NAME_LIST.expected, lambda x: names if len(names := _NAME_LIST.parse(x)) > 1 else names[0])
_JSON_OBJECT = Rule("a JSON object", lambda x: json.loads(json.dumps({**(json.loads(x) if isinstance(x, str) else x)})))
_PLACEMENT_GROUP = Rule(  # kept as its id, so that a config is plain data
    "", lambda group: TEXT.parse(group.id.hex() if hasattr(group, "bundle_cache") else group), "ID"
).where("a Ray placement group, or its id in hex", lambda text: bool(re.fullmatch("[0-9a-f]{36}", text)))
_LORA_MODULE = TEXT.where("NAME=PATH", lambda text: bool(re.fullmatch(r"[^={]{1,1024}=.+", text)))


def absolute_path(value: str) -> str:
    """A setting that is either a path or a name, such as a hub id: as an absolute path if there is such a file."""
    return os.path.abspath(path) if value != MTP and os.path.exists(path := os.path.expanduser(value)) else value


@dataclass(frozen=True, kw_only=True)
class EngineConfig(Settings):
    """The settings of an engine: the model, the workers and their parallelism, scheduling, routing and KV transfer."""

    model: str = setting("", TEXT)
    revision: str | None = setting(None, TEXT.or_none, "The branch, tag or commit of a Hugging Face Hub model.")
    served_model_name: str | tuple[str, ...] | None = setting(
        None, _NAMES.or_none, "The model's name in the API. Default: MODEL. Of several, metrics use the first."
    )
    model_impl: str = setting(
        "auto",
        choice("auto", "shoal", "transformers"),
        "Whose code runs the model. auto: Shoal's own if it has the model's family, else that of transformers.",
    )
    chat_template: str | None = setting(
        None, TEXT.or_none, "A file with a Jinja chat template, to use in place of the checkpoint's."
    )
    response_template: str | None = setting(
        None,
        TEXT.or_none,
        "How to read tool calls and reasoning from the output: a format's name, or a JSON file. Default: derived from "
        "the chat template.",
    )
    generation_config: str = setting(
        "none",
        choice("none", "auto"),
        "auto takes the sampling parameters that a request leaves unset from the checkpoint's generation_config.json.",
    )
    skip_tokenizer_init: bool = setting(
        False, BOOLEAN, "Load no tokenizer. Prompts must be token ids, and answers have token ids and no text."
    )
    logprobs_mode: str = setting(
        "raw_logprobs",
        choice("raw_logprobs", "processed_logprobs"),
        "What an output token's logprobs describe: the model's own distribution, or the one that the token was drawn "
        "from, after penalties, temperature and filters.",
    )
    load_format: str = setting(
        "auto", choice("auto", "dummy"), "auto loads the checkpoint's weights; dummy makes random ones from its config."
    )
    dtype: str = setting(
        "auto",
        choice("auto", "float32", "bfloat16", "float16"),
        "The dtype of weights and activations. auto: the checkpoint's.",
    )
    device: str = setting(
        "auto", choice("auto", "cuda", "cpu"), "The device that workers run on. auto: cuda if the cluster has a GPU."
    )
    workers: int | None = setting(
        None,
        integer(1, 4096).or_none,
        "The data-parallel size. Each worker has its own scheduler and KV cache. Default: enough to use all free "
        "GPUs, else 1. With autoscaling it is the number at the start, and its default is min_workers.",
    )
    min_workers: int | None = setting(
        None, integer(1, 4096).or_none, "Autoscaling: the fewest workers. Default: 1, plus prefill_workers."
    )
    max_workers: int | None = setting(
        None, integer(1, 4096).or_none, "Turn autoscaling on, with at most this many workers."
    )
    upscale_queue_length: float = setting(
        2.0, number(0.001, 1e6), "Autoscaling: the waiting requests for each worker that count as a queue."
    )
    upscale_delay: float = setting(
        10.0, number(1, 86_400), "Autoscaling: the seconds for which a queue must last before workers are added."
    )
    downscale_delay: float = setting(
        300.0,
        number(1, 86_400),
        "Autoscaling: the seconds for which fewer workers must have been enough before any is retired.",
    )
    tensor_parallel_size: int = setting(
        1, integer(1, 256), "The number of tensor-parallel shards in each worker, with one GPU each."
    )
    expert_parallel: bool = setting(
        False, BOOLEAN, "Divide an MoE model's experts among the workers. Attention stays data-parallel."
    )
    prefill_workers: int = setting(
        0,
        integer(0, 4095),
        "Disaggregated prefill: how many of the workers only prefill long prompts, for the others to decode.",
    )
    prefill_min_tokens: int = setting(
        512, POSITIVE, "A prompt goes to a prefill worker if at least this many of its tokens are not cached."
    )
    cpu_threads: int | None = setting(
        None, integer(1, 1024).or_none, "Compute threads for each CPU worker. Default: its share of the node's cores."
    )
    ray_address: str | None = setting(
        None, TEXT.or_none, "The Ray cluster to join. Default: the enclosing Ray job's, else a private local one."
    )
    placement_group: Any = setting(
        None,
        _PLACEMENT_GROUP.or_none,
        "Run the workers in this Ray placement group, or the one with this id. Each shard takes one bundle, and "
        "workers defaults to as many as fit.",
    )
    placement_group_bundle_indices: tuple[int, ...] | None = setting(
        None,
        list_of(integer(0), 2**20).where("a list of bundle indices", bool).or_none,
        "The bundles to use, shard by shard and worker by worker. An index may repeat. Default: all that are large "
        "enough.",
    )
    gpus_per_worker: float | None = setting(
        None,
        number(0.001, 1).or_none,
        "The fraction of a GPU that each worker reserves in Ray or, with tensor parallelism, each shard. Default: 1.",
    )
    gpu_memory_utilization: float | None = setting(
        None,
        number(0.001, 1).or_none,
        "The most of its GPU's total memory that each worker or shard takes, as a fraction. Default: gpus_per_worker.",
    )
    placement_timeout: float = setting(
        120.0, number(1, 86_400), "Seconds to wait for Ray to find resources for the workers."
    )
    worker_timeout: float = setting(
        15.0,
        number(2, 86_400),
        "Replace a worker that has neither finished a step nor used CPU time for this many seconds.",
    )
    step_timeout: float = setting(
        300.0, number(2, 86_400), "Replace a worker that has computed one step for this many seconds."
    )
    max_model_len: int | None = setting(
        None,
        integer(2).or_none,
        "The context length: the most tokens in a prompt and its output together. Default: the model's, or less if "
        "the KV cache cannot hold that.",
    )
    max_num_seqs: int | None = setting(
        None, integer(1, 8192).or_none, "The most requests that a worker runs at once. Default: 256 (GPU), 64 (CPU)."
    )
    max_num_batched_tokens: int | None = setting(
        None,
        integer(1, 2**20).or_none,
        "The most tokens in one step. Longer prompts are prefilled in chunks. Default: 8192 (GPU), 512 (CPU).",
    )
    speculative_tokens: int | None = setting(
        None,
        integer(0, 64).or_none,
        "Speculative decoding: the most draft tokens for a request in one step. Without speculative_model they are "
        "looked up in its own text. Default: 5 with speculative_model, and otherwise 0, which is off.",
    )
    speculative_model: str | None = setting(
        None,
        TEXT.or_none,
        "Speculative decoding with a draft model: a small model with the same tokenizer, as a folder or a hub id; or "
        "mtp for the checkpoint's own multi-token-prediction head.",
    )
    stream_period_ms: float | None = setting(
        None,
        number(0, 600_000).or_none,
        "The least time between a stream's chunks. The first and last tokens are sent at once. Default: 0 (GPU), 30 "
        "(CPU).",
    )
    exact: bool | None = setting(
        None,
        BOOLEAN.or_none,
        "Exact mode (batch-invariant): tokens and logprobs are bit-equal in any batch, cached or not. Default: on for "
        "CPUs, off for GPUs.",
    )
    enforce_eager: bool = setting(
        False, BOOLEAN, "Run every step op by op, without captured graphs (CUDA graphs on a GPU)."
    )
    packed_weights: bool = setting(
        True,
        BOOLEAN,
        "Let a CPU worker with memory to spare keep a second, 12-bit copy of its bfloat16 weights, which decodes up "
        "to three streams faster. The answers are the same without it.",
    )
    kernels: str = setting(
        "auto",
        choice("auto", "reference"),
        "auto runs the device's own kernels. reference runs every op in plain PyTorch, which is slow and not exact, "
        "and avoids a kernel that fails the start-up check.",
    )
    startup_check: bool | None = setting(
        None,
        BOOLEAN.or_none,
        "Before a worker serves, compare each of its ops with the reference, and a replayed step with an eager one. "
        "Default: on for GPUs, off for CPUs.",
    )
    routing: str = setting(
        "cache-aware",
        choice("cache-aware", "least-loaded", "round-robin"),
        "How a request's worker is chosen. cache-aware weighs cached prefixes against load.",
    )
    eviction_policy: str = setting(
        "adaptive",
        choice("adaptive", "lru"),
        "The order in which KV blocks of one priority are evicted. adaptive keeps those that several prompts have had "
        "for longer, when the traffic shows that this gives more hits. It is LRU without cache-aware routing, and for "
        "hybrid models.",
    )
    peer_bytes_per_second: int | None = setting(
        None,
        SIZE.or_none,
        "The bandwidth of KV transfer between workers, by which the router chooses between pulling a prefix and "
        "recomputing it. 0 never pulls. By default, workers measure it, and a simulation takes 1GB.",
    )
    kv_connector: str | None = setting(
        None,
        TEXT.or_none,
        "A KV connector to an external block store, as package.module:Class. See shoal.cache.Connector.",
    )
    kv_connector_extra_config: dict[str, Any] | None = setting(
        None, _JSON_OBJECT.or_none, "The KV connector's arguments, as a JSON object."
    )
    enable_weight_updates: bool = setting(
        False,
        BOOLEAN,
        "Let a trainer update the weights of `shoal serve`, pause it and put it to sleep, under the admin key. "
        "`Engine` turns it on by default. Other commands have no caller, and ignore it.",
    )
    enable_lora: bool = setting(
        False, BOOLEAN, "Serve LoRA adapters beside the model. A request names an adapter as its model."
    )
    lora_modules: tuple[str, ...] = setting(
        (), list_of(_LORA_MODULE, 4096), "A PEFT adapter to load at the start, as NAME=PATH: a folder or a hub id."
    )
    max_loras: int = setting(
        8, integer(1, 256), "The most adapters in one batch of a worker. Any number may be loaded, and take turns."
    )
    max_lora_rank: int = setting(16, integer(1, 1024), "The highest rank that an adapter may have.")
    otlp_traces_endpoint: str | None = setting(
        None,
        TEXT.or_none,
        "Send each request's trace to this OpenTelemetry collector, such as http://127.0.0.1:4317. It needs the otel "
        "extra.",
    )
    kv_cache_config: KvCacheConfig = setting(KvCacheConfig(), nested(KvCacheConfig))

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.exact and self.kv_cache_config.cache_reuse:
            raise ConfigError("cache_reuse is approximate, so it cannot go with exact: leave one of them out")
        if self.kernels == "reference" and self.exact:
            raise ConfigError("the reference kernels are not exact: leave out exact, or set kernels to auto")
        if self.kernels == "reference" and self.startup_check:
            raise ConfigError("startup_check compares the kernels with the reference: set kernels to auto")
        if self.skip_tokenizer_init and (self.chat_template or self.response_template):
            raise ConfigError("chat_template and response_template need a tokenizer: leave out skip_tokenizer_init")
        if self.device == "cpu" and self.needs_gpu:
            raise ConfigError("gpus_per_worker and gpu_memory_utilization share a GPU, so device cannot be cpu")
        if self.placement_group_bundle_indices and not self.placement_group:
            raise ConfigError("placement_group_bundle_indices needs placement_group")
        if self.speculative_model and self.speculative_tokens == 0:
            raise ConfigError("speculative_model needs speculative_tokens above 0: leave out one of the two")
        self._check_transfer_and_parallelism()
        self._check_lora()
        self._check_autoscaling()

    @property
    def max_draft_tokens(self) -> int:
        """The most draft tokens for a request in one step; 0 without speculative decoding."""
        return self.speculative_tokens or (_DEFAULT_DRAFT_TOKENS if self.speculative_model else 0)

    @property
    def fewest_workers(self) -> int:
        """The fewest workers that these settings allow."""
        return self.min_workers or (2 if self.expert_parallel else self.prefill_workers + 1)

    def _check_autoscaling(self) -> None:
        if not self.max_workers:
            for name in ("min_workers", "upscale_queue_length", "upscale_delay", "downscale_delay"):
                if getattr(self, name) != getattr(EngineConfig, name):
                    raise ConfigError(f"{name} is for autoscaling, which max_workers turns on")
            return
        if self.expert_parallel:
            raise ConfigError("expert_parallel fixes the number of workers at the start: leave out max_workers")
        if (fewest := self.fewest_workers) <= self.prefill_workers:
            raise ConfigError(f"prefill_workers are among the workers: set min_workers above {self.prefill_workers}")
        if fewest > self.max_workers:
            raise ConfigError(f"max_workers must be at least min_workers, which is {fewest}")
        if self.workers and not fewest <= self.workers <= self.max_workers:
            raise ConfigError(f"workers must be from min_workers to max_workers: {fewest} to {self.max_workers}")

    @property
    def model_names(self) -> tuple[str, ...]:
        """The base model's names in the API."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else tuple(dict.fromkeys(names))

    def with_absolute_paths(self) -> Self:
        """The same settings for a process with another working folder. The model keeps its name in the API."""
        paths: dict[str, Any] = {
            name: absolute_path(getattr(self, name)) for name in PATH_SETTINGS if getattr(self, name)
        }
        adapters = (each.partition("=") for each in self.lora_modules)
        lora_modules = tuple(f"{name}={absolute_path(path)}" for name, _, path in adapters)
        return replace(self, **paths, lora_modules=lora_modules, served_model_name=self.model_names)

    def _check_lora(self) -> None:
        for name in ("lora_modules", "max_loras", "max_lora_rank"):
            if getattr(self, name) != getattr(EngineConfig, name) and not self.enable_lora:
                raise ConfigError(f"{name} needs enable_lora")
        taken = set(self.model_names)
        for name, _, _ in (each.partition("=") for each in self.lora_modules):
            if name in taken:
                raise ConfigError(f"lora_modules gives an adapter the name {name!r}, which the model or another has")
            taken.add(name)

    @property
    def needs_gpu(self) -> bool:
        """Whether a setting rules out running on a CPU."""
        return self.device == "cuda" or bool(self.gpus_per_worker or self.gpu_memory_utilization)

    @property
    def gpu_memory_share(self) -> float | None:
        """The fraction of its GPU's total memory that a process may take, or None for all that is free."""
        fraction = self.gpu_memory_utilization or self.gpus_per_worker
        return None if fraction == 1 else fraction

    def _check_transfer_and_parallelism(self) -> None:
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
            raise ConfigError("expert_parallel workers step together, so prefill_workers would spare none of them")
        if self.prefill_workers and self.peer_bytes_per_second == 0:
            raise ConfigError("prefill_workers move blocks between workers: set peer_bytes_per_second above 0")
        if self.workers and self.prefill_workers >= self.workers:
            raise ConfigError(f"prefill_workers are among the workers: set workers above {self.prefill_workers}")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Construct it from a mapping such as a config file's.

        The KV cache's settings may be nested under `kv_cache_config`, or stand at the top level under their flags'
        names. The top level wins.
        """
        cache_fields = {field.metadata["flag"] or field.name: field.name for field in fields(KvCacheConfig)}
        cache_fields |= {name: name for name in TENSORRT_FIELDS}
        refuse_unknown(values, [*(field.name for field in fields(cls)), *cache_fields], ConfigError)
        engine_values = {key: value for key, value in values.items() if key not in cache_fields}
        cache = engine_values.get("kv_cache_config") or {}
        cache = asdict(cache) if isinstance(cache, KvCacheConfig) else cache
        if isinstance(cache, Mapping):
            cache = {**cache, **{cache_fields[key]: value for key, value in values.items() if key in cache_fields}}
        engine_values["kv_cache_config"] = cache
        return cls(**engine_values)
