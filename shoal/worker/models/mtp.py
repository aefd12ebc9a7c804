"""A multi-token-prediction (MTP) head, as DeepSeek V3 and Qwen3-Next have it: one more layer, which drafts.

    the model's hidden state at i - 1 --> norm --+
                                                 +--> projection --> layer --> norm --> LM head --> token i + 1
    token i --> embedding ------------> norm ----+

The embedding and the LM head are the model's. For a second draft token, the head's own output is the hidden state.
"""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from shoal.worker.layers.context import Buffer, LayerContext
from shoal.worker.layers.delta_net import DeltaNetConfig
from shoal.worker.layers.linear import Linear, Projection
from shoal.worker.layers.parameter import norm_weight
from shoal.worker.models.decoder import Decoder, DecoderConfig, DecoderLayer
from shoal.worker.models.interface import ForwardContext, LayerCacheSpec, Model, MtpNames


@dataclass(frozen=True)
class MtpConfig:
    """The `ModelConfig` of an MTP head."""

    decoder: DecoderConfig  # the model's config, with only the head's layer
    names: MtpNames

    @classmethod
    def of(cls, model: DecoderConfig, names: MtpNames) -> Self:
        """The head of a model. Its layer has the model's last softmax attention, and its last MLP."""
        attention = next(each for each in reversed(model.attention) if not isinstance(each, DeltaNetConfig))
        return cls(replace(model, attention=(attention,), mlps=model.mlps[-1:]), names)

    @property
    def vocab_size(self) -> int:
        return self.decoder.vocab_size

    @property
    def max_model_len(self) -> int:
        return self.decoder.max_model_len

    @property
    def num_experts(self) -> int:
        return self.decoder.num_experts

    @property
    def has_encoder(self) -> bool:
        return False

    def supports_tp(self, tp_size: int) -> bool:
        return self.decoder.supports_tp(tp_size)

    def cache_specs(self, tp_size: int) -> tuple[LayerCacheSpec, ...]:
        return self.decoder.cache_specs(tp_size)

    def build(self, context: LayerContext) -> "MtpHead":
        return MtpHead(context, self)


class MtpHead(Model):
    """An MTP head. It can run after `share_vocabulary_with`. Fill `input_states` before each forward pass."""

    def __init__(self, context: LayerContext, config: MtpConfig) -> None:
        decoder, names, workspace = config.decoder, config.names, context.workspace
        size = decoder.hidden_size
        self._ops = context.ops
        self._eps = decoder.rms_norm_eps
        self._embedding_norm, self._hidden_norm, self._norm = (
            norm_weight(context, name, size, zero_centered=decoder.zero_centered_norm)
            for name in (names.embedding_norm, names.hidden_norm, names.final_norm)
        )
        # The projection takes the two states side by side. Each is multiplied by its half, and the layer adds them.
        self._embedding_projection, self._hidden_projection = (
            Linear(context, [Projection(names.projection, size)], 2 * size, columns=half, quantizable=False)
            for half in (slice(size), slice(size, 2 * size))
        )
        self._layer = DecoderLayer(context, decoder, 0, prefix=names.layer)
        self._residual = workspace.get(Buffer.RESIDUAL, size, torch.float32)
        self._layer_output = workspace.get(Buffer.SUBLAYER_OUTPUT, size)
        self.input_states = workspace.get(Buffer.INPUT_STATES, size)  # for each token, the hidden state before it
        super().__init__(context, [self._layer.attention.cache_use], workspace.get(Buffer.HIDDEN_STATES, size))

    def share_vocabulary_with(self, model: Decoder) -> None:
        """Use the model's embedding and LM head, of which a checkpoint's head has only copies, or none."""
        self._model = model

    def forward(self, input_ids: Tensor, step: ForwardContext) -> None:
        ops, eps, buffers = self._ops, self._eps, (self.hidden_states, self._residual, self._layer_output)
        x, residual, output, states = (each[: len(input_ids)] for each in (*buffers, self.input_states))
        self._model.embed_tokens(input_ids, residual)
        ops.add_rms_norm(residual, None, self._embedding_norm, eps, x)
        self._embedding_projection(x, residual)
        ops.rms_norm(states, self._hidden_norm, eps)
        self._hidden_projection(states, output)
        self._layer(residual, output, step, x, output)
        ops.add_rms_norm(residual, output, self._norm, eps, x)

    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self._model.compute_logits(hidden_states, out)
