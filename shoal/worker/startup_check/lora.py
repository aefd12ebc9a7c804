"""The check of `Ops.lora_linear` on one of the model's matrices. No adapter is loaded yet, so it makes up its own."""

import torch
from torch import Tensor

from shoal.kernels.checks.lora import mixed_batch, random_lora
from shoal.kernels.checks.tools import nans, noise
from shoal.kernels.ops import Lora, LoraBatch, Matrix, Ops
from shoal.worker.startup_check.compare import MismatchError, describe_difference
from shoal.worker.startup_check.ops import as_multiplied, check_rows, matmul_dtype

_ROWS = 35  # more than a GPU's tile has


def check_lora_linear(
    ops: Ops, reference: Ops, x: Tensor, matrix: Matrix, lora: Lora, batch: LoraBatch, out: Tensor
) -> None:
    sizes = lora.offsets.unique(return_counts=True)[1].tolist()
    lora, _ = random_lora(ops, matrix, sizes, [lora.max_rank, 1])
    x = as_multiplied(ops, noise(ops, _ROWS, x.shape[1], seed=0, dtype=x.dtype), matrix)

    def empty_result(rows: slice) -> Tensor:  # which may be some columns of a wider tensor
        return nans(ops, len(x[rows]), max(out.stride(0), out.shape[1]), dtype=out.dtype)[:, -out.shape[1] :]

    def run(backend: Ops, rows: slice) -> Tensor:
        backend.lora_linear(
            x[rows].clone(), matrix, lora, mixed_batch(ops, lora, _ROWS, rows), result := empty_result(rows)
        )
        return result

    check_rows(ops, reference, run, matmul_dtype(ops, matrix))
    every_row = slice(None)
    (ops.gated_linear if matrix.gated else ops.linear)(x, matrix, plain := empty_result(every_row))
    unadapted = torch.eq(mixed_batch(ops, lora, _ROWS, every_row).row_slots(), -1)
    if difference := describe_difference(run(ops, every_row)[unadapted], plain[unadapted]):
        raise MismatchError(f"a row without an adapter has other bits than without LoRA ({difference})")
