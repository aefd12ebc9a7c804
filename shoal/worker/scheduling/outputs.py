"""Turns a step's result into each request's `Output`: accepts draft tokens, and checks the stop conditions."""

from shoal.request import Output
from shoal.worker.scheduling.sequence import Sequence
from shoal.worker.step import StepResult


def append_sampled_tokens(sequence: Sequence, draft: tuple[int, ...], result: StepResult) -> Output:
    """Append what a step sampled to a request, and return it as an output without a finish reason.

    With a draft, one token was sampled in place of each draft token and one after the last. They are valid up to and
    including the first that differs from the draft, so speculation never changes an answer.
    """
    request = sequence.request
    tokens = result.tokens.get(sequence.req_index) or []
    for index, draft_token in enumerate(draft):
        if tokens[index] != draft_token or draft_token in request.stop_ids:
            tokens = tokens[: index + 1]
            break
    offset = len(sequence.tokens) - sequence.num_prompt_tokens
    sequence.tokens.extend(tokens)
    logprobs = result.logprobs[sequence.req_index][: len(tokens)] if sequence.req_index in result.logprobs else []
    output = Output(request.id, offset, tokens, sequence.num_cached_tokens or 0, logprobs, [])
    if not offset:
        output.prompt_logprobs, output.queue_seconds = sequence.prompt_logprobs, sequence.queue_seconds
        output.moved_tokens = sequence.num_moved_tokens
    return output


def check_stop(sequence: Sequence, output: Output) -> Output:
    """Advance a request's grammar by its new tokens, and return its output with the finish reason, if it has ended.

    Stop strings need text, so the front end checks those.
    """
    if sequence.ends_in_stop_token:
        output.finish_reason = "stop"
        return output
    if (grammar := sequence.grammar) and output.tokens:
        grammar.advance(output.tokens)
        if grammar.error:
            return grammar_error(sequence)
        if grammar.is_complete:
            output.finish_reason = "stop"
            return output
    if len(sequence.tokens) >= sequence.max_length:
        output.finish_reason = "length"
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
