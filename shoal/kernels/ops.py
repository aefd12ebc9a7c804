"""The op interface, in which models and the sampler are written. Each backend implements it for one kind of device.

Every op writes into a tensor that its caller owns and reads lengths from tensors, so a whole step can be captured
once and replayed. A row is one token. Two-dimensional arguments are contiguous unless their comment says otherwise.

An *exact* (batch-invariant) backend gives each row the same bits whatever else is in the batch, and however the
row's sequence was cut into steps or blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shoal.kernels.attention import AttentionBackend
from shoal.kernels.device import DeviceRuntime, runtime_for
from shoal.kernels.types import (
    NVFP4_GROUP,
    Activation,
    DeltaNetWeights,
    ForwardBatch,
    Fp8Weight,
    Matrix,
    PagedKvCache,
    QkNorm,
    RecurrentStateCache,
    Routing,
    SamplingBatch,
    head_width,
)

__all__ = [
    "NUMERICS_VERSION",
    "NVFP4_GROUP",
    "SEGMENT",
    "Activation",
    "DeltaNetWeights",
    "ForwardBatch",
    "Fp8Weight",
    "Matrix",
    "Ops",
    "PagedKvCache",
    "QkNorm",
    "RecurrentStateCache",
    "Routing",
    "SamplingBatch",
    "head_width",
]

# Raise this whenever a change alters the bits that any backend writes into a block: it is part of every block hash.
NUMERICS_VERSION = 1

# Exact attention cuts a context into *segments* at multiples of this position, reduces each segment on its own, and
# merges the results from left to right. So the bits are the same whether segments are computed together or apart.
SEGMENT = 256


def _describe(weight: Tensor | Fp8Weight) -> tuple[int, int, int | None]:
    """A weight's rows, its inputs, and its FP8 block if it has one."""
    values, block = (weight.values, weight.scale_block) if isinstance(weight, Fp8Weight) else (weight, None)
    return values.shape[0], values.shape[1], block


class Ops(ABC):
    """A backend: the kernels for one device and weight type, and the layout in which they keep weights."""

    name: str  # "reference", "cpu" or "triton"
    exact: bool
    attention_backend: AttentionBackend[Any]
    keeps_fp8 = False  # FP8 weights stay 8-bit in memory, and are not dequantised as they load
    captures_cheaply = False  # capturing and replaying a step once is faster than calling its ops one by one

    def __init__(self, device: torch.device, dtype: torch.dtype, runtime: DeviceRuntime | None = None) -> None:
        self.device = device
        self.runtime = runtime or runtime_for(device)  # ops are queued on its current stream
        self.dtype = dtype  # of weights and unquantised blocks
        self.build = f"torch {torch.__version__}"  # backends with the same name and build round their sums alike
        self.activation_dtype = dtype  # of everything between ops, except the residual and the logits

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Allocate something large and long-lived. The KV pool must come from here: kernels may read past its end."""
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def allocate_matrix(
        self,
        rows: int,
        inputs: int,
        *,
        bias: bool = False,
        gated: bool = False,
        activation: Activation | None = None,
        fp8_block: int | None = None,
        count: int | None = None,
    ) -> Matrix:
        """Memory for [rows, inputs] weights, which `load_matrix` and `load_bias` fill.

        A gated matrix has the gate's rows above the up projection's, and its activation is silu unless one is given.
        `fp8_block` says that the weights will be `Fp8Weight`s with that block, which matters only if `keeps_fp8`.
        `count` makes a stack of that many matrices: one for each expert, or for each head (without bias).
        """
        stack = () if count is None else (count,)
        block = (fp8_block or 0) if self.keeps_fp8 else 0
        outputs = rows // 2 if gated else rows
        return Matrix(
            self._allocate_weight(stack, outputs, inputs, gated, torch.uint8 if block else self.dtype),
            self._allocate_bias(stack, outputs, gated) if bias else None,
            outputs,
            inputs,
            activation or ("silu" if gated else None),
            self.empty((*stack, -(-inputs // block), rows), torch.float32) if block else None,
            block,
            gated,
            count,
        )

    def load_matrix(
        self, matrix: Matrix, weight: Tensor | Fp8Weight, *, first_row: int = 0, index: int | None = None
    ) -> None:
        """Copy [n, inputs] weights, of any float type and device, to the matrix's rows from `first_row` on.

        No address changes, so captured steps compute with the new weights. `index` picks the matrix of a stack.
        """
        shape = (weight.values if isinstance(weight, Fp8Weight) else weight).shape
        if len(shape) != 2 or shape[1] != matrix.inputs or not 0 <= first_row <= matrix.rows - shape[0]:
            raise ValueError(
                f"{list(shape)} weights do not fit a [{matrix.rows}, {matrix.inputs}] matrix from row {first_row}"
            )
        if index not in ((None,) if matrix.count is None else range(matrix.count)):
            raise ValueError(f"index {index} does not fit a matrix that was allocated with count={matrix.count}")
        data = matrix.data if index is None else matrix.data[index]
        if matrix.scales is None:
            self._write_weight(
                matrix, data, weight.dequantize() if isinstance(weight, Fp8Weight) else weight, first_row
            )
        elif isinstance(weight, Fp8Weight) and weight.scale_block == matrix.scale_block:
            scales = matrix.scales if index is None else matrix.scales[index]
            self._write_weight(matrix, data, weight.values.view(torch.uint8), first_row)
            scales[:, first_row : first_row + shape[0]].copy_(weight.scales.T)
        else:
            raise ValueError(f"this matrix takes only FP8 weights with one scale for every {matrix.scale_block} inputs")

    def load_bias(self, matrix: Matrix, bias: Tensor, *, first_row: int = 0, index: int | None = None) -> None:
        """Copy an [n] bias, of any float type and device, to the rows from `first_row` on of a matrix, or of a stack's."""
        if matrix.bias is None:
            raise ValueError("this matrix was allocated without a bias")
        if bias.ndim != 1 or not 0 <= first_row <= matrix.rows - len(bias):
            raise ValueError(f"a {list(bias.shape)} bias does not fit {matrix.rows} rows from row {first_row}")
        self._write_bias(matrix, matrix.bias if index is None else matrix.bias[index], bias.to(self.dtype), first_row)

    def pack(
        self,
        weight: Tensor | Fp8Weight,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation | None = None,
    ) -> Matrix:
        """Allocate a matrix and load all of it."""
        rows, inputs, block = _describe(weight)
        has_bias = bias is not None
        matrix = self.allocate_matrix(rows, inputs, bias=has_bias, gated=gated, activation=activation, fp8_block=block)
        self.load_matrix(matrix, weight)
        if bias is not None:
            self.load_bias(matrix, bias)
        return matrix

    def stack(self, weights: Sequence[Tensor | Fp8Weight], *, gated: bool = False) -> Matrix:
        """Allocate a stack of matrices, all of one shape and quantisation, and load all of it."""
        rows, inputs, block = _describe(weights[0])
        stack = self.allocate_matrix(rows, inputs, gated=gated, fp8_block=block, count=len(weights))
        for index, weight in enumerate(weights):
            self.load_matrix(stack, weight, index=index)
        return stack

    # A matrix is row-major, unless a backend overrides these four methods. `destination` is one matrix, not a stack.

    def _allocate_weight(
        self, stack: tuple[int, ...], outputs: int, inputs: int, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        return self.empty((*stack, outputs << gated, inputs), dtype)

    def _allocate_bias(self, stack: tuple[int, ...], outputs: int, gated: bool) -> Tensor:
        return self.empty((*stack, outputs << gated), self.dtype)

    def _write_weight(self, matrix: Matrix, destination: Tensor, weight: Tensor, first_row: int) -> None:
        destination[first_row : first_row + len(weight)].copy_(weight)

    def _write_bias(self, matrix: Matrix, destination: Tensor, bias: Tensor, first_row: int) -> None:
        destination[first_row : first_row + len(bias)].copy_(bias)

    def capture_sizes(self, max_rows: int) -> Sequence[int]:
        """The row counts for which decode steps are worth capturing, ascending to `max_rows`; or none."""
        return ()

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Return a function that replays the ops which `run` calls, on the same memory: on a GPU, a CUDA graph.

        `run` calls nothing but ops and the attention backend. It may or may not be executed during the capture.
        """
        return run

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        """Embedding lookup: out [rows, inputs] float32 = the table's rows at tokens [rows] int32, times the scale."""

    @abstractmethod
    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        """residual += delta, then out = norm(residual) * weight. The residual and weight are float32."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        """x = norm(x) * weight, on activations."""

    @abstractmethod
    def group_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        """`rms_norm` on each run of len(weight) columns, such as a head. x may be some columns of a wider tensor."""

    @abstractmethod
    def scale(self, x: Tensor, factors: Tensor, indices: Tensor | None = None) -> None:
        """Multiply each row by factors[indices[row]], or without indices by factors[0].

        factors is [n] float32 and indices [rows] int32. x is activations or float32, and may be some columns of a
        wider tensor.
        """

    @abstractmethod
    def add(self, x: Tensor, addend: Tensor) -> None:
        """x += addend, both activations of one shape."""

    @abstractmethod
    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """logits = cap * tanh(logits / cap), in float32."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= sigmoid(gate), which has x's shape or is [rows, 1]."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = activation(x @ matrix.T + bias). `out` has the activations' type, or is float32 (for logits)."""

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = activation(gate(x)) * up(x)."""

    @abstractmethod
    def head_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        """A matmul for each head, as in MLA: x [rows, heads * (inputs + extra)] by a stack of `heads` matrices.

        out is [rows, heads * (outputs + extra)]. Each head's last `extra` values are copied through unchanged.
        """

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, topk_ids: Tensor, topk_weights: Tensor) -> None:
        """MoE routing: from logits [rows, experts] float32, each row's top-k experts by rising id, and their weights.

        topk_ids is [rows, k] int32, with k different experts whatever the logits are. topk_weights is float32.
        """

    @abstractmethod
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
        """Fused MoE: out = the weighted sum of down(gate_up(x)) over each row's experts, plus the old out if `add`.

        The matrices are stacks, and may have biases. A row's terms are summed in float32, in the order of its topk_ids.
        """

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor | None, norm: QkNorm | None, batch: ForwardBatch, kv_cache: PagedKvCache
    ) -> None:
        """Apply QK norm and RoPE, to the queries in place and to the keys, and write the keys and values to the cache.

        qkv is [rows, (num_heads + 2 * kv_heads) * head_dim], and may have no query heads. rotary is
        [positions, rotary_dim] float32: cosines, then sines. A head's first `rotary_dim` elements are rotated,
        element i with element i + rotary_dim / 2.
        """

    @abstractmethod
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
        """`rotate_and_store` for MLA, where only the last `rotary_dim` values of a query head or latent are rotated.

        queries is [rows, num_heads * (latent_dim + rotary_dim)], and is rotated in place. latents is
        [rows, latent_dim + rotary_dim]; its first part is stored after an RMS norm with the weight norm [latent_dim].
        """

    @abstractmethod
    def shift(self, kv_cache: PagedKvCache, sources: Tensor, destinations: Tensor, cos_sin: Tensor) -> None:
        """Copy cached tokens to other positions, rotating their keys by cos_sin [rotary_dim]: cosines, then sines.

        sources and destinations are [tokens] int32, each block_id * tokens_per_block + offset, and none is in both.
        """

    @abstractmethod
    def delta_net(
        self, projected: Tensor, rule: DeltaNetWeights, batch: ForwardBatch, states: RecurrentStateCache, out: Tensor
    ) -> None:
        """A gated delta net (linear attention) from its convolution to its gated norm: see the reference.

        A row of `projected` is the convolution's channels (queries, keys, values), then the output's gate, then each
        value head's beta, then each one's decay. out is [rows, value_heads * value_dim]. At position 0 the state is
        zero, whatever its block holds.
        """

    @abstractmethod
    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        """out [rows] = log(sum(exp(logits [rows, vocab_size]))), all float32."""

    @abstractmethod
    def sample(self, logits: Tensor, params: SamplingBatch, out: Tensor) -> None:
        """out [rows] int32 = a token for each row of float32 logits, always within the vocabulary.

        The filters are top-k, then top-p over what is left, then min-p; each keeps ties.
        A logit of -inf is never chosen.
        """
