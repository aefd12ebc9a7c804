"""Small steps on a worker's own runner, KV cache and graphs. The scheduler and the cache's bookkeeping never see them.

Every process of a worker group launches the same number of steps, whatever they give, so their collectives match.
"""

import random
from array import array
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

from torch import Tensor

from shoal.request import LoraRef, Request, SamplingParams
from shoal.worker.execution.runner import ModelRunner
from shoal.worker.memory.plan import MemoryPlan
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.step import EncoderInput, NewRequest, ScheduledRequest, Step, StepResult

_MAX_PROMPT_TOKENS = 4  # four such prompts fill a graph, so a replay has the shapes of an eager step


class TrialSteps:
    """Runs a few requests, each through a prefill and one decode step. Request i has row i, and block i of each group.

    There are `max_requests` of them, or as many as the worker's limits allow. With LoRA, every second one from the
    first on has a random adapter.
    """

    def __init__(self, runner: ModelRunner, planner: MemoryPlanner, plan: MemoryPlan, max_requests: int) -> None:
        limits, blocks = planner.limits, min(group.num_device_blocks for group in plan.groups)
        self.num_requests = min(max_requests, limits.max_num_seqs, limits.max_num_batched_tokens, blocks)
        self._runner = runner
        self._lora: LoraRef | None = None
        self._is_encoder_only = planner.spec.is_encoder_only
        self._has_encoder = planner.spec.decoder_start_token_id is not None or self._is_encoder_only
        self._prompt_len = min(
            _MAX_PROMPT_TOKENS,
            plan.tokens_per_block - 1,
            limits.max_model_len - 1,
            limits.max_num_batched_tokens // self.num_requests,
        )
        tokens = range(planner.spec.vocab_size)
        self._tokens = [
            array("i", random.Random(seed).choices(tokens, k=self._prompt_len + 1)) for seed in range(self.num_requests)
        ]

    @contextmanager
    def borrow(self) -> Iterator[None]:
        """Put back, after the block, the KV blocks and the rows of the request table that the trials use."""
        requests = self._runner.requests
        pools = [storage.device_blocks for storage in self._runner.storages]
        tables = [requests.token_ids, requests.encoder_lens, *requests.block_tables]
        parts = [tensor[: self.num_requests] for tensor in (*pools, *tables)]
        saved, params = [part.to("cpu", copy=True) for part in parts], dict(requests.params)
        with self._runner.loras.trial_adapter() if self._runner.loras else nullcontext() as self._lora:
            yield  # a failure stops the start, and may have left the device unusable
        for part, original in zip(parts, saved, strict=True):
            part.copy_(original)
        requests.params.clear()
        requests.params.update(params)

    def decode(self, num_requests: int, *, replay: bool = False) -> Tensor:
        """Run the first requests from their starts, and return the hidden states of their decode step.

        That step is replayed from its graph if `replay` is set.
        """
        self._launch(self._prefill_step(num_requests, sample=False), replay=False)
        end = self._prompt_len
        decodes = [ScheduledRequest(i, end, end + 1, False, range(0)) for i in range(num_requests)]
        self._launch(Step(scheduled=decodes), replay)
        return self._runner.model.hidden_states[:num_requests].to("cpu", copy=True)

    def prefill(self, *, replay: bool = False) -> tuple[Tensor, list[int]]:
        """Run every request's prefill, and return the logits and the greedy token of each.

        A model without logits gives its hidden states, and no tokens.
        """
        if not (model := self._runner.model).has_logits:
            self._launch(self._prefill_step(self.num_requests, sample=False), replay)
            return model.hidden_states[: self.num_requests * self._prompt_len].to("cpu", copy=True), []
        logits = self._runner.sampler.logits[: self.num_requests].zero_()  # an earlier trial left the right values
        self._runner.sampler.sampled_ids.zero_()
        result = self._launch(self._prefill_step(self.num_requests, sample=True), replay)
        return logits.to("cpu", copy=True), [result.tokens[i][0] for i in range(self.num_requests)]

    def _prefill_step(self, num_requests: int, *, sample: bool) -> Step:
        for storage in self._runner.storages:  # a step must not find the keys that an earlier trial wrote
            storage.device_blocks[: self.num_requests].zero_()
        indices = range(num_requests)
        request = Request("", [0], SamplingParams(temperature=0, logprobs=1), 1, [], 0)
        new_requests = [NewRequest(i, request, self._tokens[i]) for i in indices]
        if self._lora:
            adapted = replace(request, lora=self._lora)
            new_requests[::2] = [new._replace(request=adapted, lora_slot=0) for new in new_requests[::2]]
        inputs = [EncoderInput(i, self._tokens[i][: self._prompt_len], self._is_encoder_only) for i in indices]
        return Step(
            new_requests=new_requests,
            block_table_updates=[(group, i, 0, i) for group in range(len(self._runner.storages)) for i in indices],
            encoder_inputs=inputs if self._has_encoder else [],
            scheduled=[ScheduledRequest(i, 0, self._prompt_len, sample, range(0)) for i in indices],
        )

    def _launch(self, step: Step, replay: bool) -> StepResult:
        graphs = self._runner.graphs
        capture_sizes = graphs.capture_sizes
        graphs.capture_sizes = capture_sizes if replay else ()
        try:
            return self._runner.launch(step).result()
        finally:
            graphs.capture_sizes = capture_sizes
