"""Turns a step's result into each request's `Output`: accepts draft tokens, and checks the stop conditions."""

from collections.abc import Iterable

from shoal.request import Output
from shoal.worker.scheduling.sequence import Sequence
from shoal.worker.step import StepResult


def verify_draft(draft: Iterable[int], sampled: list[int], stop_ids: list[int]) -> list[int]:
    """Return the valid ones of the tokens that were sampled in place of each draft token, and after the last.

    They are valid up to and including the first that differs from the draft, so speculation never changes an answer.
    """
    for index, draft_token in enumerate(draft):
        if sampled[index] != draft_token or draft_token in stop_ids:
            return sampled[: index + 1]
    return sampled


def append_tokens(sequence: Sequence, tokens: list[int], result: StepResult) -> Output:
    """Append sampled tokens to a request, and return them as its output, with a finish reason if it has ended.

    Stop strings need text, so the front end checks those. `apply_grammar` checks the grammar.
    """
    request, history, logprobs = sequence.request, sequence.tokens, result.logprobs.get(sequence.req_index)
    offset = len(history) - sequence.num_prompt_tokens
    history.fromlist(tokens)
    logprobs = logprobs[: len(tokens)] if logprobs else []
    output = Output(request.id, offset, tokens, sequence.num_cached_tokens or 0, logprobs, [])
    if not offset:
        output.prompt_logprobs, output.queue_seconds = sequence.prompt_logprobs, sequence.queue_seconds
        output.moved_tokens = sequence.num_moved_tokens
        output.embedding = sequence.pooled.to_bytes() if sequence.pooled else b""
    if history[-1] in request.stop_ids and sequence.ends_in_stop_token:  # the cheap test first
        output.finish_reason = "stop"
    elif len(history) >= sequence.max_length:
        output.finish_reason = "length"
    return output


def apply_grammar(sequence: Sequence, output: Output) -> Output:
    """Return an output as its request's grammar leaves it, once the grammar has consumed its tokens."""
    assert sequence.grammar and sequence.grammar.is_ready
    if sequence.grammar.error:
        return grammar_error(sequence)
    if sequence.grammar.is_complete:
        output.finish_reason = "stop"
    return output


def grammar_error(sequence: Sequence) -> Output:
    """Return the last output of a request whose grammar does not compile, or allows no next token."""
    assert sequence.grammar
    error = f"the grammar cannot be followed: {sequence.grammar.error}"
    return Output(sequence.request.id, -1, [], 0, finish_reason="refused", error=error)


def not_finite_error(sequence: Sequence) -> Output:
    """Return the last output of a request for which the model gave NaN or infinity."""
    error = "the model gave NaN or infinity. With float16, try dtype bfloat16"
    return Output(sequence.request.id, -1, [], 0, finish_reason="failed", error=error)
