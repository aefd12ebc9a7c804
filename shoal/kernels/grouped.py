"""Group-quantised weights: the one form in which AWQ, GPTQ, W4A16, NVFP4 and MXFP4 checkpoints reach the kernels.

    weight[row, input] = (value(codes[row, input]) - zeros[row, group]) * scales[row, group] * row_scales[row]

An integer code's value is the code itself, unsigned. An E2M1 code is a 4-bit float, and has no zero point.
"""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

CodeType = Literal["int4", "int8", "e2m1"]

E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the values of codes 0 to 7. Codes 8 to 15 are their negatives
INPUT_ALIGNMENT = 8  # a group-quantised matrix has a multiple of this many inputs
GROUP_ALIGNMENT = 16  # and a group has a multiple of this many, unless it is the whole row


def code_bits(code_type: CodeType) -> int:
    return 8 if code_type == "int8" else 4


def pack_codes(codes: Tensor, code_type: CodeType) -> Tensor:
    """[..., n] uint8 codes as bytes. Of two 4-bit codes in a byte, the first has the low bits."""
    return codes if code_type == "int8" else codes[..., ::2] | codes[..., 1::2] << 4


def unpack_codes(data: Tensor, code_type: CodeType) -> Tensor:
    """The inverse of `pack_codes`."""
    return data if code_type == "int8" else torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


@dataclass(frozen=True)
class GroupFormat:
    """What a `GroupWeight` consists of. Weights can share a matrix, or a stack, if their formats are equal."""

    code_type: CodeType
    group_size: int  # the most inputs that a group has
    num_groups: int
    scale_dtype: torch.dtype  # float32, float16, bfloat16, float8_e4m3fn; or uint8 for E8M0, which is 2 ** (byte - 127)
    has_zeros: bool = False  # without them, the zero point is `default_zero`
    has_row_scales: bool = False
    has_group_ids: bool = False  # without them, input i is in group i // group_size

    @property
    def bits(self) -> int:
        return code_bits(self.code_type)

    @property
    def default_zero(self) -> int:
        return 0 if self.code_type == "e2m1" else 1 << self.bits - 1

    def nbytes(self, rows: int, inputs: int) -> int:
        """The size of one matrix."""
        per_row = inputs * self.bits // 8 + self.num_groups * (self.scale_dtype.itemsize + self.has_zeros)
        return rows * (per_row + 4 * self.has_row_scales) + 8 * inputs * self.has_group_ids


@dataclass(frozen=True)
class GroupWeight:
    """Group-quantised weights, in a checkpoint's order of rows and inputs."""

    code_type: CodeType
    codes: Tensor  # [rows, inputs * bits / 8] uint8: see `pack_codes`
    scales: Tensor  # [rows, groups]
    group_size: int
    zeros: Tensor | None = None  # [rows, groups] uint8
    row_scales: Tensor | None = None  # [rows] float32: NVFP4's scale for the whole tensor, so that rows can be joined
    group_ids: Tensor | None = None  # [inputs] int32: each input's group, if groups are not equal runs (act-order)

    @property
    def shape(self) -> tuple[int, int]:
        return self.codes.shape[-2], self.codes.shape[-1] * 8 // code_bits(self.code_type)

    @property
    def format(self) -> GroupFormat:
        optional = (x is not None for x in (self.zeros, self.row_scales, self.group_ids))
        return GroupFormat(self.code_type, self.group_size, self.scales.shape[-1], self.scales.dtype, *optional)

    def select_rows(self, index: int | slice | Tensor) -> "GroupWeight":
        """Index the first axis: the rows, or the experts of weights that a checkpoint stacks."""
        zeros, row_scales = (None if x is None else x[index] for x in (self.zeros, self.row_scales))
        return replace(self, codes=self.codes[index], scales=self.scales[index], zeros=zeros, row_scales=row_scales)

    def select_inputs(self, index: slice | Tensor) -> "GroupWeight":
        """Some of the inputs, in any order. The result has group ids, and all of the groups."""
        codes = pack_codes(unpack_codes(self.codes, self.code_type)[:, index], self.code_type)
        return replace(self, codes=codes, group_ids=self._groups()[index])

    def _groups(self) -> Tensor:
        if self.group_ids is not None:
            return self.group_ids
        return torch.arange(self.shape[1], dtype=torch.int32, device=self.codes.device) // self.group_size

    def dequantize(self) -> Tensor:
        """The weights in float32."""
        codes, groups = unpack_codes(self.codes, self.code_type), self._groups()
        if self.code_type == "e2m1":
            values = torch.tensor([*E2M1, *(-x for x in E2M1)], device=codes.device)[codes.int()]
        else:
            values = codes.float() - (self.format.default_zero if self.zeros is None else self.zeros[:, groups])
        scales = torch.exp2(self.scales.float() - 127) if self.scales.dtype == torch.uint8 else self.scales.float()
        return values * (scales if self.row_scales is None else scales * self.row_scales[:, None])[:, groups]
