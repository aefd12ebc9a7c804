"""The op interface over the C core. Arguments follow the fields of the structs in src/."""

import contextlib
import math
import mmap
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.cpu.core import Argument, Core, Kind, Program
from shoal.kernels.ops import Activation, Batch, Draw, HeadNorm, Matrix, Ops, Pages, Scaled

_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_SLACK_BYTES = 1024  # vector loads may run this far past the end of weights or pages
_MAX_LANES = 16
_HUGE_PAGE = 2 << 20
_ARENA_BYTES = 64 << 20


class CpuOps(Ops):
    name = "cpu"
    exact = True

    def __init__(self, core: Core, dtype: torch.dtype, threads: int) -> None:
        super().__init__(torch.device("cpu"), dtype)
        self.activation_dtype = dtype if dtype == torch.bfloat16 and core.bf16_dot else torch.float32
        self._core = core
        self._threads = threads
        self._type = _TYPES[dtype]
        self._recording: Program | None = None
        self._arena = torch.empty(0, dtype=torch.uint8)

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

    def pack(
        self,
        weight: Tensor | Scaled,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation | None = None,
    ) -> Matrix:
        if activation not in (None, "silu" if gated else None):
            raise NotImplementedError
        weight = weight.widen() if isinstance(weight, Scaled) else weight
        rows, inputs = weight.shape
        halves = 2 if gated else 1
        pair = 2 if self.dtype == torch.bfloat16 else 1
        width = self._core.panel // halves

        def panels(x: Tensor) -> Tensor:  # [rows, n] -> [panels, halves, width, n]
            x = torch.unflatten(x.cpu(), 0, (halves, -1))
            if x.shape[1] % width:
                x = F.pad(x, (0, 0, 0, -x.shape[1] % width))
            return torch.unflatten(x, 1, (-1, width)).transpose(0, 1)

        paired = panels(F.pad(weight, (0, 1)) if inputs % pair else weight).unflatten(3, (-1, pair))
        source = paired.permute(0, 3, 1, 2, 4)  # [panels, depth, halves, width, pair]
        if bias is not None:
            bias = panels(bias.to(self.dtype)[:, None]).float().flatten().clone()
        return Matrix(self.empty(source.shape, self.dtype).copy_(source), bias, rows // halves, inputs)

    def replay_sizes(self, max_rows: int) -> Sequence[int]:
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
        if scale != 1:
            raise NotImplementedError
        self._emit(Kind.EMBED, tokens, table.data, out, self._type, *out.shape)

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        self._emit(Kind.ADD_RMS_NORM, residual, delta, weight, out, _TYPES[out.dtype], *out.shape, float(eps))

    def _linear(self, x: Tensor, matrix: Matrix, out: Tensor, gated: bool) -> None:
        sizes = (len(out), matrix.outputs, matrix.inputs)
        self._emit(Kind.LINEAR, x, matrix.data, matrix.bias, out, self._type, _TYPES[out.dtype], gated, *sizes)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._linear(x, matrix, out, gated=False)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self._linear(x, matrix, out, gated=True)

    def _paged(self, qkv: Tensor, batch: Batch, pages: Pages) -> tuple[Argument, ...]:
        rows, width = qkv.shape
        _, _, kv_heads, page_tokens, head_dim = pages.data.shape
        heads = width // head_dim - 2 * kv_heads
        memory = (qkv, batch.positions, batch.seats, pages.table, pages.data)
        strides = (pages.data.stride(0) * self.dtype.itemsize, pages.table.stride(0))
        return (*memory, self._type, rows, heads, kv_heads, head_dim, page_tokens, *strides)

    def rotate_and_store(self, qkv: Tensor, rotary: Tensor, norm: HeadNorm | None, batch: Batch, pages: Pages) -> None:
        norms = (norm.query, norm.key, float(norm.eps)) if norm else ()
        self._emit(Kind.ROTATE_AND_STORE, *self._paged(qkv, batch, pages), rotary, *norms)

    def attention(
        self, qkv: Tensor, scale: float, batch: Batch, pages: Pages, out: Tensor, bias: Tensor | None = None
    ) -> None:
        if bias is not None or pages.window or pages.lengths is not None or pages.encoding != "auto":
            raise NotImplementedError
        self._emit(Kind.ATTENTION, *self._paged(qkv, batch, pages), out, float(scale))

    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        self._emit(Kind.LOGSUMEXP, logits, out, *logits.shape)

    def sample(self, logits: Tensor, draw: Draw, out: Tensor) -> None:
        scratch = torch.empty(self._threads, 3, logits.shape[1] + _MAX_LANES, dtype=torch.float32)
        rules = (draw.temperature, draw.top_k, draw.top_p, draw.min_p, draw.noise_key)
        self._emit(Kind.SAMPLE, logits, *rules, out, scratch, *logits.shape)
