"""Plans a worker's memory from the model's config alone, so that a bad setting is refused before any weights load."""

import torch

from shoal._fields import format_size
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.distributed.sharding import shard_of
from shoal.worker.loading.load import footprint
from shoal.worker.memory.layout import KvCacheLayout
from shoal.worker.memory.limits import StepLimits
from shoal.worker.memory.plan import MemoryPlan
from shoal.worker.memory.pools import PoolSizer
from shoal.worker.models.spec import ModelSpec


class MemoryPlanner:
    """Works out one shard's step limits, KV cache layout and memory plan.

    `plan` takes the bytes that are free once the weights and activations have theirs. A GPU worker measures that
    after a profile run. A CPU worker and `shoal plan` take it from `estimate_free_bytes`.
    """

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, device: str, parallel: ParallelConfig = SINGLE_PROCESS
    ) -> None:
        self.spec = spec
        self.on_cpu = device == "cpu"
        self.dtype: torch.dtype = spec.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        self.limits = limits = StepLimits.resolve(config, spec, device, parallel)
        max_len, cache_specs = limits.max_model_len, shard_of(spec, parallel).cache_specs
        tokens_in_flight = limits.max_steps_in_flight * limits.max_num_batched_tokens
        self.layout = KvCacheLayout(cache_specs, config.kv_cache_config, self.dtype, max_len, tokens_in_flight)
        self._config = config
        self._footprint = footprint(
            spec, self.dtype, keeps_fp8=not self.on_cpu, max_model_len=max_len, parallel=parallel
        )
        # The sampler's share for one request: float32 logits with room to penalise them, and int32 token ids.
        self._bytes_per_seq = 4 * (6 * spec.vocab_size + max_len)

    def estimate_free_bytes(self, device_memory: int) -> int:
        """Bytes that weights and activations will leave of `device_memory`. Raises ConfigError if they do not fit."""
        # On a CPU, the host tier comes out of the same memory.
        free = device_memory - ((self._config.kv_cache_config.host_cache_size or 0) if self.on_cpu else 0)
        weights = self._footprint.weight_bytes
        activations = self.limits.max_forward_tokens * self._footprint.activation_bytes_per_token
        activations += self.limits.max_num_logits * self._bytes_per_seq
        if weights >= free:
            halved = "set dtype to bfloat16, which halves them, or " if self.dtype == torch.float32 else ""
            raise ConfigError(
                f"the weights take {format_size(weights)}, but a worker has {format_size(max(free, 0))}: "
                f"{halved}use a model of under {max(free, 0) * 0.8 / self.dtype.itemsize / 1e9:.2g} billion parameters"
                f"{'' if self.on_cpu else ', or divide it among more GPUs with tensor_parallel_size'}"
            )
        if weights + activations >= free:
            factor = 2 * activations // (free - weights) + 1
            raise ConfigError(
                f"steps need {format_size(activations)} for activations, but the weights leave "
                f"{format_size(free - weights)}: divide max_num_seqs, max_num_batched_tokens and max_model_len "
                f"by {factor}"
            )
        return free - weights - activations

    def plan(self, free_bytes: int) -> MemoryPlan:
        """Size the KV pools within `free_bytes`. Raises ConfigError if they cannot serve the configured limits."""
        sizer = PoolSizer(
            config=self._config.kv_cache_config,
            groups=self.layout.groups,
            on_cpu=self.on_cpu,
            max_num_seqs=self.limits.max_num_seqs,
            bytes_per_seq=self._bytes_per_seq,
            free_bytes=free_bytes,
        )
        may_shorten = self._config.max_model_len is None
        return sizer.plan(self._footprint.weight_bytes, self.limits.max_model_len, may_shorten=may_shorten)
