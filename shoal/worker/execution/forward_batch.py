"""Turns a step's scheduled requests into the tensors that a forward pass reads."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shoal.kernels.device import DeviceRuntime
from shoal.kernels.ops import ForwardBatch
from shoal.kernels.types import HostLens
from shoal.worker.execution.request_table import RequestTable
from shoal.worker.execution.staging import StagedInputs
from shoal.worker.memory.limits import StepLimits
from shoal.worker.step import EncoderInput, ScheduledRequest


class BatchShape(NamedTuple):
    """The sizes of a `ForwardBatch`, which a graph fixes. A step may fill only some of its rows and sequences."""

    num_rows: int
    num_seqs: int
    max_query_len: int

    @classmethod
    def of_decode(cls, num_rows: int) -> "BatchShape":
        """The shape in which every row is a sequence of its own."""
        return cls(num_rows, num_rows, 1)


class BatchLayout(NamedTuple):
    """Where a step's requests lie in its batch, in which each has one row for each scheduled token. On the host."""

    req_indices: npt.NDArray[np.int64]
    query_lens: npt.NDArray[np.int64]
    seq_lens: npt.NDArray[np.int64]  # each request's position after the step
    query_ends: npt.NDArray[np.int64]  # the row after each request's last
    num_tokens: int

    @classmethod
    def of(cls, scheduled: Sequence[ScheduledRequest]) -> "BatchLayout":
        req_indices, starts, ends = np.array([each[:3] for each in scheduled], np.int64).reshape(-1, 3).T
        query_lens = ends - starts
        query_ends = query_lens.cumsum()
        return cls(req_indices, query_lens, ends, query_ends, int(query_ends[-1]) if scheduled else 0)

    @property
    def shape(self) -> BatchShape:
        """The shape without padding. A dummy batch, which has no request, is one row of padding."""
        if not self.num_tokens:
            return BatchShape.of_decode(1)
        return BatchShape(self.num_tokens, len(self.query_lens), int(self.query_lens.max()))


class InputBuffers:
    """The inputs of a forward pass. They stay at fixed addresses, so that a captured graph reads each step's values."""

    def __init__(self, requests: RequestTable, staged: StagedInputs, limits: StepLimits, device: torch.device) -> None:
        self._requests = requests
        self._staged = staged
        self._input_ids = torch.zeros(limits.max_forward_tokens, dtype=torch.int32, device=device)
        self._decode_start_loc = torch.arange(limits.max_num_logits + 1, dtype=torch.int32, device=device)

    def stage(self, layout: BatchLayout, shape: BatchShape) -> None:
        """Write each scheduled token's position and request on the host. Padding rows and empty sequences follow."""
        req_indices, query_lens, seq_lens, query_ends, num_tokens = layout
        host, real, padding = self._staged.host, slice(num_tokens), slice(num_tokens, shape.num_rows)
        positions = np.arange(num_tokens) + (seq_lens - query_ends).repeat(query_lens)
        row_req_indices = req_indices.repeat(query_lens)
        host["positions"][real], host["positions"][padding] = positions, 0
        host["req_indices"][real], host["req_indices"][padding] = row_req_indices, -1
        host["input_token_index"][real] = row_req_indices * self._requests.max_model_len + positions
        host["query_start_loc"][1 : len(query_ends) + 1] = query_ends
        host["query_start_loc"][len(query_ends) + 1 :] = num_tokens

    def gather_input_ids(self, num_tokens: int) -> None:
        """Read the uploaded step's token ids from the request table. Padding rows keep an earlier step's."""
        index = self._staged.device["input_token_index"][:num_tokens]
        torch.index_select(self._requests.flat_token_ids, 0, index, out=self._input_ids[:num_tokens])

    def upload_padding(self) -> None:
        """Make every row padding, which belongs to no request and writes nothing to the KV cache."""
        self.stage(BatchLayout.of([]), BatchShape.of_decode(len(self._input_ids)))
        self._staged.upload()

    def batch(self, shape: BatchShape, layout: BatchLayout | None = None) -> tuple[Tensor, ForwardBatch]:
        """The input ids and the batch of that shape. Only an eager step may give its `layout` to the kernels."""
        device, (num_rows, num_seqs, max_query_len) = self._staged.device, shape
        start_loc = self._decode_start_loc if max_query_len == 1 else device["query_start_loc"]
        lens = HostLens(layout.query_lens.tolist(), layout.seq_lens.tolist()) if layout and layout.num_tokens else None
        positions, req_indices = device["positions"][:num_rows], device["req_indices"][:num_rows]
        batch = ForwardBatch(positions, req_indices, start_loc[: num_seqs + 1], max_query_len, lens)
        return self._input_ids[:num_rows], batch


def encoder_batches(
    inputs: Sequence[EncoderInput], max_num_tokens: int, runtime: DeviceRuntime
) -> Iterator[tuple[Tensor, ForwardBatch]]:
    """The input ids and batches for an encoder: each input whole, and as many together as `max_num_tokens` allows."""
    batches: list[list[EncoderInput]] = []
    num_tokens = 0
    for each in inputs:
        num_tokens += len(each.tokens)
        if not batches or num_tokens > max_num_tokens:
            batches.append([])
            num_tokens = len(each.tokens)
        batches[-1].append(each)
    for batch in batches:
        lengths = [len(each.tokens) for each in batch]
        parts = [(each.tokens, range(n), [each.req_index] * n) for each, n in zip(batch, lengths, strict=True)]
        input_ids, positions, req_indices = runtime.upload(np.hstack(parts), np.int32)
        query_start_loc = runtime.upload(list(accumulate(lengths, initial=0)), np.int32)
        yield input_ids, ForwardBatch(positions, req_indices, query_start_loc, max(lengths))
