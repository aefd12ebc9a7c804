"""The check of `Ops.lora_linear`, against a plain matmul by each row's merged weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.checks.rows import as_multiplied
from shoal.kernels.checks.tools import (
    assert_close,
    assert_equal,
    check_batch_invariance,
    integers,
    nans,
    noise,
    round_to_fp8,
    weights,
)
from shoal.kernels.ops import Activation, Lora, LoraBatch, Matrix, Ops
from shoal.kernels.reference import ReferenceOps

# The requests of a batch's rows, over and over: runs, lone rows, and padding. Request 0 has no adapter.
_REQUESTS = [1, 0, 2, 3, 1, -1, *[2] * 8, 0, 0, *[1] * 3]


def random_lora(
    ops: Ops, matrix: Matrix, sizes: Sequence[int], ranks: Sequence[int]
) -> tuple[Lora, list[tuple[Tensor, Tensor]]]:
    """Slots with an adapter of each rank, for projections of those sizes; and each one's A and B.

    One more slot is empty. All of them held NaN before, as after an adapter of the highest rank.
    """
    lora, adapters = ops.allocate_lora(matrix, sizes, len(ranks) + 1, max(ranks)), []
    for slot in range(len(ranks) + 1):
        ops.load_lora(
            lora, slot, (nans(ops, len(sizes), lora.max_rank, matrix.inputs), nans(ops, matrix.rows, lora.max_rank))
        )
    ops.load_lora(lora, len(ranks), None)
    for slot, rank in enumerate(ranks):
        a = noise(ops, len(sizes), rank, matrix.inputs, seed=10 + slot) / matrix.inputs**0.5
        b = noise(ops, matrix.rows, rank, seed=20 + slot) / (2 * rank**0.5)
        adapters.append((a.to(ops.dtype), b.to(ops.dtype)))
        ops.load_lora(lora, slot, adapters[-1])
    return lora, adapters


def mixed_batch(ops: Ops, lora: Lora, rows: int, part: slice) -> LoraBatch:
    """A part of a batch of so many rows, which has the first, the last and the last but one of the slots."""
    requests, last = (_REQUESTS * rows)[:rows][part], len(lora.ranks) - 1
    shrunk = nans(ops, len(requests), lora.a.rows + 16, dtype=ops.activation_dtype)
    return LoraBatch(integers(ops, requests), integers(ops, [-1, last - 1, 0, last]), shrunk)


def check_lora_linear(
    ops: Ops,
    rows: int,
    sizes: Sequence[int],
    inputs: int,
    ranks: Sequence[int],
    gated: bool = False,
    activation: Activation | None = None,
    fp8_block: int = 0,
    kind: str = "",
) -> None:
    """Check a matrix that joins projections of those sizes, with adapters of two ranks."""
    weight, bias = weights(ops, sum(sizes), inputs, 1, fp8_block, kind), noise(ops, sum(sizes), seed=2, dtype=ops.dtype)
    matrix = ops.pack(weight, bias, gated=gated, activation=activation)
    lora, adapters = random_lora(ops, matrix, sizes, ranks)
    x, precision = noise(ops, rows, inputs, seed=0, dtype=ops.dtype).to(ops.activation_dtype), ops.dtype
    if ops.quantizes_activations(matrix):
        x, precision = round_to_fp8(x, fp8_block), torch.bfloat16
    else:
        weight = as_multiplied(ops, weight)
    if kind and precision == torch.float32:  # the CPU multiplies group-quantised weights by 16-bit integers
        precision = torch.float16

    def run(part: slice) -> Tensor:
        out = nans(ops, len(x[part]), matrix.outputs, dtype=x.dtype)
        ops.lora_linear(x[part], matrix, lora, mixed_batch(ops, lora, rows, part), out)
        return out

    out, slots = run(slice(None)), mixed_batch(ops, lora, rows, slice(None)).row_slots()
    reference = ReferenceOps(ops.device, torch.float64)
    for slot, (a, b) in enumerate(adapters):
        update = torch.cat(
            [own_b @ own_a for own_a, own_b in zip(a.double(), b.double().split(list(sizes)), strict=True)]
        )
        merged = reference.pack(weight, bias, gated=gated, activation=activation)
        merged.data.add_(update)
        expected = torch.empty_like(out, dtype=torch.float32)
        (reference.gated_linear if gated else reference.linear)(x.double(), merged, expected)
        assert_close(f"lora_linear, slot {slot}", out[slots == slot], expected[slots == slot], precision)
    (ops.gated_linear if gated else ops.linear)(x, matrix, plain := torch.empty_like(out))
    unadapted = (slots < 0) | (slots == len(adapters))
    assert_equal("lora_linear, rows without an adapter", out[unadapted], plain[unadapted])
    check_batch_invariance(ops, "lora_linear", run, out)
