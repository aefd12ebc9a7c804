"""Integer weights of 4 or 8 bits, as GPTQ, AWQ and compressed-tensors pack them into 32-bit words.

    format               codes                      zero points                    scales
    GPTQ                 [inputs / n, outputs]      [groups, outputs / n], less 1  [groups, outputs]
    AWQ                  [inputs, outputs / n]      [groups, outputs / n]          [groups, outputs]
    compressed-tensors   [outputs, inputs / n]      [outputs / n, groups]          [outputs, groups]

A word holds n values, the first in its low bits; but in AWQ the even ones come before the odd ones.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from shoal.errors import ConfigError
from shoal.kernels.grouped import GROUP_ALIGNMENT, CodeType, GroupFormat, GroupWeight, unpack_codes
from shoal.worker.layers.quant.grouped import SCALE_DTYPES, GroupMethod, read_tensor
from shoal.worker.layers.quant.method import unsupported
from shoal.worker.loading.weights import WeightSource


def _bytes_of(words: Tensor) -> Tensor:
    return words.reshape(-1).view(torch.uint8).view(*words.shape[:-1], -1)


def _sibling(name: str, tensor: str) -> str:
    """The name of another tensor of the layer whose weight is `name`."""
    return f"{name.removesuffix('.weight')}.{tensor}"


@dataclass(frozen=True)
class _IntegerMethod(GroupMethod):
    """Base class of the integer formats."""

    bits: int
    group_size: int | None  # None if a whole row has one scale
    symmetric: bool = False
    act_order: bool = False  # the inputs were put into groups by their activations' size

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise unsupported(f"{self.bits}-bit weights")
        if (size := self.group_size) is not None and (size < 1 or size % GROUP_ALIGNMENT):
            raise unsupported(f"groups of {size}, which is no multiple of {GROUP_ALIGNMENT},")

    @property
    def _code_type(self) -> CodeType:
        return "int4" if self.bits == 4 else "int8"

    def _words(self, count: int) -> int:
        """How many words hold so many values."""
        return -(-count * self.bits // 32)

    def _unpack(self, words: Tensor) -> Tensor:
        return unpack_codes(_bytes_of(words), self._code_type)

    def _groups(self, in_features: int) -> tuple[int, int]:
        """The size and the number of a row's groups."""
        size = min(self.group_size or in_features, in_features)
        return size, -(-in_features // size)

    def _scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.float16

    def format(self, in_features: int, dtype: torch.dtype) -> GroupFormat:
        size, count = self._groups(in_features)
        optional = {"has_zeros": not self.symmetric, "has_group_ids": self.act_order and count > 1}
        return GroupFormat(self._code_type, size, count, self._scale_dtype(dtype), **optional)

    def _read_group_ids(self, source: WeightSource, name: str, in_features: int) -> Tensor | None:
        """Each input's group; or None if the groups are runs of inputs, as they are without act-order."""
        if name not in source:
            if self.format(in_features, torch.float16).has_group_ids:
                raise ConfigError(f"the checkpoint has no tensor {name}, which act-order calls for")
            return None
        ids = read_tensor(source, name, (in_features,), torch.int32, torch.int64).int()
        in_order = torch.arange(in_features, dtype=torch.int32, device=ids.device) // self._groups(in_features)[0]
        if not torch.equal(ids.sort().values, in_order):
            raise ConfigError(f"{name} does not put the inputs into groups of {self.group_size}, as the config says")
        return None if torch.equal(ids, in_order) and not (self.act_order and in_order[-1]) else ids


@dataclass(frozen=True)
class GptqMethod(_IntegerMethod):
    """GPTQ, as AutoGPTQ, GPTQModel and AutoRound write it."""

    zeros_less_one: bool = True  # false in the format gptq_v2

    def is_stored(self, source: WeightSource, name: str) -> bool:
        return _sibling(name, "qweight") in source

    def load(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> GroupWeight:
        rows, columns = shape
        size, count = self._groups(columns)
        words = read_tensor(source, _sibling(name, "qweight"), (self._words(columns), rows), torch.int32)
        scales = read_tensor(source, _sibling(name, "scales"), (count, rows), *SCALE_DTYPES)
        packed = read_tensor(source, _sibling(name, "qzeros"), (count, self._words(rows)), torch.int32)
        if self.zeros_less_one:  # it was taken from whole words, so a zero point of 0 borrowed from the next
            packed = packed + (0x11111111 if self.bits == 4 else 0x01010101)
        zeros = self._unpack(packed)[:, :rows].T
        is_symmetric = self.symmetric and bool((zeros == 1 << self.bits - 1).all())
        return GroupWeight(
            self._code_type,
            _bytes_of(words.T)[:, : columns * self.bits // 8],
            scales.T,
            size,
            None if is_symmetric else zeros,
            group_ids=self._read_group_ids(source, _sibling(name, "g_idx"), columns),
        )


@dataclass(frozen=True)
class AwqMethod(_IntegerMethod):
    """AWQ's GEMM layout, as AutoAWQ and AutoRound write it."""

    def is_stored(self, source: WeightSource, name: str) -> bool:
        return _sibling(name, "qweight") in source

    def _unpack(self, words: Tensor) -> Tensor:
        return torch.unflatten(super()._unpack(words), -1, (-1, 2, 4)).mT.flatten(-3)

    def load(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> GroupWeight:
        rows, columns = shape
        size, count = self._groups(columns)
        if f"{name.rsplit('.', 2)[0]}.act.scales" in source:
            raise unsupported("AWQ's scaled activation functions")
        words = read_tensor(source, _sibling(name, "qweight"), (columns, self._words(rows)), torch.int32)
        scales = read_tensor(source, _sibling(name, "scales"), (count, rows), *SCALE_DTYPES)
        zeros = read_tensor(source, _sibling(name, "qzeros"), (count, self._words(rows)), torch.int32)
        codes = self._unpack(words)[:, :rows]
        return GroupWeight("int4", (codes[::2] | codes[1::2] << 4).T, scales.T, size, self._unpack(zeros)[:, :rows].T)


@dataclass(frozen=True)
class PackQuantizedMethod(_IntegerMethod):
    """compressed-tensors' pack-quantized format: W4A16 and W8A16."""

    def _scale_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def is_stored(self, source: WeightSource, name: str) -> bool:
        return (words := source.find(f"{name}_packed")) is not None and words.dtype == torch.int32

    def load(self, source: WeightSource, name: str, shape: tuple[int, ...]) -> GroupWeight:
        *experts, rows, columns = shape
        size, count = self._groups(columns)
        words = read_tensor(source, f"{name}_packed", (*experts, rows, self._words(columns)), torch.int32)
        zeros = None
        if not self.symmetric:
            packed = read_tensor(source, f"{name}_zero_point", (*experts, self._words(rows), count), torch.int32)
            zeros = self._unpack(packed.mT)[..., :rows].mT
        return GroupWeight(
            self._code_type,
            _bytes_of(words)[..., : columns * self.bits // 8],
            read_tensor(source, f"{name}_scale", (*experts, rows, count), *SCALE_DTYPES),
            size,
            zeros,
            group_ids=self._read_group_ids(source, f"{name}_g_idx", columns),
        )
