"""Output processing: from a worker's tokens to the deltas that a client reads."""

from shoal.api.results import Choice
from shoal.api.text.detokenizer import Detokenizer, StopStrings
from shoal.api.text.parsers import OutputParser
from shoal.request import Output, Request


class OutputProcessor:
    """Detokenises one choice's tokens, applies its stop strings, and parses out reasoning and tool calls.

    All of this state is in the front end, so a request that moves to another worker keeps it.
    """

    def __init__(self, index: int, request: Request, detokenizer: Detokenizer, parser: OutputParser) -> None:
        self.request = request
        self.num_output_tokens = self.num_reasoning_tokens = 0
        self.cached_tokens = self.moved_tokens = 0  # as in `Usage`
        self._index = index
        self._detokenizer = detokenizer
        self._stop_strings = StopStrings(request.params.stop, keep=request.params.include_stop_str_in_output)
        self._parser = parser
        self._has_tool_calls = False

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the output, if one did."""
        return self._stop_strings.found

    def process(self, output: Output) -> Choice:
        """The delta for a worker's output. It goes token by token, so the text does not depend on their grouping."""
        if not self.num_output_tokens:  # a resubmitted request finds its own blocks, which are not cache hits
            self.cached_tokens, self.moved_tokens = output.cached_tokens, output.moved_tokens
        delta = Choice(self._index, prompt_logprobs=output.prompt_logprobs, finish_reason=output.finish_reason)
        parser, stop_strings = self._parser, self._stop_strings
        for token in output.tokens:
            self.num_output_tokens += 1
            delta.token_ids.append(token)
            if token not in self.request.stop_ids:
                reasoning_length = len(delta.reasoning)
                parser.add(self._apply_stop_strings(self._detokenizer.add(token)), delta)
                self.num_reasoning_tokens += len(delta.reasoning) > reasoning_length
            if stop_strings.stopped or parser.is_done:
                break
        if delta.finish_reason and not (stop_strings.stopped or parser.is_done):
            parser.add(self._apply_stop_strings(self._detokenizer.flush()) + stop_strings.flush(), delta)
        if stop_strings.stopped or parser.is_done:
            delta.finish_reason = "stop"
        if delta.finish_reason:
            parser.finish(delta)
        self._has_tool_calls = self._has_tool_calls or bool(delta.tool_calls)
        if self._has_tool_calls and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"
        delta.logprobs = output.logprobs[: len(delta.token_ids)]
        return delta

    def _apply_stop_strings(self, text: str) -> str:
        return self._stop_strings.add(text, may_stop=self.num_output_tokens > self.request.params.min_tokens)
