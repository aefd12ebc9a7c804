"""Checks any backend's ops against the reference, and times them beside PyTorch's."""

from dataclasses import replace
from functools import partial

import torch

from shoal.kernels.checks.attention import (
    AttentionCase,
    AttentionLayer,
    MlaDecodeInputs,
    check_attention,
    check_exact_attention,
    check_mla_decode,
    check_mla_replay,
    check_plans,
    check_replay,
    check_shared_prefix,
    check_shift,
)
from shoal.kernels.checks.delta_net import DeltaNetCase, DeltaNetLayer, check_delta_net
from shoal.kernels.checks.loading import check_load_matrix, check_load_stack
from shoal.kernels.checks.lora import check_lora_linear
from shoal.kernels.checks.prefill import check_fused_prefill, check_unabsorbed_prefill
from shoal.kernels.checks.rows import (
    check_embed,
    check_experts,
    check_head_linear,
    check_in_place,
    check_linear,
    check_logsumexp,
    check_norm,
    check_route,
    check_sample,
    check_strided_output,
)
from shoal.kernels.checks.shapes import (
    DELTA,
    FP8,
    LATENT,
    LEARNED_SINKS,
    NVFP4,
    TOY_DELTA,
    TOY_FP8,
    TOY_LATENT,
    TOY_NVFP4,
    WIDE,
    WINDOWED,
)
from shoal.kernels.checks.speed import time_kernels
from shoal.kernels.checks.tools import assert_close, assert_equal, integers, noise, weights
from shoal.kernels.ops import SEGMENT, Ops

__all__ = [
    "AttentionCase",
    "AttentionLayer",
    "DeltaNetCase",
    "DeltaNetLayer",
    "MlaDecodeInputs",
    "assert_close",
    "assert_equal",
    "check_kernels",
    "check_layer_kinds",
    "check_quantized",
    "check_shared_prefix",
    "integers",
    "noise",
    "time_kernels",
    "weights",
]


def _can_fuse(ops: Ops) -> bool:
    """Whether long prefills may take torch's fused attention on this backend."""
    return ops.name == "triton" and not ops.exact and ops.dtype != torch.float32


def _toy_checks(ops: Ops) -> list[partial[None]]:
    return [
        partial(check_embed, ops, 50, 72),
        partial(check_norm, ops, 5, 72),
        partial(check_linear, ops, 70, 72, 88, True),
        partial(check_attention, ops, AttentionCase(32, 3, 2, normed=True), [(0, 23), (SEGMENT + 9, 1), (20, 5)]),
        partial(check_replay, ops, AttentionCase(32, 3, 2, normed=True), [40, 3]),
        partial(check_load_matrix, ops, 24, 88, True),
        partial(check_logsumexp, ops, 4, 1003),
        partial(check_sample, ops, 7, 1003),
        *[partial(check_exact_attention, ops, AttentionCase(32, 2, 1), SEGMENT + 12)] * ops.exact,
    ]


def _full_checks(ops: Ops) -> list[partial[None]]:
    llama = AttentionCase(128, 4, 8)
    shapes = [
        llama,
        AttentionCase(64, 3, 3, 2),
        AttentionCase(80, 1, 4, 64),
        AttentionCase(96, 7, 2, 4, True),
        AttentionCase(256, 8, 1, 256),
    ]
    chunks = [(0, 700), (4999, 1), (0, 1), (SEGMENT - 1, 1), (1000, 130), (SEGMENT, 2)]
    return [
        partial(check_embed, ops, 32000, 4096),
        *[partial(check_norm, ops, 300, width) for width in (576, 4096)],
        partial(check_linear, ops, 2051, 2048, 4096, False),
        partial(check_linear, ops, 300, 1001, 584, True),
        *[partial(check_attention, ops, heads, chunks) for heads in shapes],
        *[partial(check_attention, ops, llama, chunks, 2**31)] * (ops.device.type == "cuda"),
        *[partial(check_exact_attention, ops, heads, 5 * SEGMENT + 77) for heads in shapes if ops.exact],
        *[partial(check_fused_prefill, ops, heads, chunks) for heads in shapes[:2] if _can_fuse(ops)],
        *[partial(check_shared_prefix, ops, heads, [1500] * 19 + [700, 0, SEGMENT]) for heads in shapes],
        partial(check_replay, ops, llama, [5000, 3, SEGMENT + 1]),
        partial(check_load_matrix, ops, 1001, 584, True),
        partial(check_logsumexp, ops, 9, 128256),
        *[partial(check_sample, ops, 84, vocab_size) for vocab_size in (50257, 128256)],
    ]


def _toy_layer_kind_checks(ops: Ops) -> list[partial[None]]:
    chunks = [(0, 3), (90, 1), (30, 5)]
    return [
        partial(check_in_place, ops, 3, 72),
        partial(check_linear, ops, 5, 24, 88, True, "gelu", 32),
        partial(check_linear, ops, 5, 24, 88, True, "gelu_erf"),
        partial(check_head_linear, ops, 3, 2, 24, 16, 8),
        partial(check_lora_linear, ops, 7, [24, 24], 32, [17, 4], True),
        partial(check_load_stack, ops, 24, 32, 16),
        partial(check_route, ops, 4, 12, 3, 3, 2),
        partial(check_experts, ops, 3, 4, 2, 32, 16),
        *[partial(check_attention, ops, heads, chunks) for heads in (TOY_FP8, TOY_LATENT)],
        partial(
            check_attention, ops, AttentionCase(16, 1, 1, rotary_dim=0, max_distance=4, cross=True), [(20, 5), (1, 1)]
        ),
        partial(check_attention, ops, AttentionCase(16, 2, 1, learned_sinks=True), [(2, 3), (9, 1)]),
        *[partial(check_unabsorbed_prefill, ops, TOY_LATENT, 16, 16, [(3, 9)])] * _can_fuse(ops),
        partial(check_plans, ops, [TOY_FP8, TOY_LATENT], [(30, 1)]),
        partial(check_shift, ops, TOY_NVFP4, 12),
        partial(check_mla_decode, ops, 16, [70, 2]),
        partial(check_delta_net, ops, TOY_DELTA, 8),
    ]


def _full_layer_kind_checks(ops: Ops) -> list[partial[None]]:
    t5, on_gpu = AttentionCase(64, 1, 6, rotary_dim=0, max_distance=128, cross=True), ops.device.type == "cuda"
    shapes = [WINDOWED, FP8, NVFP4, LATENT, replace(LATENT, group=128), replace(LATENT, encoding="fp8"), t5]
    shapes += [WIDE, LEARNED_SINKS]
    unabsorbed = [(LATENT, 128, 128), (replace(LATENT, group=20, encoding="fp8"), 192, 256)]  # DeepSeek's and GLM's
    chunks = [(0, 300), (2999, 1), (0, 1), (SEGMENT - 1, 1), (1500, 130)]
    return [
        partial(check_in_place, ops, 300, 4096),
        partial(check_linear, ops, 5, 512, 1024, False, "relu"),
        partial(check_linear, ops, 300, 1536, 384, True, "gelu_erf"),
        partial(check_linear, ops, 600, 2048, 4096, False, "gelu", 128),
        partial(check_head_linear, ops, 300, 16, 512, 128, 64),
        partial(check_lora_linear, ops, 300, [4096, 1024, 1000], 4096, [64, 8]),
        partial(check_lora_linear, ops, 300, [2048, 2048], 4096, [16, 8], True),
        partial(check_load_stack, ops, 512, 128, 128),
        *[partial(check_route, ops, 300, *sizes) for sizes in ((256, 8, 8, 2), (160, 6, 8, 1), (128, 8))],
        *[partial(check_experts, ops, 300, 128, 8, 2048, 768, block) for block in (0, 128)],
        *[partial(check_attention, ops, heads, chunks) for heads in shapes],
        *[partial(check_attention, ops, heads, chunks, 2**31) for heads in (FP8, LATENT) if on_gpu],
        *[partial(check_exact_attention, ops, heads, 5 * SEGMENT + 77) for heads in shapes if ops.exact],
        *[partial(check_fused_prefill, ops, heads, chunks) for heads in (FP8, NVFP4) if _can_fuse(ops)],
        *[partial(check_unabsorbed_prefill, ops, *sizes, chunks) for sizes in unabsorbed if _can_fuse(ops)],
        *[partial(check_shared_prefix, ops, heads, [1500] * 4 + [0]) for heads in (FP8, LEARNED_SINKS, WINDOWED)],
        partial(check_plans, ops, [WINDOWED, FP8, LATENT, t5], chunks),
        *[partial(check_shift, ops, heads, 100) for heads in (WINDOWED, NVFP4, LATENT)],
        *[partial(check_mla_decode, ops, heads, [5000, 3, 0, SEGMENT + 1]) for heads in (16, 128)],
        *[partial(check_mla_replay, ops, 16, [5000, 3, 0, SEGMENT + 1])] * on_gpu,
        partial(check_delta_net, ops, DELTA, 300, 2**33 * on_gpu),
    ]


def _quantized_checks(ops: Ops, toy: bool) -> list[partial[None]]:
    """FP8 weights with a scale for each row or block, and each kind of group-quantised weights."""
    if toy:
        linear, experts, kinds = (3, 16, 64), (3, 3, 2, 32, 32), ["awq", "nvfp4"]
    else:
        linear, experts = (300, 1024, 4096), (100, 16, 4, 2880, 768)
        kinds = ["awq", "w4a16", "int8-by-row", "nvfp4", "mxfp4", "act-order-shard"]
    return [
        *[partial(check_linear, ops, *linear, True, None, block) for block in (32 if toy else 128, linear[2])],
        *[partial(check_linear, ops, *linear, True, None, 0, kind) for kind in kinds],
        partial(check_experts, ops, *experts, 32 if toy else 4096),
        partial(check_experts, ops, *experts, 0, "mxfp4", "clamped_swiglu"),
        partial(check_experts, ops, *experts, 0, "act-order"),
        partial(check_lora_linear, ops, 7, [linear[1]] * 2, linear[2], [16, 4], True, None, 0, "awq"),
        partial(check_load_matrix, ops, *linear[1:], True, 0, "awq"),
        *[partial(check_strided_output, ops, *linear, 0, kind) for kind in ("", "awq")],
    ]


def _run(checks: list[partial[None]]) -> None:
    """Print a line for each check. A failure hides no later one: the first is raised after the last check."""
    errors = []
    for check in checks:
        print(check.func.__name__.removeprefix("check_"), *check.args[1:], end=": ", flush=True)
        try:
            check()
        except Exception as error:
            errors.append(error)
            print(f"FAILED: {error}")
        else:
            print("ok")
    if errors:
        raise errors[0]


def check_kernels(ops: Ops, toy: bool) -> None:
    """Check the ops that every model needs. `toy` takes sizes that suit a CPU or an interpreter."""
    _run(_toy_checks(ops) if toy else _full_checks(ops))


def check_layer_kinds(ops: Ops, toy: bool) -> None:
    """Check the ops for sliding windows, MLA, MoE, delta nets, cross-attention, quantised blocks, FP8 and LoRA."""
    _run(_toy_layer_kind_checks(ops) if toy else _full_layer_kind_checks(ops))


def check_quantized(ops: Ops, toy: bool) -> None:
    """Check the matmuls and the experts on quantised weights."""
    _run(_quantized_checks(ops, toy))
