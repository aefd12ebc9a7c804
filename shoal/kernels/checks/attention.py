"""Checks of attention, and of the other ops that read and write the paged KV cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from shoal.kernels.attention import AttentionPlan
from shoal.kernels.checks.tools import Span, assert_close, assert_equal, integers, make_batch, nans, noise
from shoal.kernels.mla import mla_decode, plan_splits
from shoal.kernels.ops import SEGMENT, ForwardBatch, Ops, PagedKvCache, QkNorm, head_width
from shoal.kernels.reference import ReferenceOps
from shoal.kernels.types import HostLens

_INVALID_BLOCK_ID = 2**31 - 1  # far outside any pool
_NAN_BYTE = 0xFF  # in every type and encoding


@dataclass(frozen=True)
class AttentionCase:
    """The shape and the options of an attention layer under test."""

    head_dim: int
    group: int  # query heads for each KV head
    kv_heads: int
    tokens_per_block: int = 16
    normed: bool = False  # with QK norm
    rotary_dim: int | None = None  # None rotates the whole head
    latent: bool = False
    encoding: str = "auto"
    window: int | None = None
    sinks: int = 0
    max_distance: int = 0  # of a relative position bias; 0 for none
    cross: bool = False  # every query sees the whole sequence, which is stored apart from the queries
    learned_sinks: bool = False  # with a sink logit for each query head

    def __str__(self) -> str:
        own = [f"{f.name}={getattr(self, f.name)}" for f in fields(self) if getattr(self, f.name) != f.default]
        return f"({', '.join(own)})"


class AttentionLayer:
    """An attention layer with a random sequence of each length, and traps for a kernel that reads too much.

    Unwritten memory is NaN, blocks are shuffled and interleaved with another layer's, and the block table holds
    invalid ids past each sequence's end. Blocks that have left the window are swapped for an unwritten one. The blocks
    lie beyond `offset` unused values.
    """

    def __init__(self, ops: Ops, heads: AttentionCase, lengths: Sequence[int], offset: int = 0) -> None:
        self.ops, self.heads = ops, heads
        self.min_fused_rows: int | None = None  # if set, batches have their lengths on the host, and plans use this
        dim, halves, query_heads = heads.head_dim, 1 if heads.latent else 2, heads.kv_heads * heads.group
        rotary_dim = dim if heads.rotary_dim is None else heads.rotary_dim
        self.value_dim = dim - rotary_dim if heads.latent else dim
        self.width, self.out_width = query_heads * dim, query_heads * self.value_dim
        self.inputs = [
            noise(ops, length, self.width + halves * heads.kv_heads * dim, seed=req_index, dtype=ops.dtype)
            for req_index, length in enumerate(lengths)
        ]
        angles = torch.outer(torch.arange(max(lengths)), 1e4 ** -torch.linspace(0, 1, rotary_dim // 2))
        self.rotary = torch.cat((angles.cos(), angles.sin()), dim=1).to(ops.device) if rotary_dim else None
        self.gains = [1 + noise(ops, self.value_dim, seed=seed) / 4 for seed in (1, 2)]
        self.norm = QkNorm(self.gains[0], self.gains[1], 1e-6) if heads.normed else None
        self.bias = noise(ops, query_heads, 2 * heads.max_distance + 1, seed=3) if heads.max_distance else None
        # Large enough to matter beside hundreds of keys.
        self.sink_logits = 3 + 2 * noise(ops, query_heads, seed=4) if heads.learned_sinks else None

        counts = [-(-length // heads.tokens_per_block) for length in lengths]
        block_shape = (2, halves, heads.kv_heads, heads.tokens_per_block, head_width(dim, heads.encoding))
        self._unwritten = offset // math.prod(block_shape)
        dtype = ops.dtype if heads.encoding == "auto" else torch.uint8
        pool = ops.empty((self._unwritten + sum(counts) + 2, *block_shape), dtype)
        self.memory = pool[self._unwritten :]
        self.memory.view(torch.uint8).fill_(_NAN_BYTE)
        table = torch.full((len(lengths), max(counts) + 3), _INVALID_BLOCK_ID, dtype=torch.int32)
        block_ids = self._unwritten + 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        for req_index, own in enumerate(block_ids.split(counts)):
            table[req_index, : len(own)] = own
        self.kv_cache = PagedKvCache(
            pool[:, 1], table.to(ops.device), heads.encoding, (0.5, 0.125), heads.window, heads.sinks
        )
        if heads.cross:
            self.kv_cache = replace(self.kv_cache, lengths=integers(ops, lengths))
            whole = make_batch(ops, [(req_index, 0, length) for req_index, length in enumerate(lengths)], 0)
            self.write(torch.cat(self.inputs)[:, self.width :].to(ops.activation_dtype).contiguous(), whole)

    def write(self, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        """Rotate and store these rows, and return the tensor of queries that attention takes."""
        if not self.heads.latent:
            self.ops.rotate_and_store(qkv, self.rotary, self.norm, batch, self.kv_cache)
            return qkv
        assert self.rotary is not None
        queries, latents = (x.contiguous() for x in qkv.tensor_split([self.width], dim=1))
        self.ops.rotate_and_store_latent(queries, latents, self.rotary, self.gains[0], 1e-6, batch, self.kv_cache)
        return queries

    def store(self, spans: Sequence[Span], padding: int = 0) -> tuple[Tensor, ForwardBatch]:
        """Store the spans' keys and values, and return their queries and their batch."""
        batch = make_batch(self.ops, spans, padding)
        if self.min_fused_rows:
            query_lens, seq_lens = zip(*((end - first, end) for _, first, end in spans), strict=True)
            batch = replace(batch, host_lens=HostLens(query_lens + (1,) * padding, seq_lens + (1,) * padding))
        rows = [self.inputs[req_index][first:end] for req_index, first, end in spans] + [self.inputs[0][:1]] * padding
        qkv = torch.cat(rows).to(self.ops.activation_dtype)
        return qkv[:, : self.width].contiguous() if self.heads.cross else self.write(qkv, batch), batch

    def plan(self, batch: ForwardBatch, kv_cache: PagedKvCache) -> AttentionPlan:
        num_heads = self.heads.kv_heads * self.heads.group
        plan: AttentionPlan = self.ops.attention_backend.plan(
            batch, kv_cache, num_heads=num_heads, value_dim=self.value_dim, min_fused_rows=self.min_fused_rows
        )
        return plan

    def attend(self, plan: AttentionPlan, qkv: Tensor, kv_cache: PagedKvCache, out: Tensor) -> None:
        backend, scale = self.ops.attention_backend, self.heads.head_dim**-0.5
        if self.heads.latent:
            backend.run_latent(plan, qkv, kv_cache, out, scale=scale)
        else:
            backend.run(plan, qkv, kv_cache, out, scale=scale, bias=self.bias, sink_logits=self.sink_logits)

    def step(self, spans: Sequence[Span], padding: int = 0) -> Tensor:
        """Store the spans and attend. Returns [rows, 2, out_width]: the rotated queries' ends, and the output."""
        qkv, batch = self.store(spans, padding)
        table, tokens_per_block = self.kv_cache.block_table.clone(), self.heads.tokens_per_block
        if self.heads.window is not None:
            for req_index, first, _ in spans:
                gone = slice(
                    -(-self.heads.sinks // tokens_per_block), max(first + 1 - self.heads.window, 0) // tokens_per_block
                )
                table[req_index, gone] = self._unwritten
        out = nans(self.ops, len(qkv), self.out_width, dtype=qkv.dtype)
        kv_cache = replace(self.kv_cache, block_table=table)
        self.attend(self.plan(batch, kv_cache), qkv, kv_cache, out)
        ends = qkv[:, : self.width].unflatten(1, (-1, self.heads.head_dim))[..., -self.value_dim :].flatten(1)
        return torch.stack((ends, out), dim=1)[: len(qkv) - padding]

    def written(self) -> Tensor:
        """How many values each block holds. A quantised value may have a NaN's bits, so such a block counts 0 or 1."""
        if self.heads.encoding == "auto":
            return self.memory.isfinite().flatten(2).sum(2)
        return (self.memory != _NAN_BYTE).flatten(2).any(2)


def check_attention(ops: Ops, heads: AttentionCase, chunks: Sequence[tuple[int, int]], offset: int = 0) -> None:
    """Check a mixed step with a sequence for each (cached, new) count, then a decode step. Both have padding rows."""
    lengths = [cached + new + 1 for cached, new in chunks]
    layer = AttentionLayer(ops, heads, lengths, offset)
    reference = AttentionLayer(ReferenceOps(ops.device, ops.dtype), heads, lengths)
    if prefixes := [(req_index, 0, cached) for req_index, (cached, _) in enumerate(chunks) if cached]:
        layer.store(prefixes)
        reference.store(prefixes)
    mixed = [(req_index, cached, cached + new) for req_index, (cached, new) in enumerate(chunks)]
    decode = [(req_index, end, end + 1) for req_index, _, end in reversed(mixed)]
    for what, spans in (("mixed step", mixed), ("decode step", decode)):
        assert_close(what, layer.step(spans, padding=2), reference.step(spans, padding=2), ops.dtype)
    assert_equal("values written to each block", layer.written(), reference.written())


def check_exact_attention(ops: Ops, heads: AttentionCase, length: int) -> None:
    """A sequence has the same bits in one prefill as in a batch, in chunks and single rows at segment edges."""
    whole = AttentionLayer(ops, heads, [length]).step([(0, 0, length)])
    cuts = sorted({0, 1, 38, SEGMENT - 1, SEGMENT, SEGMENT + 1, length - 5, length - 2, length - 1, length})
    layer = AttentionLayer(ops, heads, [length, len(cuts)])
    for index, (first, end) in enumerate(pairwise(cuts)):
        out = layer.step([(1, index, index + 1), (0, first, end)], padding=index % 2)
        assert_equal(f"positions {first} to {end}", out[1:], whole[first:end])


def shared_prefix_step(ops: Ops, heads: AttentionCase, prefixes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """A decode step's output when each sequence has its own copy of a prefix of the first, and when they share it.

    Sequence i shares prefixes[i] tokens, rounded down to whole blocks, and has i + 1 more.
    """
    lengths = [prefix + req_index + 1 for req_index, prefix in enumerate(prefixes)]
    layer = AttentionLayer(ops, heads, lengths)
    for inputs, prefix in zip(layer.inputs[1:], prefixes[1:], strict=True):
        inputs[:prefix] = layer.inputs[0][:prefix]
    layer.store([(req_index, 0, length) for req_index, length in enumerate(lengths)])
    spans = [(req_index, length - 1, length) for req_index, length in enumerate(lengths)]
    apart, table = layer.step(spans, padding=1)[:, 1], layer.kv_cache.block_table
    for req_index, prefix in enumerate(prefixes):
        table[req_index, : prefix // heads.tokens_per_block] = table[0, : prefix // heads.tokens_per_block].clone()
    return apart, layer.step(spans, padding=1)[:, 1]


def check_shared_prefix(ops: Ops, heads: AttentionCase, prefixes: Sequence[int]) -> None:
    """Sequences that share blocks get the results of sequences that have copies, in exact mode bit for bit."""
    apart, shared = shared_prefix_step(ops, heads, prefixes)
    assert_close("shared prefix", shared, apart, ops.dtype)
    if ops.exact:
        assert_equal("shared prefix", shared, apart)


def check_replay(ops: Ops, heads: AttentionCase, lengths: Sequence[int]) -> None:
    """A decode step that is captured on padding rows follows its inputs, and gives the bits of direct calls."""
    layer, rows = AttentionLayer(ops, heads, lengths), len(lengths)
    layer.store([(req_index, 0, length - 2) for req_index, length in enumerate(lengths)])
    qkv, batch = nans(ops, rows, layer.inputs[0].shape[1], dtype=ops.activation_dtype), make_batch(ops, [], rows)
    matrix = ops.pack(noise(ops, 2 * 24, layer.width, seed=0), gated=True)
    attended, out = (nans(ops, rows, width, dtype=qkv.dtype) for width in (layer.width, matrix.outputs))

    def run() -> None:
        ops.rotate_and_store(qkv, layer.rotary, layer.norm, batch, layer.kv_cache)
        layer.attend(layer.plan(batch, layer.kv_cache), qkv, layer.kv_cache, attended)
        ops.gated_linear(attended, matrix, out)

    replay = ops.capture(run)
    for back, req_indices in ((2, range(rows)), (1, range(rows)[::-1])):
        batch.req_indices.copy_(integers(ops, req_indices))
        batch.positions.copy_(integers(ops, [lengths[req_index] - back for req_index in req_indices]))
        results = []
        for step in (replay, run):  # in this order, so that the replay finds its keys unwritten
            qkv.copy_(torch.stack([layer.inputs[req_index][-back] for req_index in req_indices]))
            out.fill_(math.nan)
            step()
            results.append(out.clone())
        assert_equal("replayed step", *results)


def check_plans(ops: Ops, groups: Sequence[AttentionCase], chunks: Sequence[tuple[int, int]]) -> None:
    """All cache groups plan first, and their layers then alternate. Each gets the bits that a fresh plan gives."""
    spans = [(req_index, cached, cached + new) for req_index, (cached, new) in enumerate(chunks)]
    layers = [AttentionLayer(ops, heads, [end for _, _, end in spans]) for heads in groups]
    batch = make_batch(ops, spans, padding=1)
    plans = [layer.plan(batch, layer.kv_cache) for layer in layers]  # before any key is stored
    for layer in layers:
        layer.store([(req_index, 0, end) for req_index, _, end in spans])
    queries = [layer.store(spans, padding=1)[0] for layer in layers]

    def attend(layer: AttentionLayer, plan: AttentionPlan, qkv: Tensor) -> Tensor:
        out = nans(ops, len(qkv), layer.out_width, dtype=qkv.dtype)
        layer.attend(plan, qkv, layer.kv_cache, out)
        return out[:-1]

    runs = [
        (layer, plan, sign * qkv) for sign in (1, -1) for layer, plan, qkv in zip(layers, plans, queries, strict=True)
    ]
    outputs = [attend(*run) for run in runs]
    for (layer, _, qkv), out in zip(runs, outputs, strict=True):
        assert_equal(f"an early plan for {layer.heads}", out, attend(layer, layer.plan(batch, layer.kv_cache), qkv))


def step_after_shift(ops: Ops, heads: AttentionCase, length: int, offset: int = 0) -> Tensor:
    """Move all but the first three tokens of a sequence to the start of another, and return a step of both."""
    moved, tokens_per_block = torch.arange(length - 3, device=ops.device), heads.tokens_per_block
    layer = AttentionLayer(ops, heads, [length, length], offset)
    layer.store([(0, 0, length)])
    table, tokens = layer.kv_cache.block_table, ((0, moved + 3), (1, moved))
    sources, destinations = (
        (table[req_index, at // tokens_per_block] * tokens_per_block + at % tokens_per_block).int()
        for req_index, at in tokens
    )
    assert layer.rotary is not None
    ops.shift(layer.kv_cache, sources, destinations, layer.rotary[2])
    return layer.step([(0, length - 1, length), (1, length - 3, length - 2)])


def check_shift(ops: Ops, heads: AttentionCase, length: int, offset: int = 0) -> None:
    backends = ops, ReferenceOps(ops.device, ops.dtype)
    actual, expected = (step_after_shift(backend, heads, length, offset) for backend in backends)
    assert_close("after a shift", actual, expected, ops.dtype)


class MlaDecodeInputs:
    """Arguments for `mla_decode`. Blocks are shuffled and strided, and unused memory is NaN or invalid."""

    def __init__(self, ops: Ops, heads: int, lengths: Sequence[int], tokens_per_block: int = 16) -> None:
        self.queries, self.lengths = noise(ops, len(lengths), heads, 576, seed=0, dtype=ops.dtype), lengths
        self.dense = [
            noise(ops, length, 576, seed=1 + req_index, dtype=ops.dtype) for req_index, length in enumerate(lengths)
        ]
        counts = [-(-length // tokens_per_block) for length in lengths]
        self.pool = nans(ops, sum(counts) + 1, 2, tokens_per_block, 576, dtype=ops.dtype)[:, 1]
        self.table = torch.full(
            (len(lengths), max(counts) + 1), _INVALID_BLOCK_ID, dtype=torch.int32, device=ops.device
        )
        block_ids = 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).to(ops.device)
        for req_index, own in enumerate(block_ids.split(counts)):
            tokens = torch.arange(lengths[req_index], device=ops.device)
            self.table[req_index, : len(own)] = own
            self.pool[own[tokens // tokens_per_block], tokens % tokens_per_block] = self.dense[req_index]
        self.decode = partial(mla_decode, self.queries, self.pool, self.table, integers(ops, lengths), 0.1)

    def assert_dense(self, what: str, out: Tensor) -> None:
        """Compare with attention over the unpaged latents, in float64."""
        for query, keys, row in zip(self.queries.double(), self.dense, out, strict=True):
            if len(keys):
                expected = (0.1 * query @ keys.double().T).softmax(-1) @ keys[:, :512].double()
                assert_close(what, row, expected, out.dtype)
            else:
                assert_equal(f"{what}, of an empty sequence", row, torch.zeros_like(row))


def check_mla_decode(ops: Ops, heads: int, lengths: Sequence[int]) -> None:
    """Check exact mode's fixed splits; or else planned splits, and a caller's that outnumber some tokens."""
    case = MlaDecodeInputs(ops, heads, lengths)
    kernels: Literal["triton", "torch"] = "triton" if ops.name == "triton" else "torch"
    case.assert_dense("mla_decode", case.decode(exact=ops.exact, kernels=kernels))
    if not ops.exact:
        indptr = integers(ops, [0, *(1 + (3 * req_index + 2) % 7 for req_index in range(len(lengths)))]).cumsum(0).int()
        out = case.decode(num_kv_splits=7, num_kv_splits_indptr=indptr, kernels=kernels)
        case.assert_dense("mla_decode with a caller's splits", out)


def check_mla_replay(ops: Ops, heads: int, lengths: Sequence[int]) -> None:
    """On a GPU, check that a graph's split plan stays valid after a thousand others were made."""
    case = MlaDecodeInputs(ops, heads, lengths)
    out = case.decode()

    def run() -> None:
        out.copy_(case.decode())

    replay = ops.capture(run)
    for batch in range(1, 1001):
        plan_splits(batch, 7 * batch, 100, out.device)
        integers(ops, [_INVALID_BLOCK_ID] * (len(lengths) + 1))  # which would take over a freed table's memory
    out.fill_(math.nan)
    replay()
    case.assert_dense("replayed mla_decode", out)
