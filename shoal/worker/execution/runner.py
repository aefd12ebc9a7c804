"""The model runner: carries out the scheduler's steps on one device, without waiting for the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from shoal.cache.copies import BlockCopy, TokenMove
from shoal.cache.pool import DEVICE
from shoal.cache.specs import Recurrent
from shoal.kernels.device import PASSED_EVENT
from shoal.kernels.ops import Ops, PagedKvCache
from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.execution.block_storage import BlockStorage
from shoal.worker.execution.forward_batch import BatchLayout, InputBuffers, encoder_batches
from shoal.worker.execution.forward_pass import ForwardPass
from shoal.worker.execution.graphs import GraphDispatcher, can_capture
from shoal.worker.execution.outputs import HiddenStateSums, PendingOutputs, PromptLogprobs, SampledTokens
from shoal.worker.execution.request_table import RequestTable
from shoal.worker.execution.sampler import Sampler
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.interface import Model
from shoal.worker.step import BlockBytes, EncoderInput, ScheduledRequest, Step


class _Logits(NamedTuple):
    """The logits from which a step samples: a row after each request's last token, and one for each draft token."""

    values: torch.Tensor  # [rows, vocab_size]
    req_indices: Sequence[int]
    positions: Sequence[int]  # of the tokens to sample
    token_index: torch.Tensor  # their places in the request table's flat token ids


# What a step has computed before it samples.
_ForwardOutputs = tuple[_Logits | None, Sequence[PromptLogprobs], HiddenStateSums | None]


class ModelRunner:
    """The `Runner` of one process: `launch` queues a step's work on the device, and returns its pending outputs.

    It starts with a KV cache of one block in each cache group, which is enough for the profile run that sizes the real
    one.
    """

    def __init__(
        self, model: Model, ops: Ops, planner: MemoryPlanner, tokens_per_block: int, groups: ProcessGroups
    ) -> None:
        self.model = model
        self.requests = RequestTable(planner, tokens_per_block, ops.runtime)
        self._ops = ops
        self._runtime = ops.runtime
        self._tokens_per_block = tokens_per_block
        self._layout = planner.layout
        self._max_num_tokens = planner.limits.max_forward_tokens
        self._can_capture = can_capture(ops.runtime, groups.parallel)
        self._has_recurrent_state = any(spec == Recurrent() for spec, _ in self._layout.groups)
        self._inputs = InputBuffers(self.requests, planner.limits, ops.runtime)
        self._logits = ops.empty((planner.limits.max_num_logits, planner.spec.vocab_size), torch.float32)
        self._sampler = Sampler(ops, groups.tp, self.requests.token_ids, planner.spec.vocab_size)
        self._deferred: _ForwardOutputs | None = None  # of a step that awaits `sample`
        minimal = [BlockStorage(ops, block_bytes, 1, 0) for _, block_bytes in self._layout.groups]
        self.initialize_kv_cache(minimal, use_graphs=False)

    def initialize_kv_cache(self, storages: Sequence[BlockStorage], *, use_graphs: bool) -> None:
        """Run later steps on these storages, one for each cache group. Graphs hold addresses, so they start afresh."""
        self.storages = storages
        pools, requests = [storage.device_blocks for storage in storages], self.requests
        caches = self._layout.views(pools, requests.block_tables, requests.encoder_lens, self.model.kv_scales)
        self._forward = ForwardPass(self.model, self._ops, caches)
        max_decode_rows = min(len(self._logits), self._max_num_tokens)
        capture_sizes = self._ops.capture_sizes(max_decode_rows) if use_graphs and self._can_capture else ()
        self.graphs = GraphDispatcher(self._ops, self._forward, self._inputs, capture_sizes)

    def finished_transfers(self) -> list[tuple[int, bool]]:
        return [finished for storage in self.storages for finished in storage.finished_transfers()]

    def finished_reads(self) -> list[tuple[int, BlockBytes]]:
        return [finished for storage in self.storages for finished in storage.finished_reads()]

    @torch.no_grad()
    def launch(self, step: Step) -> PendingOutputs:
        assert self._deferred is None, "the last step has not sampled, and this one would overwrite its logits"
        self._update_state(step)
        if step.encoder_inputs:
            self._run_encoder(step.encoder_inputs)
        outputs: _ForwardOutputs = None, (), None
        if step.scheduled:
            query_ends = self._run_forward(step.scheduled)
            prompt_logprobs = self._compute_prompt_logprobs(step.scheduled, query_ends)
            unsampled = self._sum_unsampled(step.scheduled, query_ends)
            outputs = self._compute_logits(step.scheduled, query_ends), prompt_logprobs, unsampled
        elif step.is_dummy_batch:
            self.graphs.run_dummy_batch()
        if step.defers_sampling:
            self._deferred = outputs
            return PendingOutputs(None, (), None, PASSED_EVENT)
        return self._finish(outputs, step.grammar_bitmasks)

    @torch.no_grad()
    def sample(self, grammar_bitmasks: dict[int, bytes]) -> PendingOutputs:
        assert self._deferred is not None, "no step has deferred its sampling"
        outputs, self._deferred = self._deferred, None
        return self._finish(outputs, grammar_bitmasks)

    def _finish(self, outputs: _ForwardOutputs, bitmasks: dict[int, bytes]) -> PendingOutputs:
        """Sample, and mark the end of the step's work on the device."""
        logits, prompt_logprobs, unsampled = outputs
        sampled = None if logits is None else self._sample(logits, bitmasks)
        return PendingOutputs(sampled, prompt_logprobs, unsampled, self._runtime.record_event())

    def _update_state(self, step: Step) -> None:
        """Apply a step's changes to the request table and to the KV cache, in the order of the step's fields."""
        for write in step.writes:
            self.storages[write.group].write(write)
        for group, storage in enumerate(self.storages):
            if storage.pending_writes:
                storage.await_writes(self._blocks_taken_up(step, group))
        for new in step.new_requests:
            self.requests.add_request(new)
            self._sampler.add_request(new.req_index, new.request)
        if step.block_table_updates:
            self.requests.update_block_tables(step.block_table_updates)
        for copy in step.copies:
            if isinstance(copy, BlockCopy):
                self.storages[copy.group].copy(copy)
            else:
                self._move_tokens(copy)
        for transfer in step.transfers:
            self.storages[transfer.group].start_transfer(transfer)
        for read in step.reads:
            self.storages[read.group].read(read)

    def _blocks_taken_up(self, step: Step, group: int) -> set[int]:
        """The device blocks of a cache group that a step uses, apart from those that are already in a block table."""
        block_ids = {block_id for each, _, _, block_id in step.block_table_updates if each == group}
        for copy in step.copies:
            if copy.group == group and isinstance(copy, BlockCopy):
                block_ids |= {copy.source, copy.destination}
            elif copy.group == group and isinstance(copy, TokenMove):
                block_ids |= {address // self._tokens_per_block for address in copy.sources + copy.destinations}
        block_ids |= {i for transfer in step.transfers if transfer.group == group for i in transfer.device_block_ids}
        block_ids |= {i for read in step.reads if read.group == group for tier, i in read.locations if tier == DEVICE}
        return block_ids

    def _move_tokens(self, move: TokenMove) -> None:
        """Copy cached tokens to other positions in each layer of a cache group, and rotate their keys to match."""
        sources, destinations = self._runtime.upload([move.sources, move.destinations], np.int32)
        rotations = self.model.rope_shifts(move.distance)
        for group, cache, cos_sin in zip(self._layout.group_of, self._forward.caches, rotations, strict=True):
            if group == move.group and isinstance(cache, PagedKvCache):
                self._ops.shift(cache, sources, destinations, cos_sin)

    def _run_encoder(self, inputs: list[EncoderInput]) -> None:
        for each in inputs:
            self.requests.encoder_lens[each.req_index].fill_(len(each.tokens))
        uncached = [each for each in inputs if not each.is_cached]
        for input_ids, batch in encoder_batches(uncached, self._max_num_tokens, self._runtime):
            self._forward.encode(input_ids, batch)

    def _run_forward(self, scheduled: list[ScheduledRequest]) -> list[int]:
        """Compute the scheduled tokens' hidden states. Returns the row after each request's last."""
        num_draft_tokens = self.requests.write_draft_tokens(scheduled)
        layout = BatchLayout.of(scheduled)
        # Without a recurrent state, a request's rows depend on each other only through the KV cache, which is written
        # before it is read. So each draft token can run as a sequence of its own, in a decode graph.
        is_decode = layout.num_tokens == len(scheduled) + (0 if self._has_recurrent_state else num_draft_tokens)
        self.graphs.run(layout, is_decode)
        query_ends: list[int] = layout.query_ends.tolist()
        return query_ends

    def _compute_prompt_logprobs(
        self, scheduled: list[ScheduledRequest], query_ends: list[int]
    ) -> list[PromptLogprobs]:
        """Compute the requested prompt logprobs a few rows at a time: a long prompt's logits would not fit at once."""
        outputs = []
        for each, query_end in zip(scheduled, query_ends, strict=True):
            if not each.scored:
                continue
            num_top = self.requests.params[each.req_index].prompt_logprobs or 0
            for position in each.scored[:: len(self._logits)]:
                logits, row = self._logits[: each.scored.stop - position], query_end - each.end + position
                self.model.compute_logits(self.model.hidden_states[row : row + len(logits)], logits)
                next_tokens = self.requests.token_ids[each.req_index, position + 1 : position + 1 + len(logits)]
                outputs.append(PromptLogprobs(each.req_index, num_top, self._sampler.logprobs(logits, next_tokens)))
        return outputs

    def _sum_unsampled(self, scheduled: list[ScheduledRequest], query_ends: list[int]) -> HiddenStateSums | None:
        """Sum the last hidden state of each request that does not sample. A NaN in any of its blocks reaches it."""
        last_rows = {
            each.req_index: end - 1 for each, end in zip(scheduled, query_ends, strict=True) if not each.samples
        }
        if not last_rows:
            return None
        states = self.model.hidden_states.index_select(0, self._runtime.upload(list(last_rows.values()), np.int64))
        return HiddenStateSums(list(last_rows), self._runtime.download(states.sum(1, dtype=torch.float32)))

    def _compute_logits(self, scheduled: list[ScheduledRequest], query_ends: list[int]) -> _Logits | None:
        targets = [
            (end - 1 + offset, each.req_index, each.end + offset)
            for each, end in zip(scheduled, query_ends, strict=True)
            if each.samples
            for offset in range(-len(each.draft), 1)
        ]
        if not targets:
            return None
        requests, (rows, req_indices, positions) = self.requests, zip(*targets, strict=True)
        flat_positions = [req_index * requests.max_model_len + position for _, req_index, position in targets]
        row_index, token_index = self._runtime.upload([rows, flat_positions], np.int64)
        logits = self._logits[: len(rows)]
        self.model.compute_logits(self.model.hidden_states.index_select(0, row_index), logits)
        return _Logits(logits, req_indices, positions, token_index)

    def _sample(self, rows: _Logits, bitmasks: dict[int, bytes]) -> SampledTokens:
        """Sample a token from each row, into the request table."""
        requests, (logits, req_indices, positions, token_index) = self.requests, rows
        logit_sums = self._runtime.download(logits.sum(1))
        num_top = {row: n for row, req in enumerate(req_indices) if (n := requests.params[req].logprobs) is not None}
        if num_top:  # logprobs are of the raw logits, which sampling changes in place
            logprob_index = self._runtime.upload(list(num_top), np.int64)
            raw_logits = logits[logprob_index]
        token_ids = self._sampler.sample(logits, req_indices, positions, bitmasks)
        requests.flat_token_ids.index_copy_(0, token_index, token_ids)
        logprobs = self._sampler.logprobs(raw_logits, token_ids[logprob_index]) if num_top else None
        logprob_rows = [(req_indices[row], n) for row, n in num_top.items()]
        return SampledTokens(req_indices, self._runtime.download(token_ids), logit_sums, logprobs, logprob_rows)
