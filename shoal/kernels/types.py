"""The plain data that ops take: weights, batch metadata and views of the caches. Import it from `ops`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from shoal.kernels.grouped import GroupFormat, GroupWeight

NVFP4_GROUP = 16  # how many NVFP4 values have one scale
RANK_STEP = 16  # the LoRA kernels take so many ranks at a time, as in cpu/src/lora.h

# gelu is the tanh approximation. clamped_swiglu is gpt-oss's, and only for gated matrices: with the gate at most
# SWIGLU_LIMIT and the up projection within it, the output is gate * sigmoid(SWIGLU_ALPHA * gate) * (up + 1).
Activation = Literal["silu", "gelu", "relu", "clamped_swiglu", "gelu_erf"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0  # as in cpu/src/activation.h and gpu/matmul.py


@dataclass(frozen=True)
class Fp8Weight:
    """FP8 weights as a checkpoint gives them. In each row, every *scale block* of `block` inputs has one scale."""

    values: Tensor  # [outputs, inputs] float8_e4m3fn
    scales: Tensor  # [outputs, ceil(inputs / block)] float32
    scale_block: int  # a multiple of 16, or all of the inputs

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.values.shape)

    def dequantize(self) -> Tensor:
        return self.values.float() * self.scales.repeat_interleave(self.scale_block, 1)[:, : self.values.shape[1]]


AnyWeight = Tensor | Fp8Weight | GroupWeight


@dataclass(frozen=True)
class Matrix:
    """A linear layer's weights, packed in a layout that only the backend which allocated them knows.

    The shapes given here are those of the default layout, in which `data` is [rows, inputs], or is the uint8 codes of
    quantised weights. A stack adds a first axis to every tensor.
    """

    data: Tensor
    bias: Tensor | None
    outputs: int  # of the op: for a gated matrix, half of `rows`
    inputs: int
    activation: Activation | None = None  # applied to the outputs, or to a gated matrix's gate
    scales: Tensor | None = None  # [scale blocks or groups, rows], if quantised. float32 for FP8; 8-bit ones are uint8
    scale_block: int = 0  # how many inputs a scale block of FP8 weights has
    gated: bool = False  # it holds the gate and up projections of a gated MLP
    count: int | None = None  # of the matrices in a stack
    group_format: GroupFormat | None = None  # if it holds `GroupWeight`s. It says which of the following there are
    zeros: Tensor | None = None  # [groups, rows] uint8
    row_scales: Tensor | None = None  # [1, rows] float32
    # Weights with group ids are held sorted by group: column j multiplies input input_order[j], and is in group
    # group_ids[j]. If the groups are all full (inputs == num_groups * group_size), that is j // group_size.
    input_order: Tensor | None = None  # [inputs] int32
    group_ids: Tensor | None = None  # [inputs] int32

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The fields that hold its memory, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    @property
    def rows(self) -> int:
        """The weight's rows as a checkpoint has them: for a gated matrix, the gate's and then the up projection's."""
        return 2 * self.outputs if self.gated else self.outputs


@dataclass(frozen=True)
class Lora:
    """The LoRA adapters of one `Matrix`, one in each *slot*. An adapter adds (x @ A.T) @ B.T to the matrix's sums.

    A matrix may join several projections, and each has an A of its own. Those lie one above the other, `max_rank` rows
    each, so x @ A.T has a run of `max_rank` values for each projection. A row of B takes only its projection's run:

        x @ A.T     | q . . . | k . . . | v . . . |
        offsets     0 for the rows of q, max_rank for those of k, and 2 * max_rank for those of v

    Beyond a projection's own rank, its A and B are zero.
    """

    a: Matrix  # a stack of [projections * max_rank, inputs]
    b: Matrix  # a stack of [the matrix's rows, max_rank], gated if the matrix is
    offsets: Tensor  # [the matrix's rows] int32, ascending
    ranks: Tensor  # [slots] int32: the highest rank among the projections; 0 if the adapter leaves them all alone

    @property
    def max_rank(self) -> int:
        """The highest rank that a slot holds, which is a multiple of RANK_STEP."""
        return self.b.inputs


@dataclass(frozen=True)
class LoraBatch:
    """Which adapter each row of a forward pass takes."""

    req_indices: Tensor  # [rows] int32, as in `ForwardBatch`. A padding row has no adapter
    request_slots: Tensor  # [max_num_seqs] int32: each request's slot, or -1 if it has no adapter
    shrunk: Tensor  # scratch memory for x @ A.T: activations, with at least as many rows and columns as that has

    def row_slots(self) -> Tensor:
        """[rows] int32: each row's slot, or -1."""
        return self.request_slots[self.req_indices].where(self.req_indices >= 0, -1)


class HostLens(NamedTuple):
    """The lengths of a batch's sequences, on the host. A captured step has none, since its replays differ in them."""

    query_lens: Sequence[int]  # each sequence's rows
    seq_lens: Sequence[int]  # its last position plus one


@dataclass(frozen=True)
class ForwardBatch:
    """The layout of a forward pass: for each row (token), its request and its position.

    One sequence's rows are adjacent, at consecutive positions. Padding rows come last, with request index -1 and
    position 0, in sequences of their own or in none. They write no block, and what ops leave in their outputs is
    unspecified. A sequence may be empty.
    """

    positions: Tensor  # [rows] int32
    req_indices: Tensor  # [rows] int32: the request's row in the block table
    query_start_loc: Tensor  # [sequences + 1] int32: sequence i has the rows from entry i to entry i + 1
    max_query_len: int  # no sequence has more rows; 1 in a decode step
    host_lens: HostLens | None = None


@dataclass(frozen=True)
class PagedKvCache:
    """One attention layer's view of the KV pool. Unwritten positions may hold anything, NaN included.

    A block has two *halves*, keys and values. A block of latents (MLA) has one half and one head. The order within
    one head's [tokens_per_block, width] tile is the backend's own. Quantised blocks are uint8, and their width is
    `head_width`: see `reference.encode`.

    Which keys a query at position p sees:

        by default      those up to p
        with `window`   the last `window` of those, and the first `sinks`
        with `lengths`  the first lengths[req_index], whatever p is (encoders and cross-attention)

    Where no row of a sequence sees a block, its entry in the block table is a valid block id with any content.
    """

    data: Tensor  # [blocks, halves, kv_heads, tokens_per_block, width]; only the first axis is strided
    block_table: Tensor  # [max_num_seqs, blocks] int32. Entries past a sequence's end are arbitrary
    encoding: str = "auto"  # the weights' type; or quantised, "fp8" or "nvfp4"
    scales: tuple[float, float] = (1.0, 1.0)  # by which keys and values are divided before they are quantised
    window: int | None = None
    sinks: int = 0
    lengths: Tensor | None = None  # [max_num_seqs] int32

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
    """One linear-attention layer's view of the state pool, in which a block holds a request's whole state.

    Only the first axes are strided. The order within a state is the backend's own.
    """

    convolution: Tensor  # [blocks, kernel - 1, channels], of the weights' type: the convolution's latest inputs
    recurrent: Tensor  # [blocks, value_heads, key_dim, value_dim] float32
    block_table: Tensor  # [max_num_seqs, 1] int32


@dataclass(frozen=True)
class DeltaNetWeights:
    """A gated delta net's weights other than its projections, all float32."""

    convolution: Tensor  # [kernel, channels], the last row for the newest token
    decay_rate: Tensor  # [value_heads], negative: -exp(A_log)
    decay_bias: Tensor  # [value_heads]: dt_bias
    norm: Tensor  # [value_dim]
    eps: float
    key_heads: int


@dataclass(frozen=True)
class Routing:
    """How an MoE router chooses a row's top-k experts. Of experts with equal scores, the lower id wins."""

    sigmoid: bool = False  # the scores are the logits' sigmoids, and not their softmax
    bias: Tensor | None = None  # [experts] float32, added to the scores for the choice but not for the weights
    groups: int = 1  # the experts form this many equal groups, of which only the best `kept_groups` take part
    kept_groups: int = 1
    group_best: int = 1  # a group's score is the sum of this many of its best experts' scores: 1 or 2
    normalise: bool = False  # make the chosen experts' weights sum to 1
    scale: float = 1.0  # by which the weights are multiplied last


@dataclass(frozen=True)
class QkNorm:
    """The weights of QK norm: an RMS norm over each query head and key head, applied before RoPE."""

    query: Tensor  # [head_dim] float32
    key: Tensor  # [head_dim] float32
    eps: float


@dataclass(frozen=True)
class SamplingBatch:
    """The sampling parameters for each row of logits. Every field is [rows]."""

    temperature: Tensor  # float32; 0 is greedy, and takes the first largest logit
    top_k: Tensor  # int32, 1 to vocab_size
    top_p: Tensor  # float32; 1 keeps all
    min_p: Tensor  # float32; 0 keeps all
    noise_key: Tensor  # int64, the seed of this row's draw: see `reference.exponential_noise`
