"""The op interface on Triton: which kernel serves each call, and the scratch memory that the kernels use."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import triton
from torch import Tensor

from shoal.kernels.device import DeviceRuntime, GpuRuntime
from shoal.kernels.gpu import delta_net, elementwise, layer_norm, moe, rope, rowwise, sampling, tuning
from shoal.kernels.gpu.attention import TritonAttention
from shoal.kernels.gpu.graphs import GraphCapturer, graph_sizes
from shoal.kernels.gpu.kernel_cache import make_cache_writable
from shoal.kernels.gpu.linear import Matmuls
from shoal.kernels.gpu.lora import expand, shrink
from shoal.kernels.gpu.tiles import GpuInfo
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

SCRATCH_BYTES = 256 << 20


class TritonOps(Ops):
    """The ops as Triton kernels, on one GPU or in Triton's interpreter.

    All ops use one scratch buffer, allocated here, so calls must not overlap on two streams.
    """

    name = "triton"
    keeps_fp8 = True
    keeps_groups = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        exact: bool,
        scratch_bytes: int = SCRATCH_BYTES,
        gpu: GpuInfo | None = None,  # choose tiles for this GPU, and not for the device's own
        runtime: DeviceRuntime | None = None,
        tuning_seconds: float | None = None,  # the limit of `tuning`. By default only a real GPU is tuned
    ) -> None:
        super().__init__(device, dtype, runtime)
        self.exact = exact
        self._gpu = gpu or GpuInfo.of(device)
        if device.type == "cuda":
            self.build = f"Triton {triton.__version__} on {torch.cuda.get_device_name(device)}"
            make_cache_writable()
            tuning_seconds = tuning.TUNING_SECONDS if tuning_seconds is None else tuning_seconds
        self._tuning_seconds = tuning_seconds
        self._scratch = self.empty((scratch_bytes,), torch.uint8)
        self.attention_backend = TritonAttention(self._gpu, self.runtime, dtype, self._scratch, exact=exact)
        self.matmuls = Matmuls(self._gpu, dtype, self._scratch, exact=exact)
        if self.matmuls.multiplies_in_fp8:  # the keys of stored and shared blocks cover the build
            self.build += " with FP8 activations"
        self._graphs = GraphCapturer(self.runtime) if isinstance(self.runtime, GpuRuntime) else None

    def _on_device(self) -> torch.cuda.device:
        """Select this backend's GPU. Triton launches on the thread's current GPU, wherever its arguments are."""
        return torch.cuda.device(self._scratch.get_device())  # -1, the CPU, selects nothing

    def capture_sizes(self, max_rows: int) -> Sequence[int]:
        return () if self._graphs is None else graph_sizes(max_rows)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return run if self._graphs is None else self._graphs.capture(run, owner=self)

    def tuning(self, *, use_graphs: bool) -> AbstractContextManager[None]:
        if self._tuning_seconds is None:
            return nullcontext()
        # Without graphs a timing would be that of Python, so only saved tiles are used.
        return tuning.tuning(self, self.matmuls.tiles, self._tuning_seconds if use_graphs else 0)

    def quantizes_activations(self, matrix: Matrix) -> bool:
        return self.matmuls.loop(matrix) == "fp8"

    def _write_weight(self, matrix: Matrix, destination: Tensor, weight: Tensor, first_row: int) -> None:
        if matrix.scale_block and self._gpu.fp8 == "fnuz":
            weight = weight.masked_fill(weight == 0x80, 0)  # those matrix units would read -0 as NaN
        super()._write_weight(matrix, destination, weight, first_row)

    def embed(self, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        with self._on_device():
            rowwise.embed(tokens, table, out, scale)

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        with self._on_device():
            rowwise.add_rms_norm(residual, delta, weight, eps, out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        self.add_rms_norm(x, None, weight, eps, x)

    def group_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        with self._on_device():
            elementwise.group_rms_norm(x, weight, eps)

    def scale(self, x: Tensor, factors: Tensor, indices: Tensor | None = None) -> None:
        with self._on_device():
            elementwise.update_rows(x, factors=factors, indices=indices)

    def add(self, x: Tensor, addend: Tensor) -> None:
        with self._on_device():
            elementwise.update_rows(x, addend=addend)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        with self._on_device():
            elementwise.update_rows(logits, cap=float(cap))

    def add_layer_norm(
        self, residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor
    ) -> None:
        with self._on_device():
            layer_norm.add_layer_norm(residual, delta, weight, bias, eps, out)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        with self._on_device():
            rowwise.sigmoid_gate(x, gate)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        with self._on_device():
            self.matmuls.linear(x, matrix, out)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        self.linear(x, matrix, out)

    def lora_linear(self, x: Tensor, matrix: Matrix, lora: Lora, batch: LoraBatch, out: Tensor) -> None:
        with self._on_device():
            shrink(self._gpu, x, lora, batch)
            self.matmuls.linear(x, matrix, out, partial(expand, self._gpu, lora, batch))

    def head_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        self.linear(x, stack, out)

    def route(self, logits: Tensor, routing: Routing, topk_ids: Tensor, topk_weights: Tensor) -> None:
        with self._on_device():
            moe.route(logits, routing, topk_ids, topk_weights)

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
        with self._on_device():
            moe.experts(self.matmuls, x, topk_ids, topk_weights, gate_up, down, out, add=add)

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor | None, norm: QkNorm | None, batch: ForwardBatch, kv_cache: PagedKvCache
    ) -> None:
        with self._on_device():
            rope.rotate_and_store(qkv, rotary, norm, batch, kv_cache)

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
        with self._on_device():
            rope.rotate_and_store_latent(queries, latents, rotary, norm, eps, batch, kv_cache)

    def shift(self, kv_cache: PagedKvCache, sources: Tensor, destinations: Tensor, cos_sin: Tensor) -> None:
        with self._on_device():
            rope.shift(kv_cache, sources, destinations, cos_sin)

    def delta_net(
        self, projected: Tensor, rule: DeltaNetWeights, batch: ForwardBatch, states: RecurrentStateCache, out: Tensor
    ) -> None:
        with self._on_device():
            delta_net.delta_net(projected, rule, batch, states, out, self._scratch, exact=self.exact)

    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        with self._on_device():
            sampling.logsumexp(logits, out)

    def sample(self, logits: Tensor, params: SamplingBatch, out: Tensor, cutoffs: Tensor) -> None:
        with self._on_device():
            sampling.sample(logits, params, out, cutoffs, self._scratch)
