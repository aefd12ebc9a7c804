"""Checks of the ops that read and write blocks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from shoal.kernels.mla import mla_decode, plan_splits
from shoal.kernels.ops import SEGMENT, ForwardBatch, HeadNorm, Ops, PagedKvCache, head_width
from shoal.kernels.reference import ReferenceOps

from .tools import Span, assert_close, assert_equal, integers, make_batch, nans, noise

_WILD_SLOT = 2**31 - 1  # far outside any pool
_NAN_BYTE = 0xFF  # in every type and encoding


@dataclass(frozen=True)
class Heads:
    head_dim: int
    group: int
    kv_heads: int
    tokens_per_block: int = 16
    normed: bool = False
    rotary_dim: int | None = None  # of each head, where that is not all of it
    latent: bool = False
    encoding: str = "auto"
    window: int | None = None
    sinks: int = 0
    reach: int = 0  # of a relative bias
    cross: bool = False  # every query sees the whole sequence, which is stored apart from the queries

    def __str__(self) -> str:
        own = [f"{f.name}={getattr(self, f.name)}" for f in fields(self) if getattr(self, f.name) != f.default]
        return f"({', '.join(own)})"


class Layer:
    """One attention layer with a sequence in every seat, and traps for a kernel that reads too much.

    Unwritten memory is NaN, blocks are shuffled and interleaved with another layer's, and the block table is
    wild past each sequence's end. Blocks that have left the window are swapped for an unwritten one. The blocks
    lie beyond `offset` unused values.
    """

    def __init__(self, ops: Ops, heads: Heads, lengths: Sequence[int], offset: int = 0) -> None:
        self.ops, self.heads = ops, heads
        dim, halves, query_heads = heads.head_dim, 1 if heads.latent else 2, heads.kv_heads * heads.group
        rotary_dim = dim if heads.rotary_dim is None else heads.rotary_dim
        self.rank = dim - rotary_dim if heads.latent else dim
        self.width, self.out_width = query_heads * dim, query_heads * self.rank
        self.inputs = [
            noise(ops, length, self.width + halves * heads.kv_heads * dim, seed=seat, dtype=ops.dtype)
            for seat, length in enumerate(lengths)
        ]
        angles = torch.outer(torch.arange(max(lengths)), 1e4 ** -torch.linspace(0, 1, rotary_dim // 2))
        self.rotary = torch.cat((angles.cos(), angles.sin()), dim=1).to(ops.device) if rotary_dim else None
        self.gains = [1 + noise(ops, self.rank, seed=seed) / 4 for seed in (1, 2)]
        self.norm = HeadNorm(self.gains[0], self.gains[1], 1e-6) if heads.normed else None
        self.bias = noise(ops, query_heads, 2 * heads.reach + 1, seed=3) if heads.reach else None

        counts = [-(-length // heads.tokens_per_block) for length in lengths]
        slot_shape = (2, halves, heads.kv_heads, heads.tokens_per_block, head_width(dim, heads.encoding))
        self._unwritten = offset // math.prod(slot_shape)
        dtype = ops.dtype if heads.encoding == "auto" else torch.uint8
        pool = ops.empty((self._unwritten + sum(counts) + 2, *slot_shape), dtype)
        self.memory = pool[self._unwritten :]
        self.memory.view(torch.uint8).fill_(_NAN_BYTE)
        table = torch.full((len(lengths), max(counts) + 3), _WILD_SLOT, dtype=torch.int32)
        slots = self._unwritten + 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0))
        for seat, own in enumerate(slots.split(counts)):
            table[seat, : len(own)] = own
        self.blocks = PagedKvCache(
            pool[:, 1], table.to(ops.device), heads.encoding, (0.5, 0.125), heads.window, heads.sinks
        )
        if heads.cross:
            self.blocks = replace(self.blocks, lengths=integers(ops, lengths))
            whole = make_batch(ops, [(seat, 0, length) for seat, length in enumerate(lengths)], 0)
            self.write(torch.cat(self.inputs)[:, self.width :].to(ops.activation_dtype).contiguous(), whole)

    def write(self, qkv: Tensor, batch: ForwardBatch) -> Tensor:
        """Returns what attention takes."""
        if not self.heads.latent:
            self.ops.rotate_and_store(qkv, self.rotary, self.norm, batch, self.blocks)
            return qkv
        assert self.rotary is not None
        queries, latents = (x.contiguous() for x in qkv.tensor_split([self.width], dim=1))
        self.ops.rotate_and_store_latent(queries, latents, self.rotary, self.gains[0], 1e-6, batch, self.blocks)
        return queries

    def store(self, spans: Sequence[Span], padding: int = 0) -> tuple[Tensor, ForwardBatch]:
        batch = make_batch(self.ops, spans, padding)
        rows = [self.inputs[seat][first:end] for seat, first, end in spans] + [self.inputs[0][:1]] * padding
        qkv = torch.cat(rows).to(self.ops.activation_dtype)
        return qkv[:, : self.width].contiguous() if self.heads.cross else self.write(qkv, batch), batch

    def attend(self, qkv: Tensor, batch: ForwardBatch, blocks: PagedKvCache, out: Tensor) -> None:
        if self.heads.latent:
            self.ops.latent_attention(qkv, self.heads.head_dim**-0.5, batch, blocks, out)
        else:
            self.ops.attention(qkv, self.heads.head_dim**-0.5, batch, blocks, out, self.bias)

    def step(self, spans: Sequence[Span], padding: int = 0) -> Tensor:
        """[real rows, 2, out_width]: the ends of the rotated queries, and their attention."""
        qkv, batch = self.store(spans, padding)
        table, block = self.blocks.table.clone(), self.heads.tokens_per_block
        if self.heads.window is not None:
            for seat, first, _ in spans:
                gone = slice(-(-self.heads.sinks // block), max(first + 1 - self.heads.window, 0) // block)
                table[seat, gone] = self._unwritten
        out = nans(self.ops, len(qkv), self.out_width, dtype=qkv.dtype)
        self.attend(qkv, batch, replace(self.blocks, table=table), out)
        ends = qkv[:, : self.width].unflatten(1, (-1, self.heads.head_dim))[..., -self.rank :].flatten(1)
        return torch.stack((ends, out), dim=1)[: len(qkv) - padding]

    def written(self) -> Tensor:
        """How many values each block holds. An encoded value may have a NaN's bits, so those count as one."""
        if self.heads.encoding == "auto":
            return self.memory.isfinite().flatten(2).sum(2)
        return (self.memory != _NAN_BYTE).flatten(2).any(2)


def check_attention(ops: Ops, heads: Heads, chunks: Sequence[tuple[int, int]], offset: int = 0) -> None:
    """A step with a sequence for each (cached, new) count, then a decode step. Both have padding rows."""
    lengths = [cached + new + 1 for cached, new in chunks]
    layer = Layer(ops, heads, lengths, offset)
    reference = Layer(ReferenceOps(ops.device, ops.dtype), heads, lengths)
    if prefixes := [(seat, 0, cached) for seat, (cached, _) in enumerate(chunks) if cached]:
        layer.store(prefixes)
        reference.store(prefixes)
    mixed = [(seat, cached, cached + new) for seat, (cached, new) in enumerate(chunks)]
    decode = [(seat, end, end + 1) for seat, _, end in reversed(mixed)]
    for what, spans in (("mixed step", mixed), ("decode step", decode)):
        assert_close(what, layer.step(spans, padding=2), reference.step(spans, padding=2), ops.dtype)
    assert_equal("values written to each block", layer.written(), reference.written())


def check_exact_attention(ops: Ops, heads: Heads, length: int) -> None:
    """A sequence has the same bits in one step, and in company in chunks and single rows at segment edges."""
    whole = Layer(ops, heads, [length]).step([(0, 0, length)])
    cuts = sorted({0, 1, 38, SEGMENT - 1, SEGMENT, SEGMENT + 1, length - 5, length - 2, length - 1, length})
    layer = Layer(ops, heads, [length, len(cuts)])
    for index, (first, end) in enumerate(pairwise(cuts)):
        out = layer.step([(1, index, index + 1), (0, first, end)], padding=index % 2)
        assert_equal(f"positions {first} to {end}", out[1:], whole[first:end])


def check_replay(ops: Ops, heads: Heads, lengths: Sequence[int]) -> None:
    """A decode step, recorded on padding alone, follows its inputs and gives the bits of direct calls."""
    layer, rows = Layer(ops, heads, lengths), len(lengths)
    layer.store([(seat, 0, length - 2) for seat, length in enumerate(lengths)])
    qkv, batch = nans(ops, rows, layer.inputs[0].shape[1], dtype=ops.activation_dtype), make_batch(ops, [], rows)
    matrix = ops.pack(noise(ops, 2 * 24, layer.width, seed=0), gated=True)
    attended, out = (nans(ops, rows, width, dtype=qkv.dtype) for width in (layer.width, matrix.outputs))

    def run() -> None:
        ops.rotate_and_store(qkv, layer.rotary, layer.norm, batch, layer.blocks)
        layer.attend(qkv, batch, layer.blocks, attended)
        ops.gated_linear(attended, matrix, out)

    replay = ops.capture(run)
    for back, seats in ((2, range(rows)), (1, range(rows)[::-1])):
        batch.req_indices.copy_(integers(ops, seats))
        batch.positions.copy_(integers(ops, [lengths[seat] - back for seat in seats]))
        results = []
        for step in (replay, run):  # in this order, so that the replay finds its keys unwritten
            qkv.copy_(torch.stack([layer.inputs[seat][-back] for seat in seats]))
            out.fill_(math.nan)
            step()
            results.append(out.clone())
        assert_equal("replayed step", *results)


def check_shift(ops: Ops, heads: Heads, length: int, offset: int = 0) -> None:
    """All but the first three tokens of a sequence move to the start of another, which then takes a step."""
    moved, block, results = torch.arange(length - 3, device=ops.device), heads.tokens_per_block, []
    for backend in (ops, ReferenceOps(ops.device, ops.dtype)):
        layer = Layer(backend, heads, [length, length], offset)
        layer.store([(0, 0, length)])
        table, places = layer.blocks.table, ((0, moved + 3), (1, moved))
        sources, destinations = ((table[seat, at // block] * block + at % block).int() for seat, at in places)
        assert layer.rotary is not None
        backend.shift(layer.blocks, sources, destinations, layer.rotary[2])
        results.append(layer.step([(0, length - 1, length), (1, length - 3, length - 2)]))
    assert_close("after a shift", results[0], results[1], ops.dtype)


class Latents:
    """What `mla_decode` takes. Blocks are shuffled and strided, and all that a sequence does not hold is a trap."""

    def __init__(self, ops: Ops, heads: int, lengths: Sequence[int], block: int = 16) -> None:
        self.queries, self.lengths = noise(ops, len(lengths), heads, 576, seed=0, dtype=ops.dtype), lengths
        self.dense = [noise(ops, length, 576, seed=1 + seat, dtype=ops.dtype) for seat, length in enumerate(lengths)]
        counts = [-(-length // block) for length in lengths]
        self.pool = nans(ops, sum(counts) + 1, 2, block, 576, dtype=ops.dtype)[:, 1]
        self.table = torch.full((len(lengths), max(counts) + 1), _WILD_SLOT, dtype=torch.int32, device=ops.device)
        slots = 1 + torch.randperm(sum(counts), generator=torch.Generator().manual_seed(0)).to(ops.device)
        for seat, own in enumerate(slots.split(counts)):
            tokens = torch.arange(lengths[seat], device=ops.device)
            self.table[seat, : len(own)] = own
            self.pool[own[tokens // block], tokens % block] = self.dense[seat]
        self.decode = partial(mla_decode, self.queries, self.pool, self.table, integers(ops, lengths), 0.1)

    def assert_dense(self, what: str, out: Tensor) -> None:
        for query, keys, row in zip(self.queries.double(), self.dense, out, strict=True):
            if len(keys):
                expected = (0.1 * query @ keys.double().T).softmax(-1) @ keys[:, :512].double()
                assert_close(what, row, expected, out.dtype)
            else:
                assert_equal(f"{what}, of an empty sequence", row, torch.zeros_like(row))


def check_mla_decode(ops: Ops, heads: int, lengths: Sequence[int]) -> None:
    """In exact mode fixed cuts; otherwise its own plan, and a caller's uneven splits that outnumber some tokens."""
    case = Latents(ops, heads, lengths)
    kernels: Literal["triton", "torch"] = "triton" if ops.name == "triton" else "torch"
    case.assert_dense("mla_decode", case.decode(exact=ops.exact, kernels=kernels))
    if not ops.exact:
        indptr = integers(ops, [0, *(1 + (3 * seat + 2) % 7 for seat in range(len(lengths)))]).cumsum(0).int()
        out = case.decode(num_kv_splits=7, num_kv_splits_indptr=indptr, kernels=kernels)
        case.assert_dense("mla_decode with a caller's splits", out)


def check_mla_replay(ops: Ops, heads: int, lengths: Sequence[int]) -> None:
    """On a GPU: a graph's plan outlasts a thousand others."""
    case = Latents(ops, heads, lengths)
    out = case.decode()

    def run() -> None:
        out.copy_(case.decode())

    replay = ops.capture(run)
    for batch in range(1, 1001):
        plan_splits(batch, 7 * batch, 100, out.device)
        integers(ops, [_WILD_SLOT] * (len(lengths) + 1))  # which would take over a freed table's memory
    out.fill_(math.nan)
    replay()
    case.assert_dense("replayed mla_decode", out)
