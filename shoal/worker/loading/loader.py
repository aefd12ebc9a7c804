"""Everything that a model holds comes from a loader. One reads, joins and packs; the other only counts."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.kernels.ops import Activation, Fp8Weight, Matrix, Ops
from shoal.worker.layers.quant import Fp8Scheme
from shoal.worker.layers.rope import Rope
from shoal.worker.loading.weights import Weights

_Weight = Tensor | Fp8Weight
_KV_SCALES = ("{0}_scale", "{0}_proj.{0}_scale", "attn.{0}_scale", "{0}_proj.output_scale", "kv_scale")


@dataclass(frozen=True)
class Part:
    """One of a checkpoint's linear layers, or those of its rows that `order` lists."""

    name: str
    rows: int
    order: Tensor | None = None

    @property
    def outputs(self) -> int:
        return self.rows if self.order is None else len(self.order)


class Loader(ABC):
    """A model's constructor may pass on what it gets from here, but never computes with it."""

    def __init__(self, fp8: Fp8Scheme | None, dtype: torch.dtype, max_len: int) -> None:
        self.dtype = dtype
        self.max_len = max_len
        self._fp8 = fp8

    @abstractmethod
    def matrix(
        self, *parts: Part, inputs: int, bias: bool = False, gated: bool = False, activation: Activation | None = None
    ) -> Matrix:
        """The parts, one above the other. It stays FP8 if all of them are, with scales over the same inputs."""

    @abstractmethod
    def embedding(self, name: str, vocabulary: int, hidden: int) -> Matrix:
        """A matrix whose rows can be looked up, and so is never FP8."""

    @abstractmethod
    def experts(self, at: str, count: int, hidden: int, wide: int) -> tuple[Matrix, Matrix]:
        """Their gated way in, and their way out."""

    @abstractmethod
    def absorbed(self, name: str, heads: int, key_dim: int, value_dim: int, rank: int) -> tuple[Matrix, Matrix]:
        """Cut a map from latents to keys and values in two: by head, query to latent, and latent to value."""

    @abstractmethod
    def small(self, name: str, *shape: int, convert: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        """A tensor that is kept in float32."""

    def norm(self, name: str, width: int, *, plus_one: bool = False) -> Tensor:
        return self.small(f"{name}.weight", width, convert=lambda x: x + 1 if plus_one else x)

    @abstractmethod
    def rotary(self, rope: Rope) -> Tensor: ...

    @abstractmethod
    def buffer(self, role: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """[max_rows, width], of the activations' type unless told. All who ask alike share it."""

    @abstractmethod
    def reserve(self, role: str, width: int) -> None:
        """Note values that a backend keeps for each row, inside an op."""

    @abstractmethod
    def omits(self, name: str) -> bool: ...

    @abstractmethod
    def kv_scales(self, at: str) -> tuple[float, float]: ...


class PackingLoader(Loader):
    def __init__(self, weights: Weights, fp8: Fp8Scheme | None, ops: Ops, max_len: int, max_rows: int) -> None:
        super().__init__(fp8, ops.dtype, max_len)
        self._ops = ops
        self._weights = weights
        self._max_rows = max_rows
        self._tables: dict[Rope, Tensor] = {}
        self._buffers: dict[tuple[str, int], Tensor] = {}

    def _read(self, name: str, *shape: int) -> _Weight:
        return self._weights.matrix(name, *shape, fp8=self._fp8)

    def _join(self, parts: Sequence[Part], inputs: int) -> _Weight:
        weights = _alike([_take(self._read(f"{part.name}.weight", part.rows, inputs), part.order) for part in parts])
        if scaled := [weight for weight in weights if isinstance(weight, Fp8Weight)]:
            return Fp8Weight(
                torch.cat([x.values for x in scaled]), torch.cat([x.scales for x in scaled]), scaled[0].block
            )
        return torch.cat([_wide(weight) for weight in weights])

    def matrix(
        self, *parts: Part, inputs: int, bias: bool = False, gated: bool = False, activation: Activation | None = None
    ) -> Matrix:
        biases = [_wide(_take(self._weights(f"{part.name}.bias", part.rows), part.order)) for part in parts if bias]
        joined = self._join(parts, inputs)
        return self._ops.pack(joined, torch.cat(biases) if bias else None, gated=gated, activation=activation)

    def embedding(self, name: str, vocabulary: int, hidden: int) -> Matrix:
        return self._ops.pack(_wide(self._join([Part(name, vocabulary)], hidden)))

    def experts(self, at: str, count: int, hidden: int, wide: int) -> tuple[Matrix, Matrix]:
        def stack(fused: str, separate: Sequence[str], rows: int, inputs: int) -> Matrix:
            if self.omits(f"{at}.0.{separate[0]}.weight") and not self.omits(f"{at}.{fused}"):
                whole = self._read(f"{at}.{fused}", count, len(separate) * rows, inputs)
                each = [_take(whole, i) for i in range(count)]
            else:
                each = [self._join([Part(f"{at}.{i}.{x}", rows) for x in separate], inputs) for i in range(count)]
            return self._ops.stack(_alike(each), gated=len(separate) == 2)

        gate_up = stack("gate_up_proj", ["gate_proj", "up_proj"], wide, hidden)
        return gate_up, stack("down_proj", ["down_proj"], hidden, wide)

    def absorbed(self, name: str, heads: int, key_dim: int, value_dim: int, rank: int) -> tuple[Matrix, Matrix]:
        # Widened, because the keys' half is transposed, and its scales would then run the wrong way.
        by_head = _wide(self._join([Part(name, heads * (key_dim + value_dim))], rank)).unflatten(0, (heads, -1))
        keys, values = by_head[:, :key_dim].mT.contiguous(), by_head[:, key_dim:]
        return self._ops.stack(keys.unbind()), self._ops.stack(values.unbind())

    def small(self, name: str, *shape: int, convert: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        stored = self._weights(name, *shape).to("cpu", torch.float32, copy=True)
        return convert(stored).contiguous().to(self._ops.device)

    def rotary(self, rope: Rope) -> Tensor:
        if rope not in self._tables:
            self._tables[rope] = rope.table(self.max_len).to(self._ops.device)
        return self._tables[rope]

    def buffer(self, role: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        if (role, width) not in self._buffers:
            self._buffers[role, width] = self._ops.empty((self._max_rows, width), dtype or self._ops.activation_dtype)
        return self._buffers[role, width]

    def reserve(self, role: str, width: int) -> None:
        """The backend allocates them."""

    def omits(self, name: str) -> bool:
        return self._weights.omits(name)

    def kv_scales(self, at: str) -> tuple[float, float]:
        def scale(half: str) -> float:
            found = (self._weights.find(f"{at}.{spelling.format(half)}") for spelling in _KV_SCALES)
            largest = (float(scales.float().max()) for scales in found if scales is not None)  # some go by head
            return next((x for x in largest if 0 < x < math.inf), 1.0)  # one that was never calibrated is zero

        return scale("k"), scale("v")


class CountingLoader(Loader):
    """Hands out empty tensors, so its model cannot run."""

    def __init__(self, fp8: Fp8Scheme | None, dtype: torch.dtype, max_len: int) -> None:
        """`fp8` is None unless the backend keeps such weights as they are."""
        super().__init__(fp8, dtype, max_len)
        self._bytes = 0
        self._ropes: set[Rope] = set()
        self._widths: set[tuple[str, int]] = set()

    @property
    def weight_bytes(self) -> int:
        return self._bytes + 4 * self.max_len * sum(rope.rotary_dim for rope in self._ropes)

    @property
    def row_bytes(self) -> int:
        return 4 * sum(width for _, width in self._widths)

    def _count(self, names: Sequence[str], rows: int, inputs: int) -> Matrix:
        if self._fp8 is not None and names and all(map(self._fp8.covers, names)):
            self._bytes += rows * (inputs + 4 * -(-inputs // self._fp8.run(inputs)))
        else:
            self._bytes += rows * inputs * self.dtype.itemsize
        return Matrix(torch.empty(0), None, rows, inputs)

    def matrix(
        self, *parts: Part, inputs: int, bias: bool = False, gated: bool = False, activation: Activation | None = None
    ) -> Matrix:
        rows = sum(part.outputs for part in parts)
        self._bytes += bias * rows * self.dtype.itemsize
        return self._count([part.name for part in parts], rows, inputs)

    def embedding(self, name: str, vocabulary: int, hidden: int) -> Matrix:
        return self._count([], vocabulary, hidden)

    def experts(self, at: str, count: int, hidden: int, wide: int) -> tuple[Matrix, Matrix]:
        gate_up = self._count([f"{at}.0.gate_proj", f"{at}.0.up_proj"], count * 2 * wide, hidden)
        return gate_up, self._count([f"{at}.0.down_proj"], count * hidden, wide)

    def absorbed(self, name: str, heads: int, key_dim: int, value_dim: int, rank: int) -> tuple[Matrix, Matrix]:
        return self._count([], heads * rank, key_dim), self._count([], heads * value_dim, rank)

    def small(self, name: str, *shape: int, convert: Callable[[Tensor], Tensor] = lambda x: x) -> Tensor:
        self._bytes += 4 * convert(torch.zeros(shape)).numel()
        return torch.empty(0)

    def rotary(self, rope: Rope) -> Tensor:
        self._ropes.add(rope)
        return torch.empty(0)

    def buffer(self, role: str, width: int, dtype: torch.dtype | None = None) -> Tensor:
        self.reserve(role, width)
        return torch.empty(0)

    def reserve(self, role: str, width: int) -> None:
        self._widths.add((role, width))

    def omits(self, name: str) -> bool:
        return False

    def kv_scales(self, at: str) -> tuple[float, float]:
        return 1.0, 1.0


def _wide(weight: _Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Fp8Weight) else weight


def _take(weight: _Weight, index: Tensor | int | None) -> _Weight:
    if index is None:
        return weight
    if isinstance(weight, Fp8Weight):
        return Fp8Weight(weight.values[index], weight.scales[index].contiguous(), weight.block)
    return weight[index]


def _alike(weights: Sequence[_Weight]) -> Sequence[_Weight]:
    """Weights of different kinds can share a matrix only when they are wide."""
    kinds = {weight.block if isinstance(weight, Fp8Weight) else None for weight in weights}
    return weights if len(kinds) == 1 else [_wide(weight) for weight in weights]
