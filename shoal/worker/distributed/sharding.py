"""Checks that tensor and expert parallelism divide a model, and gives the spec of one shard."""

from dataclasses import replace

from shoal.errors import ConfigError
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.models.spec import ModelSpec

_MAX_SUGGESTED_TP_SIZE = 256


def validate_parallel(spec: ModelSpec, parallel: ParallelConfig) -> None:
    """Refuse a `tp_size` or an `ep_size` that does not divide the model, and name the sizes that do."""
    config = spec.config
    if not config.supports_tp(parallel.tp_size):
        sizes = ", ".join(str(size) for size in range(1, _MAX_SUGGESTED_TP_SIZE + 1) if config.supports_tp(size))
        raise ConfigError(
            f"tensor_parallel_size {parallel.tp_size} does not divide this model's heads and widths. These do: {sizes}"
        )
    if parallel.ep_size > 1:
        if not (num_experts := config.num_experts):
            raise ConfigError("expert_parallel is for models with experts, and this has none: leave it unset")
        if num_experts % parallel.ep_size:
            sizes = ", ".join(str(size) for size in range(2, num_experts + 1) if num_experts % size == 0)
            raise ConfigError(
                f"{parallel.ep_size} workers do not divide this model's {num_experts} experts. These do: {sizes}"
            )


def shard_of(spec: ModelSpec, parallel: ParallelConfig) -> ModelSpec:
    """The model's spec with one shard's cache specs. Raises ConfigError if the model cannot be divided so."""
    validate_parallel(spec, parallel)
    return replace(spec, cache_specs=spec.config.cache_specs(parallel.tp_size))
