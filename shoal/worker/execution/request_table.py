"""The request table: the running requests' tokens and block tables, on the device."""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shoal.cache.specs import Recurrent
from shoal.kernels.device import DeviceRuntime
from shoal.request import SamplingParams
from shoal.worker.execution.staging import StagedInputs
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.step import NewRequest, Step


class RequestTable:
    """A row for each running request, at its `req_index`.

    Sampled tokens are written here on the device, so the next step can be launched before the host has seen them.
    """

    def __init__(
        self,
        planner: MemoryPlanner,
        tokens_per_block: int,
        staged: StagedInputs,
        runtime: DeviceRuntime,
        tokens_of: "RequestTable | None" = None,
    ) -> None:
        """A draft model's table has block tables of its own, and the token ids of the model's table, `tokens_of`."""
        max_num_seqs, device = planner.limits.max_num_seqs, runtime.device
        self._staged = staged
        self._runtime = runtime
        self.max_model_len: int = (tokens_of or planner.limits).max_model_len
        self.params: dict[int, SamplingParams] = {}
        self.encoder_lens = torch.zeros(max_num_seqs, dtype=torch.int32, device=device)
        # The cache groups' block tables and the token ids lie end to end, so that one scatter updates them all.
        max_num_blocks = -(-planner.limits.max_model_len // tokens_per_block)
        self._widths = [1 if spec == Recurrent() else max_num_blocks for spec, _ in planner.layout.groups]
        sizes = [max_num_seqs * width for width in self._widths]
        self._offsets = list(accumulate(sizes, initial=0))  # of each group's table, and then of the token ids
        self.padding_token_index = max_num_seqs * self.max_model_len  # a spare entry, for what padding rows sample
        num_token_ids = 0 if tokens_of else self.padding_token_index + 1
        self._entries = torch.zeros(sum(sizes) + num_token_ids, dtype=torch.int32, device=device)
        *tables, token_ids = self._entries.tensor_split(self._offsets[1:])
        self.flat_token_ids: Tensor = tokens_of.flat_token_ids if tokens_of else token_ids
        self.block_tables = [table.view(max_num_seqs, -1) for table in tables]  # by cache group
        self.token_ids = self.flat_token_ids[:-1].view(max_num_seqs, self.max_model_len)

    def add_request(self, new: NewRequest) -> None:
        self.token_ids[new.req_index, : len(new.tokens)] = self._runtime.upload(new.tokens, np.int32)
        self.params[new.req_index] = new.request.params

    def stage_updates(self, step: Step) -> tuple[Tensor, Tensor] | None:
        """Stage a step's block table updates and draft tokens. Returns what `apply_updates` takes after the upload.

        Of two updates to the same entry, the later one wins.
        """
        offsets, widths = self._offsets, self._widths
        entries = {
            offsets[group] + req_index * widths[group] + block_index: block_id
            for group, req_index, block_index, block_id in step.block_table_updates
        }
        entries |= {
            offsets[-1] + each.req_index * self.max_model_len + each.end + offset: each.draft[offset]
            for each in step.scheduled
            if each.draft and not step.draft_step  # a draft model writes its own
            for offset in range(-len(each.draft), 0)
        }
        if not entries:
            return None
        host, device, count = self._staged.host, self._staged.device, len(entries)
        if count > len(host["update_index"]):
            return self._runtime.upload(list(entries), np.int64), self._runtime.upload(list(entries.values()), np.int32)
        host["update_index"][:count], host["update_values"][:count] = list(entries), list(entries.values())
        return device["update_index"][:count], device["update_values"][:count]

    def apply_updates(self, index: Tensor, values: Tensor) -> None:
        self._entries.index_copy_(0, index, values)
