"""What the layers of one model share: the backend, the process groups, the activation buffers and the weight list."""

from abc import ABC, abstractmethod
from enum import Enum, auto

import torch
from torch import Tensor

from shoal.kernels.ops import Ops
from shoal.worker.distributed.expert_dispatch import expert_dispatcher
from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.layers.quant.config import QuantConfig
from shoal.worker.layers.rope import Rope
from shoal.worker.loading.weights import WeightSource


class Weight(ABC):
    """Base class of whatever holds a part of a model's weights. Constructing one adds it to `context.weights`."""

    def __init__(self, context: "LayerContext", name: str) -> None:
        self.name = name
        context.weights.append(self)

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The device memory that this shard's part takes, by the model's config and without a backend's padding."""

    @property
    def dense_matrix_bytes(self) -> int:
        """`nbytes` if this is one unquantised matrix, and otherwise 0. The CPU kernels can pack only those."""
        return 0

    @abstractmethod
    def load(self, source: WeightSource) -> None:
        """Read this shard's part from the source. Every call after the first overwrites the same memory."""

    def tensors(self) -> list[Tensor]:
        """The tensors that `load` has filled from its source. What follows from the config alone is left out."""
        return []


class Buffer(Enum):
    """The role of an activation buffer. Tensors that are in use at the same time must have different roles."""

    HIDDEN_STATES = auto()  # a norm's output: the input of attention, an MLP or the LM head
    INPUT_STATES = auto()  # the hidden states that an MTP head takes from the model
    RESIDUAL = auto()
    SUBLAYER_OUTPUT = auto()  # what attention or an MLP adds to the residual
    QKV = auto()  # the output of an attention layer's input projection
    ATTENTION_OUTPUT = auto()  # the input of its output projection
    GATE = auto()  # the argument of a sigmoid gate
    Q_LATENT = auto()
    KV_LATENT = auto()
    ABSORBED_QUERY = auto()
    LATENT_OUTPUT = auto()
    INTERMEDIATE = auto()  # between an MLP's two matrices
    ROUTER_LOGITS = auto()
    TOPK_IDS = auto()
    TOPK_WEIGHTS = auto()
    MOE_SCRATCH = auto()
    COLLECTIVE_SCRATCH = auto()


class Workspace:
    """A model's activation buffers. Layers run one after another, so they reuse each other's."""

    def __init__(self, ops: Ops, max_num_tokens: int) -> None:
        self._ops = ops
        self._max_num_tokens = max_num_tokens
        self._buffers: dict[tuple[Buffer, int, torch.dtype], Tensor] = {}
        self._reserved: set[tuple[Buffer, int]] = set()

    def get(self, role: Buffer, width: int, dtype: torch.dtype | None = None) -> Tensor:
        """The [max_num_tokens, width] buffer of that role and dtype, which is by default the activations'."""
        key = role, width, dtype or self._ops.activation_dtype
        if key not in self._buffers:
            self._buffers[key] = self._ops.empty((self._max_num_tokens, width), key[2])
        return self._buffers[key]

    def reserve(self, role: Buffer, width: int) -> None:
        """Count `width` values per token that an op or a collective allocates for itself."""
        self._reserved.add((role, width))

    @property
    def bytes_per_token(self) -> int:
        """An upper bound on activation memory, with every value counted as float32."""
        return 4 * (sum(width for _, width, _ in self._buffers) + sum(width for _, width in self._reserved))


class LayerContext:
    """The first argument of every layer's constructor. There is one for each model."""

    def __init__(
        self, ops: Ops, groups: ProcessGroups, quant: QuantConfig | None, max_model_len: int, max_num_tokens: int
    ) -> None:
        self.ops = ops
        self.groups = groups
        self.tp_rank, self.tp_size = groups.parallel.tp_rank, groups.parallel.tp_size
        self.expert_dispatcher = expert_dispatcher(groups.ep, ops)
        self.quant = quant
        self.max_model_len = max_model_len
        self.workspace = Workspace(ops, max_num_tokens)
        self.weights: list[Weight] = []  # in order of construction, which is the order of loading
        self._rope_tables: dict[Rope, _RopeTable] = {}

    def rope_table(self, rope: Rope) -> Tensor:
        """The table of cosines and sines that all layers with this RoPE share. It is filled when weights load."""
        if rope not in self._rope_tables:
            self._rope_tables[rope] = _RopeTable(self, rope)
        return self._rope_tables[rope].data

    def tp_slice(self, size: int) -> slice:
        """This shard's part of an axis that tensor parallelism divides evenly."""
        length = size // self.tp_size
        return slice(self.tp_rank * length, (self.tp_rank + 1) * length)


class _RopeTable(Weight):
    """A RoPE table. It comes from the config and not from the checkpoint, but is counted with the weights."""

    def __init__(self, context: LayerContext, rope: Rope) -> None:
        super().__init__(context, "rope_table")
        self.data = torch.empty(context.max_model_len, rope.rotary_dim, dtype=torch.float32, device=context.ops.device)
        self._rope = rope
        self._is_filled = False

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def load(self, source: WeightSource) -> None:
        if not self._is_filled:
            self.data.copy_(self._rope.table(len(self.data)))
            self._is_filled = True
