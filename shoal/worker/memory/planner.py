"""Plans a worker's memory from the model's config alone, so that a bad setting is refused before any weights load."""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import torch

from shoal._fields import format_size
from shoal.cache.group import GroupPlan
from shoal.cache.specs import FullAttention
from shoal.config import EngineConfig, KvCacheConfig
from shoal.errors import ConfigError
from shoal.kernels.select import keeps_quantized_weights
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.distributed.sharding import shard_of
from shoal.worker.loading.load import footprint
from shoal.worker.memory.layout import KvCacheLayout
from shoal.worker.memory.limits import StepLimits, next_lower
from shoal.worker.memory.plan import DraftPlan, MemoryPlan
from shoal.worker.memory.pools import PoolSizer
from shoal.worker.models.spec import ModelSpec
from shoal.worker.models.transformers_impl.config import TransformersConfig

_MAX_TP_SIZE = 256
_MIN_LOWERED_BATCHED_TOKENS = 64
_MAX_DRAFT_POOL_FRACTION = 1 / 16  # of the free bytes. Only a worker with few requests drafts, so it needs little


class MemoryPlanner:
    """Works out one shard's step limits, KV cache layout and memory plan.

    `fit` lowers the default limits to suit a device, from estimates, alike for a worker and for `shoal plan`. Then
    `plan` takes the bytes that are free once the weights and activations have theirs. A GPU worker measures that
    after a profile run. A CPU worker and `shoal plan` take it from `estimate_free_bytes`.
    """

    def __init__(
        self, config: EngineConfig, spec: ModelSpec, device: str, parallel: ParallelConfig = SINGLE_PROCESS
    ) -> None:
        self.spec = spec
        self.on_cpu = device == "cpu"
        self.dtype: torch.dtype = spec.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        self.limits = self._wanted_limits = StepLimits.resolve(config, spec, device, parallel)
        self._config = config
        self._device = device
        self.parallel = parallel
        self._min_model_len = 1
        max_len = self.limits.max_model_len
        self._cache_specs = shard_of(spec, parallel).cache_specs
        self.layout = self._lay_out()
        is_kept = keeps_quantized_weights(device, config.kernels)
        self._footprint = footprint(
            spec, self.dtype, keeps_fp8=is_kept, max_model_len=max_len, parallel=parallel, limits=self.limits
        )
        # The sampler's share for one request: float32 logits with room to penalise them, and int32 token ids.
        self._bytes_per_seq = 4 * (6 * spec.vocab_size + max_len)
        self.draft = self._plan_draft_model()

    @property
    def config(self) -> EngineConfig:
        """The settings as they were given. `limits` has those that depend on the device."""
        return self._config

    def fit(self, device_memory: int, min_model_len: int = 1) -> "MemoryPlanner":
        """A planner whose default limits are lowered to fit `device_memory`. A limit that the config sets is kept.

        `min_model_len` is the longest request that the server already accepts, which a replacement must hold too.
        Raises ConfigError if nothing fits, and names the least tensor-parallel size that would.
        """
        try:
            return self._fit(device_memory, min_model_len)
        except ConfigError as error:
            share = self._config.gpu_memory_share
            raise_share = share and f"A worker may take {share:g} of its GPU's memory: see gpu_memory_utilization"
            if self.on_cpu or not (advice := raise_share or self._sharding_advice(device_memory)):
                raise
            raise ConfigError(f"{error}. {advice}") from None

    def estimate_free_bytes(self, device_memory: int) -> int:
        """Bytes that weights and activations will leave of `device_memory`. Raises ConfigError if they do not fit."""
        room, activations = self._bytes_after_weights(device_memory), sum(self._activation_bytes)
        if activations >= room:
            raise ConfigError(
                f"steps need {format_size(activations)} for activations, but the weights leave "
                f"{format_size(room)}: divide max_num_seqs, max_num_batched_tokens and max_model_len "
                f"by {2 * activations // room + 1}"
            )
        return room - activations

    def plan(self, free_bytes: int) -> MemoryPlan:
        """Size the KV pools within `free_bytes`. Raises ConfigError if they cannot serve the configured limits.

        A default max_num_seqs is lowered if its recurrent states do not fit, so the plan's is the one to schedule by.
        """
        plan = self._plan_pools(free_bytes)
        if not self.draft:
            return plan
        # The draft model's pool holds as many tokens as the model's, if that takes little enough.
        block_bytes = sum(group.block_bytes for group in self.draft.layout.groups)
        affordable = max(int(free_bytes * _MAX_DRAFT_POOL_FRACTION) // block_bytes, 1)
        num_blocks = min(plan.groups[0].num_device_blocks, affordable)
        pool = GroupPlan(FullAttention(self.draft.limits.max_model_len), num_blocks, 0)
        draft = DraftPlan(self.draft._footprint.weight_bytes, pool, block_bytes)
        return replace(self._plan_pools(free_bytes - num_blocks * block_bytes), draft=draft)

    def _plan_pools(self, free_bytes: int) -> MemoryPlan:
        config, limits, wanted = self._config, self.limits, self._wanted_limits
        sizer = PoolSizer(
            config=config.kv_cache_config,
            groups=self.layout.groups,
            on_cpu=self.on_cpu,
            max_num_seqs=limits.max_num_seqs,
            bytes_per_seq=self._bytes_per_seq,
            free_bytes=free_bytes,
        )
        may_shorten = config.max_model_len is None
        if config.max_num_seqs is None:
            sizer = sizer.with_fitting_states(limits.max_model_len, self._min_model_len, may_shorten=may_shorten)
        else:
            sizer.check_states_fit(limits.max_model_len, may_shorten=may_shorten)
        plan = sizer.plan(self._footprint.weight_bytes, limits.max_model_len, may_shorten=may_shorten)
        changes = (
            ("max_num_seqs", wanted.max_num_seqs, plan.max_num_seqs),
            ("max_num_batched_tokens", wanted.max_num_batched_tokens, limits.max_num_batched_tokens),
            ("max_model_len", wanted.max_model_len, plan.max_model_len),
        )
        note = self.spec.config.note if isinstance(self.spec.config, TransformersConfig) else None
        lowered = tuple((name, old, new) for name, old, new in changes if new < old)
        return replace(plan, packable_bytes=self._packable_bytes, lowered=lowered, note=note)

    @property
    def _packable_bytes(self) -> int:
        """Bytes of the weights that may get a packed copy. An encoder-only model, which never decodes, has none."""
        has_cpu_kernels = self.on_cpu and keeps_quantized_weights(self._device, self._config.kernels)
        is_wanted = self._config.packed_weights and self.dtype == torch.bfloat16 and not self.spec.is_encoder_only
        of_draft = self.draft._packable_bytes if self.draft else 0
        return self._footprint.dense_matrix_bytes + of_draft if has_cpu_kernels and is_wanted else 0

    def _lay_out(self) -> KvCacheLayout:
        limits, cache_config = self.limits, self._config.kv_cache_config
        tokens_in_flight = limits.max_steps_in_flight * limits.max_num_batched_tokens
        return KvCacheLayout(self._cache_specs, cache_config, self.dtype, limits.max_model_len, tokens_in_flight)

    def _plan_draft_model(self) -> "MemoryPlanner | None":
        """The draft model's planner. Its experts are never divided, and it is sharded only if its sizes allow."""
        if not self.spec.draft:
            return None
        spec, own = self.spec.draft.spec, self._config
        config = EngineConfig(
            model=own.speculative_model or own.model,
            dtype=str(self.dtype).removeprefix("torch."),
            kernels=own.kernels,
            max_model_len=min(self.limits.max_model_len, spec.max_model_len),
            max_num_batched_tokens=self.limits.max_num_batched_tokens,
            speculative_tokens=own.max_draft_tokens,
            kv_cache_config=KvCacheConfig(tokens_per_block=own.kv_cache_config.tokens_per_block),
        )
        is_divided = spec.config.supports_tp(self.parallel.tp_size)
        parallel = ParallelConfig(self.parallel.tp_rank, self.parallel.tp_size) if is_divided else SINGLE_PROCESS
        return MemoryPlanner(config, spec, self._device, parallel)._drafting_within(self.limits)

    def _drafting_within(self, limits: StepLimits) -> "MemoryPlanner":
        """This draft model's planner under the model's limits. Each of its passes counts as a step in flight."""
        planner, num_passes = copy(self), limits.max_steps_in_flight * self._config.max_draft_tokens
        planner.limits = replace(
            limits, max_model_len=self.limits.max_model_len, max_steps_in_flight=num_passes, max_loras=0
        )
        return planner

    @property
    def _weight_bytes(self) -> int:
        return self._footprint.weight_bytes + (self.draft._weight_bytes if self.draft else 0)

    def _bytes_after_weights(self, device_memory: int) -> int:
        # On a CPU, the host tier comes out of the same memory.
        free = device_memory - ((self._config.kv_cache_config.host_cache_size or 0) if self.on_cpu else 0)
        if (weights := self._weight_bytes) >= free:
            halved = "set dtype to bfloat16, which halves them, or " if self.dtype == torch.float32 else ""
            slots = " (with the LoRA slots, which a lower max_loras shrinks)" if self.limits.max_loras else ""
            draft = " (with those of speculative_model)" if self.draft else ""
            raise ConfigError(
                f"the weights take {format_size(weights)}{slots}{draft}, but a worker has {format_size(max(free, 0))}: "
                f"{halved}use a model of under {max(free, 0) * 0.8 / self.dtype.itemsize / 1e9:.2g} billion parameters"
            )
        return free - weights

    @property
    def _activation_bytes(self) -> tuple[int, int]:
        """The activations that grow with max_num_seqs, and those that grow with max_num_batched_tokens."""
        per_token = self._footprint.activation_bytes_per_token
        seqs, tokens = self.draft._activation_bytes if self.draft else (0, 0)
        return (
            seqs + self.limits.max_num_logits * self._bytes_per_seq,
            tokens + self.limits.max_forward_tokens * per_token,
        )

    def _with_limits(self, max_num_seqs: int, max_num_batched_tokens: int) -> "MemoryPlanner":
        config = replace(self._config, max_num_seqs=max_num_seqs, max_num_batched_tokens=max_num_batched_tokens)
        planner = copy(self)
        planner.limits = StepLimits.resolve(config, self.spec, self._device, self.parallel)
        planner.layout = planner._lay_out()
        planner.draft = self.draft and self.draft._drafting_within(planner.limits)
        return planner

    def _ever_lower_limits(self) -> Iterator["MemoryPlanner"]:
        """This planner, then ones with lower defaults. Each lowers the default whose activations are the larger."""
        config, planner = self._config, self._with_limits(self.limits.max_num_seqs, self.limits.max_num_batched_tokens)
        min_tokens = max(_MIN_LOWERED_BATCHED_TOKENS, config.max_draft_tokens + 1)
        while True:
            yield planner
            seqs, tokens = planner.limits.max_num_seqs, planner.limits.max_num_batched_tokens
            seq_bytes, token_bytes = planner._activation_bytes
            can_lower_tokens = config.max_num_batched_tokens is None and next_lower(tokens) >= min_tokens
            if config.max_num_seqs is None and seqs > 1 and (seq_bytes > token_bytes or not can_lower_tokens):
                planner = planner._with_limits(next_lower(seqs), tokens)
            elif can_lower_tokens:
                planner = planner._with_limits(seqs, next_lower(tokens))
            else:
                return

    def _fit(self, device_memory: int, min_model_len: int) -> "MemoryPlanner":
        """Take the highest limits that have a plan, and leave the KV cache half of what the lowest ones would."""
        room, candidates = self._bytes_after_weights(device_memory), list(self._ever_lower_limits())
        most_free = candidates[-1].estimate_free_bytes(device_memory)
        fitted, errors = [], []
        for planner in candidates:
            if (free_bytes := room - sum(planner._activation_bytes)) < most_free / 2:
                continue
            planner._min_model_len = min_model_len
            try:
                plan = planner.plan(free_bytes)
            except ConfigError as error:
                errors.append(error)
                continue
            fitted.append(planner._with_limits(plan.max_num_seqs, planner.limits.max_num_batched_tokens))
            if plan.max_model_len >= min_model_len:
                break
        if not fitted:
            raise errors[0]
        return fitted[-1]

    def _lengths_with_more_shards(self, device_memory: int) -> Iterator[tuple[int, int]]:
        """Each larger tensor-parallel size with which the same settings have a plan, and its longest request."""
        for tp_size in filter(self.spec.config.supports_tp, range(self.parallel.tp_size + 1, _MAX_TP_SIZE + 1)):
            parallel = replace(self.parallel, tp_size=tp_size)
            try:
                planner = MemoryPlanner(self._config, self.spec, self._device, parallel)._fit(device_memory, 1)
                plan = planner.plan(planner.estimate_free_bytes(device_memory))
            except ConfigError:
                continue
            yield tp_size, plan.max_model_len

    def _sharding_advice(self, device_memory: int) -> str | None:
        """Name the least larger tensor-parallel size that fits; and if that shortens requests, one that does not."""
        wanted, fitting = self._wanted_limits.max_model_len, self._lengths_with_more_shards(device_memory)
        if least := next(fitting, None):
            tp_size, length = least
            advice = f"The least --tensor-parallel-size that fits is {tp_size}"
            if length >= wanted:
                return advice
            ample = next((size for size, longest in fitting if longest >= wanted), None)
            advice += f", for requests of up to {length:,} tokens"
            return f"{advice}; {ample} holds {wanted:,}" if ample else advice
        if self._weight_bytes < device_memory:
            return None
        experts = self.spec.config.num_experts and self.parallel.ep_size == 1
        return f"No --tensor-parallel-size fits{': try --expert-parallel with more --workers' if experts else ''}"
