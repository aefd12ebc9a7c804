"""The request table: the running requests' tokens and block tables, on the device."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch

from shoal.cache.specs import Recurrent
from shoal.kernels.device import DeviceRuntime
from shoal.request import SamplingParams
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.step import NewRequest, ScheduledRequest


class RequestTable:
    """A row for each running request, at its `req_index`.

    Sampled tokens are written here on the device, so the next step can be launched before the host has seen them.
    """

    def __init__(self, planner: MemoryPlanner, tokens_per_block: int, runtime: DeviceRuntime) -> None:
        max_num_seqs, device = planner.limits.max_num_seqs, runtime.device
        self._runtime = runtime
        self.max_model_len = planner.limits.max_model_len
        self.params: dict[int, SamplingParams] = {}
        self.token_ids = torch.zeros(max_num_seqs, self.max_model_len, dtype=torch.int32, device=device)
        self.flat_token_ids = self.token_ids.view(-1)  # indexed by req_index * max_model_len + position
        self.encoder_lens = torch.zeros(max_num_seqs, dtype=torch.int32, device=device)
        # The cache groups' block tables lie end to end in one tensor, so that one copy updates them all.
        max_num_blocks = -(-self.max_model_len // tokens_per_block)
        self._widths = [1 if spec == Recurrent() else max_num_blocks for spec, _ in planner.layout.groups]
        sizes = [max_num_seqs * width for width in self._widths]
        self._offsets = list(accumulate(sizes, initial=0))
        self._block_ids = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        self.block_tables = [table.view(max_num_seqs, -1) for table in self._block_ids.split(sizes)]  # by cache group

    def add_request(self, new: NewRequest) -> None:
        self.token_ids[new.req_index, : len(new.tokens)] = self._runtime.upload(new.tokens, np.int32)
        self.params[new.req_index] = new.request.params

    def update_block_tables(self, updates: Sequence[tuple[int, int, int, int]]) -> None:
        """Apply (group, req_index, block index, block id) updates. Of two for the same entry, the later one wins."""
        offsets, widths = self._offsets, self._widths
        entries = {
            offsets[group] + req_index * widths[group] + block_index: block_id
            for group, req_index, block_index, block_id in updates
        }
        index = self._runtime.upload(list(entries), np.int64)
        self._block_ids.index_copy_(0, index, self._runtime.upload(list(entries.values()), np.int32))

    def write_draft_tokens(self, scheduled: Sequence[ScheduledRequest]) -> int:
        """Write each request's draft tokens at its last scheduled positions, and return how many there are in all."""
        drafts = {
            each.req_index * self.max_model_len + each.end + offset: each.draft[offset]
            for each in scheduled
            if each.draft
            for offset in range(-len(each.draft), 0)
        }
        if drafts:
            index = self._runtime.upload(list(drafts), np.int64)
            self.flat_token_ids.index_copy_(0, index, self._runtime.upload(list(drafts.values()), np.int32))
        return len(drafts)
