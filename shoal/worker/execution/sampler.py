"""From logits to tokens and logprobs.

A choice depends on (request, tokens so far) alone. Noise is keyed by the seed and the position, and the
penalties are recounted from the tokens, so there is no state to lose when a request is preempted or moved.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from shoal.kernels.ops import Ops, SamplingBatch
from shoal.request import MAX_LOGPROBS, Logprob, Request
from shoal.worker.execution.staging import download, upload

_GREEDY_BELOW = 1e-5  # dividing by less could overflow, and could not change the choice


def _noise_keys(seeds: npt.NDArray[np.uint64], positions: npt.NDArray[np.uint64]) -> npt.NDArray[np.int64]:
    """SplitMix64's output at each position of the stream that starts at each seed."""
    x = seeds + positions * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.asarray(x ^ (x >> np.uint64(31))).astype(np.int64)


@dataclass(frozen=True)
class Scores:
    """Logprobs on their way to the host, a row for each position."""

    tokens: Tensor
    logprobs: Tensor
    top_tokens: Tensor
    top_logprobs: Tensor

    def row(self, row: int, top: int) -> Logprob:
        likeliest = zip(self.top_tokens[row, :top].tolist(), self.top_logprobs[row, :top].tolist(), strict=True)
        return Logprob(int(self.tokens[row]), float(self.logprobs[row]), list(likeliest))


class Sampler:
    def __init__(self, ops: Ops, history: Tensor, vocabulary: int) -> None:
        self._ops = ops
        self._history = history  # [seats, positions]: every seated request's tokens
        self._vocabulary = vocabulary
        self._shapes = np.zeros((3, len(history)), np.float32)  # temperature, top_p, min_p
        self._top_k = np.zeros(len(history), np.int32)
        self._seeds = np.zeros(len(history), np.uint64)
        self._adjusted: dict[int, Request] = {}  # the seats whose logits need more than the draw

    def add_request(self, req_index: int, request: Request) -> None:
        params = request.params
        temperature = params.temperature if params.temperature >= _GREEDY_BELOW else 0
        self._shapes[:, req_index] = temperature, params.top_p, params.min_p
        self._top_k[req_index] = params.top_k if 0 < params.top_k < self._vocabulary else self._vocabulary
        self._seeds[req_index] = request.seed
        self._adjusted.pop(req_index, None)
        if params.logit_bias or params.min_tokens or self._has_penalty(request):
            self._adjusted[req_index] = request

    @staticmethod
    def _has_penalty(request: Request) -> bool:
        params = request.params
        return bool(params.presence_penalty or params.frequency_penalty or params.repetition_penalty != 1)

    def choose(
        self, logits: Tensor, seats: Sequence[int], positions: Sequence[int], masks: Mapping[int, bytes]
    ) -> Tensor:
        """The token at each seat's position, as int32. The logits are changed in place."""
        device = self._ops.device
        if self._adjusted:
            places = enumerate(zip(seats, positions, strict=True))
            self._adjust(
                logits, [(row, req_index, at) for row, (req_index, at) in places if req_index in self._adjusted]
            )
        if masks:
            self._mask(logits, {row: masks[req_index] for row, req_index in enumerate(seats) if req_index in masks})
        index = np.array(seats)
        temperature, top_p, min_p = upload(self._shapes[:, index], np.float32, device)
        keys = upload(_noise_keys(self._seeds[index], np.array(positions, np.uint64)), np.int64, device)
        tokens = torch.empty(len(seats), dtype=torch.int32, device=device)
        draw = SamplingBatch(temperature, upload(self._top_k[index], np.int32, device), top_p, min_p, keys)
        self._ops.sample(logits, draw, tokens)
        return tokens

    def _mask(self, logits: Tensor, masks: dict[int, bytes]) -> None:
        """By row. The bits are unpacked on the device, to which an eighth as much then travels."""
        packed = np.array([np.frombuffer(mask, np.uint8) for mask in masks.values()])
        shifts = torch.arange(8, dtype=torch.uint8, device=logits.device)
        allowed = (upload(packed, np.uint8, logits.device)[:, :, None] >> shifts & 1).flatten(1)
        rows = upload(list(masks), np.int64, logits.device)
        logits[rows] = logits[rows].masked_fill_(allowed[:, : self._vocabulary] == 0, -np.inf)

    def _adjust(self, logits: Tensor, places: list[tuple[int, int, int]]) -> None:
        """Each place is (row, seat, position). Bias comes first, then the penalties."""
        changes: dict[int, float] = {}  # by index into the flattened logits
        penalised = []
        for row, req_index, position in places:
            request, first = self._adjusted[req_index], row * self._vocabulary
            changes |= {first + token: bias for token, bias in (request.params.logit_bias or {}).items()}
            if position - len(request.prompt) < request.params.min_tokens and not request.grammar:  # else its mask does
                changes |= {first + token: -np.inf for token in request.stop_ids}
            if self._has_penalty(request):
                penalised.append((row, req_index, position))
        if changes:
            index = upload(list(changes), np.int64, logits.device)
            logits.view(-1).index_add_(0, index, upload(list(changes.values()), np.float32, logits.device))
        if penalised:
            self._penalise(logits, penalised)

    def _penalise(self, logits: Tensor, places: list[tuple[int, int, int]]) -> None:
        device, requests = logits.device, [self._adjusted[req_index] for _, req_index, _ in places]
        whole = [(*place, len(request.prompt)) for place, request in zip(places, requests, strict=True)]
        rows, seats, lengths, prompt_lengths = upload(np.transpose(whole), np.int64, device)
        weights = [
            (r.params.repetition_penalty, r.params.frequency_penalty, r.params.presence_penalty) for r in requests
        ]
        repetition, frequency, presence = upload(np.transpose(weights), np.float32, device)[:, :, None]

        longest = max(position for _, _, position in places)
        tokens = self._history[seats, :longest].long()
        known = torch.arange(longest, device=device) < lengths[:, None]
        generated = known & (torch.arange(longest, device=device) >= prompt_lengths[:, None])
        chosen = logits[rows]
        seen = torch.zeros_like(chosen).scatter_add_(1, tokens, known.float()) > 0
        counts = torch.zeros_like(chosen).scatter_add_(1, tokens, generated.float())
        chosen = torch.where(seen, torch.where(chosen > 0, chosen / repetition, chosen * repetition), chosen)
        logits[rows] = chosen - frequency * counts - presence * (counts > 0)

    def score(self, logits: Tensor, tokens: Tensor) -> Scores:
        """Always the same number of alternatives, since the order of ties could depend on that number."""
        normaliser = torch.empty(len(logits), dtype=torch.float32, device=logits.device)
        self._ops.logsumexp(logits, normaliser)
        top, top_tokens = logits.topk(min(MAX_LOGPROBS, self._vocabulary))
        logprobs = logits.gather(1, tokens[:, None].long())[:, 0] - normaliser
        return Scores(*map(download, (tokens.clone(), logprobs, top_tokens, top - normaliser[:, None])))
