"""One shard's adapters. Every loaded adapter is on the host, and those that requests use are copied to the device.

The device has `max_loras` *slots* at fixed addresses, and the kernels read each request's slot from a tensor. So one
graph serves any mix of adapters. The scheduler decides which adapter has which slot.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from shoal.kernels.ops import ForwardBatch, LoraBatch, Ops
from shoal.request import LoraRef
from shoal.worker.layers.context import Weight
from shoal.worker.layers.linear import Linear
from shoal.worker.layers.lora import LoraWeights, MatrixAdapters, slot_sizes
from shoal.worker.lora.peft_files import PeftAdapter
from shoal.worker.lora.peft_tensors import read_modules
from shoal.worker.memory.limits import StepLimits
from shoal.worker.step import NewRequest


def _adapted_layers(weights: Sequence[Weight]) -> list[Linear]:
    return [each for each in weights if isinstance(each, Linear) and each.takes_adapters]


def lora_footprint(weights: Sequence[Weight], dtype: torch.dtype, limits: StepLimits) -> tuple[int, int]:
    """The bytes of the slots, and of activations for each token, of a model whose weights need not be loaded."""
    sizes = [slot_sizes(layer, limits.max_lora_rank) for layer in _adapted_layers(weights)]
    return limits.max_loras * sum(values for values, _ in sizes) * dtype.itemsize, 4 * max(width for _, width in sizes)


class LoraStore:
    """Gives a loaded model's linear layers their slots, and fills those as requests arrive.

    Any thread may call `add`. The other methods belong to the thread that runs the steps.
    """

    def __init__(self, weights: Sequence[Weight], ops: Ops, limits: StepLimits) -> None:
        self.adapters: dict[bytes, list[LoraWeights | None]] = {}  # by key: this shard's part, for each matrix
        self._dtype = ops.dtype
        self._matrices: list[MatrixAdapters] = []
        for layer in _adapted_layers(weights):
            sizes = limits.max_loras, limits.max_lora_rank
            own = [MatrixAdapters(ops, layer, run, *sizes, lambda: self._batch) for run in layer.runs]
            layer.adapters = own
            self._matrices += own
        self._shapes = {name: shape for matrix in self._matrices for name, shape in matrix.shapes.items()}
        self._slot_keys: list[bytes | None] = [None] * limits.max_loras
        self._request_slots = ops.empty((limits.max_num_seqs,), torch.int32).fill_(-1)
        width = max(matrix.lora.a.rows for matrix in self._matrices)
        self._shrunk = ops.empty((limits.max_forward_tokens, width), ops.activation_dtype)

    def add(self, adapter: PeftAdapter) -> None:
        """Keep an adapter on the host. Raises RequestError, and keeps nothing, if it does not fit the model."""
        if adapter.key not in self.adapters:
            self._keep(adapter.key, read_modules(adapter, self._shapes, self._dtype))

    def _keep(self, key: bytes, modules: dict[str, tuple[Tensor, Tensor]]) -> None:
        self.adapters[key] = [matrix.select(modules) for matrix in self._matrices]

    def remove(self, key: bytes) -> None:
        self.adapters.pop(key, None)

    def add_request(self, new: NewRequest) -> None:
        """Note a request's slot, and copy its adapter there unless the slot has it."""
        if (lora := new.request.lora) and self._slot_keys[new.lora_slot] != lora.key:
            for matrix, weights in zip(self._matrices, self.adapters[lora.key], strict=True):
                matrix.load(new.lora_slot, weights)
            self._slot_keys[new.lora_slot] = lora.key
        self._request_slots[new.req_index].fill_(new.lora_slot)

    def plan(self, batch: ForwardBatch) -> None:
        """Have the layers take their rows' adapters from this batch, until the next call."""
        self._batch = LoraBatch(batch.req_indices, self._request_slots, self._shrunk)

    @contextmanager
    def trial_adapter(self) -> Iterator[LoraRef]:
        """A random adapter of rank 1 on every layer, which is loaded within the block."""
        generator, lora = torch.Generator().manual_seed(0), LoraRef("trial", b"trial")

        def random(rows: int, columns: int) -> Tensor:
            return torch.randn(rows, columns, generator=generator).div_(4 * columns**0.5).to(self._dtype)

        self._keep(lora.key, {name: (random(1, size), random(rows, 1)) for name, (rows, size) in self._shapes.items()})
        yield lora
        self.remove(lora.key)
