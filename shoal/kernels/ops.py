"""The op interface, in which models and the sampler are written. Each backend implements it for one kind of device.

Every op writes into a tensor that its caller owns and reads lengths from tensors, so a whole step can be captured
once and replayed. A row is one token. Two-dimensional arguments are contiguous unless their comment says otherwise.

An *exact* (batch-invariant) backend gives each row the same bits whatever else is in the batch, and however the
row's sequence was cut into steps or blocks.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from shoal.kernels.attention import AttentionBackend
from shoal.kernels.device import DeviceRuntime, runtime_for
from shoal.kernels.grouped import GroupFormat, GroupWeight
from shoal.kernels.storage import MatrixStorage
from shoal.kernels.types import (
    NVFP4_GROUP,
    RANK_STEP,
    Activation,
    AnyWeight,
    DeltaNetWeights,
    ForwardBatch,
    Fp8Weight,
    Lora,
    LoraBatch,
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
    "RANK_STEP",
    "SEGMENT",
    "Activation",
    "AnyWeight",
    "DeltaNetWeights",
    "ForwardBatch",
    "Fp8Weight",
    "GroupFormat",
    "GroupWeight",
    "Lora",
    "LoraBatch",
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


class Ops(MatrixStorage, ABC):
    """A backend: the kernels for one device and weight type, and the layout in which they keep weights."""

    name: str  # "reference", "cpu" or "triton"
    exact: bool
    attention_backend: AttentionBackend[Any]
    captures_cheaply = False  # capturing and replaying a step once is faster than calling its ops one by one

    def __init__(self, device: torch.device, dtype: torch.dtype, runtime: DeviceRuntime | None = None) -> None:
        self.device = device
        self.runtime = runtime or runtime_for(device)  # ops are queued on its current stream
        self.dtype = dtype  # of weights and unquantised blocks
        self.build = f"torch {torch.__version__}"  # backends with the same name and build round their sums alike
        self.activation_dtype = dtype  # of everything between ops, except the residual and the logits
        self.packs_weights = False  # if set, later matrices get a packed copy. Only the C kernels have one

    def capture_sizes(self, max_rows: int) -> Sequence[int]:
        """The row counts for which decode steps are worth capturing, ascending to `max_rows`; or none."""
        return ()

    def capture(self, run: Callable[[], None]) -> Callable[[], None]:
        """Return a function that replays the ops which `run` calls, on the same memory: on a GPU, a CUDA graph.

        `run` calls nothing but ops and the attention backend. It may or may not be executed during the capture.
        """
        return run

    def quantizes_activations(self, matrix: Matrix) -> bool:
        """Whether a matmul by this matrix may round its inputs to FP8 first. An exact backend never does."""
        return False

    def tuning(self, *, use_graphs: bool) -> AbstractContextManager[None]:
        """A block in which the largest steps run once, uncaptured. At its end the backend tunes what they launched."""
        return nullcontext()

    @abstractmethod
    def embed(self, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        """Embedding lookup: out [rows, inputs] float32 = the table's rows at tokens [rows] int32, times the scale.

        The table is not group-quantised.
        """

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
    def add_layer_norm(
        self, residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor
    ) -> None:
        """residual = out = layer_norm(residual + delta) * weight + bias. delta is activations, or float32."""

    @abstractmethod
    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        """x *= sigmoid(gate), which has x's shape or is [rows, 1]."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = activation(x @ matrix.T + bias). `out` has the activations' type, or is float32 (for logits).

        `out` may be some columns of a wider tensor.
        """

    @abstractmethod
    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """out = activation(gate(x)) * up(x)."""

    @abstractmethod
    def lora_linear(self, x: Tensor, matrix: Matrix, lora: Lora, batch: LoraBatch, out: Tensor) -> None:
        """`linear`, or `gated_linear` for a gated matrix, with each row's LoRA adapter added before the activation.

        A row without an adapter, or whose adapter has rank 0 here, gets the bits that those ops give it.
        """

    @abstractmethod
    def head_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        """A matmul for each head, as in MLA: x [rows, heads * (inputs + extra)] by a stack of `heads` matrices.

        out is [rows, heads * (outputs + extra)]. Each head's last `extra` values are copied through unchanged.
        The stack is not group-quantised, and has no bias.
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
        Except in the C kernels an id may be -1, for another worker's expert: that term is neither computed nor added.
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
    def sample(self, logits: Tensor, params: SamplingBatch, out: Tensor, cutoffs: Tensor) -> None:
        """out [rows] int32 = a token for each row of float32 logits, always within the vocabulary.

        The filters are top-k, then top-p over what is left, then min-p; each keeps ties.
        A logit of -inf is never chosen. cutoffs [rows] float32 = a bound that the logits which passed the filters
        reach, and no other does. A greedy row has no filters, so its cutoff is -inf.
        """
