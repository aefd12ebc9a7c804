"""The op interface on Triton: which kernel serves each call, and the scratch memory that the kernels use."""

from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from shoal.kernels.device import DeviceRuntime, GpuRuntime
from shoal.kernels.gpu import delta_net, elementwise, layer_norm, matmul, moe, rope, rowwise, sampling
from shoal.kernels.gpu.attention import TritonAttention
from shoal.kernels.gpu.graphs import GraphCapturer, graph_sizes
from shoal.kernels.gpu.tiles import GpuInfo
from shoal.kernels.ops import (
    DeltaNetWeights,
    ForwardBatch,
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

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        exact: bool,
        scratch_bytes: int = SCRATCH_BYTES,
        gpu: GpuInfo | None = None,  # choose tiles for this GPU, and not for the device's own
        runtime: DeviceRuntime | None = None,
    ) -> None:
        super().__init__(device, dtype, runtime)
        self.exact = exact
        self._gpu = gpu or GpuInfo.of(device)
        if device.type == "cuda":
            self.build = f"Triton {triton.__version__} on {torch.cuda.get_device_name(device)}"
        self._scratch = self.empty((scratch_bytes,), torch.uint8)
        self.attention_backend = TritonAttention(self._gpu, self.runtime, dtype, self._scratch, exact=exact)
        self._graphs = GraphCapturer(self.runtime) if isinstance(self.runtime, GpuRuntime) else None

    def _on_device(self) -> torch.cuda.device:
        """Select this backend's GPU. Triton launches on the thread's current GPU, wherever its arguments are."""
        return torch.cuda.device(self._scratch.get_device())  # -1, the CPU, selects nothing

    def capture_sizes(self, max_rows: int) -> Sequence[int]:
        return () if self._graphs is None else graph_sizes(max_rows)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        return run if self._graphs is None else self._graphs.capture(run, owner=self)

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

    def _uses_vendor_matmul(self, matrix: Matrix, out: Tensor) -> bool:
        # torch's float32 matmul drops to TF32 at a process-wide switch, and only some of its builds can
        # write float32 logits from 16-bit inputs. Its FP8 matmul would round the activations to 8 bits too.
        return not self.exact and out.dtype != torch.float32 and matrix.scales is None

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        with self._on_device():
            if self._uses_vendor_matmul(matrix, out):
                matmul.vendor_linear(x, matrix, out, out)
            else:
                matmul.ordered_linear(self._gpu, x, matrix, out)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        with self._on_device():
            if self._uses_vendor_matmul(matrix, out):
                matmul.vendor_gated_linear(x, matrix, out, self._scratch)
            else:
                matmul.ordered_linear(self._gpu, x, matrix, out)

    def head_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        with self._on_device():
            matmul.ordered_linear(self._gpu, x, stack, out)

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
            moe.experts(self._gpu, x, topk_ids, topk_weights, gate_up, down, out, self._scratch, add=add)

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

    def sample(self, logits: Tensor, params: SamplingBatch, out: Tensor) -> None:
        with self._on_device():
            sampling.sample(logits, params, out)
