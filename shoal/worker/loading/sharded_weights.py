"""A checkpoint as one shard sees it. Asked for a tensor in its smaller shape, it reads only that part.

A layer's way in is cut by its outputs, and its way out by its inputs. So each shard's result is one term of a sum.
"""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shoal.kernels.ops import Fp8Weight
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.distributed.shapes import expert_count, layers
from shoal.worker.layers.attention import AttentionShape
from shoal.worker.layers.delta_net import DeltaShape
from shoal.worker.layers.quant import Fp8Scheme
from shoal.worker.loading.weights import Weights
from shoal.worker.models.spec import ModelSpec

WAY_OUT = re.compile(r"\.(o_proj|out_proj|down_proj|wo|o)(\.weight|\.bias)?$")
VOCABULARY = re.compile(r"(^shared|embed_tokens|lm_head)(\.weight)?$")
_WAY_IN = re.compile(
    r"\.((q_proj|q_b_proj|kv_b_proj|gate_proj|up_proj|in_proj_(z|b|a|qkvz|ba)|wi|wi_[01]|[qkv])\.\w+|A_log|dt_bias)$"
)
_KEYS_AND_VALUES = re.compile(r"\.[kv]_proj\.\w+$")
_CHANNELS = re.compile(r"\.(in_proj_qkv|conv1d)\.weight$")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")
_FUSED_EXPERTS = re.compile(r"\.experts\.(gate_up|down)_proj$")


def vocabulary_of(shard: int, shards: int, vocabulary: int) -> range:
    """All are equally long, so the last may overlap the one before it."""
    length = -(-vocabulary // shards)
    start = min(shard * length, vocabulary - length)
    return range(start, start + length)


@dataclass(frozen=True)
class _Cut:
    axis: int
    whole: int
    runs: Sequence[range]

    @classmethod
    def of(cls, axis: int, sections: Sequence[int], index: int, count: int) -> "_Cut":
        """The axis is sections end to end, each of which is divided. They are given by a share's lengths."""
        starts = (count * sum(sections[:at]) + index * length for at, length in enumerate(sections))
        return cls(axis, count * sum(sections), [range(a, a + n) for a, n in zip(starts, sections, strict=True)])

    def take(self, x: Tensor) -> Tensor:
        parts = [x.narrow(self.axis, run.start, len(run)) for run in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis)

    def take_scaled(self, x: Fp8Weight) -> Tensor | Fp8Weight:
        if self.axis % x.values.dim() < x.values.dim() - 1:
            return Fp8Weight(self.take(x.values), self.take(x.scales), x.block)
        [run], values = self.runs, self.take(x.values)
        if x.scales.shape[-1] == 1:
            return Fp8Weight(values, x.scales, len(run))
        block = math.gcd(x.block, len(run))  # a shard may begin inside a block
        scales = x.scales[..., torch.arange(run.start, run.stop, block) // x.block]
        return (
            Fp8Weight(values, scales, block)
            if block % 16 == 0
            else values.float() * scales.repeat_interleave(block, -1)
        )


class ShardedWeights:
    def __init__(self, weights: Weights, whole: ModelSpec, parallel: ParallelConfig) -> None:
        self._weights = weights
        self._whole = whole
        self._parallel = parallel
        self._first_expert = expert_count(whole) // parallel.ep_size * parallel.ep_rank

    def find(self, name: str) -> Tensor | None:
        return self._weights.find(name)

    def omits(self, name: str) -> bool:
        return self._weights.omits(name)

    def _cuts(self, name: str, shape: Sequence[int]) -> list[_Cut]:
        parallel, cuts = self._parallel, []

        def cut(axis: int, *sections: int) -> list[_Cut]:
            return [_Cut.of(axis, sections or [shape[axis]], parallel.tp_rank, parallel.tp_size)]

        if _FUSED_EXPERTS.search(name):
            cuts = [_Cut.of(0, shape[:1], parallel.ep_rank, parallel.ep_size)]
        if name.endswith("gate_up_proj"):
            return cuts + cut(1, shape[1] // 2, shape[1] // 2)
        if WAY_OUT.search(name):
            return [] if name.endswith(".bias") else cuts + cut(-1)
        if VOCABULARY.search(name):
            return [
                _Cut(
                    0,
                    self._whole.vocabulary,
                    [vocabulary_of(parallel.tp_rank, parallel.tp_size, self._whole.vocabulary)],
                )
            ]
        if _KEYS_AND_VALUES.search(name):
            parts = min(parallel.tp_size, next(layers(self._whole.shape, AttentionShape)).kv_heads)
            return [_Cut.of(0, shape[:1], parallel.tp_rank * parts // parallel.tp_size, parts)]
        if _CHANNELS.search(name):
            delta = next(layers(self._whole.shape, DeltaShape))
            keys = delta.key_heads * delta.key_dim // parallel.tp_size
            return cut(0, keys, keys, shape[0] - 2 * keys)
        if name.endswith("relative_attention_bias.weight"):
            return cut(1)
        return cut(0) if _WAY_IN.search(name) else []

    def _read(self, name: str, shape: Sequence[int], read: Callable[..., Tensor | Fp8Weight]) -> Tensor | Fp8Weight:
        cuts, whole = self._cuts(name, shape), list(shape)
        for cut in cuts:
            whole[cut.axis] = cut.whole
        weight = read(_EXPERT.sub(lambda number: str(self._first_expert + int(number[0])), name), *whole)
        for cut in cuts:
            weight = cut.take_scaled(weight) if isinstance(weight, Fp8Weight) else cut.take(weight)
        return weight

    def __call__(self, name: str, *shape: int) -> Tensor:
        tensor = self._read(name, shape, self._weights)
        assert isinstance(tensor, Tensor)
        is_added_elsewhere = self._parallel.tp_rank and name.endswith(".bias") and WAY_OUT.search(name)
        return torch.zeros_like(tensor) if is_added_elsewhere else tensor

    def matrix(self, name: str, *shape: int, fp8: Fp8Scheme | None) -> Tensor | Fp8Weight:
        weight = self._read(name, shape, lambda *whole: self._weights.matrix(*whole, fp8=fp8))
        return replace(weight, scales=weight.scales.contiguous()) if isinstance(weight, Fp8Weight) else weight
