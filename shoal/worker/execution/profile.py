"""Measures how much of a GPU's memory is left for the KV cache, by running the steps that need the most."""

import sys
from array import array

import torch

from shoal.kernels.device import GpuRuntime
from shoal.kernels.ops import Ops
from shoal.request import Request, SamplingParams
from shoal.worker.execution.block_storage import max_read_bytes
from shoal.worker.execution.runner import ModelRunner
from shoal.worker.memory.gpu_share import available_memory
from shoal.worker.memory.limits import StepLimits
from shoal.worker.memory.planner import MemoryPlanner
from shoal.worker.step import DraftRequest, DraftStep, EncoderInput, NewRequest, ScheduledRequest, Step


def measure_free_memory(runner: ModelRunner, planner: MemoryPlanner, runtime: GpuRuntime, *, use_graphs: bool) -> int:
    """The bytes that the weights, the graphs, the largest steps and KV transfer leave free.

    Graphs hold the KV cache's addresses, so those that are measured here cannot be kept. What no run can be relied on
    to reach is subtracted instead: the temporaries of block reads.
    """
    runner.initialize_kv_cache(runner.storages, use_graphs=use_graphs)
    runtime.empty_cache()
    profile_run(runner, planner)  # the allocator keeps the memory that this takes, so that does not count as free
    free = available_memory(runtime, planner.config)
    runner.release_graphs()
    reads = sum(max_read_bytes(group.block_bytes) for group in planner.layout.groups)
    return free - reads


def tune_kernels(runner: ModelRunner, planner: MemoryPlanner, ops: Ops, *, use_graphs: bool) -> None:
    """Show the backend the largest steps, so that it can tune their matmuls. No graph may have been captured yet."""
    runner.initialize_kv_cache(runner.storages, use_graphs=False)
    with ops.tuning(use_graphs=use_graphs):
        profile_run(runner, planner, planner.limits.max_num_batched_tokens)  # a long context changes no matmul


def profile_run(runner: ModelRunner, planner: MemoryPlanner, max_context: int = sys.maxsize) -> None:
    """Run the steps that need the most memory, once each and all on block 0. This also compiles the kernels."""
    limits, vocab_size = planner.limits, planner.spec.vocab_size
    max_num_tokens, end = limits.max_num_batched_tokens, min(limits.max_model_len - 1, max_context)
    req_indices = range(min(limits.max_num_seqs, max_num_tokens))
    params = SamplingParams(top_k=2, top_p=0.9, repetition_penalty=1.1, logprobs=1, prompt_logprobs=1)
    request = Request("", [0], params, 1, [], 0)
    runner.launch(Step(new_requests=[NewRequest(req_index, request, array("i", [0])) for req_index in req_indices]))
    # Tokens that were all the same would all go to the same experts, and the other workers' would not run.
    token_ids = runner.requests.flat_token_ids
    torch.arange(len(token_ids), out=token_ids).remainder_(vocab_size)

    if planner.spec.decoder_start_token_id is not None or planner.spec.is_encoder_only:
        # The longest encoder input, which only the first request computes. An encoder-only model takes just its length.
        is_cached = [req_index > 0 or planner.spec.is_encoder_only for req_index in req_indices]
        inputs = [EncoderInput(req_index, array("i", [0] * end), is_cached[req_index]) for req_index in req_indices]
        runner.launch(Step(encoder_inputs=inputs)).result()
    query_len, samples = min(max_num_tokens // len(req_indices), end), runner.model.has_logits
    prefills = [ScheduledRequest(req_index, end - query_len, end, samples, range(0)) for req_index in req_indices]
    if not samples:  # an embedding model, which may pool every token
        pooled = [(each.req_index, range(each.start, each.end)) for each in prefills]
        runner.launch(Step(scheduled=prefills, pooled=pooled)).result()
    else:
        bitmasks = dict.fromkeys(req_indices, b"\xff" * -(-vocab_size // 8))
        for scheduled in (prefills, _fullest_decode(limits, req_indices, end)):
            runner.launch(Step(scheduled=scheduled, grammar_bitmasks=bitmasks)).result()
    query_len = min(max_num_tokens, end)  # the longest prefill chunk, with prompt logprobs
    longest = ScheduledRequest(0, 0, query_len, samples, range(min(query_len, limits.max_num_logits) * samples))
    runner.launch(Step(scheduled=[longest])).result()
    if runner.drafter and planner.draft:
        for draft_step in _largest_draft_steps(planner.draft.limits, req_indices, end):
            runner.launch(Step(draft_step=draft_step, scheduled=[longest._replace(end=1, scored=range(0))])).result()


def _largest_draft_steps(limits: StepLimits, req_indices: range, end: int) -> list[DraftStep]:
    """The draft model's longest catching up, and its draft for the most requests. The limits are its own."""
    end = min(end, limits.max_model_len - 1)
    longest = DraftRequest(0, max(end - limits.max_num_batched_tokens, 0), end, 1)
    fullest = [DraftRequest(i, end - 1, end, 1) for i in req_indices[: limits.max_tokens_with_drafts // 2]]
    return [DraftStep([], [longest]), DraftStep([], fullest)]


def _fullest_decode(limits: StepLimits, req_indices: range, end: int) -> list[ScheduledRequest]:
    """A decode of every request, with as many draft tokens among them as a step can sample."""
    drafts = range(min(limits.max_num_logits, limits.max_num_batched_tokens) - len(req_indices))
    counts = (min(len(drafts[req_index :: len(req_indices)]), end - 1) for req_index in req_indices)
    return [
        ScheduledRequest(req_index, end - 1 - count, end, True, range(0), (0,) * count)
        for req_index, count in zip(req_indices, counts, strict=True)
    ]
