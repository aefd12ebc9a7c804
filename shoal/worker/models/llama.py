"""Llama, and the families that differ from it by a bias (Qwen2) or a norm over each head (Qwen3)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.ops import Batch, HeadNorm, Matrix, Ops, Pages
from shoal.worker.models.spec import ModelSpec
from shoal.worker.weights import Weights


@dataclass(frozen=True)
class _Layer:
    attention_norm: Tensor
    qkv: Matrix
    head_norm: HeadNorm | None
    output: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(self, spec: ModelSpec, weights: Weights, ops: Ops, max_len: int, max_rows: int) -> None:
        self.spec = spec
        self.kv_scales = [(1.0, 1.0)] * spec.layers
        self._ops = ops
        self._rotary = spec.rotary_table(max_len).to(ops.device)
        hidden, wide = spec.hidden, spec.intermediate
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim

        def norm(name: str, width: int = hidden) -> Tensor:
            return weights(f"{name}.weight", width).to(ops.device, torch.float32, copy=True)

        def stacked(parts: dict[str, int], inputs: int, bias: bool = False, gated: bool = False) -> Matrix:
            weight = torch.cat([weights(f"{name}.weight", rows, inputs) for name, rows in parts.items()])
            biases = [weights(f"{name}.bias", rows) for name, rows in parts.items() if bias]
            return ops.pack(weight, torch.cat(biases) if bias else None, gated=gated)

        def layer(at: str) -> _Layer:
            attention, mlp = f"{at}.self_attn", f"{at}.mlp"
            qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
            head_norms = [norm(f"{attention}.{x}_norm", spec.head_dim) for x in "qk" if spec.head_norm]
            return _Layer(
                attention_norm=norm(f"{at}.input_layernorm"),
                qkv=stacked(qkv, hidden, spec.qkv_bias),
                head_norm=HeadNorm(head_norms[0], head_norms[1], spec.eps) if head_norms else None,
                output=stacked({f"{attention}.o_proj": hidden}, queries, spec.output_bias),
                mlp_norm=norm(f"{at}.post_attention_layernorm"),
                gate_up=stacked({f"{mlp}.gate_proj": wide, f"{mlp}.up_proj": wide}, hidden, spec.mlp_bias, True),
                down=stacked({f"{mlp}.down_proj": hidden}, wide, spec.mlp_bias),
            )

        self._embedding = stacked({"model.embed_tokens": spec.vocabulary}, hidden)
        self._layers = [layer(f"model.layers.{i}") for i in range(spec.layers)]
        self._final_norm = norm("model.norm")
        self._head = self._embedding if spec.tied else stacked({"lm_head": spec.vocabulary}, hidden)

        # Every layer of every step works in the same memory.
        self._residual = ops.empty((max_rows, hidden), torch.float32)
        widths = (hidden, hidden, queries + 2 * keys, queries, wide)
        self._activations = [ops.empty((max_rows, width), ops.activation_dtype) for width in widths]
        self.hidden_states = self._activations[0]  # [max_rows, hidden], as `forward` leaves them

    def forward(self, tokens: Tensor, batch: Batch, cache: Sequence[Pages]) -> None:
        ops, eps, rows = self._ops, self.spec.eps, len(tokens)
        residual = self._residual[:rows]
        x, update, qkv, attended, gated = (buffer[:rows] for buffer in self._activations)
        ops.embed(tokens, self._embedding, residual)
        for i, (layer, pages) in enumerate(zip(self._layers, cache, strict=True)):
            ops.add_rms_norm(residual, update if i else None, layer.attention_norm, eps, x)
            ops.linear(x, layer.qkv, qkv)
            ops.rotate_and_store(qkv, self._rotary, layer.head_norm, batch, pages)
            ops.attention(qkv, self.spec.head_dim**-0.5, batch, pages, attended)
            ops.linear(attended, layer.output, update)
            ops.add_rms_norm(residual, update, layer.mlp_norm, eps, x)
            ops.gated_linear(x, layer.gate_up, gated)
            ops.linear(gated, layer.down, update)
        ops.add_rms_norm(residual, update, self._final_norm, eps, x)

    def logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self._ops.linear(hidden_states, self._head, out)
