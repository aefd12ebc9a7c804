"""Pooling for embeddings: sums the hidden states at the positions that each request names."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from shoal.kernels.device import DeviceRuntime
from shoal.worker.step import POOLING_SCALE, Step, StepResult


class PooledSums(NamedTuple):
    """The sums of one step, on their way to the host."""

    req_indices: Sequence[int]
    sums: Tensor  # [requests, hidden_size] int64, in units of 1 / POOLING_SCALE
    total_magnitudes: Tensor  # [requests] float32: not finite if any value in the request's sum was not

    def add_to(self, result: StepResult) -> None:
        result.pooled = dict(zip(self.req_indices, self.sums.numpy().copy(), strict=True))
        is_finite = self.total_magnitudes.isfinite().tolist()
        result.not_finite.update(index for index, finite in zip(self.req_indices, is_finite, strict=True) if not finite)


def sum_hidden_states(
    step: Step, query_ends: Sequence[int], hidden_states: Tensor, runtime: DeviceRuntime
) -> PooledSums:
    """Sum the hidden states that `step.pooled` names. `query_ends` has the row after each scheduled request's last."""
    row_offsets = {each.req_index: end - each.end for each, end in zip(step.scheduled, query_ends, strict=True)}
    req_indices, spans = zip(*step.pooled, strict=True)
    rows = np.concatenate([np.arange(span.start, span.stop) + row_offsets[index] for index, span in step.pooled])
    owners = np.repeat(np.arange(len(spans)), list(map(len, spans)))
    row_index, owner_index = runtime.upload(np.stack((rows, owners)), np.int64)
    states = hidden_states.index_select(0, row_index).float()
    magnitudes = states.new_zeros(len(spans)).index_add_(0, owner_index, states.abs().amax(1))
    fixed_point = states.mul_(POOLING_SCALE).round_().long()
    sums = fixed_point.new_zeros(len(spans), states.shape[1]).index_add_(0, owner_index, fixed_point)
    return PooledSums(req_indices, runtime.download(sums), runtime.download(magnitudes))
