"""The settings with which an encoder-only model runs. Its KV cache is only scratch memory for the steps in flight."""

from dataclasses import replace

from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.models.spec import ModelSpec

_UNUSED_SETTINGS = ("speculative_tokens", "speculative_model", "prefill_workers", "kv_connector")
_UNUSED_CACHE_SETTINGS = ("host_cache_size", "disk_cache_dir", "cache_reuse", "max_attention_window")
_DEFAULT_SCRATCH_TOKENS = 1 << 15  # room for two of a GPU's default steps, with each input's last block partly empty


def encoder_settings(config: EngineConfig, spec: ModelSpec) -> EngineConfig:
    """Turn prefix caching off for an encoder-only model, and refuse what builds on it. Other models keep `config`."""
    if not spec.is_encoder_only:
        return config
    cache = config.kv_cache_config
    refused = [name for name in _UNUSED_SETTINGS if getattr(config, name)]
    refused += [name for name in _UNUSED_CACHE_SETTINGS if getattr(cache, name)]
    refused += ["kv_cache_dtype"] if cache.dtype != "auto" else []
    if refused:
        raise ConfigError(f"an encoder-only model neither generates nor keeps a KV cache: leave {refused[0]} unset")
    largest_step = max(spec.context_length(config.max_model_len), config.max_num_batched_tokens or 0)
    max_tokens = cache.max_tokens or max(_DEFAULT_SCRATCH_TOKENS, 4 * largest_step)
    return replace(config, kv_cache_config=replace(cache, enable_block_reuse=False, max_tokens=max_tokens))
