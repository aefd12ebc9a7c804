"""The limits of one engine step, with the defaults for each device filled in."""

from dataclasses import dataclass
from typing import Self

from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.models.spec import ModelSpec

_DEFAULT_MAX_NUM_SEQS = {"cuda": 256, "cpu": 64}
_DEFAULT_MAX_NUM_BATCHED_TOKENS = {"cuda": 8192, "cpu": 512}
# Under expert parallelism a worker's experts get tokens from every worker, so the default above is divided among the
# workers, down to this.
_MIN_DEFAULT_BATCHED_TOKENS = 512
# Up to this many tokens a step is bound by reading the weights, so draft tokens add little to its cost.
_MEMORY_BOUND_TOKENS = {"cuda": 256, "cpu": 16}


def next_lower(limit: int) -> int:
    """The next number below `limit` among 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on; 0 below 1.

    Defaults are lowered in these coarse steps, so that devices with nearly the same free memory get the same limits.
    """
    dropped_bits = max((limit - 1).bit_length() - 2, 0)
    return (limit - 1) >> dropped_bits << dropped_bits


@dataclass(frozen=True, kw_only=True)
class StepLimits:
    """The most work that one step can hold. The scheduler keeps within these, and the runner sizes buffers by them."""

    max_model_len: int  # as configured, or the model's own. A small KV cache lowers it: see `MemoryPlan`
    max_num_seqs: int
    max_num_batched_tokens: int
    max_forward_tokens: int  # in one forward pass. An encoder's input is not chunked, so it may exceed the above
    max_tokens_with_drafts: int  # draft tokens fill a step only up to this total; 0 without speculative decoding
    max_steps_in_flight: int  # 2 if the next step is scheduled while the device runs this one, else 1
    max_loras: int = 0  # adapters in one step; 0 without LoRA
    max_lora_rank: int = 0

    @property
    def max_num_logits(self) -> int:
        """The most positions sampled in a step: one for each request, or every token of a step with draft tokens."""
        return max(self.max_num_seqs, self.max_tokens_with_drafts)

    @classmethod
    def resolve(cls, config: EngineConfig, spec: ModelSpec, device: str, parallel: ParallelConfig) -> Self:
        """Take the limits that `config` sets, and the defaults of `device` ("cuda" or "cpu") for the others."""
        max_model_len = spec.context_length(config.max_model_len)
        default_tokens = max(_DEFAULT_MAX_NUM_BATCHED_TOKENS[device] // parallel.ep_size, _MIN_DEFAULT_BATCHED_TOKENS)
        batched_tokens = config.max_num_batched_tokens or default_tokens
        if (draft_tokens := config.max_draft_tokens) >= batched_tokens:
            raise ConfigError(f"speculative_tokens must be below max_num_batched_tokens, which is {batched_tokens}")
        has_encoder = spec.decoder_start_token_id is not None or spec.is_encoder_only
        cheap_tokens = min(max(_MEMORY_BOUND_TOKENS[device], draft_tokens + 1), batched_tokens)
        return cls(
            max_model_len=max_model_len,
            max_num_seqs=config.max_num_seqs or _DEFAULT_MAX_NUM_SEQS[device],
            max_num_batched_tokens=batched_tokens,
            max_forward_tokens=max(batched_tokens, max_model_len) if has_encoder else batched_tokens,
            max_tokens_with_drafts=cheap_tokens if draft_tokens else 0,
            max_steps_in_flight=1 if device == "cpu" else 2,
            max_loras=config.max_loras if config.enable_lora else 0,
            max_lora_rank=config.max_lora_rank,
        )
