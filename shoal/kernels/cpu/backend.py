"""The op interface on the C core. The arguments of each launch are the fields of that op's struct in src/."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from shoal.kernels.cpu.attention import CpuAttention
from shoal.kernels.cpu.core import Argument, Core, Opcode
from shoal.kernels.cpu.launcher import TYPES, Launcher, batch_fields, kv_cache_fields, row_bytes
from shoal.kernels.cpu.memory import HugePageAllocator
from shoal.kernels.cpu.packed import PackedMatrix, can_pack, packed_panel_bytes
from shoal.kernels.cpu.panels import PanelStorage
from shoal.kernels.cpu.quantized import quantization_fields, quantize_fields, span_bytes, span_rows
from shoal.kernels.ops import (
    DeltaNetWeights,
    ForwardBatch,
    Lora,
    LoraBatch,
    Matrix,
    Ops,
    PagedKvCache,
    QkNorm,
    RecurrentStateCache,
    Routing,
    SamplingBatch,
)

_ACTIVATIONS = (None, "silu", "gelu", "relu", "clamped_swiglu", "gelu_erf")  # `Activation` in activation.h
_MAX_LANES = 16  # in a vector of any build
_FEW_ROWS, _MAX_STREAMS, _MAX_PACKED_STREAMS = 3, 4, 3  # as in matrix.h, linear.h and packed_gemv.h


def _row_fields(x: Tensor) -> tuple[Argument, ...]:
    """The fields of `Rows` in elementwise.h."""
    return (x, TYPES[x.dtype], *x.shape, row_bytes(x))


class CpuOps(PanelStorage, Ops):
    """The ops on one build of the C core.

    The kernels are batch-invariant whatever `exact` says: it is only what the backend reports. `allocate` returns a
    uint8 tensor of a given size, with readable padding after it.
    """

    name = "cpu"
    keeps_fp8 = True
    keeps_groups = True
    captures_cheaply = True

    def __init__(
        self,
        core: Core,
        dtype: torch.dtype,
        threads: int,
        *,
        exact: bool = True,
        allocate: Callable[[int], Tensor] | None = None,
    ) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.exact = exact
        self.activation_dtype = dtype if dtype == torch.bfloat16 and core.bf16_dot else torch.float32
        self.build = core.name
        self.panel = core.panel
        self._type = TYPES[dtype]
        self._allocate = allocate or HugePageAllocator()
        self._launcher = Launcher(core, threads, self._allocate)
        self._launch = self._launcher.launch
        self.attention_backend = CpuAttention(self._launcher, dtype)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._allocate(math.prod(shape) * dtype.itemsize).view(dtype).view(*shape)

    def on_host(self) -> Self:
        host = super().on_host()
        host._allocate = HugePageAllocator()  # arenas of its own, which are freed with its tensors
        host._launcher = Launcher(self._launcher.core, 1, host._allocate)  # so that packing delays no step
        host._launch = host._launcher.launch
        return host

    def allocate_matrix(self, rows: int, inputs: int, *, lookup_only: bool = False, **options: Any) -> Matrix:
        matrix = super().allocate_matrix(rows, inputs, **options)
        if lookup_only or not (self.packs_weights and can_pack(matrix)):
            return matrix
        packed = self.empty((len(matrix.data), packed_panel_bytes(inputs, self.panel)), torch.uint8)
        return PackedMatrix(**vars(matrix), packed=packed)

    def _write_weight(self, matrix: Matrix, destination: Tensor, weight: Tensor, first_row: int) -> None:
        super()._write_weight(matrix, destination, weight, first_row)
        if isinstance(matrix, PackedMatrix):
            written = slice(first_row // self.panel, -(-(first_row + len(weight)) // self.panel))
            plain, packed = (x if matrix.gated else x[written] for x in (matrix.data, matrix.packed))
            self._launch(Opcode.PACK_WEIGHTS, plain, packed, len(plain), matrix.inputs)

    def capture_sizes(self, max_rows: int) -> Sequence[int]:
        return range(1, max_rows + 1)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return self._launcher.capture(run)

    def embed(self, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        self._launch(Opcode.EMBED, *self._linear_fields(tokens, table, out), float(scale))

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        self._launch(Opcode.ADD_RMS_NORM, residual, delta, weight, out, TYPES[out.dtype], *out.shape, float(eps))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        self._launch(Opcode.RMS_NORM, x, weight, TYPES[x.dtype], *x.shape, float(eps))

    def group_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        self._launch(Opcode.GROUP_RMS_NORM, *_row_fields(x), weight, len(weight), float(eps))

    def scale(self, x: Tensor, factors: Tensor, indices: Tensor | None = None) -> None:
        self._launch(Opcode.SCALE_ROWS, *_row_fields(x), factors, indices)

    def add(self, x: Tensor, addend: Tensor) -> None:
        self._launch(Opcode.ADD_ROWS, *_row_fields(x), addend)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._launch(Opcode.SOFT_CAP, *_row_fields(logits), float(cap))

    def add_layer_norm(
        self, residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor
    ) -> None:
        types = TYPES[delta.dtype], TYPES[out.dtype]
        self._launch(Opcode.ADD_LAYER_NORM, residual, delta, weight, bias, out, *types, *out.shape, float(eps))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        self._launch(Opcode.SIGMOID_GATE, x, gate, TYPES[x.dtype], *x.shape, gate.shape[1])

    def _linear_fields(
        self, x: Tensor, matrix: Matrix, out: Tensor, gated: bool = False, source_rows: Tensor | None = None
    ) -> tuple[Argument, ...]:
        """The fields of `Linear` in matrix.h."""
        types = (self._type, TYPES[out.dtype], gated, _ACTIVATIONS.index(matrix.activation))
        sizes = (len(out), matrix.outputs, matrix.inputs, row_bytes(x), row_bytes(out))
        return (x, matrix.data, matrix.bias, out, *types, *sizes, source_rows, None, *quantization_fields(matrix))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._multiply(x, matrix, out, gated=False)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._multiply(x, matrix, out, gated=True)

    def lora_linear(self, x: Tensor, matrix: Matrix, lora: Lora, batch: LoraBatch, out: Tensor) -> None:
        rows = (
            batch.req_indices,
            batch.request_slots,
            lora.ranks,
            batch.shrunk,
            row_bytes(batch.shrunk),
            lora.max_rank,
        )
        sizes = (len(x), matrix.inputs, lora.a.rows, len(lora.ranks), row_bytes(x))
        self._launch(Opcode.LORA_SHRINK, *rows, x, lora.a.data, self._type, *sizes)
        base = self._linear_fields(self._as_inputs(x, matrix), matrix, out, matrix.gated)
        expand = (*rows, lora.b.data, lora.offsets, row_bytes(lora.b.data))
        self._launch(Opcode.LORA_LINEAR, *base, *self._gemv_fields(len(out), matrix), *expand)

    def _multiply(self, x: Tensor, matrix: Matrix, out: Tensor, *, gated: bool) -> None:
        fields = self._linear_fields(self._as_inputs(x, matrix), matrix, out, gated)
        streams, packed = self._gemv_fields(len(out), matrix)
        if streams:
            return self._launch(Opcode.INTERLEAVED_GEMV, *fields, streams, packed)
        self._launch(Opcode.LINEAR, *fields)

    def _as_inputs(self, x: Tensor, matrix: Matrix) -> Tensor:
        """x as the matrix's kernel reads it: for group-quantised weights, as spans in the scratch memory."""
        if matrix.group_format is None:
            return x
        [spans] = self._launcher.scratch(len(x) * span_bytes(matrix))
        spans = span_rows(spans, len(x), matrix)
        self._launch(Opcode.QUANTIZE_INPUTS, *quantize_fields(x, matrix, spans))
        return spans

    def _gemv_fields(self, rows: int, matrix: Matrix) -> tuple[int, Tensor | None]:
        """The last fields of `InterleavedGemv` in linear.h. There are no streams if the plain kernel is faster."""
        # Several streams gain 10% on an EPYC with only AVX2, and lose as much on one with AVX-512.
        is_wide = self.build.startswith("avx512")
        if rows <= _FEW_ROWS and isinstance(matrix, PackedMatrix):
            return self._streams(matrix, 1 if is_wide else math.ceil(_MAX_PACKED_STREAMS / rows)), matrix.packed
        if rows > _FEW_ROWS or is_wide or matrix.scales is not None:
            return 0, None
        return self._streams(matrix, _MAX_STREAMS), None

    def _streams(self, matrix: Matrix, limit: int) -> int:
        """The most streams, up to the limit, that leave the threads with nearly even work."""
        panels = -(-len(matrix.data) // self._launcher.threads)  # for each thread
        return next(count for count in range(limit, 0, -1) if -panels % count <= panels // 16)

    def head_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        heads = len(stack.data)
        self._launch(Opcode.HEAD_LINEAR, *self._linear_fields(x, stack, out), heads, x.shape[1] // heads - stack.inputs)

    def route(self, logits: Tensor, routing: Routing, topk_ids: Tensor, topk_weights: Tensor) -> None:
        settings = (routing.sigmoid, routing.groups, routing.kept_groups, routing.group_best, routing.normalise)
        sizes = (*logits.shape, topk_ids.shape[1])
        self._launch(
            Opcode.ROUTE, logits, routing.bias, topk_ids, topk_weights, *sizes, *settings, float(routing.scale)
        )

    def experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        out: Tensor,
        *,
        add: bool,
    ) -> None:
        # A pair is a row and one of its experts: see experts.h.
        (rows, top_k), num_experts = topk_ids.shape, len(down.data)
        pairs, widths = rows * top_k, (gate_up.outputs, down.outputs)
        max_groups, sizes = min(pairs, num_experts), (pairs * width * x.itemsize for width in widths)
        order, source_rows, groups, spans, *buffers = self._launcher.scratch(
            4 * pairs, 4 * pairs, 12 * max_groups, pairs * max(span_bytes(gate_up), span_bytes(down)), *sizes
        )
        intermediate, updates = (
            buffer.view(x.dtype)[: pairs * width].view(pairs, width)
            for buffer, width in zip(buffers, widths, strict=True)
        )

        def multiply(x: Tensor, stack: Matrix, out: Tensor, source_rows: Tensor | None) -> None:
            if stack.group_format is not None:
                quantized = span_rows(spans, pairs, stack)
                self._launch(Opcode.QUANTIZE_EXPERT_INPUTS, *quantize_fields(x, stack, quantized), source_rows, groups)
                x, source_rows = quantized, None
            fields = self._linear_fields(x, stack, out, stack.gated, source_rows)
            self._launch(Opcode.EXPERT_LINEAR, *fields, groups, max_groups)

        self._launch(Opcode.GROUP_BY_EXPERT, topk_ids, order, source_rows, groups, rows, top_k, num_experts, max_groups)
        multiply(x, gate_up, intermediate, source_rows)
        multiply(intermediate, down, updates, None)
        self._launch(Opcode.SUM_EXPERTS, updates, order, topk_weights, out, TYPES[out.dtype], *out.shape, top_k, add)

    def _batch_and_cache(self, batch: ForwardBatch, rows: int, kv_cache: PagedKvCache) -> tuple[Argument, ...]:
        return (*batch_fields(batch, rows), *kv_cache_fields(kv_cache, self.dtype))

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor | None, norm: QkNorm | None, batch: ForwardBatch, kv_cache: PagedKvCache
    ) -> None:
        heads = qkv.shape[1] // kv_cache.head_dim - 2 * kv_cache.data.shape[2]
        rotary_dim = 0 if rotary is None else rotary.shape[1]
        paged = self._batch_and_cache(batch, len(qkv), kv_cache)
        norms = (norm.query, norm.key, float(norm.eps)) if norm else ()
        self._launch(Opcode.ROTATE_AND_STORE, *paged, qkv, rotary, heads, rotary_dim, *norms)

    def rotate_and_store_latent(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary: Tensor,
        norm: Tensor,
        eps: float,
        batch: ForwardBatch,
        kv_cache: PagedKvCache,
    ) -> None:
        sizes = (queries.shape[1] // kv_cache.head_dim, rotary.shape[1])
        paged = self._batch_and_cache(batch, len(queries), kv_cache)
        self._launch(Opcode.ROTATE_AND_STORE_LATENT, *paged, queries, latents, rotary, norm, *sizes, float(eps))

    def shift(self, kv_cache: PagedKvCache, sources: Tensor, destinations: Tensor, cos_sin: Tensor) -> None:
        cache = kv_cache_fields(kv_cache, self.dtype)
        self._launch(Opcode.SHIFT, *cache, sources, destinations, cos_sin, len(sources), len(cos_sin))

    def delta_net(
        self, projected: Tensor, rule: DeltaNetWeights, batch: ForwardBatch, states: RecurrentStateCache, out: Tensor
    ) -> None:
        _, heads, key_dim, value_dim = states.recurrent.shape
        pools = (states.convolution, states.recurrent)
        memory = (projected, out, batch.positions, batch.req_indices, batch.query_start_loc, states.block_table, *pools)
        weights = (rule.convolution, rule.decay_rate, rule.decay_bias, rule.norm)
        sizes = (len(batch.query_start_loc) - 1, rule.key_heads, key_dim, heads, value_dim, *rule.convolution.shape)
        strides = (*map(row_bytes, (projected, *pools)), states.block_table.stride(0))
        self._launch(Opcode.DELTA_NET, *memory, *weights, self._type, *sizes, *strides, float(rule.eps))

    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        self._launch(Opcode.LOGSUMEXP, logits, out, *logits.shape)

    def sample(self, logits: Tensor, params: SamplingBatch, out: Tensor, cutoffs: Tensor) -> None:
        [scratch] = self._launcher.scratch(self._launcher.threads * 3 * (logits.shape[1] + _MAX_LANES) * 4)
        settings = (params.temperature, params.top_k, params.top_p, params.min_p, params.noise_key)
        self._launch(Opcode.SAMPLE, logits, *settings, out, cutoffs, scratch, *logits.shape)
