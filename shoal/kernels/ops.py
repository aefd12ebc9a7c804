"""The ops that models and the sampler are written in.

Every op writes into a tensor that its caller owns and reads lengths from tensors, so a whole step can be
recorded once and replayed. Two-dimensional arguments are contiguous unless their comment says otherwise.

An *exact* backend gives each row the same bits whatever else is in the batch, and however the row's
sequence was cut into steps or blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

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


class Ops(ABC):
    name: str  # "reference", "cpu" or "triton"
    exact: bool
    captures_cheaply = False  # so that even a step which never comes again is faster captured

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of weights and blocks
        self.build = f"torch {torch.__version__}"  # with the name, all that decides how its sums round
        self.activation_dtype = dtype  # of everything between ops, except the residual and the logits

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory for something large and long-lived. The KV pool must come from here."""
        return torch.empty(tuple(shape), dtype=dtype, device=self.device)

    def pack(
        self,
        weight: Tensor | Fp8Weight,
        bias: Tensor | None = None,
        *,
        gated: bool = False,
        activation: Activation | None = None,
    ) -> Matrix:
        """Take [outputs, inputs] weights of any float type and device.

        Gated ones stack gate above up, and their activation is silu unless it is given.
        """
        weight = weight.dequantize() if isinstance(weight, Fp8Weight) else weight
        rows, inputs = weight.shape
        return Matrix(
            weight.to(self.device, self.dtype).contiguous(),
            None if bias is None else bias.to(self.device, self.dtype),
            rows // 2 if gated else rows,
            inputs,
            activation or ("silu" if gated else None),
        )

    def stack(self, weights: Sequence[Tensor | Fp8Weight], *, gated: bool = False) -> Matrix:
        """Pack matrices of one shape and kind along a new first axis: one for each expert, or each head."""
        parts = [Ops.pack(self, weight, gated=gated) for weight in weights]
        return replace(parts[0], data=torch.stack([part.data for part in parts]))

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

    @abstractmethod
    def attention(
        self,
        qkv: Tensor,
        scale: float,
        batch: ForwardBatch,
        blocks: PagedKvCache,
        out: Tensor,
        bias: Tensor | None = None,
    ) -> None:
        """Attention over the blocks by the queries with which qkv's rows start. out is [rows, heads * head_dim].

        bias is [heads, 2 * reach + 1] float32. Its entry at reach + clamp(key's position - query's, -reach, reach)
        is added to the scaled score.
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
        blocks: PagedKvCache,
    ) -> None:
        """Rotate the end of each head of queries [rows, heads * (rank + turning)] in place, and store the latents.

        Of latents [rows, rank + turning], the start gets an RMS norm by norm [rank], and the end is rotated.
        """

    @abstractmethod
    def latent_attention(
        self, queries: Tensor, scale: float, batch: ForwardBatch, blocks: PagedKvCache, out: Tensor
    ) -> None:
        """Causal attention in which a latent is the key, and its start the value. out is [rows, heads * rank]."""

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
