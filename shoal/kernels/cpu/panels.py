"""The CPU kernels' layout of weights: panels of as many rows as a tile has columns, each panel contiguous.

    weights   [panels, depth, halves, width, run]   a run is the adjacent inputs, or bytes of codes, in one lane
    scales    [panels, depth, halves, width]
    bias      [panels * halves * width] float32

A gated panel has two halves: `width` gate rows, then their up rows.
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.grouped import GroupFormat
from shoal.kernels.storage import MatrixStorage
from shoal.kernels.types import AnyWeight, Fp8Weight, Matrix

_RUNS = {torch.bfloat16: 2, torch.uint8: 2}  # uint8 is FP8. Group-quantised weights have runs of 4 bytes


def _write_panels(panels: Tensor, rows: Tensor, first_row: int, outputs: int) -> None:
    """Copy rows [n, ...] into panels [panels, halves, width, ...], where half h starts at row h * outputs."""
    width = panels.shape[2]
    for half in range(panels.shape[1]):
        offset = first_row - half * outputs  # the output that rows[0] would be in this half
        start, stop = max(offset, 0), min(offset + len(rows), outputs)
        while start < stop:  # at most three times: the end of a panel, whole panels, and the start of a panel
            panel, column = divmod(start, width)
            whole = 0 if column else (stop - start) // width
            count = whole * width or min(width - column, stop - start)
            destination = panels[panel : panel + (whole or 1), half, column : column + count]
            destination.copy_(rows[start - offset : start - offset + count].unflatten(0, (whole or 1, -1)))
            start += count


def _read_panels(panels: Tensor, rows: Tensor, outputs: int) -> Tensor:
    """The inverse of `_write_panels`, for the rows with these indices."""
    width, output = panels.shape[2], rows % outputs
    return panels[output // width, rows // outputs, output % width]


class PanelStorage(MatrixStorage):
    """Weights in panels."""

    panel: int  # rows in a panel

    def load_matrix(self, matrix: Matrix, weight: AnyWeight, *, first_row: int = 0, index: int | None = None) -> None:
        if isinstance(weight, Fp8Weight):  # the kernel decodes no NaN, so a row that has one gets it from its scales
            has_nan = (weight.values.view(torch.uint8) | 0x80).amax(-1, keepdim=True) == 0xFF
            weight = replace(weight, scales=weight.scales.masked_fill(has_nan, math.nan))
        super().load_matrix(matrix, weight, first_row=first_row, index=index)

    def _with_groups(self, matrix: Matrix, stack: tuple[int, ...], groups: GroupFormat) -> Matrix:
        matrix = super()._with_groups(matrix, stack, groups)
        *panels, _, halves, width, _ = matrix.data.shape
        return replace(matrix, data=matrix.data.view(*panels, -1, halves, width, 4))

    def _panel_shape(self, outputs: int, gated: bool) -> tuple[int, int, int]:
        """(panels, halves, width)."""
        width = self.panel >> gated
        return -(-outputs // width), 1 + gated, width

    def _allocate_weight(
        self, stack: tuple[int, ...], outputs: int, inputs: int, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        panels, halves, width = self._panel_shape(outputs, gated)
        run = _RUNS.get(dtype, 1)
        data = self.empty((*stack, panels, -(-inputs // run), halves, width, run), dtype)
        data[..., -1, :, :, :, :] = 0  # the last panel's padding
        return data

    def _allocate_scales(
        self, stack: tuple[int, ...], outputs: int, depth: int, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        panels, halves, width = self._panel_shape(outputs, gated)
        scales = self.empty((*stack, panels, depth, halves, width), dtype)
        scales[..., -1, :, :, :] = 0
        return scales

    def _allocate_bias(self, stack: tuple[int, ...], outputs: int, gated: bool) -> Tensor:
        return torch.zeros(*stack, math.prod(self._panel_shape(outputs, gated)), dtype=torch.float32, device="cpu")

    def _write_weight(self, matrix: Matrix, destination: Tensor, weight: Tensor, first_row: int) -> None:
        run = destination.shape[-1]
        padding = -weight.shape[1] % run
        runs = torch.unflatten(F.pad(weight, (0, padding)) if padding else weight, 1, (-1, run))
        if destination.dtype == torch.uint8:  # whole runs are copied several times as fast as bytes
            word = torch.int32 if run == 4 else torch.int16
            destination, runs = destination.view(word), runs.clone(memory_format=torch.contiguous_format).view(word)
        _write_panels(destination.permute(0, 2, 3, 1, 4), runs.cpu(), first_row, matrix.outputs)

    def _write_scales(self, matrix: Matrix, destination: Tensor, scales: Tensor, first_row: int) -> None:
        _write_panels(destination.permute(0, 2, 3, 1), scales.cpu(), first_row, matrix.outputs)

    def _write_bias(self, matrix: Matrix, destination: Tensor, bias: Tensor, first_row: int) -> None:
        panels = destination.view(self._panel_shape(matrix.outputs, matrix.gated))
        _write_panels(panels, bias, first_row, matrix.outputs)

    def _read_weight(self, matrix: Matrix, rows: Tensor) -> Tensor:
        return _read_panels(matrix.data.permute(0, 2, 3, 1, 4), rows, matrix.outputs).flatten(1)

    def _read_scales(self, matrix: Matrix, scales: Tensor, rows: Tensor) -> Tensor:
        return _read_panels(scales.permute(0, 2, 3, 1), rows, matrix.outputs)

    def _read_bias(self, matrix: Matrix, bias: Tensor, rows: Tensor) -> Tensor:
        return _read_panels(bias.view(self._panel_shape(matrix.outputs, matrix.gated)), rows, matrix.outputs)
