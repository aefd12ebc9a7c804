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
from shoal.worker.execution.request_table import RequestTable
from shoal.worker.memory.limits import StepLimits
from shoal.worker.step import EncoderInput, ScheduledRequest


class BatchLayout(NamedTuple):
    """Where a step's requests lie in its batch, in which each has one row for each scheduled token. On the host."""

    req_indices: npt.NDArray[np.int64]
    query_lens: npt.NDArray[np.int64]
    seq_lens: npt.NDArray[np.int64]  # each request's position after the step
    query_ends: npt.NDArray[np.int64]  # the row after each request's last
    num_tokens: int

    @classmethod
    def of(cls, scheduled: Sequence[ScheduledRequest]) -> "BatchLayout":
        req_indices, starts, ends = np.array([each[:3] for each in scheduled]).T
        query_lens = ends - starts
        query_ends = query_lens.cumsum()
        return cls(req_indices, query_lens, ends, query_ends, int(query_ends[-1]))


class InputBuffers:
    """The inputs of a forward pass. They stay at fixed addresses, so that a captured graph reads each step's values."""

    def __init__(self, requests: RequestTable, limits: StepLimits, runtime: DeviceRuntime) -> None:
        device = runtime.device
        self._requests = requests
        self._runtime = runtime
        self._input_ids = torch.zeros(limits.max_forward_tokens, dtype=torch.int32, device=device)
        self._positions = torch.zeros_like(self._input_ids)
        self._req_indices = torch.zeros_like(self._input_ids)
        self._query_start_loc = torch.zeros(limits.max_num_seqs + 1, dtype=torch.int32, device=device)
        self._decode_start_loc = torch.arange(limits.max_num_logits + 1, dtype=torch.int32, device=device)

    def stage_tokens(self, layout: BatchLayout, num_rows: int) -> None:
        """Write each scheduled token's id, position and request, and pad up to `num_rows`."""
        req_indices, query_lens, seq_lens, query_ends, num_tokens = layout
        inputs = np.zeros((3, num_rows), np.int64)  # position, req_index, and index into the flat token ids
        inputs[0, :num_tokens] = np.arange(num_tokens) + (seq_lens - query_ends).repeat(query_lens)
        inputs[1, :num_tokens] = req_indices.repeat(query_lens)
        inputs[2] = inputs[1] * self._requests.max_model_len + inputs[0]
        inputs[1, num_tokens:] = -1
        positions, row_req_indices, token_index = self._runtime.upload(inputs, np.int64)
        self._positions[:num_rows] = positions
        self._req_indices[:num_rows] = row_req_indices
        torch.index_select(self._requests.flat_token_ids, 0, token_index, out=self._input_ids[:num_rows])

    def stage_query_start_loc(self, layout: BatchLayout) -> None:
        """Write the requests' row boundaries, which `mixed_batch` reads and `decode_batch` does not."""
        self._query_start_loc[1 : len(layout.query_ends) + 1] = self._runtime.upload(layout.query_ends, np.int32)

    def stage_padding(self, num_rows: int) -> None:
        """Make the first rows padding, which belongs to no request and writes nothing to the KV cache."""
        self._req_indices[:num_rows], self._positions[:num_rows] = -1, 0

    def decode_batch(self, num_rows: int) -> tuple[Tensor, ForwardBatch]:
        """The input ids and the batch of a step in which every row is a sequence of its own."""
        return self._batch(num_rows, self._decode_start_loc[: num_rows + 1], 1)

    def mixed_batch(self, num_rows: int, num_reqs: int, max_query_len: int) -> tuple[Tensor, ForwardBatch]:
        """The input ids and the batch of a step in which a request may have any number of rows."""
        return self._batch(num_rows, self._query_start_loc[: num_reqs + 1], max_query_len)

    def _batch(self, num_rows: int, query_start_loc: Tensor, max_query_len: int) -> tuple[Tensor, ForwardBatch]:
        batch = ForwardBatch(self._positions[:num_rows], self._req_indices[:num_rows], query_start_loc, max_query_len)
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
