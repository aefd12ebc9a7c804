"""`shoal plan`: a worker's memory plan, without loading the model."""

from typing import Any

import click

from shoal._fields import SIZE
from shoal.cli.flags import config_file_flag, engine_settings, flags_for, pop_settings
from shoal.config import EngineConfig, KvCacheConfig, ServerConfig
from shoal.errors import ConfigError

# Only the settings that change the plan are flags.
_PLANNED_FIELDS = (
    *("revision", "model_impl", "dtype", "device", "max_model_len", "max_num_seqs", "max_num_batched_tokens"),
    *("workers", "tensor_parallel_size", "expert_parallel", "speculative_tokens", "speculative_model"),
    *("gpus_per_worker", "gpu_memory_utilization"),
    *("enable_lora", "max_loras", "max_lora_rank", "packed_weights"),
)

_PLANNED_CACHE_FIELDS = (
    *("max_tokens", "tokens_per_block", "free_gpu_memory_fraction", "max_gpu_total_bytes", "host_cache_size"),
    *("max_attention_window", "sink_token_length", "cross_kv_cache_fraction", "dtype"),
)


@click.command()
@click.argument("model", required=False, metavar="MODEL")
@click.option(
    "--device-memory",
    metavar="SIZE",
    help="Plan for this much free memory: a GPU's, or with --device cpu a worker's. Default: this machine's.",
)
@config_file_flag
@flags_for(EngineConfig, only=_PLANNED_FIELDS)
@flags_for(KvCacheConfig, only=_PLANNED_CACHE_FIELDS)
def plan(model: str | None, device_memory: str | None, **options: Any) -> None:
    """Show how large a worker's weights and KV cache would be, from the model's config alone."""
    settings = engine_settings(model, options)
    pop_settings(settings, ServerConfig)  # ignored, so that the config file of `shoal serve` works here too
    config = EngineConfig.from_dict(settings)
    try:
        memory = None if device_memory is None else SIZE.where("", bool).parse(device_memory)
    except ValueError:
        raise ConfigError(f"--device-memory must be a size above 0, such as 80GiB, not {device_memory!r}") from None
    from shoal.worker.build import plan_worker
    from shoal.worker.loading.checkpoint import Checkpoint

    device, planned = plan_worker(config, Checkpoint.from_config(config), memory)
    each = f", for each of {config.tensor_parallel_size} shards" if config.tensor_parallel_size > 1 else ""
    print(f"On {'a GPU' if device == 'cuda' else 'a CPU'}{each}: {planned}")
