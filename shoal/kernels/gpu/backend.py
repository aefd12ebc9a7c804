"""The op interface on Triton: which kernel serves a call, and the scratch memory."""

from collections.abc import Callable, Sequence

import torch
import triton
from torch import Tensor

from shoal.kernels.gpu import matmul, recurrence, rotation, rowwise, sampling
from shoal.kernels.gpu import moe as mixture
from shoal.kernels.gpu.attention import TritonAttention
from shoal.kernels.gpu.graphs import GraphRunner, Replay
from shoal.kernels.gpu.tiles import Chip
from shoal.kernels.ops import (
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

SCRATCH_BYTES = 256 << 20


class TritonOps(Ops):
    """All calls share one scratch buffer, allocated here, so they must not overlap on two streams."""

    name = "triton"
    keeps_fp8 = True

    def __init__(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        exact: bool,
        scratch_bytes: int = SCRATCH_BYTES,
        chip: Chip | None = None,  # tile for this chip, not for the device's own
    ) -> None:
        super().__init__(device, dtype)
        self.exact = exact
        self._chip = chip or Chip.of(device)
        if device.type == "cuda":
            self.build = f"Triton {triton.__version__} on {torch.cuda.get_device_name(device)}"
        self._scratch = self.empty((scratch_bytes,), torch.uint8)
        self.attention_backend = TritonAttention(self._chip, dtype, self._scratch, exact=exact)
        self._recorder = GraphRunner()

    def _selected(self) -> torch.cuda.device:
        """Triton launches on the calling thread's current GPU, wherever its arguments live."""
        return torch.cuda.device(self._scratch.get_device())  # -1, the CPU, selects nothing

    def capture_sizes(self, max_rows: int) -> Sequence[int]:
        if self.device.type != "cuda":
            return ()
        sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_rows, 64))
        return (*(size for size in sizes if size < max_rows), max_rows)

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        if self.device.type != "cuda":
            return run
        with self._selected():
            return Replay(self._recorder.record(run), owners=(self, run))

    def embed(self, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        with self._selected():
            rowwise.embed(tokens, table, out, scale)

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        with self._selected():
            rowwise.add_rms_norm(residual, delta, weight, eps, out)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        self.add_rms_norm(x, None, weight, eps, x)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        with self._selected():
            rowwise.sigmoid_gate(x, gate)

    def _vendor_serves(self, matrix: Matrix, out: Tensor) -> bool:
        # torch's float32 matmul drops to TF32 at a process-wide switch, and only some of its builds can
        # write float32 logits from 16-bit inputs. Its FP8 matmul would round the activations to 8 bits too.
        return not self.exact and out.dtype != torch.float32 and matrix.scales is None

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        with self._selected():
            if self._vendor_serves(matrix, out):
                matmul.vendor_linear(x, matrix, out, out)
            else:
                matmul.ordered_linear(self._chip, x, matrix, out)

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        with self._selected():
            if self._vendor_serves(matrix, out):
                matmul.vendor_gated_linear(x, matrix, out, self._scratch)
            else:
                matmul.ordered_linear(self._chip, x, matrix, out)

    def head_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        with self._selected():
            matmul.ordered_linear(self._chip, x, stack, out)

    def route(self, logits: Tensor, routing: Routing, chosen: Tensor, weights: Tensor) -> None:
        with self._selected():
            mixture.route(logits, routing, chosen, weights)

    def experts(
        self, x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, out: Tensor, *, add: bool
    ) -> None:
        with self._selected():
            mixture.experts(self._chip, x, chosen, weights, gate_up, down, out, self._scratch, add=add)

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor | None, norm: HeadNorm | None, batch: ForwardBatch, blocks: PagedKvCache
    ) -> None:
        with self._selected():
            rotation.rotate_and_store(qkv, rotary, norm, batch, blocks)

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
        with self._selected():
            rotation.rotate_and_store_latent(queries, latents, rotary, norm, eps, batch, blocks)

    def shift(self, blocks: PagedKvCache, sources: Tensor, destinations: Tensor, turn: Tensor) -> None:
        with self._selected():
            rotation.shift(blocks, sources, destinations, turn)

    def delta_net(
        self, projected: Tensor, rule: DeltaRule, batch: ForwardBatch, states: RecurrentStateCache, out: Tensor
    ) -> None:
        with self._selected():
            recurrence.delta_net(projected, rule, batch, states, out, self._scratch)

    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        with self._selected():
            sampling.logsumexp(logits, out)

    def sample(self, logits: Tensor, draw: SamplingBatch, out: Tensor) -> None:
        with self._selected():
            sampling.sample(logits, draw, out)
