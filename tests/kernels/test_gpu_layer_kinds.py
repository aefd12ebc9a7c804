"""Sliding windows, cross-attention, quantised blocks, MLA, MoE and delta nets in Triton.

Attention's cases have NaN in unwritten memory and in blocks that have left the window: see `checks.AttentionLayer`.
"""

import math
from dataclasses import replace

import pytest
import torch

from shoal.errors import ConfigError
from shoal.kernels import checks
from shoal.kernels.checks import AttentionCase, AttentionLayer, DeltaNetLayer
from shoal.kernels.checks.tools import make_batch
from shoal.kernels.ops import SEGMENT, ForwardBatch, Fp8Weight, PagedKvCache, Routing
from tests.kernels.encoding_cases import check_stored_values
from tests.kernels.gpu_backend import DEVICE, attend, count_launches, each_mode, triton_ops
from tests.kernels.layer_cases import ATTENTION_KINDS, DELTA, LATENT, WINDOWED


@pytest.mark.slow
def test_the_toy_checks_pass_in_bfloat16(capsys):
    checks.check_layer_kinds(triton_ops(torch.bfloat16), toy=True)
    assert "delta_net" in capsys.readouterr().out


@pytest.mark.slow
@each_mode
@pytest.mark.parametrize("sinks", [0, 3])
def test_a_window_in_prefill_and_decode(exact, sinks):
    # Rows on both sides of the window's first move, and of the point where it leaves a whole segment behind.
    chunks = [(7, 7), (8, 1), (2 * SEGMENT + 7, 1), (2 * SEGMENT + 4, 6)]
    checks.check_attention(triton_ops(torch.float32, exact=exact), replace(WINDOWED, sinks=sinks), chunks)


@pytest.mark.slow
def test_a_window_has_the_same_bits_in_prefill_and_decode_however_few_splits_fit():
    """In the interpreter, the matrix products are float64: see gpu_backend.py."""
    first, end = 3 * SEGMENT + 6, 3 * SEGMENT + 9  # the window leaves one segment for the next
    layer = AttentionLayer(triton_ops(torch.float32), WINDOWED, [end])
    layer.store([(0, 0, first)])
    whole = layer.step([(0, first, end)])
    for splits in (1, 2, 3):
        layer.ops = triton_ops(torch.float32, scratch_bytes=splits * 2 * (16 + 8) * 4)
        assert torch.equal(torch.cat([layer.step([(0, at, at + 1)]) for at in range(first, end)]), whole), splits


@pytest.mark.skipif(DEVICE.type != "cpu", reason="counts the interpreter's calls")
@each_mode
def test_a_window_costs_the_same_however_long_the_sequence(exact, monkeypatch):
    ops, products = triton_ops(exact=exact), []
    from shoal.kernels.gpu import softmax

    dot = softmax.dot
    monkeypatch.setattr(softmax, "dot", lambda *arguments: products.append(1) or dot(*arguments))
    kv_cache = PagedKvCache(
        torch.zeros(1, 2, 1, 64, 16).half(), torch.zeros(1, 2000, dtype=torch.int32), window=9, sinks=3
    )
    for rows in (1, 2):
        products.clear()
        queries = torch.zeros(rows, 16).half()
        attend(ops, queries, make_batch(ops, [(0, 100_000, 100_000 + rows)], 0), kv_cache, queries.clone())
        assert len(products) == 4  # two for the sinks' tile, and two for the window's


@pytest.mark.slow
@pytest.mark.parametrize("heads", ATTENTION_KINDS, ids=str)
def test_attention_variants(heads):
    checks.check_attention(triton_ops(exact=False), heads, [(62, 3), (3, 1)])


def test_a_position_bias_with_cross_attention():
    heads = AttentionCase(16, 1, 1, rotary_dim=0, max_distance=4, cross=True)
    checks.check_attention(triton_ops(), heads, [(9, 2)])


def test_latents_have_the_same_bits_in_prefill_and_decode():
    """In the interpreter, the matrix products are float64: see gpu_backend.py."""
    first, end = SEGMENT - 1, SEGMENT + 1
    layer = AttentionLayer(triton_ops(torch.float32), LATENT, [end])
    layer.store([(0, 0, 1)])
    layer.memory.normal_()  # storing a row at a time would take the interpreter seconds
    whole = layer.step([(0, first, end)])
    assert torch.equal(torch.cat([layer.step([(0, at, at + 1)]) for at in range(first, end)]), whole)


@pytest.mark.parametrize("heads", [replace(WINDOWED, encoding="fp8"), LATENT], ids=str)
def test_offsets_pass_two_to_the_31(heads):
    checks.check_attention(triton_ops(), heads, [(3, 2)], offset=2**31)


@pytest.mark.parametrize("heads", [AttentionCase(24, 1, 2, 4, rotary_dim=8), replace(LATENT, encoding="fp8")], ids=str)
def test_shift(heads):
    checks.check_shift(triton_ops(), heads, 9, offset=2**31)


@pytest.mark.parametrize("encoding", ["fp8", "nvfp4"])
@pytest.mark.parametrize("scale", [1.0, 0.37])
def test_blocks_hold_the_references_values(encoding, scale):
    check_stored_values(triton_ops(torch.float32), encoding, scale)


def test_every_fp8_weight_is_read_as_it_is_and_stays_one_byte():
    ops = triton_ops(torch.bfloat16)
    scaled = Fp8Weight(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn)[None], torch.ones(1, 1), 256)
    table, out = ops.pack(scaled), torch.empty(1, 256, device=DEVICE)
    ops.embed(checks.integers(ops, [0]), table, out)
    torch.testing.assert_close(out.cpu(), scaled.dequantize(), rtol=0, atol=0, equal_nan=True)
    assert (table.data.nbytes, ops.stack([scaled] * 3).data.nbytes) == (256, 768)


@pytest.mark.parametrize("encoding", ["fp8", "nvfp4"])
def test_a_nan_that_is_stored_reaches_the_output(encoding):
    layer = AttentionLayer(triton_ops(), AttentionCase(16, 1, 1, encoding=encoding), [3])
    layer.inputs[0][0, -1] = math.nan
    assert layer.step([(0, 0, 3)])[-1].isnan().any()


@pytest.mark.parametrize(("activation", "fp8_block"), [("gelu", 0), ("relu", 0), (None, 128), (None, 200)])
def test_activations_and_fp8_weights_outside_exact_mode(activation, fp8_block):
    checks.check_linear(triton_ops(exact=False), 3, 20, 200, True, activation, fp8_block)


def test_head_linear_with_fp8_weights_and_nothing_extra():
    checks.check_head_linear(triton_ops(exact=False), 3, heads=3, outputs=40, inputs=32, extra=0, fp8_block=16)


@pytest.mark.parametrize("groups", [1, 5])
def test_softmax_routing(groups):
    checks.check_route(triton_ops(exact=False), rows=4, experts=20, top_k=3, groups=groups)


def test_sigmoid_routing_with_a_bias():
    checks.check_route(triton_ops(exact=False), rows=4, experts=12, top_k=3, groups=3, group_best=2)


def test_norm_and_gate_in_place():
    checks.check_in_place(triton_ops(), rows=3, width=72)


def test_experts_with_more_rows_than_a_tile():
    checks.check_experts(
        triton_ops(torch.float32, exact=False), 35, experts=3, top_k=2, width=24, intermediate_size=8, fp8_block=16
    )


def test_experts_run_in_chunks_in_a_small_scratch_memory():
    checks.check_experts(
        triton_ops(exact=False, scratch_bytes=576), 3, experts=4, top_k=2, width=16, intermediate_size=8
    )
    with pytest.raises(ConfigError, match="One row needs 104 bytes"):
        checks.check_experts(triton_ops(scratch_bytes=320), 3, experts=4, top_k=2, width=16, intermediate_size=8)


def test_delta_net_past_two_to_the_31():
    checks.check_delta_net(triton_ops(torch.float32), DELTA, 6, offset=2**33)


def test_delta_net_has_the_same_bits_when_it_runs_in_chunks():
    spans, lengths = [(0, 0, 3), (1, 0, 4)], [3, 4]
    at_once, in_chunks = (
        DeltaNetLayer(triton_ops(torch.float32, scratch_bytes=size), DELTA, lengths) for size in (1 << 20, 704)
    )
    assert torch.equal(at_once.step(spans, padding=1), in_chunks.step(spans, padding=1))
    assert torch.equal(at_once.memory, in_chunks.memory)


def test_padding_alone_writes_no_latent_and_no_state():
    latents, delta_net = AttentionLayer(triton_ops(), LATENT, [1]), DeltaNetLayer(triton_ops(), DELTA, [1])
    for layer in (latents, delta_net):
        layer.step([], padding=2)
        assert (layer.memory.view(torch.uint8) == 0xFF).all()


def test_moe_and_delta_net_need_no_values_on_the_host_and_no_memory(monkeypatch):
    ops, launches = triton_ops(), count_launches(monkeypatch)
    layer = DeltaNetLayer(ops, DELTA, [1])
    stacks = ops.stack([torch.empty(32, 16)] * 8, gated=True), ops.stack([torch.empty(16, 16)] * 8)
    with torch.device("meta"):  # tensors without values: reading one raises
        x, logits, topk_weights = torch.empty(256, 16).half(), torch.empty(256, 8), torch.empty(256, 2)
        topk_ids, rows, projected = topk_weights.int(), torch.empty(257, dtype=torch.int32), torch.empty(256, 56).half()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        ops.route(logits, Routing(), topk_ids, topk_weights)
        ops.experts(x, topk_ids, topk_weights, *stacks, x, add=True)
        ops.delta_net(projected, layer.rule, ForwardBatch(rows, rows, rows, 1), layer.states, x)
    assert len(launches) == 1 + 4 + 3
    views = {"slice", "as_strided", "alias", "view", "tensor_split"}
    assert {event.name.removeprefix("aten::") for event in profile.events()} <= views


def test_a_latent_too_large_is_refused_by_name():
    with pytest.raises(ConfigError, match="kv_lora_rank of up to 512, not 528"):
        AttentionLayer(triton_ops(), AttentionCase(544, 1, 1, rotary_dim=16, latent=True), [1]).step([(0, 0, 1)])
