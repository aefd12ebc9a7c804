"""A step's inputs: arrays at fixed addresses on the device, which the host fills and one copy uploads.

Graphs hold addresses, so they read each step's values from here. Only what has no small bound is uploaded apart: a new
request's tokens, an encoder's input, grammar bitmasks, logit biases and penalties.
"""

from collections import deque
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shoal.kernels.device import PASSED_EVENT, GpuRuntime
from shoal.kernels.ops import Ops
from shoal.worker.memory.limits import StepLimits

_ALIGNMENT = 16  # Triton compiles a kernel again for a pointer with less
_MAX_TABLE_UPDATES = 2048  # a step with more, as when a long cached prefix is admitted, uploads them apart


def _fields(limits: StepLimits) -> dict[str, tuple[torch.dtype, int]]:
    """The type and length of each array. A "token index" is an index into `RequestTable.flat_token_ids`."""
    tokens, seqs, logits = limits.max_forward_tokens, limits.max_num_seqs, limits.max_num_logits
    return {
        # The request table's changes.
        "update_index": (torch.int64, _MAX_TABLE_UPDATES),
        "update_values": (torch.int32, _MAX_TABLE_UPDATES),
        # The forward pass: see `ForwardBatch`.
        "input_token_index": (torch.int64, tokens),
        "positions": (torch.int32, tokens),
        "req_indices": (torch.int32, tokens),
        "query_start_loc": (torch.int32, seqs + 1),
        # Rows of the hidden states: those that give logits, and the last of each request that has none of those.
        "sampled_rows": (torch.int64, logits),
        "unsampled_rows": (torch.int64, seqs),
        # Sampling, by row of the logits: see `SamplingBatch`.
        "temperature": (torch.float32, logits),
        "top_k": (torch.int32, logits),
        "top_p": (torch.float32, logits),
        "min_p": (torch.float32, logits),
        "noise_key": (torch.int64, logits),
        "output_token_index": (torch.int64, logits),
        "logprob_rows": (torch.int64, logits),  # the rows of the logits whose requests ask for logprobs
    }


class StagedInputs:
    """Write to `host`, call `upload`, and work that is queued after that reads the values in `device`.

    On a CPU the two are the same memory. A GPU has a pinned buffer for each step in flight, which are used in turn.
    """

    def __init__(self, ops: Ops, limits: StepLimits, **more_fields: tuple[torch.dtype, int]) -> None:
        spans, size = {}, 0
        for name, (dtype, length) in (_fields(limits) | more_fields).items():
            spans[name] = slice(size, size + length * dtype.itemsize), dtype
            size += length * dtype.itemsize + -(length * dtype.itemsize) % _ALIGNMENT
        self._runtime = runtime = ops.runtime
        self._device = ops.empty((size,), torch.uint8).zero_()
        self._host = torch.zeros(size, dtype=torch.uint8) if isinstance(runtime, GpuRuntime) else self._device
        # Each with the event after which its last copy has read it.
        depth = limits.max_steps_in_flight if isinstance(runtime, GpuRuntime) else 0
        self._pinned = deque((runtime.pin(self._host), PASSED_EVENT) for _ in range(depth))
        self.device: dict[str, Tensor] = {name: self._device[span].view(dtype) for name, (span, dtype) in spans.items()}
        self.host: dict[str, npt.NDArray[Any]] = {
            name: self._host[span].view(dtype).numpy() for name, (span, dtype) in spans.items()
        }

    def upload(self) -> None:
        """Queue the copy. The host may then write the next step's values at once."""
        if not self._pinned:
            return
        pinned, copied = self._pinned.popleft()
        copied.synchronize()  # it has passed, unless more steps are launched than may be in flight
        np.copyto(pinned.numpy(), self._host.numpy())
        self._device.copy_(pinned, non_blocking=True)
        self._pinned.append((pinned, self._runtime.record_event()))
