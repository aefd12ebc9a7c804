"""All that a worker's memory plan follows from. It needs the model's config, but not its weights."""

import torch

from shoal._fields import format_size
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.distributed.shapes import shard_of
from shoal.worker.loading.load import footprint
from shoal.worker.memory.layout import Layout
from shoal.worker.memory.plan import MemoryPlan, Planner
from shoal.worker.models.spec import ModelSpec

_DEFAULT_LIMITS = {"cuda": (256, 8192), "cpu": (64, 512)}  # running requests, and tokens in a step
_CHEAP_ROWS = {"cuda": 256, "cpu": 16}  # up to which reading the weights is much of a step's cost
_LEAST_BUDGET = 512  # ranks that share experts share that step too


class Sizing:
    def __init__(
        self, config: EngineConfig, spec: ModelSpec, device: str, parallel: ParallelConfig = SINGLE_PROCESS
    ) -> None:
        self.spec = spec
        self.on_cpu = device == "cpu"
        self.max_len = spec.context_length(config.max_model_len)
        self.dtype: torch.dtype = spec.dtype if config.dtype == "auto" else getattr(torch, config.dtype)
        self.max_num_seqs = config.max_num_seqs or _DEFAULT_LIMITS[device][0]
        self.max_num_batched_tokens = config.max_num_batched_tokens or max(
            _DEFAULT_LIMITS[device][1] // parallel.ep_size, _LEAST_BUDGET
        )
        self.rows = (
            self.max_num_batched_tokens
            if spec.decoder_start is None
            else max(self.max_num_batched_tokens, self.max_len)
        )  # an input goes whole
        # The most rows in a step with drafts, and so the most logits in any.
        self.drafting_rows = config.speculative_tokens and max(_CHEAP_ROWS[device], config.speculative_tokens + 1)
        self.sampled_rows = max(self.max_num_seqs, self.drafting_rows)
        self.depth = (
            1 if self.on_cpu or parallel.ep_size > 1 else 2
        )  # steps in flight. Exchanging tokens waits for the GPU
        cache_specs = shard_of(spec, parallel).cache_specs
        self.layout = Layout(
            cache_specs, config.kv_cache_config, self.dtype, self.max_len, self.depth * self.max_num_batched_tokens
        )
        if config.speculative_tokens >= self.max_num_batched_tokens:
            raise ConfigError(
                f"speculative_tokens must be below max_num_batched_tokens, which is {self.max_num_batched_tokens}"
            )
        self._config = config
        self._footprint = footprint(
            spec, self.dtype, keeps_fp8=not self.on_cpu, max_len=self.max_len, parallel=parallel
        )
        self._seat_bytes = 4 * (6 * spec.vocabulary + self.max_len)  # logits with room to penalise them, and tokens

    def left_of(self, memory: int) -> int:
        """What the weights and the steps leave of a device's free memory."""
        free = memory - ((self._config.kv_cache_config.host_cache_size or 0) if self.on_cpu else 0)
        weights, steps = self._footprint.weight_bytes, self.rows * self._footprint.row_bytes
        steps += self.sampled_rows * self._seat_bytes
        if weights >= free:
            halved = "set dtype to bfloat16, which halves them, or " if self.dtype == torch.float32 else ""
            raise ConfigError(
                f"the weights take {format_size(weights)}, but a worker has {format_size(max(free, 0))}: "
                f"{halved}use a model of under {max(free, 0) * 0.8 / self.dtype.itemsize / 1e9:.2g} billion parameters"
                f"{'' if self.on_cpu else ', or divide it among more GPUs with tensor_parallel_size'}"
            )
        if weights + steps >= free:
            raise ConfigError(
                f"steps need {format_size(steps)}, but the weights leave {format_size(free - weights)}: "
                f"divide max_num_seqs, max_num_batched_tokens and max_model_len by {2 * steps // (free - weights) + 1}"
            )
        return free - weights - steps

    def plan(self, left: int) -> MemoryPlan:
        config = self._config
        planner = Planner(
            config.kv_cache_config, self.layout.groups, self.on_cpu, self.max_num_seqs, self._seat_bytes, left
        )
        return planner.plan(self._footprint.weight_bytes, self.max_len, is_chosen=config.max_model_len is not None)
