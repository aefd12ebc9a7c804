"""Checks of the paths that long prefills take outside exact mode: fused attention, and MLA that is not absorbed.

They take those paths at any length, whatever `AttentionBackend.tune` chose.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shoal.kernels.attention import LatentProjections
from shoal.kernels.checks.attention import AttentionCase, AttentionLayer
from shoal.kernels.checks.tools import Span, assert_close, nans, noise
from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps

MIN_FUSED_ROWS = 8


def _layers(ops: Ops, heads: AttentionCase, spans: Sequence[Span]) -> tuple[AttentionLayer, AttentionLayer]:
    """The layer on this backend and on the reference, with the same inputs and cached prefixes."""
    lengths, reference_ops = [end for _, _, end in spans], ReferenceOps(ops.device, ops.dtype)
    if heads.latent:  # only the reference has absorbed queries, so rounding them would be its own error
        reference_ops.activation_dtype = torch.float32
    layer, reference = (AttentionLayer(backend, heads, lengths) for backend in (ops, reference_ops))
    layer.min_fused_rows, reference.inputs = MIN_FUSED_ROWS, [x.float() for x in layer.inputs]
    if prefixes := [(req_index, 0, first) for req_index, first, _ in spans if first]:
        layer.store(prefixes)
        reference.store(prefixes)
    return layer, reference


def fused_step(ops: Ops, heads: AttentionCase, spans: Sequence[Span]) -> tuple[Tensor, Tensor]:
    """A step's attention, and the reference's. Span i is request i's."""
    actual, expected = (each.step(spans, padding=1)[:, 1] for each in _layers(ops, heads, spans))
    return actual, expected


def unabsorbed_step(
    ops: Ops, heads: AttentionCase, nope_dim: int, value_dim: int, spans: Sequence[Span]
) -> tuple[Tensor, Tensor]:
    """The long prefills' rows of an MLA step, and the reference's, which is absorbed. Span i is request i's."""
    layer, reference = _layers(ops, heads, spans)
    _, batch = layer.store(spans)
    latent_dim, lengths = layer.value_dim, [end - first for _, first, end in spans]
    w_uk = (noise(ops, heads.group, latent_dim, nope_dim, seed=5) * nope_dim**-0.5).to(ops.dtype)
    w_uv = (noise(ops, heads.group, value_dim, latent_dim, seed=6) * latent_dim**-0.5).to(ops.dtype)
    queries = noise(ops, sum(lengths), heads.group, nope_dim + heads.head_dim - latent_dim, seed=7, dtype=ops.dtype)

    starts, ends = queries.float().tensor_split([nope_dim], dim=2)
    absorbed = torch.cat((torch.einsum("rhn,hln->rhl", starts, w_uk.float()), ends), dim=2).flatten(1)
    for (req_index, first, end), own in zip(spans, absorbed.split(lengths), strict=True):
        reference.inputs[req_index][first:end, : layer.width] = own
    attended = reference.step(spans)[:, 1].unflatten(1, (heads.group, latent_dim))
    expected = torch.einsum("rhl,hvl->rhv", attended, w_uv.float()).flatten(1)

    assert layer.rotary is not None
    plan, out = layer.plan(batch, layer.kv_cache), nans(ops, *expected.shape, dtype=ops.dtype)
    projections, scale = LatentProjections(w_uk, w_uv, layer.rotary), heads.head_dim**-0.5
    ops.attention_backend.run_unabsorbed(plan, queries.flatten(1), projections, layer.kv_cache, out, scale=scale)
    out, expected = (torch.cat([x[each.rows] for each in plan.long_prefills]) for x in (out, expected))
    return out, expected


def _spans(chunks: Sequence[tuple[int, int]]) -> list[Span]:
    return [(req_index, cached, cached + new) for req_index, (cached, new) in enumerate(chunks)]


def check_fused_prefill(ops: Ops, heads: AttentionCase, chunks: Sequence[tuple[int, int]]) -> None:
    """Check a mixed step with a sequence for each (cached, new) count."""
    assert_close("fused prefill", *fused_step(ops, heads, _spans(chunks)), ops.dtype)


def check_unabsorbed_prefill(
    ops: Ops, heads: AttentionCase, nope_dim: int, value_dim: int, chunks: Sequence[tuple[int, int]]
) -> None:
    """Check a mixed step with a sequence for each (cached, new) count."""
    assert_close("unabsorbed prefill", *unabsorbed_step(ops, heads, nope_dim, value_dim, _spans(chunks)), ops.dtype)
