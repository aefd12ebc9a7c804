"""The decoder-only stack. Each layer mixes tokens in one of three ways, and then runs an MLP or some experts."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.ops import ForwardBatch, Ops
from shoal.worker.layers.attention import AttentionShape
from shoal.worker.layers.delta_net import DeltaShape
from shoal.worker.layers.mla import LatentShape
from shoal.worker.layers.mlp import ExpertsShape, MlpShape
from shoal.worker.loading.loader import Loader, Part
from shoal.worker.models.interface import LayerCache, LayerCacheSpec

MixerShape = AttentionShape | LatentShape | DeltaShape


@dataclass(frozen=True)
class DecoderShape:
    vocabulary: int
    hidden: int
    eps: float
    mixers: tuple[MixerShape, ...]
    mlps: tuple[MlpShape | ExpertsShape, ...]
    tied: bool
    embedding_scale: float
    norm_plus_one: bool  # norms are stored as their difference from one
    sandwich: bool  # each half of a layer has a norm after it too

    @property
    def cache_specs(self) -> tuple[LayerCacheSpec, ...]:
        return tuple(mixer.cache_spec for mixer in self.mixers)

    @property
    def max_len(self) -> int:
        return max(mixer.rope.longest_context for mixer in self.mixers if not isinstance(mixer, DeltaShape))

    def build(self, loader: Loader, ops: Ops) -> "Decoder":
        return Decoder(loader, ops, self)


class _Layer:
    def __init__(self, loader: Loader, shape: DecoderShape, number: int) -> None:
        at = f"model.layers.{number}"

        def norm(name: str) -> Tensor:
            return loader.norm(f"{at}.{name}_layernorm", shape.hidden, plus_one=shape.norm_plus_one)

        self.before_mixer = norm("input")
        self.mixer = shape.mixers[number].build(loader, at)
        self.after_mixer = norm("post_attention") if shape.sandwich else None
        self.before_mlp = norm("pre_feedforward" if shape.sandwich else "post_attention")
        self.mlp = shape.mlps[number].build(loader, f"{at}.mlp")
        self.after_mlp = norm("post_feedforward") if shape.sandwich else None


class Decoder:
    def __init__(self, loader: Loader, ops: Ops, shape: DecoderShape) -> None:
        self._ops = ops
        self._shape = shape
        self._max_len = loader.max_len
        hidden = shape.hidden
        self._embedding = loader.embedding("model.embed_tokens", shape.vocabulary, hidden)
        self._embedding_scale = float(torch.tensor(shape.embedding_scale, dtype=loader.dtype))  # rounded, as trained
        self._layers = [_Layer(loader, shape, number) for number in range(len(shape.mixers))]
        self._final_norm = loader.norm("model.norm", hidden, plus_one=shape.norm_plus_one)
        self._head = self._embedding if shape.tied else loader.matrix(Part("lm_head", shape.vocabulary), inputs=hidden)
        self.kv_scales: Sequence[tuple[float, float]] = [layer.mixer.kv_scales for layer in self._layers]
        self.hidden_states = loader.buffer("normed", hidden)
        self._buffers = loader.buffer("residual", hidden, torch.float32), loader.buffer("update", hidden)

    def forward(self, tokens: Tensor, batch: ForwardBatch, cache: Sequence[LayerCache]) -> None:
        ops, eps = self._ops, self._shape.eps
        x, residual, update = (buffer[: len(tokens)] for buffer in (self.hidden_states, *self._buffers))
        ops.embed(tokens, self._embedding, residual, self._embedding_scale)
        for i, (layer, kept) in enumerate(zip(self._layers, cache, strict=True)):
            ops.add_rms_norm(residual, update if i else None, layer.before_mixer, eps, x)
            layer.mixer(ops, x, batch, kept, update)
            if layer.after_mixer is not None:
                ops.rms_norm(update, layer.after_mixer, eps)
            ops.add_rms_norm(residual, update, layer.before_mlp, eps, x)
            layer.mlp(ops, x, update)
            if layer.after_mlp is not None:
                ops.rms_norm(update, layer.after_mlp, eps)
        ops.add_rms_norm(residual, update, self._final_norm, eps, x)

    def logits(self, hidden_states: Tensor, out: Tensor) -> None:
        self._ops.linear(hidden_states, self._head, out)

    def encode(self, tokens: Tensor, batch: ForwardBatch, cache: Sequence[LayerCache]) -> None:
        raise TypeError("this model has no encoder")

    def rope_shift(self, cache_spec: int, distance: int) -> Tensor:
        if isinstance(mixer := self._shape.mixers[cache_spec], DeltaShape):
            raise TypeError("a state has no keys to move")
        return mixer.rope.turn(self._max_len, distance).to(self._ops.device)
