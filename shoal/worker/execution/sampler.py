"""The sampler: from hidden states to logits, tokens and logprobs.

A sampled token depends only on the request and its tokens so far. The noise is keyed by the seed and the position, and
penalties are recounted from the tokens, so there is no state to lose when a request is preempted or fails over.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shoal.kernels.ops import Ops, SamplingBatch
from shoal.request import MAX_LOGPROBS, Request, SamplingParams
from shoal.worker.distributed.groups import ProcessGroup
from shoal.worker.execution.outputs import LogprobTensors, SampledTokens
from shoal.worker.execution.request_table import RequestTable
from shoal.worker.execution.staging import StagedInputs
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.models.interface import Model
from shoal.worker.step import ScheduledRequest

_MIN_TEMPERATURE = 1e-5  # a lower one is greedy: dividing by it could overflow, and could not change the token

_Row = tuple[int, int, int]  # a row of the logits, its req_index, and the position that it samples


def _noise_keys(seeds: npt.NDArray[np.uint64], positions: npt.NDArray[np.uint64]) -> npt.NDArray[np.int64]:
    """SplitMix64's output at each position of the stream that starts at each seed."""
    x = seeds + positions * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31))).astype(np.int64)


def _has_penalty(params: SamplingParams) -> bool:
    return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)


class SampledRows(NamedTuple):
    """The rows of a step's logits: one after each sampling request's last token, and one for each draft token."""

    req_indices: Sequence[int]
    positions: Sequence[int]  # of the tokens to sample
    logprob_rows: Sequence[tuple[int, int]]  # see `SampledTokens`


class Sampler:
    """Applies logit bias, `min_tokens`, penalties and grammar masks, in that order, and then samples.

    `compute_logits` and `draw_tokens` read nothing but the staged inputs, and so can be captured. They take a number of
    rows, which may include padding.

    Processed logprobs (see `logprobs_mode`) are those of the distribution that the token was drawn from. The sampling
    kernel itself says which tokens passed the filters, so a sampled token never has a logprob of -inf.
    """

    def __init__(
        self,
        model: Model,
        ops: Ops,
        tp_group: ProcessGroup,
        requests: RequestTable,
        staged: StagedInputs,
        planner: MemoryPlanner,
    ) -> None:
        self.has_logits = model.has_logits
        self._model = model
        self._ops = ops
        self._runtime = ops.runtime
        self._tp_group = tp_group
        self._requests = requests
        self._staged = staged
        self._vocab_size = vocab_size = planner.spec.vocab_size
        self._has_raw_logprobs = planner.config.logprobs_mode == "raw_logprobs"
        # By row.
        max_rows, max_num_seqs = len(staged.host["sampled_rows"]), len(requests.token_ids)
        self.logits = ops.empty((max_rows, vocab_size), torch.float32)
        self._logit_sums = ops.empty((max_rows,), torch.float32)
        self.sampled_ids = ops.empty((max_rows,), torch.int32)
        self._cutoffs = ops.empty((max_rows,), torch.float32).zero_()  # see `Ops.sample`; only shard 0 writes them
        # By req_index.
        self._float_params = np.zeros((3, max_num_seqs), np.float32)  # temperature, top_p, min_p
        self._top_k = np.zeros(max_num_seqs, np.int32)
        self._seeds = np.zeros(max_num_seqs, np.uint64)
        self._processed: dict[int, Request] = {}  # the requests with a logit bias, min_tokens or a penalty
        self._biases: dict[int, tuple[npt.NDArray[np.int64], npt.NDArray[np.float32]]] = {}  # theirs: ids and values

    def add_request(self, req_index: int, request: Request) -> None:
        params = request.params
        temperature = params.temperature if params.temperature >= _MIN_TEMPERATURE else 0
        self._float_params[:, req_index] = temperature, params.top_p, params.min_p
        self._top_k[req_index] = params.top_k if 0 < params.top_k < self._vocab_size else self._vocab_size
        self._seeds[req_index] = request.seed
        self._processed.pop(req_index, None)
        if params.logit_bias or params.min_tokens or _has_penalty(params):
            self._processed[req_index], bias = request, params.logit_bias or {}
            self._biases[req_index] = np.fromiter(bias, np.int64), np.fromiter(bias.values(), np.float32)

    def stage(self, scheduled: Sequence[ScheduledRequest], query_ends: Sequence[int]) -> SampledRows | None:
        """Write a step's sampling inputs on the host. Returns None if it samples nothing."""
        targets = [
            (end - 1 + offset, each.req_index, each.end + offset)
            for each, end in zip(scheduled, query_ends, strict=True)
            if each.samples
            for offset in range(-len(each.draft), 1)
        ]
        if not targets:
            return None
        rows, req_indices, positions = zip(*targets, strict=True)
        host, params, real = self._staged.host, self._requests.params, slice(len(rows))
        index, position_array = np.array(req_indices), np.array(positions)
        self.stage_padding()
        host["sampled_rows"][real] = rows
        host["temperature"][real], host["top_p"][real], host["min_p"][real] = self._float_params[:, index]
        host["top_k"][real] = self._top_k[index]
        host["noise_key"][real] = _noise_keys(self._seeds[index], position_array.astype(np.uint64))
        host["output_token_index"][real] = index * self._requests.max_model_len + position_array
        num_top = {row: n for row, req in enumerate(req_indices) if (n := params[req].logprobs) is not None}
        host["logprob_rows"][: len(num_top)] = list(num_top)
        return SampledRows(req_indices, positions, [(req_indices[row], n) for row, n in num_top.items()])

    def stage_padding(self) -> None:
        """Make every row padding, whose token is greedy, which costs least, and goes to no request."""
        self._staged.host["temperature"].fill(0)
        self._staged.host["output_token_index"].fill(self._requests.padding_token_index)

    def compute_logits(self, num_rows: int) -> None:
        """Compute the staged rows' logits, and each row's sum, by which a NaN is noticed."""
        hidden_states = self._model.hidden_states.index_select(0, self._staged.device["sampled_rows"][:num_rows])
        self._model.compute_logits(hidden_states, logits := self.logits[:num_rows])
        torch.sum(logits, 1, out=self._logit_sums[:num_rows])

    def draw_tokens(self, num_rows: int) -> None:
        """Sample a token from each row of the logits, into the request table.

        Only shard 0 samples, and broadcasts its tokens: shards on different hardware might not sample alike.
        """
        device, token_ids = self._staged.device, self.sampled_ids[:num_rows]
        if self._tp_group.rank == 0:
            params = (device[name][:num_rows] for name in ("temperature", "top_k", "top_p", "min_p", "noise_key"))
            self._ops.sample(self.logits[:num_rows], SamplingBatch(*params), token_ids, self._cutoffs[:num_rows])
        self._tp_group.broadcast(token_ids)
        self._requests.flat_token_ids.index_copy_(0, device["output_token_index"][:num_rows], token_ids)

    def sample(self, rows: SampledRows, bitmasks: Mapping[int, bytes], draw: Callable[[int], None]) -> SampledTokens:
        """Process the logits in place, and sample by `draw`: `draw_tokens` or its graph. `bitmasks` is by req_index."""
        req_indices, positions, logprob_rows = rows
        logits, token_ids = self.logits[: len(req_indices)], self.sampled_ids[: len(req_indices)]
        if logprob_rows:
            logprob_index = self._staged.device["logprob_rows"][: len(logprob_rows)]
            raw_logits = logits.index_select(0, logprob_index) if self._has_raw_logprobs else None
        if self._processed:
            numbered = enumerate(zip(req_indices, positions, strict=True))
            self._process_logits(logits, [(row, req, at) for row, (req, at) in numbered if req in self._processed])
        if bitmasks:
            self._apply_bitmasks(logits, {row: bitmasks[req] for row, req in enumerate(req_indices) if req in bitmasks})
        draw(len(logits))
        logprobs = None
        if logprob_rows:
            scores = self._scaled_and_filtered(logprob_index) if raw_logits is None else raw_logits
            logprobs = self.logprobs(scores, token_ids[logprob_index], with_top=any(n for _, n in logprob_rows))
        token_ids, logit_sums = map(self._runtime.download, (token_ids, self._logit_sums[: len(logits)]))
        return SampledTokens(req_indices, token_ids, logit_sums, logprobs, logprob_rows)

    def _scaled_and_filtered(self, rows: Tensor) -> Tensor:
        """A copy of these rows of the logits, after temperature, top-k, top-p and min-p. A greedy row has none of them.

        Each value is computed on its own, so its bits do not depend on the other rows.
        """
        logits, temperature = self.logits.index_select(0, rows), self._staged.device["temperature"][rows, None]
        logits.masked_fill_(logits < self._cutoffs[rows, None], -np.inf)
        logits -= logits.amax(1, keepdim=True)  # first, or a low temperature would round the differences away
        return logits.div_(temperature.masked_fill(temperature == 0, 1))

    def _apply_bitmasks(self, logits: Tensor, bitmasks: dict[int, bytes]) -> None:
        """Forbid the tokens whose bit is 0 in their row's grammar bitmask. The bits are unpacked on the device."""
        packed = np.array([np.frombuffer(bitmask, np.uint8) for bitmask in bitmasks.values()])
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        allowed = (self._runtime.upload(packed, np.uint8)[:, :, None] >> shifts & 1).flatten(1)
        rows = self._runtime.upload(list(bitmasks), np.int64)
        logits[rows] = logits[rows].masked_fill_(allowed[:, : self._vocab_size] == 0, -np.inf)

    def _process_logits(self, logits: Tensor, rows: list[_Row]) -> None:
        """Apply logit bias and `min_tokens` to those rows, and then the penalties."""
        biases = []  # indices into the flattened logits, and what to add there
        penalised = []
        for row, req_index, position in rows:
            request, offset = self._processed[req_index], row * self._vocab_size
            if request.params.logit_bias:
                token_ids, values = self._biases[req_index]
                biases.append((offset + token_ids, values))
            # With a grammar, its bitmask enforces min_tokens.
            if position - len(request.prompt) < request.params.min_tokens and not request.grammar:
                token_ids = np.array(request.stop_ids, np.int64)
                biases.append((offset + token_ids, np.full(len(token_ids), -np.inf, np.float32)))
            if _has_penalty(request.params):
                penalised.append((row, req_index, position))
        if biases := [each for each in biases if len(each[0])]:
            index, added = map(np.concatenate, zip(*biases, strict=True))
            logits.view(-1).index_add_(
                0, self._runtime.upload(index, np.int64), self._runtime.upload(added, np.float32)
            )
        if penalised:
            self._apply_penalties(logits, penalised)

    def _apply_penalties(self, logits: Tensor, rows: list[_Row]) -> None:
        """The repetition penalty counts the prompt and the output; frequency and presence count only the output."""
        device, requests = logits.device, [self._processed[req_index] for _, req_index, _ in rows]
        columns = np.transpose([(*row, len(request.prompt)) for row, request in zip(rows, requests, strict=True)])
        row_index, req_indices, seq_lens, prompt_lens = self._runtime.upload(columns, np.int64)
        penalties = [
            (r.params.repetition_penalty, r.params.frequency_penalty, r.params.presence_penalty) for r in requests
        ]
        repetition, frequency, presence = self._runtime.upload(np.transpose(penalties), np.float32)[:, :, None]

        max_seq_len = max(position for _, _, position in rows)
        token_ids = self._requests.token_ids[req_indices, :max_seq_len].long()
        in_sequence = torch.arange(max_seq_len, device=device) < seq_lens[:, None]
        in_output = in_sequence & (torch.arange(max_seq_len, device=device) >= prompt_lens[:, None])
        x = logits[row_index]
        seen = torch.zeros_like(x).scatter_add_(1, token_ids, in_sequence.float()) > 0
        counts = torch.zeros_like(x).scatter_add_(1, token_ids, in_output.float())
        x = torch.where(seen, torch.where(x > 0, x / repetition, x * repetition), x)
        logits[row_index] = x - frequency * counts - presence * (counts > 0)

    def logprobs(self, logits: Tensor, token_ids: Tensor, *, with_top: bool = True) -> LogprobTensors:
        """Compute each row's logprob of its token and of the likeliest ones, and start their copy to the host.

        It takes MAX_LOGPROBS alternatives or none, because the order of ties could depend on how many are taken.
        """
        normaliser = torch.empty(len(logits), dtype=torch.float32, device=logits.device)
        self._ops.logsumexp(logits, normaliser)
        top, top_token_ids = logits.topk(min(MAX_LOGPROBS, self._vocab_size) if with_top else 0)
        logprobs = logits.gather(1, token_ids[:, None].long())[:, 0] - normaliser
        tensors = token_ids, logprobs, top_token_ids, top - normaliser[:, None]
        return LogprobTensors(*map(self._runtime.download, tensors))
