"""The model runner: carries out the scheduler's steps on one device, without waiting for the device."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch

from shoal.cache.copies import BlockCopy, TokenMove
from shoal.cache.pool import DEVICE
from shoal.cache.specs import Recurrent
from shoal.kernels.device import PASSED_EVENT, GpuRuntime
from shoal.kernels.ops import Ops, PagedKvCache
from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.execution.block_storage import BlockStorage
from shoal.worker.execution.forward_batch import BatchLayout, InputBuffers, encoder_batches
from shoal.worker.execution.forward_pass import ForwardPass
from shoal.worker.execution.graphs import GraphDispatcher, can_capture
from shoal.worker.execution.outputs import HiddenStateSums, PendingOutputs, PromptLogprobs, SampledTokens
from shoal.worker.execution.pooling import PooledSums, sum_hidden_states
from shoal.worker.execution.request_table import RequestTable
from shoal.worker.execution.resident_memory import ResidentMemory
from shoal.worker.execution.sampler import SampledRows, Sampler
from shoal.worker.execution.staging import StagedInputs
from shoal.worker.lora.store import LoraStore
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.interface import Model
from shoal.worker.models.mtp import MtpHead
from shoal.worker.speculation.runner import DraftRunner
from shoal.worker.step import EncoderInput, ReadReceiver, ScheduledRequest, Step

T = TypeVar("T")

_MIN_SKIPPED_ROWS = 32  # for fewer, launching the last layer eagerly costs about as much as it saves


class _ForwardOutputs(NamedTuple):
    """What a step has computed before it samples."""

    rows: SampledRows | None = None
    prompt_logprobs: Sequence[PromptLogprobs] = ()
    unsampled: HiddenStateSums | None = None
    pooled: PooledSums | None = None
    drafts: Sequence[SampledTokens] = ()


class ModelRunner:
    """The `Runner` of one process: `launch` queues a step's work on the device, and returns its pending outputs.

    It starts with a KV cache of one block in each cache group, which is enough for the profile run that sizes the real
    one.
    """

    on_read: ReadReceiver

    def __init__(
        self,
        model: Model,
        ops: Ops,
        planner: MemoryPlanner,
        tokens_per_block: int,
        groups: ProcessGroups,
        draft_model: Model | None = None,
    ) -> None:
        self.model = model
        self._staged = StagedInputs(ops, planner.limits)
        self.requests = RequestTable(planner, tokens_per_block, self._staged, ops.runtime)
        self.sampler = Sampler(model, ops, groups.tp, self.requests, self._staged, planner)
        self.loras = LoraStore(model.weights, ops, planner.limits) if planner.limits.max_loras else None
        self.drafter: DraftRunner | None = None
        if draft_model and planner.draft:
            self.drafter = DraftRunner(draft_model, ops, planner.draft, self.requests, groups)
        self._ops = ops
        self._runtime = ops.runtime
        self._tokens_per_block = tokens_per_block
        self._layout = planner.layout
        self._limits = planner.limits
        self._ep_group = groups.ep
        self._can_capture = model.is_capturable and can_capture(ops.runtime, groups.parallel)
        self._has_recurrent_state = any(spec == Recurrent() for spec, _ in self._layout.groups)
        # An MTP head reads every row's hidden state. On a GPU, graphs and expert parallelism fix a step's rows.
        needs_all_rows = isinstance(draft_model, MtpHead) or isinstance(ops.runtime, GpuRuntime)
        self._skips_last_layer = model.can_skip_last_layer and not needs_all_rows
        self._inputs = InputBuffers(self.requests, self._staged, planner.limits, ops.device)
        self._deferred: _ForwardOutputs | None = None  # of a step that awaits `sample`
        minimal = [BlockStorage(ops, block_bytes, 1, 0) for _, block_bytes in self._layout.groups]
        self.initialize_kv_cache(minimal, use_graphs=False)

    def initialize_kv_cache(self, storages: Sequence[BlockStorage], *, use_graphs: bool) -> None:
        """Run later steps on these storages, one for each cache group. Graphs hold addresses, so they start afresh."""
        self.storages, self._use_graphs = storages, use_graphs
        pools, requests = [storage.device_blocks for storage in storages], self.requests
        caches = self._layout.views(pools, requests.block_tables, requests.encoder_lens, self.model.kv_scales)
        self._forward = ForwardPass(self.model, self._ops, caches, self.loras)
        if self.drafter:
            self.drafter.bind(use_graphs=use_graphs)
        use_graphs &= self._can_capture
        self.graphs = GraphDispatcher(
            self._ops, self._forward, self._inputs, self.sampler, self._limits, self._ep_group, use_graphs=use_graphs
        )

    def release_graphs(self) -> None:
        """Free all graphs, and run later steps eagerly. None may be replayed once another has been freed."""
        self.graphs.release()
        if self.drafter:
            self.drafter.graphs.release()

    @cached_property
    def memory(self) -> ResidentMemory:
        """The weights and the KV pool. Do not read it before the KV cache has its final size."""
        pools = [tensor for storage in self.storages for tensor in storage.releasable_tensors()]
        return ResidentMemory(self.model.weight_tensors(), pools, self._runtime)

    def remove_lora(self, key: bytes) -> None:
        assert self.loras
        self.loras.remove(key)

    def commit_weights(self) -> None:
        self.memory.commit()

    def sleep(self, level: int) -> None:
        """Free the graphs, and release the memory that the level covers. No step may run until `capture_graphs`."""
        for storage in self.storages:
            storage.await_writes({block_id for write in storage.pending_writes for block_id in write.block_ids})
        self.release_graphs()
        if self.drafter:
            self.drafter.memory.sleep(1)  # no update would bring its weights back
        self.memory.sleep(level)
        self._runtime.host_buffers.release()

    def wake_up(self, tags: Sequence[str]) -> None:
        self.memory.wake_up(tags)
        if self.drafter:
            self.drafter.memory.wake_up(tags)

    def capture_graphs(self) -> None:
        """Capture the graphs again after a sleep, since the weights and the KV pool may have new addresses."""
        self.initialize_kv_cache(self.storages, use_graphs=self._use_graphs)

    def finished_transfers(self) -> list[tuple[int, bool]]:
        for storage in self.storages:
            storage.check_reads()
        return [finished for storage in self.storages for finished in storage.finished_transfers()]

    @torch.no_grad()
    def run_on_shards(self, call: Callable[["ModelRunner"], T]) -> list[T]:
        return [call(self)]

    @torch.no_grad()
    def launch(self, step: Step) -> PendingOutputs:
        assert self._deferred is None, "the last step has not sampled, and this one would overwrite its logits"
        self._update_state(step)
        outputs = _ForwardOutputs()
        if self.drafter and step.draft_step:
            drafts = self.drafter.launch(step.draft_step, self.model.hidden_states)
            outputs = self._run_model(step)._replace(drafts=drafts)
        elif step.scheduled or step.is_dummy_batch:
            outputs = self._run_model(step)
        else:
            self._upload_and_encode(step)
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
        rows, prompt_logprobs, unsampled, pooled, drafts = outputs
        sampled = None if rows is None else self.sampler.sample(rows, bitmasks, self.graphs.draw_tokens)
        return PendingOutputs(sampled, prompt_logprobs, unsampled, self._runtime.record_event(), pooled, drafts)

    def _update_state(self, step: Step) -> None:
        """Add a step's new requests, and apply its changes to the KV cache in the order of its fields."""
        for write in step.writes:
            self.storages[write.group].write(write)
        for group, storage in enumerate(self.storages):
            if storage.pending_writes:
                storage.await_writes(self._blocks_taken_up(step, group))
        for new in step.new_requests:
            self.requests.add_request(new)
            self.sampler.add_request(new.req_index, new.request)
            if self.loras:
                self.loras.add_request(new)
            if self.drafter:
                self.drafter.add_request(new)
        for copy in step.copies:
            if isinstance(copy, BlockCopy):
                self.storages[copy.group].copy(copy)
            else:
                self._move_tokens(copy)
        for transfer in step.transfers:
            self.storages[transfer.group].start_transfer(transfer)
        for read in step.reads:
            self.storages[read.group].read(read, self.on_read)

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

    def _run_model(self, step: Step) -> _ForwardOutputs:
        """Stage the step's inputs, upload them together, and run the model as far as the logits."""
        scheduled, layout = step.scheduled, BatchLayout.of(step.scheduled)
        query_ends: list[int] = layout.query_ends.tolist()
        is_decode = self._is_decode(scheduled, layout.num_tokens)
        output_rows = None if is_decode else self._output_rows(step, query_ends)
        shape, run_forward = self.graphs.choose_forward(layout, is_decode, output_rows)
        self._inputs.stage(layout, shape)
        rows = self.sampler.stage(scheduled, query_ends)
        unsampled = self._stage_unsampled(scheduled, query_ends)
        self._upload_and_encode(step)

        self._inputs.gather_input_ids(layout.num_tokens)
        run_forward()
        prompt_logprobs = self._compute_prompt_logprobs(scheduled, query_ends)  # which borrows the logits' memory
        if rows:
            self.graphs.compute_logits(len(rows.req_indices))
        pooled = sum_hidden_states(step, query_ends, self.model.hidden_states, self._runtime) if step.pooled else None
        return _ForwardOutputs(rows, prompt_logprobs, self._sum_unsampled(unsampled) if unsampled else None, pooled)

    def _is_decode(self, scheduled: list[ScheduledRequest], num_tokens: int) -> bool:
        """Whether each row can run as a sequence of its own, in a decode graph.

        A draft token can, unless there is a recurrent state: a request's rows then depend on each other only through
        the KV cache, which is written before it is read.
        """
        if num_tokens == len(scheduled):
            return True
        return not self._has_recurrent_state and num_tokens == sum(1 + len(each.draft) for each in scheduled)

    def _output_rows(self, step: Step, query_ends: list[int]) -> list[int] | None:
        """The rows whose hidden states are read, if the others are to skip the last layer.

        They are each request's last token and its draft, whether or not it samples: see `_sum_unsampled`.
        """
        if not self._skips_last_layer or step.pooled or any(each.scored for each in step.scheduled):
            return None
        ends = zip(step.scheduled, query_ends, strict=True)
        rows = [row for each, end in ends for row in range(end - 1 - len(each.draft), end)]
        return rows if query_ends[-1] - len(rows) >= _MIN_SKIPPED_ROWS else None

    def _upload_and_encode(self, step: Step) -> None:
        """Upload what is staged, with the request table's updates. The encoder needs those, and runs next."""
        updates = self.requests.stage_updates(step)
        self._staged.upload()
        if updates:
            self.requests.apply_updates(*updates)
        if step.encoder_inputs:
            self._run_encoder(step.encoder_inputs)

    def _run_encoder(self, inputs: list[EncoderInput]) -> None:
        for each in inputs:
            self.requests.encoder_lens[each.req_index].fill_(len(each.tokens))
        uncached = [each for each in inputs if not each.is_cached]
        for input_ids, batch in encoder_batches(uncached, self._limits.max_forward_tokens, self._runtime):
            self._forward.encode(input_ids, batch)

    def _compute_prompt_logprobs(
        self, scheduled: list[ScheduledRequest], query_ends: list[int]
    ) -> list[PromptLogprobs]:
        """Compute the requested prompt logprobs a few rows at a time: a long prompt's logits would not fit at once."""
        outputs, buffer = [], self.sampler.logits
        for each, query_end in zip(scheduled, query_ends, strict=True):
            if not each.scored:
                continue
            num_top = self.requests.params[each.req_index].prompt_logprobs or 0
            for position in each.scored[:: len(buffer)]:
                logits, row = buffer[: each.scored.stop - position], query_end - each.end + position
                self.model.compute_logits(self.model.hidden_states[row : row + len(logits)], logits)
                next_tokens = self.requests.token_ids[each.req_index, position + 1 : position + 1 + len(logits)]
                outputs.append(PromptLogprobs(each.req_index, num_top, self.sampler.logprobs(logits, next_tokens)))
        return outputs

    def _stage_unsampled(self, scheduled: list[ScheduledRequest], query_ends: list[int]) -> list[int]:
        """Stage the last row of each request that does not sample, and return those requests."""
        last_rows = {
            each.req_index: end - 1 for each, end in zip(scheduled, query_ends, strict=True) if not each.samples
        }
        self._staged.host["unsampled_rows"][: len(last_rows)] = list(last_rows.values())
        return list(last_rows)

    def _sum_unsampled(self, req_indices: list[int]) -> HiddenStateSums:
        """Sum those requests' last hidden states. A NaN in any of a request's blocks reaches its sum."""
        states = self.model.hidden_states.index_select(0, self._staged.device["unsampled_rows"][: len(req_indices)])
        return HiddenStateSums(req_indices, self._runtime.download(states.sum(1, dtype=torch.float32)))
