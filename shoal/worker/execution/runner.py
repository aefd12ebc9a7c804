"""Carries out steps on the device, and never waits for it.

The device keeps each seat's tokens and block table. A step's sampled tokens are written there, so the next
step can be launched before the host has seen them.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from shoal.cache.lease import BlockCopy, TokenMove
from shoal.cache.specs import Recurrent
from shoal.kernels.ops import ForwardBatch, Ops, PagedKvCache
from shoal.request import SamplingParams
from shoal.worker.execution.block_storage import BlockStorage
from shoal.worker.execution.sampler import Sampler, Scores
from shoal.worker.execution.staging import download, upload
from shoal.worker.memory.sizing import Sizing
from shoal.worker.models.interface import Model
from shoal.worker.step import BlockBytes, EncoderInput, ScheduledRequest, Step, StepResult

_KEPT_PREFILLS = 4  # captured steps of other shapes than decoding's: a long prompt repeats one


@dataclass
class _Pending:
    seats: list[int] = field(default_factory=list)  # of the rows that sampled
    tokens: Tensor | None = None
    scores: Scores | None = None
    scored: list[tuple[int, int]] = field(default_factory=list)  # (seat, alternatives) for its rows
    prompt_scores: list[tuple[int, int, Scores]] = field(default_factory=list)  # (seat, alternatives, scores)
    sums: list[tuple[list[int], Tensor]] = field(default_factory=list)  # by seat, of rows that must be finite
    done: torch.cuda.Event | None = None

    def result(self) -> StepResult:
        if self.done is not None:
            self.done.synchronize()
        result = StepResult()
        if self.tokens is not None:
            for req_index, token in zip(self.seats, self.tokens.tolist(), strict=True):
                result.tokens.setdefault(req_index, []).append(token)
        if self.scores is not None:
            for row, (req_index, top) in enumerate(self.scored):
                result.logprobs.setdefault(req_index, []).append(self.scores.row(row, top))
        for req_index, top, scores in self.prompt_scores:
            rows = [scores.row(row, top) for row in range(len(scores.tokens))]
            result.prompt_logprobs.setdefault(req_index, []).extend(rows)
            if not all(math.isfinite(row.logprob) for row in rows):
                result.not_finite.add(req_index)
        for seats, sums in self.sums:
            result.not_finite.update(
                req_index for req_index, x in zip(seats, sums.tolist(), strict=True) if not math.isfinite(x)
            )
        return result


class ModelRunner:
    def __init__(self, model: Model, ops: Ops, sizing: Sizing, tokens_per_block: int) -> None:
        self._model = model
        self._ops = ops
        self._device = ops.device
        self._layout = sizing.layout
        spec, max_rows, seats, max_len = sizing.spec, sizing.rows, sizing.max_num_seqs, sizing.max_len
        zeros = partial(torch.zeros, dtype=torch.int32, device=ops.device)
        self._history = zeros(seats, max_len)
        # The groups' block tables lie end to end, so that one copy updates them all.
        widths = [1 if kind == Recurrent() else -(-max_len // tokens_per_block) for kind, _ in self._layout.groups]
        self._entries = zeros(seats * sum(widths))
        self._tables = [part.view(seats, -1) for part in self._entries.split([seats * width for width in widths])]
        self._extents = list(zip(accumulate((seats * width for width in widths), initial=0), widths, strict=False))
        self._input_lengths = zeros(seats)
        # Without a state, a chunk's rows need only each other's blocks, so each can pass for a sequence that decodes.
        self._has_state = any(kind == Recurrent() for kind, _ in self._layout.groups)
        # A step's inputs sit at fixed addresses, so that it can be replayed.
        self._tokens, self._positions, self._seats = zeros(max_rows), zeros(max_rows), zeros(max_rows)
        self._query_start_loc = zeros(seats + 1)
        self._decode_starts = torch.arange(sizing.sampled_rows + 1, dtype=torch.int32, device=ops.device)
        self._logits = ops.empty((sizing.sampled_rows, spec.vocabulary), torch.float32)
        self._sampler = Sampler(ops, self._history, spec.vocabulary)
        self._params: dict[int, SamplingParams] = {}
        self.attach([BlockStorage(ops, block_bytes, 1, 0) for _, block_bytes in self._layout.groups], replay=False)

    def attach(self, stores: Sequence[BlockStorage], *, replay: bool) -> None:
        """Run on these pools from now on. Until the memory is planned, one block stands in for each."""
        self._stores = stores
        pools = [store.device for store in stores]
        self._cache = self._layout.views(pools, self._tables, self._input_lengths, self._model.kv_scales)
        most = min(len(self._logits), len(self._tokens))
        self._capture_sizes = self._ops.capture_sizes(most) if replay else ()
        self._replays: dict[int, Callable[[], None]] = {}
        self._prefill_replay = lru_cache(_KEPT_PREFILLS)(self._capture_prefill)
        if self._device.type == "cuda":  # capturing there is too slow to leave until it is needed
            self._seats.fill_(-1)
            self._positions.zero_()
            for rows in reversed(self._capture_sizes):
                self._replay(rows)

    def _replay(self, rows: int) -> Callable[[], None]:
        if rows not in self._replays:
            self._replays[rows] = self._ops.capture(self._forward(rows, self._decode_starts[: rows + 1], 1))
        return self._replays[rows]

    def _capture_prefill(self, rows: int, chunks: int, longest: int) -> Callable[[], None]:
        return self._ops.capture(self._forward(rows, self._query_start_loc[: chunks + 1], longest))

    def _forward(self, rows: int, query_start_loc: Tensor, longest: int) -> Callable[[], None]:
        batch = ForwardBatch(self._positions[:rows], self._seats[:rows], query_start_loc, longest)
        return partial(self._model.forward, self._tokens[:rows], batch, self._cache)

    def finished_transfers(self) -> list[tuple[int, bool]]:
        return [ended for store in self._stores for ended in store.finished()]

    def finished_reads(self) -> list[tuple[int, BlockBytes]]:
        return [ended for store in self._stores for ended in store.finished_reads()]

    @torch.no_grad()
    def launch(self, step: Step) -> _Pending:
        for write in step.writes:
            self._stores[write.group].write(write)
        for req_index, request, tokens in step.new_requests:
            self._history[req_index, : len(tokens)] = upload(tokens, np.int32, self._device)
            self._sampler.add_request(req_index, request)
            self._params[req_index] = request.params
        if step.block_table_updates:
            # A place may have changed twice, and only the last slot counts.
            extents = self._extents
            slots = {
                extents[g][0] + req_index * extents[g][1] + place: slot
                for g, req_index, place, slot in step.block_table_updates
            }
            places = upload(list(slots), np.int64, self._device)
            self._entries.index_copy_(0, places, upload(list(slots.values()), np.int32, self._device))
        for copy in step.copies:
            if isinstance(copy, BlockCopy):
                self._stores[copy.group].copy(copy)
            else:
                self._move(copy)
        for transfer in step.transfers:
            self._stores[transfer.group].start(transfer)
        for read in step.reads:
            self._stores[read.group].read(read)
        if step.encoder_inputs:
            self._encode(step.encoder_inputs)
        pending = _Pending()
        if step.scheduled:
            drafted = self._place_drafts(step.scheduled)
            ends = self._compute(step.scheduled, drafted)
            self._score_prompts(step.scheduled, ends, pending)
            self._watch_unsampled(step.scheduled, ends, pending)
            self._sample(step, ends, pending)
        elif step.is_dummy_batch:  # with one row of padding
            self._seats[:1], self._positions[:1] = -1, 0
            self._forward(1, self._decode_starts[:2], 1)()
        if self._device.type == "cuda":
            pending.done = torch.cuda.Event()
            pending.done.record()
        return pending

    def _move(self, move: TokenMove) -> None:
        sources, destinations = upload([move.sources, move.destinations], np.int32, self._device)
        for cache_spec, (group, blocks) in enumerate(zip(self._layout.group_of, self._cache, strict=True)):
            if group == move.group and isinstance(blocks, PagedKvCache):
                self._ops.shift(blocks, sources, destinations, self._model.rope_shift(cache_spec, move.distance))

    def _encode(self, inputs: list[EncoderInput]) -> None:
        """Each input whole, and as many together as there are rows for."""
        batches: list[list[EncoderInput]] = []
        rows = 0
        for each in inputs:
            self._input_lengths[each.req_index].fill_(len(each.tokens))
            if not each.is_cached:
                rows += len(each.tokens)
                if not batches or rows > len(self._tokens):
                    batches.append([])
                    rows = len(each.tokens)
                batches[-1].append(each)
        for together in batches:
            counts = [len(each.tokens) for each in together]
            parts = [(each.tokens, range(n), [each.req_index] * n) for each, n in zip(together, counts, strict=True)]
            tokens, positions, seats = upload(np.hstack(parts), np.int32, self._device)
            starts = upload(list(accumulate(counts, initial=0)), np.int32, self._device)
            self._model.encode(tokens, ForwardBatch(positions, seats, starts, max(counts)), self._cache)

    def _place_drafts(self, chunks: list[ScheduledRequest]) -> int:
        """Where the samples will then be written. Returns how many tokens they have."""
        width = self._history.shape[1]
        drafts = {
            c.req_index * width + c.end + at: c.draft[at] for c in chunks if c.draft for at in range(-len(c.draft), 0)
        }
        if drafts:
            places, tokens = upload(list(drafts), np.int64, self._device), list(drafts.values())
            self._history.view(-1).index_copy_(0, places, upload(tokens, np.int32, self._device))
        return len(drafts)

    def _compute(self, chunks: list[ScheduledRequest], drafted: int) -> list[int]:
        """Run the model. Returns the row at which each chunk ends."""
        seats, starts, ends = np.array([chunk[:3] for chunk in chunks]).T
        counts = ends - starts
        row_ends = counts.cumsum()
        rows = int(row_ends[-1])
        decodes = rows == len(chunks) + (0 if self._has_state else drafted)
        replayed = next((size for size in self._capture_sizes if size >= rows), 0) if decodes else 0
        inputs = np.zeros((3, replayed or rows), np.int64)  # position, seat, and index into the history
        inputs[0, :rows] = np.arange(rows) + (ends - row_ends).repeat(counts)
        inputs[1, :rows] = seats.repeat(counts)
        inputs[2] = inputs[1] * self._history.shape[1] + inputs[0]
        inputs[1, rows:] = -1
        positions, row_seats, index = upload(inputs, np.int64, self._device)
        self._positions[: len(index)] = positions
        self._seats[: len(index)] = row_seats
        torch.index_select(self._history.view(-1), 0, index, out=self._tokens[: len(index)])
        if replayed:
            self._replay(replayed)()
        else:
            query_start_loc = self._query_start_loc[: len(chunks) + 1]
            query_start_loc[1:] = upload(row_ends, np.int32, self._device)
            if self._capture_sizes and self._ops.captures_cheaply:
                self._prefill_replay(rows, len(chunks), int(counts.max()))()
            else:
                self._forward(rows, query_start_loc, int(counts.max()))()
        return list(row_ends.tolist())

    def _score_prompts(self, chunks: list[ScheduledRequest], row_ends: list[int], pending: _Pending) -> None:
        """A few rows at a time: a long prompt's logits would not fit at once."""
        for chunk, row_end in zip(chunks, row_ends, strict=True):
            for first in chunk.scored[:: len(self._logits)]:
                count, row = min(len(self._logits), chunk.scored.stop - first), row_end - chunk.end + first
                self._model.logits(self._model.hidden_states[row : row + count], self._logits[:count])
                following = self._history[chunk.req_index, first + 1 : first + 1 + count]
                scores = self._sampler.score(self._logits[:count], following)
                pending.prompt_scores.append(
                    (chunk.req_index, self._params[chunk.req_index].prompt_logprobs or 0, scores)
                )

    def _watch_unsampled(self, chunks: list[ScheduledRequest], row_ends: list[int], pending: _Pending) -> None:
        """A NaN in any block that a chunk wrote reaches its last row, through attention."""
        if last := {chunk.req_index: end - 1 for chunk, end in zip(chunks, row_ends, strict=True) if not chunk.samples}:
            rows = self._model.hidden_states.index_select(0, upload(list(last.values()), np.int64, self._device))
            pending.sums.append((list(last), download(rows.sum(1, dtype=torch.float32))))

    def _sample(self, step: Step, row_ends: list[int], pending: _Pending) -> None:
        sampling = [
            (end - 1 + at, chunk.req_index, chunk.end + at)
            for chunk, end in zip(step.scheduled, row_ends, strict=True)
            if chunk.samples
            for at in range(-len(chunk.draft), 1)
        ]
        if not sampling:
            return
        rows, seats, positions = zip(*sampling, strict=True)
        places = [req_index * self._history.shape[1] + position for _, req_index, position in sampling]
        row_index, history_index = upload([rows, places], np.int64, self._device)
        logits = self._logits[: len(rows)]
        self._model.logits(self._model.hidden_states.index_select(0, row_index), logits)
        pending.sums.append((list(seats), download(logits.sum(1))))

        wanted = {
            row: top for row, req_index in enumerate(seats) if (top := self._params[req_index].logprobs) is not None
        }
        if wanted:
            scored_rows = upload(list(wanted), np.int64, self._device)
            unadjusted = logits[scored_rows]
        tokens = self._sampler.choose(logits, seats, positions, step.grammar_bitmasks)
        self._history.view(-1).index_copy_(0, history_index, tokens)
        pending.seats, pending.tokens = list(seats), download(tokens)
        if wanted:
            pending.scores = self._sampler.score(unadjusted, tokens[scored_rows])
            pending.scored = [(seats[row], top) for row, top in wanted.items()]
