"""Compiles what TritonOps launches, for GPUs that need not be present.

Triton picks its interpreter at import, so this runs as a process of its own, without TRITON_INTERPRET:

    python -m tests.kernels.gpu_compile sm_90:bfloat16:exact:attention:128x4 gfx942:float32:fast:matmul

A case is target:dtype:mode:ops, and then that launcher's arguments: head_dim x group for attention, and any of its
variants. Each new kernel prints one line of JSON.
"""

import json
import math
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace

import torch
import triton
from triton.backends.compiler import GPUTarget

from shoal.kernels.attention import LongPrefill
from shoal.kernels.checks.groups import KINDS, group_weight
from shoal.kernels.gpu import TritonOps
from shoal.kernels.gpu.latent import decode_latents
from shoal.kernels.gpu.lora import expand, shrink
from shoal.kernels.gpu.rope import rotate_head_ends
from shoal.kernels.gpu.tiles import GpuArch, GpuInfo
from shoal.kernels.ops import (
    DeltaNetWeights,
    ForwardBatch,
    Fp8Weight,
    LoraBatch,
    PagedKvCache,
    QkNorm,
    RecurrentStateCache,
    Routing,
    SamplingBatch,
    head_width,
)

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), GpuInfo(GpuArch.AMPERE, 108)),
    "sm_89": (GPUTarget("cuda", 89, 32), GpuInfo(GpuArch.AMPERE, 142, "e4m3", True)),
    "sm_90": (GPUTarget("cuda", 90, 32), GpuInfo(GpuArch.HOPPER, 132, "e4m3", True)),
    "sm_100": (GPUTarget("cuda", 100, 32), GpuInfo(GpuArch.AMPERE, 148, "e4m3")),
    "sm_120": (GPUTarget("cuda", 120, 32), GpuInfo(GpuArch.AMPERE, 170, "e4m3")),
    "gfx942": (GPUTarget("hip", "gfx942", 64), GpuInfo(GpuArch.ROCM, 304, "fnuz")),
}


@dataclass
class AbsentDriver:
    target: GPUTarget

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return self.target.arch  # Triton keeps one compiler for each device

    def get_current_stream(self, device):
        return 0


def integers(*shape):
    return torch.empty(shape, dtype=torch.int32)


def batches():
    for rows, sequences, max_query_len in ((64, 16, 49), (1, 1, 1), (17, 17, 1), (7, 1, 7)):
        yield ForwardBatch(integers(rows + 1)[1:], integers(rows), integers(sequences + 1), max_query_len), rows


def large_cache(ops, halves, kv_heads, head_dim, variants):
    """A cache as large as a real pool, and never touched: AMD addresses a buffer under 2 GiB in another way."""
    encoding = next((name for name in ("fp8", "nvfp4") if name in variants), "auto")
    shape = halves, kv_heads, 16, head_width(head_dim, encoding)
    pool = ops.empty((2**31 // math.prod(shape) + 1, *shape), ops.dtype if encoding == "auto" else torch.uint8)
    window, lengths = 1024 if "window" in variants else None, integers(256) if "cross" in variants else None
    return PagedKvCache(pool, integers(256, 1), encoding, window=window, lengths=lengths)


def launch_attention(ops, shape, *variants):
    head_dim, group = map(int, shape.split("x"))
    kv_heads = 8
    kv_cache = large_cache(ops, 2, kv_heads, head_dim, variants)
    norm = QkNorm(torch.empty(head_dim), torch.empty(head_dim), 1e-6) if group % 2 else None
    bias = torch.empty(group * kv_heads, 257) if "bias" in variants else None
    sink_logits = torch.empty(group * kv_heads) if "sinks" in variants else None
    rotary = None if "bias" in variants else torch.empty(8, head_dim)
    for batch, rows in batches():
        kv_cache = replace(kv_cache, block_table=integers(256, rows))
        qkv = ops.empty((rows, (group + 2) * kv_heads * head_dim), ops.dtype)
        ops.rotate_and_store(qkv, rotary, norm, batch, kv_cache)
        out = ops.empty((rows, group * kv_heads * head_dim), ops.dtype)
        plan = ops.attention_backend.plan(batch, kv_cache, num_heads=group * kv_heads)
        ops.attention_backend.run(plan, qkv, kv_cache, out, scale=0.1, bias=bias, sink_logits=sink_logits)


def launch_latent(ops, heads, *variants):
    heads, kv_cache = int(heads), large_cache(ops, 1, 1, 576, variants)
    for batch, rows in batches():
        queries, latents, out = (ops.empty((rows, width), ops.dtype) for width in (heads * 576, 576, heads * 512))
        if "decode" not in variants:
            ops.rotate_and_store_latent(queries, latents, torch.empty(8, 64), torch.empty(512), 1e-6, batch, kv_cache)
            plan = ops.attention_backend.plan(batch, kv_cache, num_heads=heads, value_dim=512)
            ops.attention_backend.run_latent(plan, queries, kv_cache, out, scale=0.1)
        else:  # as `mla_decode` launches it
            queries, out, splits = queries.view(rows, heads, -1), out.view(rows, heads, -1), (rows, integers(rows + 1))
            decode_latents(
                queries, kv_cache.data[:, 0, 0], kv_cache.block_table, batch.req_indices, 0.1, splits, out, ops._gpu
            )


def launch_fused(ops, *variants):
    """The kernels around torch's fused attention."""
    for batch, rows in batches():
        for kv_cache in (large_cache(ops, 2, 8, 128, variants), large_cache(ops, 1, 1, 576, ())):
            ops.attention_backend._fused._gather(LongPrefill(slice(rows - 1, rows), rows), batch, kv_cache)
        rotate_head_ends(ops.empty((rows, 20, 256), ops.dtype), torch.empty(8, 64), batch.positions)


def launch_shift(ops, *variants):
    kv_cache = large_cache(ops, 2, 8, 128, variants)
    for tokens in (1, 16, 17):
        ops.shift(kv_cache, integers(tokens), integers(tokens), torch.empty(128))


def launch_matmul(ops):
    # Outside exact mode this would really multiply, so there the sizes are small.
    width, row_counts = (4096, (1, 16, 17, 256, 4096)) if ops.exact else (64, (1, 16, 17))
    plain = ops.pack(ops.empty((width, width), ops.dtype))
    gated = ops.pack(plain.data, ops.empty((width,), ops.dtype), gated=True)
    for rows in row_counts:
        x = ops.empty((rows, width), ops.dtype)
        ops.gated_linear(x, gated, ops.empty((rows, width // 2), ops.dtype))
    if ops.exact:  # without the gate and bias the loop is the same, so the largest tile is enough
        ops.linear(x, plain, ops.empty((rows, width), torch.float32))


def weights(ops, outputs, inputs, kind):
    """`kind` is one of `KINDS`, or the scale block of FP8 weights, or 0."""
    if kind in KINDS:
        return group_weight(kind, outputs, inputs)
    if not (block := int(kind)):
        return ops.empty((outputs, inputs), ops.dtype)
    return Fp8Weight(ops.empty((outputs, inputs), torch.float8_e4m3fn), torch.empty(outputs, inputs // block), block)


def launch_quantized(ops, row_counts, kind):
    matrix = ops.pack(weights(ops, 4096, 1024, kind), gated=True)
    for rows in map(int, row_counts.split(",")):
        ops.gated_linear(ops.empty((rows, 1024), ops.dtype), matrix, ops.empty((rows, 2048), ops.dtype))


def launch_lora(ops):
    """The adapters' own kernels, on a layer's 16-bit outputs and on the float32 sums of a gated layer."""
    lora = ops.allocate_lora(ops.allocate_matrix(6144, 4096), [4096, 1024, 1024], 8, 64)
    for batch, rows in batches():
        batch = LoraBatch(batch.req_indices, integers(256), ops.empty((rows, lora.a.rows), ops.dtype))
        shrink(ops._gpu, ops.empty((rows, 4096), ops.dtype), lora, batch)
        for dtype in (ops.dtype, torch.float32):
            expand(ops._gpu, lora, batch, slice(rows // 2, rows), ops.empty((rows - rows // 2, 6144), dtype))


def launch_heads(ops):
    stack = ops.stack([weights(ops, 512, 128, 0)] * 16)
    for rows in (1, 16, 17):
        ops.head_linear(ops.empty((rows, 16 * 192), ops.dtype), stack, ops.empty((rows, 16 * 576), ops.dtype))


def launch_experts(ops, row_counts, kind="0"):
    gate_up = ops.stack([weights(ops, 512, 512, kind)] * 32, gated=True)
    down = ops.stack([weights(ops, 512, 256, kind)] * 32)
    for rows in map(int, row_counts.split(",")):
        x, topk_ids, topk_weights = ops.empty((rows, 512), ops.dtype), integers(rows, 8), torch.empty(rows, 8)
        ops.route(torch.empty(rows, 256), Routing(True, torch.empty(256), 8, 4, 2, True, 2.5), topk_ids, topk_weights)
        ops.experts(x, topk_ids, topk_weights, gate_up, down, x, add=True)


def launch_delta(ops):
    rule = DeltaNetWeights(torch.empty(4, 8192), torch.empty(32), torch.empty(32), torch.empty(128), 1e-6, 16)
    pool = ops.empty((1024, 1 << 22), torch.uint8)
    conv_states = pool.view(ops.dtype)[:, : 3 * 8192].unflatten(1, (3, -1))
    recurrent = pool.view(torch.float32)[:, 1 << 19 :].unflatten(1, (32, 128, 128))
    for batch, rows in batches():
        projected, out = (ops.empty((rows, width), ops.dtype) for width in (8192 + 4096 + 64, 4096))
        ops.delta_net(projected, rule, batch, RecurrentStateCache(conv_states, recurrent, integers(256, 1)), out)


def launch_rowwise(ops):
    table = ops.pack(ops.empty((16, 4096), ops.dtype))
    for rows in (1, 16, 17):
        residual, out = torch.empty(rows, 4096), ops.empty((rows, 4096), ops.dtype)
        ops.embed(integers(rows), table, residual)
        ops.add_rms_norm(residual, out, torch.empty(4096), 1e-6, out)
        ops.add_layer_norm(residual, out, torch.empty(4096), torch.empty(4096), 1e-6, out)
        ops.sigmoid_gate(out, out)
        ops.group_rms_norm(out[:, 2048:], torch.empty(256), 1e-6)
        ops.scale(out[:, :2048], torch.empty(8), integers(rows))
        ops.scale(residual, torch.empty(1))
        ops.add(out, out)
        ops.soft_cap(residual, 30)


def launch_sampling(ops):
    for rows in (1, 16, 17):
        logits, floats = torch.empty(rows, 128256), torch.empty(rows)
        ops.logsumexp(logits, floats)
        params = SamplingBatch(floats, integers(rows), floats, floats, integers(rows).long())
        ops.sample(logits, params, integers(rows), floats)


def nvidia_report(kernel):
    ptx = kernel.asm["ptx"]
    # Disassembling is slow, and a matmul's tiles share one loop: its widest stands for all.
    is_plain = kernel.name == "_matmul" and "u8" not in kernel.src.signature["weight"]
    disassemble = ("m64n256" if is_plain else "wgmma") in ptx
    dumps = ["--dump-resource-usage"] + ["--dump-sass"] * disassemble
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, *dumps, binary.name], text=True)
    return {
        "async_copies": len(re.findall(r"cp\.async\.cg", ptx)),
        "overlaps": kernel.metadata.launch_pdl,
        "waits_first": re.search(r"griddepcontrol\.wait|\b(ld|st|atom|red)\S*\.global|cp\.async", ptx)[0][:4] == "grid",
        "registers": int(re.search(r"REG:(\d+)", listing)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", listing)[1]),
        "matrix_instructions": sorted(set(re.findall(r"\b(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)[\w.]+", ptx))),
        # When ptxas cannot tell that a wgmma's registers are left alone, it waits after every one.
        "serialised": 0 < listing.count("HGMMA") <= listing.count("WARPGROUP.DEPBAR"),
        "wide_loads": bool(re.search(r"cp\.async\.cg.*(0x10|16)\b|ld\.global\S*\.(v4\.b32|v2\.b64)", ptx)),
    }


def amd_report(kernel):
    assembly = kernel.asm["amdgcn"]
    return {
        "registers": int(re.search(r"\.vgpr_count:\s+(\d+)", assembly)[1]),
        "spilled_bytes": int(re.search(r"\.private_segment_fixed_size:\s+(\d+)", assembly)[1]),
        "matrix_instructions": sorted(set(re.findall(r"v_mfma\w+", assembly))),
        "wide_loads": "load_dwordx4" in assembly,
    }


def report(kernel):
    ir = kernel.asm["ttgir"]
    layouts = dict(re.findall(r"^(#\w+) = (.*)$", ir, re.MULTILINE))
    float_sums = re.findall(r"arith\.addf[^\n]*\n\s*tt\.reduce\.return[^\n]*\n[^\n]*?tensor<(\w+), (#\w+)>", ir)
    return {
        "kernel": kernel.name,
        "shared_bytes": kernel.metadata.shared,
        # The shape and layout of what is summed decide the order of the additions.
        "sums": [f"{shape} {layouts[layout]}" for shape, layout in float_sums],
        **(nvidia_report(kernel) if "ptx" in kernel.asm else amd_report(kernel)),
    }


def main(*cases):
    launch, launched = triton.JITFunction.run, {}

    def compile_only(function, *args, grid, warmup, **kwargs):
        kernel = launch(function, *args, grid=grid, warmup=True, **kwargs)
        launched[kernel.hash] = kernel

    triton.JITFunction.run = compile_only
    launchers = {
        "attention": launch_attention,
        "latent": launch_latent,
        "fused": launch_fused,
        "shift": launch_shift,
        "matmul": launch_matmul,
        "quantized": launch_quantized,
        "lora": launch_lora,
        "heads": launch_heads,
        "experts": launch_experts,
        "delta": launch_delta,
        "rowwise": launch_rowwise,
        "sampling": launch_sampling,
    }
    for case in cases:
        target_name, dtype, mode, name, *shape = case.split(":")
        target, gpu = TARGETS[target_name]
        triton.runtime.driver.set_active(AbsentDriver(target))
        launched.clear()
        ops = TritonOps(torch.device("cpu"), getattr(torch, dtype), exact=mode == "exact", gpu=gpu)
        launchers[name](ops, *shape)
        for kernel in launched.values():
            print(json.dumps({"target": target_name, "case": case.partition(":")[2], **report(kernel)}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
