"""Checkpoints of published model shapes without weights, and the workloads that the GPU benchmarks run on them."""

import json
import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_COMMON = {
    "dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6, "max_position_embeddings": 32768,
    "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False, "rope_theta": 500000.0,
}  # fmt: skip
SHAPES: dict[str, dict[str, object]] = {
    "llama-8b": {
        "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
        "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
        "vocab_size": 128256,
    },
    "qwen3-30b-24l": {  # half of Qwen3-30B-A3B's layers, so that two engines fit one GPU
        "architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 24,
        "hidden_size": 2048, "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts": 128,
        "num_experts_per_tok": 8, "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [],
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "vocab_size": 151936,
    },
    "deepseek-v2-lite": {
        "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "num_hidden_layers": 27,
        "hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "n_routed_experts": 64,
        "n_shared_experts": 2, "num_experts_per_tok": 6, "first_k_dense_replace": 1, "moe_layer_freq": 1,
        "n_group": 1, "topk_group": 1, "topk_method": "greedy", "norm_topk_prob": False, "routed_scaling_factor": 1.0,
        "scoring_func": "softmax", "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None,
        "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128, "vocab_size": 102400,
    },
    "qwen3-next-16l": {  # a third of Qwen3-Next-80B's layers, and a quarter of its experts
        "architectures": ["Qwen3NextForCausalLM"], "model_type": "qwen3_next", "num_hidden_layers": 16,
        "hidden_size": 2048, "intermediate_size": 5120, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "num_experts": 128, "num_experts_per_tok": 10, "norm_topk_prob": True,
        "decoder_sparse_step": 1, "mlp_only_layers": [], "num_attention_heads": 16, "num_key_value_heads": 2,
        "head_dim": 256, "partial_rotary_factor": 0.25, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "full_attention_interval": 4, "vocab_size": 151936,
    },
}  # fmt: skip


def write_checkpoint(folder: Path, shape: str, **overrides: object) -> None:
    """Write the shape's config, and a tokenizer with a made-up word for each token."""
    config = _COMMON | SHAPES[shape] | overrides
    (folder / "config.json").write_text(json.dumps(config))
    words = ["<unk>", "<s>", "</s>", *(f"\u2581w{i}" for i in range(3, int(str(config["vocab_size"]))))]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **special}))


@dataclass(frozen=True)
class Workload:
    """Conversations that start together. Each turn adds `new` random tokens to the prompt, and samples `output`."""

    conversations: int
    new: int
    output: int
    turns: int = 1
    shared: int = 0  # tokens at the start of every prompt
    top_p: float = 1.0
    top_k: int = -1

    @property
    def counted_tokens(self) -> int:
        """The tokens that its speed counts: the output's, or the prompt's if the output is one token."""
        return self.conversations * self.turns * (self.new if self.output == 1 else self.output)

    def prompts(self, rng: random.Random) -> list[Sequence[list[int]]]:
        """Each conversation's prompts, by turn."""
        tokens = range(100, 100_000)
        shared = rng.choices(tokens, k=self.shared)
        histories = [shared + rng.choices(tokens, k=self.turns * self.new) for _ in range(self.conversations)]
        ends = [self.shared + (turn + 1) * self.new for turn in range(self.turns)]
        return [[history[:end] for end in ends] for history in histories]


WORKLOADS = {
    "single": Workload(1, 128, 192),
    "prefill": Workload(8, 4096, 1),
    "long": Workload(1, 30000, 1),
    "batch": Workload(256, 128, 192),
    "top-p": Workload(256, 128, 96, top_p=0.9, top_k=50),
    "agents": Workload(64, 256, 64, turns=3, shared=4096),
}
