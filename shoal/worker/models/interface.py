"""The interface between a model and the rest of a worker: what it caches, what a step gives it, and what it does."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from shoal.kernels.attention import AttentionPlan
from shoal.kernels.ops import ForwardBatch, PagedKvCache, RecurrentStateCache
from shoal.worker.layers.context import LayerContext
from shoal.worker.layers.parameter import KvScales
from shoal.worker.loading.weights import WeightSource


# The cache specs' fields, in this order, are hashed into the key of every stored block.
@dataclass(frozen=True)
class AttentionCacheSpec:
    """What an attention layer caches for each token, on one shard."""

    num_kv_heads: int
    head_dim: int
    halves: int = 2  # 2 for a key and a value; 1 for an MLA latent
    sliding_window: int | None = None  # in tokens
    is_cross_attention: bool = False  # the tokens are the encoder's


@dataclass(frozen=True)
class EncoderCacheSpec(AttentionCacheSpec):
    """The keys and values of an encoder-only model, whose attention is bidirectional. They last for one layer."""


@dataclass(frozen=True)
class StateCacheSpec:
    """What a linear-attention layer caches for each sequence, on one shard: two states of fixed shapes."""

    convolution: tuple[int, int]  # kernel size - 1, channels
    recurrent: tuple[int, int, int]  # value heads, key head size, value head size


LayerCacheSpec = AttentionCacheSpec | StateCacheSpec
LayerCache = PagedKvCache | RecurrentStateCache


@dataclass(frozen=True)
class CacheUse:
    """How a layer reads its cache: what the runner needs, beyond the cache spec, to view it and to plan attention."""

    num_heads: int = 0  # this shard's query heads; 0 for a recurrent state
    value_dim: int | None = None  # for MLA, the part of the latent that is the value
    kv_scales: KvScales | None = None


@dataclass(frozen=True)
class ForwardContext:
    """What the layers need to know about one step. A layer's `cache_index` is its place in the model's cache specs."""

    batch: ForwardBatch
    caches: Sequence[LayerCache]  # by cache index
    plans: Sequence[AttentionPlan | None]  # by cache index. The layers of one cache group share a plan

    def paged(self, cache_index: int) -> tuple[PagedKvCache, AttentionPlan]:
        """An attention layer's KV cache, and this step's attention plan for it."""
        kv_cache, plan = self.caches[cache_index], self.plans[cache_index]
        assert isinstance(kv_cache, PagedKvCache) and plan is not None
        return kv_cache, plan


class Model(ABC):
    """One process's shard of a model. It is constructed without weights, and can run after `load_weights`."""

    is_capturable = True  # `forward` and `compute_logits` can be recorded by `Ops.capture`
    has_logits = True  # False for an encoder-only model, whose steps never sample
    can_skip_last_layer = False  # it has `fill_cache` and `finish_rows`

    def __init__(self, context: LayerContext, cache_uses: Sequence[CacheUse], hidden_states: Tensor) -> None:
        self.weights = context.weights
        self.cache_uses = cache_uses  # by cache index
        self.hidden_states = hidden_states  # [max_num_tokens, hidden_size]: where `forward` leaves its result
        self.expert_dispatcher = context.expert_dispatcher

    @torch.no_grad()
    def load_weights(self, source: WeightSource) -> None:
        """Read every weight from the source, by name. No step may be running.

        A later call overwrites the same memory, so captured graphs stay valid; blocks in the KV cache do not. If it
        raises, the model holds some old weights and some new ones until a call succeeds.
        """
        for weight in self.weights:
            weight.load(source)

    def weight_tensors(self) -> list[Tensor]:
        """Every tensor that `load_weights` has filled from its source, in an order that depends only on the model."""
        return [tensor for weight in self.weights for tensor in weight.tensors()]

    @property
    def kv_scales(self) -> list[tuple[float, float]]:
        """The scales of the keys and of the values in a quantised KV cache, by cache index."""
        return [(1.0, 1.0) if use.kv_scales is None else use.kv_scales.values for use in self.cache_uses]

    @abstractmethod
    def forward(self, input_ids: Tensor, step: ForwardContext) -> None:
        """Run the decoder on a step's tokens, write their cache entries, and fill the start of `hidden_states`."""

    @abstractmethod
    def compute_logits(self, hidden_states: Tensor, out: Tensor) -> None:
        """out [num_tokens, vocab_size] float32 = the logits of those hidden states."""

    def fill_cache(self, input_ids: Tensor, step: ForwardContext) -> None:
        """`forward` as far as the last layer's cache entries. The rest of that layer only gives hidden states."""
        raise TypeError("this model cannot skip its last layer")

    def finish_rows(self, rows: Tensor, step: ForwardContext) -> None:
        """After `fill_cache`, fill these rows of `hidden_states`. `step` has only them, each a sequence of its own."""
        raise TypeError("this model cannot skip its last layer")

    def encode(self, input_ids: Tensor, step: ForwardContext) -> None:
        """Run the encoder on whole inputs, and write the cross-attention caches, whose `lengths` are already set."""
        raise TypeError("this model has no encoder")

    def rope_shifts(self, distance: int) -> list[Tensor]:
        """The rotations with which `Ops.shift` moves cached keys by `distance` positions, by cache index."""
        raise TypeError("this model's keys cannot be moved")


class MtpNames(NamedTuple):
    """The names of the parts of a multi-token-prediction head in a checkpoint: see `mtp.py`."""

    layer: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    final_norm: str


class ModelConfig(Protocol):
    """The sizes and options of a whole, unsharded model, as its family reads them from a transformers config."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_model_len(self) -> int: ...

    @property
    def num_experts(self) -> int:
        """The routed experts in each MoE layer; 0 for a dense model."""

    @property
    def has_encoder(self) -> bool: ...

    def supports_tp(self, tp_size: int) -> bool:
        """Whether that many tensor-parallel shards can divide every layer."""

    def cache_specs(self, tp_size: int) -> tuple[LayerCacheSpec, ...]:
        """What each layer caches on one shard. An index into these is a cache index."""

    def build(self, context: LayerContext) -> Model: ...
