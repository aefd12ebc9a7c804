"""The ops that models and the sampler are written in.

Every op writes into a tensor that its caller owns and reads lengths from tensors, so a whole step can be
recorded once and replayed. Two-dimensional arguments are contiguous unless their comment says otherwise.

An *exact* backend gives each row the same bits whatever else is in the batch, and however the row's
sequence was cut into steps or pages.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

# Raise this whenever a change alters the bits that any backend writes into a page: it is part of every key.
NUMERICS_VERSION = 1

# Exact attention cuts a context at multiples of this position, reduces each segment on its own, and merges
# the results from left to right. So segments may be computed apart, or once for all who share them.
SEGMENT = 256


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, in a layout that only the backend which packed them knows."""

    data: Tensor
    bias: Tensor | None
    outputs: int  # of the op: for a gated matrix, half of the stacked rows
    inputs: int


@dataclass(frozen=True)
class Batch:
    """Where each row of a step belongs. One sequence's rows are adjacent, at consecutive positions.

    Padding rows come last, each as a sequence of its own, with seat -1 and position 0. They write no page,
    and what ops leave in their outputs is unspecified.
    """

    positions: Tensor  # [rows] int32
    seats: Tensor  # [rows] int32: the sequence's row in the page table
    query_starts: Tensor  # [sequences + 1] int32: the running total of rows
    longest_query: int  # the most rows that any sequence has; 1 in a decode step


@dataclass(frozen=True)
class Pages:
    """One layer's view of the KV pool. Unwritten positions may hold anything, NaN included.

    The order of the values within one [tokens_per_block, head_dim] tile is the backend's own.
    """

    data: Tensor  # [slots, 2 (K, V), kv_heads, tokens_per_block, head_dim]; only the first axis is strided
    table: Tensor  # [seats, pages] int32: slots. Entries past a sequence's end are arbitrary


@dataclass(frozen=True)
class HeadNorm:
    """An RMS norm over each query and key head, applied before the rotation."""

    query: Tensor  # [head_dim] float32
    key: Tensor  # [head_dim] float32
    eps: float


@dataclass(frozen=True)
class Draw:
    """How to choose one token from each row of logits. Every field is [rows]."""

    temperature: Tensor  # float32; 0 takes the first largest logit
    top_k: Tensor  # int32, 1 to the vocabulary's size
    top_p: Tensor  # float32; 1 keeps all
    min_p: Tensor  # float32; 0 keeps all
    noise_key: Tensor  # int64: see `reference.exponential_noise`


class Ops(ABC):
    name: str  # "reference", "cpu" or "triton"
    exact: bool

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights and pages
        self.activation_dtype = dtype  # of everything between ops, except the residual and the logits

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory for something large and long-lived. The KV pool must come from here."""
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Take [outputs, inputs] weights of any float type and device. Gated ones stack gate above up."""
        rows, inputs = weight.shape
        return Matrix(
            weight.to(self.device, self.dtype).contiguous(),
            None if bias is None else bias.to(self.device, self.dtype),
            rows // 2 if gated else rows,
            inputs,
        )

    def replay_sizes(self, max_rows: int) -> Sequence[int]:
        """The ascending row counts worth capturing for decode steps, ending at `max_rows`; or none."""
        return ()

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Return a function that repeats the ops which `run` calls, on the same memory.

        `run` calls nothing but ops. It may or may not be executed during the capture.
        """
        return run

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix, out: Tensor) -> None:
        """out [rows, inputs] float32 = the table's rows at tokens [rows] int32."""

    @abstractmethod
    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        """residual += delta, then out = norm(residual) * weight. The residual and weight are float32."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = x @ matrix.T + bias. `out` has the activations' type, or is float32 (for logits)."""

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = silu(gate(x)) * up(x)."""

    @abstractmethod
    def rotate_and_store(self, qkv: Tensor, rotary: Tensor, norm: HeadNorm | None, batch: Batch, pages: Pages) -> None:
        """Rotate the queries in place, and write rotated keys and the values to their pages.

        qkv is [rows, (heads + 2 * kv_heads) * head_dim]. rotary is [positions, head_dim] float32: cosines,
        then sines. Element i of a head turns with element i + head_dim / 2.
        """

    @abstractmethod
    def attention(self, qkv: Tensor, scale: float, batch: Batch, pages: Pages, out: Tensor) -> None:
        """Causal attention of qkv's queries over the pages. out is [rows, heads * head_dim]."""

    @abstractmethod
    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        """out [rows] = log(sum(exp(logits [rows, vocabulary]))), all float32."""

    @abstractmethod
    def sample(self, logits: Tensor, draw: Draw, out: Tensor) -> None:
        """out [rows] int32 = a token for each row of float32 logits, always within the vocabulary.

        top-k, then top-p over what is left, then min-p; each keeps ties. A logit of -inf is never chosen.
        """
