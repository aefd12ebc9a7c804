"""The op interface over the C core. Arguments follow the fields of the structs in src/."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.attention import AttentionBackend, AttentionPlan, PlanKey
from shoal.kernels.cpu.core import Argument, Core, Kind, Program
from shoal.kernels.ops import (
    SEGMENT,
    DeltaRule,
    ForwardBatch,
    HeadNorm,
    Matrix,
    Ops,
    PagedKvCache,
    RecurrentStateCache,
    Routing,
    SamplingBatch,
)

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_ACTIVATIONS = (None, "silu", "gelu", "relu")
_ENCODINGS = ("auto", "fp8", "nvfp4")
_SLACK_BYTES = 1024  # vector loads may run this far past the end of weights or blocks
_MAX_LANES = 16
_FEW_ROWS, _MOST_STRANDS = 3, 4  # see linear.h
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20


def _row_bytes(x: Tensor) -> int:
    return x.stride(0) * x.itemsize


def _write_panels(panels: Tensor, rows: Tensor, first_row: int, outputs: int) -> None:
    """Copy rows [n, ...] into panels [panels, halves, width, ...], where half h starts at row h * outputs."""
    width = panels.shape[2]
    for half in range(panels.shape[1]):
        offset = first_row - half * outputs  # the output that rows[0] would be in this half
        start, stop = max(offset, 0), min(offset + len(rows), outputs)
        while start < stop:  # at most three times: the end of a panel, whole panels, and the start of a panel
            panel, column = divmod(start, width)
            whole = 0 if column else (stop - start) // width
            count = whole * width or min(width - column, stop - start)
            destination = panels[panel : panel + (whole or 1), half, column : column + count]
            destination.copy_(rows[start - offset : start - offset + count].unflatten(0, (whole or 1, -1)))
            start += count


class CpuAttention(AttentionBackend[AttentionPlan]):
    """Attention by the C core. It has nothing to plan: the core's threads divide the rows among them as they run."""

    def __init__(self, attend: Callable[[AttentionPlan, Tensor, PagedKvCache, Tensor, float, Tensor | None], None]):
        self._attend = attend

    def _plan(self, batch: ForwardBatch, kv_cache: PagedKvCache, key: PlanKey) -> AttentionPlan:
        return AttentionPlan(batch, key)

    def _run(
        self, plan: AttentionPlan, queries: Tensor, blocks: PagedKvCache, out: Tensor, scale: float, bias: Tensor | None
    ) -> None:
        self._attend(plan, queries, blocks, out, scale, bias)


class CpuOps(Ops):
    name = "cpu"
    captures_cheaply = True

    def __init__(self, core: Core, dtype: torch.dtype, threads: int, *, exact: bool = True) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.exact = exact
        self.attention_backend = CpuAttention(self._attend)
        self.activation_dtype = dtype if dtype == torch.bfloat16 and core.bf16_dot else torch.float32
        self.build = core.name
        self._core = core
        self._threads = threads
        self._type = _TYPES[dtype]
        self._recording: Program | None = None
        self._arena = torch.empty(0, dtype=torch.uint8)
        self._scratch = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Carve from arenas of huge pages: a step streams every weight, and would thrash the TLB."""
        size = math.prod(shape) * dtype.itemsize
        if size + _SLACK_BYTES > len(self._arena):
            length = (max(size + _SLACK_BYTES, _ARENA_BYTES) // _HUGE_PAGE + 1) * _HUGE_PAGE
            memory = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            with contextlib.suppress(AttributeError, OSError):  # only advice, which not every system takes
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._arena = torch.frombuffer(memory, dtype=torch.uint8)
        carved: Tensor = self._arena[:size]
        self._arena = self._arena[(size + 63) // 64 * 64 :]
        return carved.view(dtype).view(*shape)

    def _borrow(self, *sizes: int) -> list[Tensor]:
        """Runs of bytes for one op's use. Every op is lent the same memory, since none starts before the last ends."""
        edges = [0, *accumulate((size + 63) // 64 * 64 for size in sizes)]
        if edges[-1] > len(self._scratch):  # recorded programs keep the old, so doubling bounds the total
            self._scratch = self.empty((max(edges[-1], 2 * len(self._scratch)),), torch.uint8)
        return [self._scratch[start:end] for start, end in pairwise(edges)]

    def _panel_shape(self, outputs: int, gated: bool) -> tuple[int, int, int]:
        """(panels, halves, width). A gated panel has two halves: `width` gate rows, then their up rows."""
        width = self._core.panel >> gated
        return -(-outputs // width), 1 + gated, width

    def _allocate_weight(
        self, stack: tuple[int, ...], outputs: int, inputs: int, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        """[panels, depth, halves, width, pair]. bfloat16 keeps two adjacent inputs together: see tile.h."""
        panels, halves, width = self._panel_shape(outputs, gated)
        pair = 2 if dtype == torch.bfloat16 else 1
        data = self.empty((*stack, panels, -(-inputs // pair), halves, width, pair), dtype)
        data[..., -1, :, :, :, :] = 0  # the last panel's padding
        return data

    def _allocate_bias(self, outputs: int, gated: bool) -> Tensor:
        return torch.zeros(math.prod(self._panel_shape(outputs, gated)), dtype=torch.float32, device="cpu")

    def _write_weight(self, matrix: Matrix, destination: Tensor, weight: Tensor, first_row: int) -> None:
        pair = destination.shape[-1]
        pairs = torch.unflatten(F.pad(weight, (0, 1)) if matrix.inputs % pair else weight, 1, (-1, pair))
        _write_panels(destination.permute(0, 2, 3, 1, 4), pairs.cpu(), first_row, matrix.outputs)

    def _write_bias(self, matrix: Matrix, destination: Tensor, bias: Tensor, first_row: int) -> None:
        panels = destination.view(self._panel_shape(matrix.outputs, matrix.gated))
        _write_panels(panels, bias, first_row, matrix.outputs)

    def capture_sizes(self, max_rows: int) -> Sequence[int]:
        return range(1, max_rows + 1)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        program = self._recording = Program()
        try:
            run()
        finally:
            self._recording = None
        return lambda: self._core.run(program, self._threads)

    def _emit(self, kind: Kind, *arguments: Argument) -> None:
        program = self._recording or Program()
        program.append(kind, *arguments)
        if self._recording is None:
            self._core.run(program, self._threads)

    def embed(self, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        self._emit(Kind.EMBED, tokens, table.data, out, self._type, *out.shape, float(scale))

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        self._emit(Kind.ADD_RMS_NORM, residual, delta, weight, out, _TYPES[out.dtype], *out.shape, float(eps))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        self._emit(Kind.RMS_NORM, x, weight, _TYPES[x.dtype], *x.shape, float(eps))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        self._emit(Kind.SIGMOID_GATE, x, gate, _TYPES[x.dtype], *x.shape, gate.shape[1])

    def _linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, gated: bool = False, sources: Tensor | None = None
    ) -> tuple[Argument, ...]:
        kinds = (self._type, _TYPES[out.dtype], gated, _ACTIVATIONS.index(matrix.activation))
        sizes = (len(out), matrix.outputs, matrix.inputs, _row_bytes(x), _row_bytes(out))
        return (x, matrix.data, matrix.bias, out, *kinds, *sizes, sources)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._multiply(x, matrix, out, gated=False)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._multiply(x, matrix, out, gated=True)

    def _multiply(self, x: Tensor, matrix: Matrix, out: Tensor, *, gated: bool) -> None:
        # A braid gains 10% on an EPYC with only AVX2, and loses as much on one with AVX-512.
        if len(out) > _FEW_ROWS or self.build.startswith("avx512"):
            return self._emit(Kind.LINEAR, *self._linear(x, matrix, out, gated))
        each = -(-len(matrix.data) // self._threads)  # panels. As many strands as leave the threads nearly even work
        strands = next(count for count in range(_MOST_STRANDS, 0, -1) if -each % count <= each // 16)
        self._emit(Kind.BRAID, *self._linear(x, matrix, out, gated), strands)

    def head_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        heads = len(stack.data)
        self._emit(Kind.HEAD_LINEAR, *self._linear(x, stack, out), heads, x.shape[1] // heads - stack.inputs)

    def route(self, logits: Tensor, routing: Routing, chosen: Tensor, weights: Tensor) -> None:
        rules = (routing.sigmoid, routing.groups, routing.kept_groups, routing.group_best, routing.normalise)
        sizes = (*logits.shape, chosen.shape[1])
        self._emit(Kind.ROUTE, logits, routing.bias, chosen, weights, *sizes, *rules, float(routing.scale))

    def experts(
        self, x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, out: Tensor, *, add: bool
    ) -> None:
        visits, experts = chosen.numel(), len(down.data)
        most_groups = min(visits, experts)
        widths = (gate_up.outputs, down.outputs)
        sizes = (visits * width * x.itemsize for width in widths)
        places, sources, groups, *rows = self._borrow(4 * visits, 4 * visits, 12 * most_groups, *sizes)
        inner, updates = (
            run.view(x.dtype)[: visits * width].view(visits, width) for run, width in zip(rows, widths, strict=True)
        )
        self._emit(Kind.GROUP_BY_EXPERT, chosen, places, sources, groups, *chosen.shape, experts, most_groups)
        self._emit(Kind.EXPERT_LINEAR, *self._linear(x, gate_up, inner, True, sources), groups, most_groups)
        self._emit(Kind.EXPERT_LINEAR, *self._linear(inner, down, updates), groups, most_groups)
        self._emit(Kind.SUM_EXPERTS, updates, places, weights, out, _TYPES[out.dtype], *out.shape, chosen.shape[1], add)

    def _blocks(self, blocks: PagedKvCache) -> tuple[Argument, ...]:
        _, halves, kv_heads, tokens_per_block, width = blocks.data.shape
        kinds = (self._type, _ENCODINGS.index(blocks.encoding))
        strides = (width * blocks.data.itemsize, _row_bytes(blocks.data), blocks.table.stride(0))
        scales = (1.0, 1.0) if blocks.encoding == "auto" else map(float, blocks.scales)
        return (
            blocks.data,
            blocks.table,
            *kinds,
            halves,
            kv_heads,
            blocks.head_dim,
            tokens_per_block,
            *strides,
            *scales,
        )

    def _paged(self, rows: Tensor, batch: ForwardBatch, blocks: PagedKvCache) -> tuple[Argument, ...]:
        return (batch.positions, batch.req_indices, len(rows), *self._blocks(blocks), rows)

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor | None, norm: HeadNorm | None, batch: ForwardBatch, blocks: PagedKvCache
    ) -> None:
        heads, rotary_dim = (
            qkv.shape[1] // blocks.head_dim - 2 * blocks.data.shape[2],
            0 if rotary is None else rotary.shape[1],
        )
        norms = (norm.query, norm.key, float(norm.eps)) if norm else ()
        self._emit(Kind.ROTATE_AND_STORE, *self._paged(qkv, batch, blocks), rotary, heads, rotary_dim, *norms)

    def rotate_and_store_latent(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary: Tensor,
        norm: Tensor,
        eps: float,
        batch: ForwardBatch,
        blocks: PagedKvCache,
    ) -> None:
        sizes = (queries.shape[1] // blocks.head_dim, rotary.shape[1])
        paged = self._paged(queries, batch, blocks)
        self._emit(Kind.ROTATE_AND_STORE_LATENT, *paged, latents, rotary, norm, *sizes, float(eps))

    def _attend(
        self, plan: AttentionPlan, queries: Tensor, blocks: PagedKvCache, out: Tensor, scale: float, bias: Tensor | None
    ) -> None:
        batch, heads = plan.batch, plan.key.num_heads
        _, halves, kv_heads, _, _ = blocks.data.shape
        scratch = None
        if halves == 1 or blocks.encoding != "auto":  # see segment.h
            width = blocks.head_dim + -blocks.head_dim % self._core.panel
            [scratch] = self._borrow(self._threads * 2 * SEGMENT * width * 4)
        if blocks.encoding != "auto":
            scale *= blocks.scales[0]
        parts = min(heads // kv_heads, -(-self._threads // (len(queries) * kv_heads)))
        sizes = (_row_bytes(queries), heads, out.shape[1] // heads, 0 if bias is None else bias.shape[1] // 2)
        memory = (*self._paged(queries, batch, blocks), out, scratch, blocks.lengths, bias)
        self._emit(Kind.ATTENTION, *memory, *sizes, blocks.window, blocks.sinks, parts, float(scale))

    def shift(self, blocks: PagedKvCache, sources: Tensor, destinations: Tensor, turn: Tensor) -> None:
        self._emit(Kind.SHIFT, *self._blocks(blocks), sources, destinations, turn, len(sources), len(turn))

    def delta_net(
        self, projected: Tensor, rule: DeltaRule, batch: ForwardBatch, states: RecurrentStateCache, out: Tensor
    ) -> None:
        _, heads, key_dim, value_dim = states.recurrent.shape
        pools = (states.convolution, states.recurrent)
        memory = (projected, out, batch.positions, batch.req_indices, batch.query_start_loc, states.table, *pools)
        weights = (rule.convolution, rule.decay_rate, rule.decay_bias, rule.norm)
        sizes = (len(batch.query_start_loc) - 1, rule.key_heads, key_dim, heads, value_dim, *rule.convolution.shape)
        strides = (*map(_row_bytes, (projected, *pools)), states.table.stride(0))
        self._emit(Kind.DELTA_NET, *memory, *weights, self._type, *sizes, *strides, float(rule.eps))

    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        self._emit(Kind.LOGSUMEXP, logits, out, *logits.shape)

    def sample(self, logits: Tensor, draw: SamplingBatch, out: Tensor) -> None:
        [scratch] = self._borrow(self._threads * 3 * (logits.shape[1] + _MAX_LANES) * 4)
        rules = (draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.noise_key)
        self._emit(Kind.SAMPLE, logits, *rules, out, scratch, *logits.shape)
