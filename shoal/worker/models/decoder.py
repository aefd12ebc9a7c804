"""The decoder-only transformer: an embedding, pre-norm layers of attention and an MLP, a final norm and an LM head."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from shoal.worker.layers.attention import AttentionConfig
from shoal.worker.layers.constant import filled
from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.delta_net import DeltaNet, DeltaNetConfig
from shoal.worker.layers.embedding import ParallelLmHead, VocabParallelEmbedding
from shoal.worker.layers.mla import MlaConfig
from shoal.worker.layers.mlp import MlpConfig
from shoal.worker.layers.moe import MoeConfig
from shoal.worker.layers.parameter import norm_weight
from shoal.worker.loading.weights import WeightSource
from shoal.worker.models.interface import ForwardContext, LayerCacheSpec, Model

AnyAttentionConfig = AttentionConfig | MlaConfig | DeltaNetConfig
AnyMlpConfig = MlpConfig | MoeConfig


@dataclass(frozen=True, kw_only=True)
class DecoderConfig:
    """The `ModelConfig` of a decoder-only model."""

    vocab_size: int
    hidden_size: int
    max_model_len: int
    max_model_len_reason: str | None = None  # see `limited_to`
    rms_norm_eps: float
    attention: tuple[AnyAttentionConfig, ...]  # by layer
    mlps: tuple[AnyMlpConfig, ...]  # by layer
    tie_word_embeddings: bool
    is_embedder: bool = False  # the checkpoint may lack an LM head, and the model then has no logits
    embedding_scale: float = 1.0
    zero_centered_norm: bool = False  # the layers' norms and the final norm multiply by one plus their weight
    sandwich_norm: bool = False  # the outputs of attention and of the MLP are normalised too, as in Gemma 3
    residual_scale: float = 1.0  # multiplies the outputs of attention and of the MLP
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None  # the logits become cap * tanh(logits / cap)
    mlp_name: str = "mlp"  # in a layer of the checkpoint. Empty if the names of the MLP's parts start at the layer

    @property
    def num_experts(self) -> int:
        return next((mlp.num_experts for mlp in self.mlps if isinstance(mlp, MoeConfig)), 0)

    @property
    def has_encoder(self) -> bool:
        return False

    def limited_to(self, max_model_len: int, reason: str) -> "DecoderConfig":
        """This model for sequences of at most that length, since a longer one needs what Shoal lacks."""
        if max_model_len >= self.max_model_len:
            return self
        return replace(self, max_model_len=max_model_len, max_model_len_reason=reason)

    def supports_tp(self, tp_size: int) -> bool:
        return all(x.supports_tp(tp_size) for x in self.attention) and all(x.supports_tp(tp_size) for x in self.mlps)

    def cache_specs(self, tp_size: int) -> tuple[LayerCacheSpec, ...]:
        return tuple(attention.cache_spec(tp_size) for attention in self.attention)

    def build(self, context: LayerContext) -> "Decoder":
        return Decoder(context, self)

    def build_layer(self, context: LayerContext, index: int) -> "DecoderLayer":
        return DecoderLayer(context, self, index)


class DecoderLayer:
    """Attention and an MLP, each after an RMS norm. The addition to the residual is fused into the next norm."""

    def __init__(self, context: LayerContext, config: DecoderConfig, index: int, prefix: str | None = None) -> None:
        prefix, sandwich = prefix or f"model.layers.{index}", config.sandwich_norm

        def norm(name: str) -> Tensor:
            return norm_weight(context, f"{prefix}.{name}", config.hidden_size, zero_centered=config.zero_centered_norm)

        self._ops = context.ops
        self._eps = config.rms_norm_eps
        self._attention_input_norm = norm("input_layernorm")
        self.attention = config.attention[index].build(context, prefix, cache_index=index)
        self._attention_output_norm = norm("post_attention_layernorm") if sandwich else None
        self._mlp_input_norm = norm("pre_feedforward_layernorm" if sandwich else "post_attention_layernorm")
        self.mlp = config.mlps[index].build(context, f"{prefix}.{config.mlp_name}".removesuffix("."))
        self._mlp_output_norm = norm("post_feedforward_layernorm") if sandwich else None
        self._residual_scale = None if config.residual_scale == 1 else filled(context, config.residual_scale)

    def __call__(self, residual: Tensor, pending: Tensor | None, step: ForwardContext, x: Tensor, out: Tensor) -> None:
        """Add `pending`, the previous layer's output, to the residual; leave this layer's in `out`. x is scratch."""
        ops, eps = self._ops, self._eps
        ops.add_rms_norm(residual, pending, self._attention_input_norm, eps, x)
        self.attention(x, step, out)
        self._finish_sublayer(out, self._attention_output_norm)
        ops.add_rms_norm(residual, out, self._mlp_input_norm, eps, x)
        self._feed_forward(residual, x, out)
        self._finish_sublayer(out, self._mlp_output_norm)

    def write_cache(self, residual: Tensor, pending: Tensor | None, step: ForwardContext, x: Tensor) -> None:
        """Add `pending` to the residual, and write this layer's cache entries without computing its output."""
        assert not isinstance(self.attention, DeltaNet)
        self._ops.add_rms_norm(residual, pending, self._attention_input_norm, self._eps, x)
        self.attention.write_cache(x, step)

    def _feed_forward(self, residual: Tensor, x: Tensor, out: Tensor) -> None:
        """out = the MLP of x, which is the normalised residual."""
        self.mlp(x, out)

    def _finish_sublayer(self, out: Tensor, norm: Tensor | None) -> None:
        if norm is not None:
            self._ops.rms_norm(out, norm, self._eps)
        if self._residual_scale is not None:
            self._ops.scale(out, self._residual_scale)


class Decoder(Model):
    """A decoder-only model. Each layer's cache index is its own index."""

    def __init__(self, context: LayerContext, config: DecoderConfig) -> None:
        hidden_size, workspace = config.hidden_size, context.workspace
        self._ops = context.ops
        self._config = config
        self._max_model_len = context.max_model_len
        scale = float(torch.tensor(config.embedding_scale, dtype=context.ops.dtype))  # rounded, as in training
        # Of two tied tensors, a checkpoint may have kept either.
        tied = config.tie_word_embeddings
        names = ["model.embed_tokens", "lm_head"] if tied else ["model.embed_tokens"]
        self.embed_tokens = VocabParallelEmbedding(
            context, names, config.vocab_size, hidden_size, scale, lookup_only=not tied
        )
        self.layers = [config.build_layer(context, index) for index in range(len(config.attention))]
        self._norm = norm_weight(context, "model.norm", hidden_size, zero_centered=config.zero_centered_norm)
        self.lm_head = ParallelLmHead(context, "lm_head", self.embed_tokens, tied)
        self._logit_scale = None if config.logit_scale == 1 else filled(context, config.logit_scale)
        self._residual = workspace.get(Buffer.RESIDUAL, hidden_size, torch.float32)
        self._layer_output = workspace.get(Buffer.SUBLAYER_OUTPUT, hidden_size)
        # `finish_rows` takes its rows through the last layer a second time, which would advance a recurrent state.
        self.can_skip_last_layer = not isinstance(config.attention[-1], DeltaNetConfig)
        cache_uses = [layer.attention.cache_use for layer in self.layers]
        super().__init__(context, cache_uses, workspace.get(Buffer.HIDDEN_STATES, hidden_size))

    def load_weights(self, source: WeightSource) -> None:
        if self._config.is_embedder and self.has_logits and self.lm_head.is_missing_from(source):
            self.weights.remove(self.lm_head)
            self.has_logits = False
        super().load_weights(source)

    def forward(self, input_ids: Tensor, step: ForwardContext) -> None:
        pending = self._run_earlier_layers(input_ids, step)
        self._run_last_layer(len(input_ids), pending, step)

    def fill_cache(self, input_ids: Tensor, step: ForwardContext) -> None:
        x, residual, _ = self._buffers(len(input_ids))
        pending = self._run_earlier_layers(input_ids, step)
        self.layers[-1].write_cache(residual, pending, step, x)

    def finish_rows(self, rows: Tensor, step: ForwardContext) -> None:
        x, residual, _ = self._buffers(len(rows))
        residual.copy_(self._residual.index_select(0, rows))
        self._run_last_layer(len(rows), None, step)
        self.hidden_states.index_copy_(0, rows, x.clone())

    def _buffers(self, num_rows: int) -> tuple[Tensor, Tensor, Tensor]:
        return self.hidden_states[:num_rows], self._residual[:num_rows], self._layer_output[:num_rows]

    def _run_earlier_layers(self, input_ids: Tensor, step: ForwardContext) -> Tensor | None:
        """Run the embedding and every layer but the last. Return what is still to be added to the residual."""
        x, residual, output = self._buffers(len(input_ids))
        self.embed_tokens(input_ids, residual)
        pending = None
        for layer in self.layers[:-1]:
            layer(residual, pending, step, x, output)
            pending = output
        return pending

    def _run_last_layer(self, num_rows: int, pending: Tensor | None, step: ForwardContext) -> None:
        """Run the last layer and the final norm."""
        x, residual, output = self._buffers(num_rows)
        self.layers[-1](residual, pending, step, x, output)
        self._ops.add_rms_norm(residual, output, self._norm, self._config.rms_norm_eps, x)

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self.lm_head(hidden_states, out)
        if self._logit_scale is not None:
            self._ops.scale(out, self._logit_scale)
        if self._config.logit_soft_cap is not None:
            self._ops.soft_cap(out, self._config.logit_soft_cap)

    def rope_shifts(self, distance: int) -> list[Tensor]:
        ropes = [None if isinstance(each, DeltaNetConfig) else each.rope for each in self._config.attention]
        uploaded = {}  # layers with equal RoPE share one upload
        for rope in set(ropes):
            # Without RoPE it is a rotation by zero: the cosine and the sine for one pair of elements.
            cos_sin = np.array([1.0, 0.0]) if rope is None else rope.shift(self._max_model_len, distance).numpy()
            uploaded[rope] = self._ops.runtime.upload(cos_sin, np.float32)
        return [uploaded[rope] for rope in ropes]
