"""Runs the draft model's part of a step, without waiting for the device.

The draft model shares the request table's token ids with the model. Each forward pass samples one draft token into
that table, where the next pass reads it, and where the model's own pass then finds the whole draft. A draft is sampled
with its request's parameters and noise, so the two models agree wherever their distributions are close.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from shoal.kernels.ops import Ops
from shoal.request import SamplingParams
from shoal.worker.distributed.groups import ProcessGroup, ProcessGroups
from shoal.worker.execution.forward_batch import BatchLayout, InputBuffers
from shoal.worker.execution.forward_pass import ForwardPass
from shoal.worker.execution.graphs import GraphDispatcher, can_capture
from shoal.worker.execution.outputs import SampledTokens
from shoal.worker.execution.request_table import RequestTable
from shoal.worker.execution.resident_memory import ResidentMemory
from shoal.worker.execution.sampler import Sampler
from shoal.worker.execution.staging import StagedInputs
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.interface import Model
from shoal.worker.models.mtp import MtpHead
from shoal.worker.step import DraftRequest, DraftStep, NewRequest, ScheduledRequest, Step

_WITHOUT_LOGPROBS = SamplingParams()


class DraftRunner:
    """One process's shard of the draft model, with its KV pool and its graphs. `planner` is the draft model's."""

    def __init__(
        self, model: Model, ops: Ops, planner: MemoryPlanner, requests: RequestTable, groups: ProcessGroups
    ) -> None:
        limits, tokens_per_block = planner.limits, planner.config.kv_cache_config.tokens_per_block
        self.model = model
        self._ops = ops
        self._planner = planner
        self._can_capture = can_capture(ops.runtime, groups.parallel)
        self._staged = StagedInputs(ops, limits, hidden_rows=(torch.int64, limits.max_forward_tokens))
        self._requests = RequestTable(planner, tokens_per_block, self._staged, ops.runtime, tokens_of=requests)
        self._sampler = Sampler(model, ops, groups.tp, self._requests, self._staged, planner)
        self._inputs = InputBuffers(self._requests, self._staged, limits, ops.device)
        self.allocate_kv_cache(1)

    def allocate_kv_cache(self, num_blocks: int) -> None:
        """Replace the KV pool. `bind` must follow. All cache groups use the same block ids, and keep every token."""
        self._pools = [self._ops.empty((num_blocks, size), torch.uint8) for _, size in self._planner.layout.groups]

    def bind(self, *, use_graphs: bool) -> None:
        """Run later steps on the weights and the KV pool at their present addresses."""
        ops, planner, requests = self._ops, self._planner, self._requests
        caches = planner.layout.views(self._pools, requests.block_tables, requests.encoder_lens, self.model.kv_scales)
        forward, use_graphs = ForwardPass(self.model, ops, caches), use_graphs and self._can_capture
        self.graphs = GraphDispatcher(
            ops, forward, self._inputs, self._sampler, planner.limits, ProcessGroup(), use_graphs=use_graphs
        )

    @cached_property
    def memory(self) -> ResidentMemory:
        """The weights and the KV pool. Do not read it before the KV cache has its final size."""
        return ResidentMemory(self.model.weight_tensors(), self._pools, self._ops.runtime)

    def add_request(self, new: NewRequest) -> None:
        self._requests.params[new.req_index] = _WITHOUT_LOGPROBS
        self._sampler.add_request(new.req_index, new.request)

    def launch(self, step: DraftStep, hidden_states: Tensor) -> list[SampledTokens]:
        """Queue the passes, and return what each samples. `hidden_states` are the model's, of its last step."""
        groups = range(len(self._pools))
        updates = Step(block_table_updates=[(group, *each) for group in groups for each in step.block_table_updates])
        requests, drafts = step.scheduled, []
        while requests:
            last_rows, sampled = self._run_pass(requests, updates, hidden_states)
            drafts += [sampled] if sampled else []
            requests = [
                DraftRequest(each.req_index, each.end, each.end + 1, each.num_draft_tokens - 1, each.offset, row)
                for each, row in zip(requests, last_rows, strict=True)
                if each.num_draft_tokens > 1
            ]
            updates, hidden_states = Step(), self.model.hidden_states
        return drafts

    def _run_pass(
        self, requests: Sequence[DraftRequest], updates: Step, hidden_states: Tensor
    ) -> tuple[list[int], SampledTokens | None]:
        """Run one forward pass, and sample for the requests that want a draft token. Returns each one's last row."""
        scheduled = [
            ScheduledRequest(each.req_index, each.start, each.end, each.num_draft_tokens > 0, range(0))
            for each in requests
        ]
        layout, offsets = BatchLayout.of(scheduled), np.array([each.offset for each in requests])
        layout, num_tokens = layout._replace(seq_lens=layout.seq_lens - offsets), layout.num_tokens
        is_decode = int(layout.query_lens.max()) <= self._planner.config.max_draft_tokens + 1
        shape, run_forward = self.graphs.choose_forward(layout, is_decode)
        self._inputs.stage(layout, shape)
        host, query_ends = self._staged.host, layout.query_ends.tolist()
        host["input_token_index"][:num_tokens] += offsets.repeat(layout.query_lens)
        shifts = np.array([each.hidden_row for each in requests]) - layout.query_ends + layout.query_lens
        host["hidden_rows"][:num_tokens] = np.arange(num_tokens) + shifts.repeat(layout.query_lens)
        rows, entries = self._sampler.stage(scheduled, query_ends), self._requests.stage_updates(updates)
        self._staged.upload()

        if entries:
            self._requests.apply_updates(*entries)
        self._inputs.gather_input_ids(num_tokens)
        if isinstance(self.model, MtpHead):
            hidden_rows = self._staged.device["hidden_rows"][:num_tokens]
            torch.index_select(hidden_states, 0, hidden_rows, out=self.model.input_states[:num_tokens])
        run_forward()
        if rows:
            self.graphs.compute_logits(len(rows.req_indices))
        return [end - 1 for end in query_ends], rows and self._sampler.sample(rows, {}, self.graphs.draw_tokens)
