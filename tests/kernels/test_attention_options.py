"""Learned sinks, bidirectional attention, wide heads and padded batches, in the C core, Triton and the reference."""

from dataclasses import replace

import pytest
import torch

from shoal.kernels import checks
from shoal.kernels.checks import AttentionCase, AttentionLayer, DeltaNetLayer
from shoal.kernels.checks.tools import integers, make_batch, nans
from shoal.kernels.cpu import CpuOps, available_cores
from shoal.kernels.ops import SEGMENT
from shoal.kernels.reference import ReferenceOps
from tests.kernels.gpu_backend import DEVICE, triton_ops
from tests.kernels.layer_cases import DELTA

SINKS = AttentionCase(16, 2, 2, learned_sinks=True)


def backend(name, dtype=torch.float32):
    if name == "cpu":
        return CpuOps(available_cores()[0], dtype, 2)
    return ReferenceOps(DEVICE, dtype) if name == "reference" else triton_ops(dtype, exact=name == "exact")


def dense_attention(layer, qkv, *, causal):
    """One sequence's attention in float64, without RoPE, and with sink logits as gpt-oss's paper defines them."""
    case = layer.heads
    queries, keys, values = (
        qkv.double().unflatten(1, (-1, case.head_dim)).tensor_split((-2 * case.kv_heads, -case.kv_heads), dim=1)
    )
    keys, values = (x.repeat_interleave(case.group, dim=1) for x in (keys, values))
    weights = (torch.einsum("qhd,khd->hqk", queries, keys) * case.head_dim**-0.5).exp()
    weights = weights.tril() if causal else weights
    sinks = 0 if layer.sink_logits is None else layer.sink_logits.exp()[:, None, None]
    return torch.einsum("hqk,khd->qhd", weights / (weights.sum(2, keepdim=True) + sinks), values).flatten(1)


@pytest.mark.parametrize("name", ["reference", "cpu", "fast"])
def test_a_sink_logit_joins_the_denominator(name):
    layer = AttentionLayer(backend(name), replace(SINKS, rotary_dim=0), [9])
    layer.sink_logits[:2] = torch.tensor([-200.0, 30.0])
    out = torch.cat([layer.step([span])[:, 1] for span in ((0, 0, 8), (0, 8, 9))])
    checks.assert_close("attention", out, dense_attention(layer, layer.inputs[0], causal=True), torch.float32)


def test_sink_logits_in_every_build_of_the_c_core(ops):
    checks.check_attention(ops, replace(SINKS, window=9, encoding="fp8"), [(62, 3), (3, 1)])
    checks.check_exact_attention(ops, SINKS, SEGMENT + 12)


def test_sink_logits_give_the_same_bits_in_triton_prefill_and_decode():
    """In the interpreter, the matrix products are float64: see gpu_backend.py."""
    first, end = SEGMENT - 1, SEGMENT + 1
    layer = AttentionLayer(backend("exact"), replace(SINKS, kv_heads=1), [end])
    layer.memory.normal_()
    whole = layer.step([(0, first, end)])
    assert torch.equal(torch.cat([layer.step([(0, at, at + 1)]) for at in range(first, end)]), whole)


@pytest.mark.parametrize("head_dim", [32, 64])
@pytest.mark.parametrize("name", ["cpu", "exact", pytest.param("fast", marks=pytest.mark.slow)])
def test_an_encoder_attends_in_both_directions_without_a_position_bias(name, head_dim):
    lengths = [19, 1, 5]
    layer = AttentionLayer(backend(name), AttentionCase(head_dim, 1, 1, rotary_dim=0, cross=True), lengths)
    out = layer.step([(req_index, 0, length) for req_index, length in enumerate(lengths)], padding=1)[:, 1]
    expected = torch.cat([dense_attention(layer, qkv, causal=False) for qkv in layer.inputs])
    checks.assert_close("attention", out, expected, torch.float32)


@pytest.mark.parametrize("name", ["cpu", *(pytest.param(name, marks=pytest.mark.slow) for name in ("exact", "fast"))])
@pytest.mark.parametrize(
    "heads",
    [AttentionCase(512, 8, 1, normed=True), AttentionCase(576, 20, 1, rotary_dim=64, latent=True)],
    ids=["gemma-4", "glm-4.7-flash"],
)
def test_wide_heads(name, heads):
    checks.check_attention(backend(name, torch.float16), heads, [(2, 3), (3, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cpu", "exact"])
def test_the_absorbed_projections_at_the_sizes_of_glm(name):
    for outputs, inputs, extra in ((512, 192, 64), (256, 512, 0)):
        checks.check_head_linear(backend(name, torch.float16), 2, 1, outputs, inputs, extra)


def step_as_captured(layer, spans, ends, rows=8):
    """The real rows of a step with padding, whose sequences end at those rows and whose longest is not known."""
    ops, padding = layer.ops, rows - sum(end - first for _, first, end in spans)
    batch = replace(make_batch(ops, spans, padding), query_start_loc=integers(ops, [0, *ends]), max_query_len=rows)
    if isinstance(layer, DeltaNetLayer):
        out = nans(ops, rows, layer.width)
        ops.delta_net(layer.rows(spans, padding), layer.rule, batch, layer.states, out)
    else:
        out = nans(ops, rows, layer.out_width)
        layer.attend(layer.plan(batch, layer.kv_cache), layer.store(spans, padding)[0], layer.kv_cache, out)
    return out[: rows - padding]


@pytest.mark.parametrize("name", ["reference", "cpu", "fast"])
@pytest.mark.parametrize(
    ("spans", "ends"),
    [
        ([(0, 0, 1)], [1]),  # padding in no sequence
        ([(0, 0, 3), (1, 0, 1)], [3, 4, 8]),  # in one sequence
        ([(0, 0, 7), (1, 0, 1)], [7, 8, 8, 8]),  # empty sequences past the last row
    ],
)
def test_a_batch_may_be_padded_to_a_captured_shape(name, spans, ends):
    attention, delta_net = (
        make(backend(name), case, [7, 1])
        for make, case in ((AttentionLayer, replace(SINKS, kv_heads=1)), (DeltaNetLayer, DELTA))
    )
    assert torch.equal(step_as_captured(attention, spans, ends), attention.step(spans)[:, 1])
    assert torch.equal(step_as_captured(delta_net, spans, ends), delta_net.step(spans))
