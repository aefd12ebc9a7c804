"""Sliding windows, cross-attention, quantised blocks, MLA, MoE and delta nets, in every build of the C core."""

import math
from dataclasses import replace

import pytest
import torch

from shoal.kernels import checks
from shoal.kernels.checks import AttentionCase, AttentionLayer, DeltaNetCase, DeltaNetLayer
from shoal.kernels.ops import SEGMENT
from tests.kernels.encoding_cases import check_stored_values
from tests.kernels.layer_cases import ATTENTION_KINDS, DELTA, LATENT, WINDOWED


def test_norm_and_gate_in_place(ops):
    for width in (3, 72):
        checks.check_in_place(ops, rows=5, width=width)


def test_activations_and_fp8_weights(ops):
    for activation, fp8_block in [("gelu", 0), ("relu", 0), (None, 128), (None, 200)]:
        checks.check_linear(ops, 3, 20, 200, True, activation, fp8_block)


def test_head_linear(ops):
    checks.check_head_linear(ops, 7, heads=2, outputs=24, inputs=15, extra=8)
    checks.check_head_linear(ops, 3, heads=3, outputs=40, inputs=32, extra=0, fp8_block=16)


def test_routing(ops):
    for sizes in [(20, 3), (20, 3, 5), (12, 3, 3, 2), (256, 8, 8, 2)]:
        checks.check_route(ops, 4, *sizes)


def test_experts(ops):
    checks.check_experts(ops, 101, experts=3, top_k=2, width=24, intermediate_size=8)  # more rows than one task takes
    checks.check_experts(ops, 1, experts=9, top_k=3, width=33, intermediate_size=17)
    checks.check_experts(ops, 5, experts=4, top_k=2, width=64, intermediate_size=32, fp8_block=16)


@pytest.mark.parametrize("sinks", [0, 3])
def test_a_window_in_prefill_and_decode(ops, sinks):
    # Rows on both sides of the window's first move, and of the point where it leaves a whole segment behind.
    chunks = [(7, 7), (8, 1), (2 * SEGMENT + 7, 1), (2 * SEGMENT + 4, 6)]
    checks.check_attention(ops, replace(WINDOWED, sinks=sinks), chunks)


@pytest.mark.parametrize(
    "heads", [*ATTENTION_KINDS, AttentionCase(24, 2, 2, tokens_per_block=4, encoding="fp8")], ids=str
)
def test_attention_variants(ops, heads):
    checks.check_attention(ops, heads, [(62, 3), (3, 1)])


@pytest.mark.parametrize("heads", [WINDOWED, LATENT, AttentionCase(16, 1, 1, encoding="nvfp4")], ids=str)
def test_chunks_and_decode_give_the_bits_of_one_prefill(ops, heads):
    checks.check_exact_attention(ops, heads, SEGMENT + 12)


@pytest.mark.parametrize("heads", [replace(WINDOWED, encoding="fp8"), LATENT], ids=str)
def test_offsets_pass_two_to_the_31(ops, heads):
    checks.check_attention(ops, heads, [(3, 2)], offset=2**31)


def test_shift(ops):
    for heads in (
        AttentionCase(24, 1, 2, 4, rotary_dim=8),
        AttentionCase(32, 1, 1, 4, encoding="nvfp4"),
        replace(LATENT, encoding="fp8"),
    ):
        checks.check_shift(ops, heads, 9)


@pytest.mark.parametrize("encoding", ["fp8", "nvfp4"])
def test_blocks_hold_the_references_values(make_ops, encoding):
    for scale in (1.0, 0.37):
        check_stored_values(make_ops(torch.float32, 1), encoding, scale)


@pytest.mark.parametrize("encoding", ["fp8", "nvfp4"])
def test_a_nan_that_is_stored_reaches_the_output(ops, encoding):
    layer = AttentionLayer(ops, AttentionCase(16, 1, 1, encoding=encoding), [3])
    layer.inputs[0][0, -1] = math.nan
    assert layer.step([(0, 0, 3)])[-1].isnan().any()


def test_delta_net(ops):
    checks.check_delta_net(ops, DELTA, 9, offset=2**32)
    checks.check_delta_net(ops, DeltaNetCase(2, 32, 4, 48), 12)


def test_padding_alone_writes_no_latent_and_no_state(ops):
    for layer in (AttentionLayer(ops, LATENT, [1]), DeltaNetLayer(ops, DELTA, [1])):
        layer.step([], padding=2)
        assert (layer.memory.view(torch.uint8) == 0xFF).all()
