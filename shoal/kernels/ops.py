"""The ops that models and the sampler are written in.

Every op writes into a tensor that its caller owns and reads lengths from tensors, so a whole step can be
recorded once and replayed. Two-dimensional arguments are contiguous unless their comment says otherwise.

An *exact* backend gives each row the same bits whatever else is in the batch, and however the row's
sequence was cut into steps or blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from shoal.kernels.attention import AttentionBackend

# Raise this whenever a change alters the bits that any backend writes into a block: it is part of every key.
NUMERICS_VERSION = 1

# Exact attention cuts a context at multiples of this position, reduces each segment on its own, and merges
# the results from left to right. So segments may be computed apart, or once for all who share them.
SEGMENT = 256

NVFP4_GROUP = 16  # values that share one scale

Activation = Literal["silu", "gelu", "relu"]  # gelu is the tanh form


@dataclass(frozen=True)
class Fp8Weight:
    """FP8 weights. Each value stands for itself times the scale of its run of `block` inputs."""

    values: Tensor  # [outputs, inputs] float8_e4m3fn
    scales: Tensor  # [outputs, ceil(inputs / block)] float32
    block: int  # a multiple of 16, or all of the inputs

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales.repeat_interleave(self.block, 1)[:, : self.values.shape[1]]


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, in a layout that only the backend which packed them knows."""

    data: Tensor
    bias: Tensor | None
    outputs: int  # of the op: for a gated matrix, half of the stacked rows
    inputs: int
    activation: Activation | None = None  # of the outputs, or of a gated matrix's gate
    scales: Tensor | None = None  # where a backend keeps FP8 weights as they are
    block: int = 0
    gated: bool = False
    count: int | None = None  # of the matrices in a stack, which lie along the first axis of `data` and `scales`

    @property
    def rows(self) -> int:
        """The weight's rows as a checkpoint has them: for a gated matrix, the gate's and then the up projection's."""
        return 2 * self.outputs if self.gated else self.outputs


@dataclass(frozen=True)
class ForwardBatch:
    """Where each row of a step belongs. One sequence's rows are adjacent, at consecutive positions.

    Padding rows come last, each as a sequence of its own, with seat -1 and position 0. They write no block,
    and what ops leave in their outputs is unspecified.
    """

    positions: Tensor  # [rows] int32
    req_indices: Tensor  # [rows] int32: the sequence's row in the block table
    query_start_loc: Tensor  # [sequences + 1] int32: the running total of rows
    max_query_len: int  # the most rows that any sequence has; 1 in a decode step


@dataclass(frozen=True)
class PagedKvCache:
    """One layer's view of the KV pool. Unwritten positions may hold anything, NaN included.

    The order within one [tokens_per_block, width] tile is the backend's own. Encoded blocks are uint8, and their
    width is `head_width`: see `reference.encode`. Latent blocks have one half and one head.

    A query at position p sees the keys up to p. With a window, it sees the last `window` of those and the first
    `sinks`; the table's entry for a block that no row of a sequence sees is some slot that may hold anything.
    With `lengths` it sees that many keys, wherever it stands.
    """

    data: Tensor  # [slots, 2 (K, V), kv_heads, tokens_per_block, width]; only the first axis is strided
    table: Tensor  # [seats, blocks] int32: slots. Entries past a sequence's end are arbitrary
    encoding: str = "auto"  # or "fp8" or "nvfp4"
    scales: tuple[float, float] = (1.0, 1.0)  # by which encoded keys and values were divided
    window: int | None = None
    sinks: int = 0
    lengths: Tensor | None = None  # [seats] int32

    @property
    def is_latent(self) -> bool:
        return self.data.shape[1] == 1

    @property
    def head_dim(self) -> int:
        width = self.data.shape[-1]
        return width * NVFP4_GROUP // (NVFP4_GROUP // 2 + 1) if self.encoding == "nvfp4" else width


def head_width(head_dim: int, encoding: str) -> int:
    """The length of a block's last axis. NVFP4 takes half a byte for each value, and one for each scale."""
    return head_dim // 2 + head_dim // NVFP4_GROUP if encoding == "nvfp4" else head_dim


@dataclass(frozen=True)
class RecurrentStateCache:
    """One linear layer's view of the state pool. Only the first axes are strided; the order within is the backend's."""

    convolution: Tensor  # [slots, kernel - 1, channels], of the weights' type: the latest inputs
    recurrent: Tensor  # [slots, value_heads, key_dim, value_dim] float32
    table: Tensor  # [seats, 1] int32: slots


@dataclass(frozen=True)
class DeltaRule:
    """A gated delta net's small weights, all float32."""

    convolution: Tensor  # [kernel, channels], the last row for the newest token
    decay_rate: Tensor  # [value_heads], negative
    decay_bias: Tensor  # [value_heads]
    norm: Tensor  # [value_dim]
    eps: float
    key_heads: int


@dataclass(frozen=True)
class Routing:
    """How a row's experts are chosen. Of equal scores, the lower number wins."""

    sigmoid: bool = False  # else the scores are a softmax
    bias: Tensor | None = None  # [experts] float32, added to the scores for the choice alone
    groups: int = 1  # runs of experts, of which only the best `kept_groups` take part
    kept_groups: int = 1
    group_best: int = 1  # a group is as good as the sum of its best 1 or 2
    normalise: bool = False  # make the chosen scores sum to 1
    scale: float = 1.0


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm over each query and key head, applied before the rotation."""

    query: Tensor  # [head_dim] float32
    key: Tensor  # [head_dim] float32
    eps: float


@dataclass(frozen=True)
class SamplingBatch:
    """How to choose one token from each row of logits. Every field is [rows]."""

    temperature: Tensor  # float32; 0 takes the first largest logit
    top_k: Tensor  # int32, 1 to the vocabulary's size
    top_p: Tensor  # float32; 1 keeps all
    min_p: Tensor  # float32; 0 keeps all
    noise_key: Tensor  # int64: see `reference.exponential_noise`


def _describe(weight: Tensor | Fp8Weight) -> tuple[int, int, int | None]:
    """A weight's rows, its inputs, and its FP8 block if it has one."""
    values, block = (weight.values, weight.block) if isinstance(weight, Fp8Weight) else (weight, None)
    return values.shape[0], values.shape[1], block


class Ops(ABC):
    name: str  # "reference", "cpu" or "triton"
    exact: bool
    attention_backend: AttentionBackend[Any]
    keeps_fp8 = False  # FP8 weights stay 8-bit in memory, and are not dequantised as they load
    captures_cheaply = False  # so that even a step which never comes again is faster captured

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights and blocks
        self.build = f"torch {torch.__version__}"  # with the name, all that decides how its sums round
        self.activation_dtype = dtype  # of everything between ops, except the residual and the logits

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory for something large and long-lived. The KV pool must come from here."""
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
        `count` makes a stack of that many matrices without bias: one for each expert, or for each head.
        """
        stack = () if count is None else (count,)
        block = (fp8_block or 0) if self.keeps_fp8 else 0
        outputs = rows // 2 if gated else rows
        return Matrix(
            self._allocate_weight(stack, outputs, inputs, gated, torch.uint8 if block else self.dtype),
            self._allocate_bias(outputs, gated) if bias else None,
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
        elif isinstance(weight, Fp8Weight) and weight.block == matrix.block:
            scales = matrix.scales if index is None else matrix.scales[index]
            self._write_weight(matrix, data, weight.values.view(torch.uint8), first_row)
            scales[:, first_row : first_row + shape[0]].copy_(weight.scales.T)
        else:
            raise ValueError(f"this matrix takes only FP8 weights with one scale for every {matrix.block} inputs")

    def load_bias(self, matrix: Matrix, bias: Tensor, *, first_row: int = 0) -> None:
        """Copy an [n] bias, of any float type and device, to the matrix's rows from `first_row` on."""
        if matrix.bias is None:
            raise ValueError("this matrix was allocated without a bias")
        if bias.ndim != 1 or not 0 <= first_row <= matrix.rows - len(bias):
            raise ValueError(f"a {list(bias.shape)} bias does not fit {matrix.rows} rows from row {first_row}")
        self._write_bias(matrix, matrix.bias, bias.to(self.dtype), first_row)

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

    # A matrix is row-major, unless a backend overrides these four methods.

    def _allocate_weight(
        self, stack: tuple[int, ...], outputs: int, inputs: int, gated: bool, dtype: torch.dtype
    ) -> Tensor:
        return self.empty((*stack, outputs << gated, inputs), dtype)

    def _allocate_bias(self, outputs: int, gated: bool) -> Tensor:
        return self.empty((outputs << gated,), self.dtype)

    def _write_weight(self, matrix: Matrix, destination: Tensor, weight: Tensor, first_row: int) -> None:
        destination[first_row : first_row + len(weight)].copy_(weight)

    def _write_bias(self, matrix: Matrix, destination: Tensor, bias: Tensor, first_row: int) -> None:
        destination[first_row : first_row + len(bias)].copy_(bias)

    def capture_sizes(self, max_rows: int) -> Sequence[int]:
        """The ascending row counts worth capturing for decode steps, ending at `max_rows`; or none."""
        return ()

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats the ops which `run` calls, on the same memory.

        `run` calls nothing but ops. It may or may not be executed during the capture.
        """
        return run

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        """out [rows, inputs] float32 = the table's rows at tokens [rows] int32, times the scale."""

    @abstractmethod
    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        """residual += delta, then out = norm(residual) * weight. The residual and weight are float32."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        """x = norm(x) * weight, on activations."""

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
        """Each head of x [rows, heads * (inputs + extra)] times its own matrix; its extra values pass as they are.

        out is [rows, heads * (outputs + extra)], and `len(stack.data)` is the number of heads.
        """

    @abstractmethod
    def route(self, logits: Tensor, routing: Routing, chosen: Tensor, weights: Tensor) -> None:
        """From logits [rows, experts] float32, each row's experts in rising order, and their weights.

        chosen is [rows, k] int32, and holds k different experts whatever the logits are; weights is float32.
        """

    @abstractmethod
    def experts(
        self, x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Matrix, down: Matrix, out: Tensor, *, add: bool
    ) -> None:
        """out (+)= the weighted sum of down(gate_up(x)) over each row's experts, summed in their order in float32."""

    @abstractmethod
    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor | None, norm: HeadNorm | None, batch: ForwardBatch, blocks: PagedKvCache
    ) -> None:
        """Rotate the queries in place, and write rotated keys and the values to their blocks.

        qkv is [rows, (heads + 2 * kv_heads) * head_dim], and may have no query heads. rotary is [positions, turning]
        float32: cosines, then sines. A head's first `rotary_dim` elements turn, element i with i + turning / 2.
        """

    def attention(
        self,
        qkv: Tensor,
        scale: float,
        batch: ForwardBatch,
        blocks: PagedKvCache,
        out: Tensor,
        bias: Tensor | None = None,
    ) -> None:
        """Plan and run one layer's attention."""
        plan = self.attention_backend.plan(batch, blocks, num_heads=out.shape[1] // blocks.head_dim)
        self.attention_backend.run(plan, qkv, blocks, out, scale=scale, bias=bias)

    @abstractmethod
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
        """Rotate the end of each head of queries [rows, heads * (rank + turning)] in place, and store the latents.

        Of latents [rows, rank + turning], the start gets an RMS norm by norm [rank], and the end is rotated.
        """

    def latent_attention(
        self, queries: Tensor, scale: float, batch: ForwardBatch, blocks: PagedKvCache, out: Tensor
    ) -> None:
        """Plan and run one layer's latent attention."""
        num_heads = queries.shape[1] // blocks.head_dim
        plan = self.attention_backend.plan(batch, blocks, num_heads=num_heads, value_dim=out.shape[1] // num_heads)
        self.attention_backend.run_latent(plan, queries, blocks, out, scale=scale)

    @abstractmethod
    def shift(self, blocks: PagedKvCache, sources: Tensor, destinations: Tensor, turn: Tensor) -> None:
        """Copy tokens, and rotate their keys on by turn [turning] float32: cosines, then sines.

        sources and destinations are [tokens] int32, each slot * tokens_per_block + offset, and none is in both.
        """

    @abstractmethod
    def delta_net(
        self, projected: Tensor, rule: DeltaRule, batch: ForwardBatch, states: RecurrentStateCache, out: Tensor
    ) -> None:
        """A gated delta net from its convolution to its gated norm, token by token: see the reference.

        A row of `projected` is the channels (queries, keys, values), then the output's gate, then for each value
        head its strength, then its decay. out is [rows, value_heads * value_dim]. At position 0 the state is zero,
        whatever its slot holds.
        """

    @abstractmethod
    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        """out [rows] = log(sum(exp(logits [rows, vocabulary]))), all float32."""

    @abstractmethod
    def sample(self, logits: Tensor, draw: SamplingBatch, out: Tensor) -> None:
        """out [rows] int32 = a token for each row of float32 logits, always within the vocabulary.

        top-k, then top-p over what is left, then min-p; each keeps ties. A logit of -inf is never chosen.
        """
