"""A launched step's outputs on their way to the host, and their conversion to a `StepResult`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from shoal.kernels.device import Event
from shoal.request import Logprob
from shoal.worker.execution.pooling import PooledSums
from shoal.worker.step import StepResult


@dataclass(frozen=True)
class LogprobTensors:
    """The logprobs of some tokens, and of the likeliest alternatives to each. Every tensor has a row for each token."""

    token_ids: Tensor
    logprobs: Tensor
    top_token_ids: Tensor
    top_logprobs: Tensor

    def row(self, row: int, num_top: int) -> Logprob:
        top = zip(self.top_token_ids[row, :num_top].tolist(), self.top_logprobs[row, :num_top].tolist(), strict=True)
        possible = [(token, logprob) for token, logprob in top if logprob != -math.inf]  # the others tie, in any order
        return Logprob(int(self.token_ids[row]), float(self.logprobs[row]), possible)


class SampledTokens(NamedTuple):
    """The tokens that a step sampled. A request with draft tokens has several rows."""

    req_indices: Sequence[int]
    token_ids: Tensor
    logit_sums: Tensor  # not finite if any of the row's logits is not
    logprobs: LogprobTensors | None  # only of the rows whose requests asked for them
    logprob_rows: Sequence[tuple[int, int]]  # for each of those rows: req_index, and the number of alternatives

    def append_to(self, tokens: dict[int, list[int]]) -> None:
        for req_index, token_id in zip(self.req_indices, self.token_ids.tolist(), strict=True):
            tokens.setdefault(req_index, []).append(token_id)


class PromptLogprobs(NamedTuple):
    """The logprobs of consecutive tokens of one prompt."""

    req_index: int
    num_top: int
    logprobs: LogprobTensors


class HiddenStateSums(NamedTuple):
    """The sum of the last hidden state of each request that sampled nothing, by which a NaN is noticed."""

    req_indices: Sequence[int]
    sums: Tensor


@dataclass(slots=True)
class PendingOutputs:
    """The `PendingStep` of a model runner. On a GPU its tensors are valid only once the `done` event has passed."""

    sampled: SampledTokens | None
    prompt_logprobs: Sequence[PromptLogprobs]
    unsampled: HiddenStateSums | None
    done: Event
    pooled: PooledSums | None = None
    drafts: Sequence[SampledTokens] = ()  # of each of the draft model's passes

    def result(self) -> StepResult:
        self.done.synchronize()
        result = StepResult()
        if (sampled := self.sampled) is not None:
            sampled.append_to(result.tokens)
            if sampled.logprobs is not None:
                for row, (req_index, num_top) in enumerate(sampled.logprob_rows):
                    result.logprobs.setdefault(req_index, []).append(sampled.logprobs.row(row, num_top))
            result.not_finite.update(_not_finite(sampled.req_indices, sampled.logit_sums))
        for draft in self.drafts:
            draft.append_to(result.drafts)
        for req_index, num_top, tensors in self.prompt_logprobs:
            rows = [tensors.row(row, num_top) for row in range(len(tensors.token_ids))]
            result.prompt_logprobs.setdefault(req_index, []).extend(rows)
            if not all(math.isfinite(row.logprob) for row in rows):
                result.not_finite.add(req_index)
        if self.unsampled is not None:
            result.not_finite.update(_not_finite(*self.unsampled))
        if self.pooled is not None:
            self.pooled.add_to(result)
        return result


def _not_finite(req_indices: Sequence[int], sums: Tensor) -> list[int]:
    return [req_index for req_index, x in zip(req_indices, sums.tolist(), strict=True) if not math.isfinite(x)]
