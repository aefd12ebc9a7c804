"""Output processing: from a worker's tokens to the deltas that a client reads."""

from functools import lru_cache

from shoal.api.results import Choice
from shoal.api.text.detokenizer import Detokenizer, StopStrings
from shoal.api.text.parsers import OutputParser
from shoal.request import Output, Request

_as_set = lru_cache(maxsize=16)(frozenset[int])  # so that a request's choices share the result


class OutputProcessor:
    """Detokenises one choice's tokens, parses out reasoning and tool calls, and applies its stop strings.

        tokens -> detokenizer -> raw stop strings -> parser -> content's stop strings -> delta

    `content_stops` are those of the request's stop strings that apply only to content, and so fire neither in reasoning
    nor in a call. The others apply to all the text. All of this state is in the front end, so a request that moves to
    another worker keeps it.
    """

    def __init__(
        self,
        index: int,
        request: Request,
        detokenizer: Detokenizer,
        parser: OutputParser,
        content_stops: tuple[str, ...] = (),
    ) -> None:
        self.request = request
        self.num_output_tokens = self.num_reasoning_tokens = 0
        self.cached_tokens = self.moved_tokens = 0  # as in `Usage`
        self._index = index
        self._stop_ids = _as_set(tuple(request.stop_ids))
        self._detokenizer = detokenizer
        keep = request.params.include_stop_str_in_output
        raw_stops = tuple(stop for stop in request.params.stop if stop not in content_stops)
        self._raw_stops = StopStrings(detokenizer.with_masked_forms(raw_stops), keep=keep)
        self._content_stops = StopStrings(content_stops, keep=keep)
        self._parser = parser
        self._has_tool_calls = False
        self._is_plain = type(parser) is OutputParser and not (request.params.stop or detokenizer.has_masks)

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the output, if one did."""
        found = self._content_stops.found or self._raw_stops.found
        return found and self._detokenizer.unmask(found)

    @property
    def _has_stopped(self) -> bool:
        return self._raw_stops.stopped or self._content_stops.stopped or self._parser.is_done

    def process(self, output: Output) -> Choice:
        """The delta for a worker's output. It goes token by token, so the text does not depend on their grouping."""
        if not self.num_output_tokens:  # a resubmitted request finds its own blocks, which are not cache hits
            self.cached_tokens, self.moved_tokens = output.cached_tokens, output.moved_tokens
        if self._is_plain and not output.finish_reason and self._stop_ids.isdisjoint(output.tokens):
            self.num_output_tokens += len(output.tokens)  # the usual case, in which the text passes unchanged
            text = "".join(map(self._detokenizer.add, output.tokens))
            return Choice(self._index, text, output.tokens, output.logprobs, output.prompt_logprobs)
        delta = Choice(self._index, prompt_logprobs=output.prompt_logprobs, finish_reason=output.finish_reason)
        for token in output.tokens:
            self.num_output_tokens += 1
            delta.token_ids.append(token)
            if token not in self._stop_ids or self.request.params.include_stop_str_in_output:
                self._add_text(self._detokenizer.add(token), delta)
            self.num_reasoning_tokens += self._parser.is_reasoning
            if self._has_stopped:
                break
        if delta.finish_reason or self._has_stopped:
            self._add_text("" if self._has_stopped else self._detokenizer.flush(), delta, is_last=True)
        if self._has_stopped:
            delta.finish_reason = "stop"
        self._has_tool_calls = self._has_tool_calls or bool(delta.tool_calls)
        if self._has_tool_calls and delta.finish_reason == "stop":
            delta.finish_reason = "tool_calls"
        delta.logprobs = output.logprobs[: len(delta.token_ids)]
        return delta

    def _add_text(self, text: str, delta: Choice, *, is_last: bool = False) -> None:
        if self._content_stops.stopped:
            return
        may_stop = self.num_output_tokens > self.request.params.min_tokens
        text = self._raw_stops.add(text, may_stop=may_stop) + (self._raw_stops.flush() if is_last else "")
        if (found := self._raw_stops.found) and text.endswith(found):  # an included stop string is shown whole
            text = text.removesuffix(found) + self._detokenizer.unmask(found)
        sent, num_calls, delta.text = delta.text, len(delta.tool_calls), ""
        self._parser.add(self._detokenizer.drop_masked(text), delta)
        if is_last:
            self._parser.finish(delta)
        content = self._content_stops.add(delta.text, may_stop=may_stop)
        ends_content = is_last or len(delta.tool_calls) > num_calls
        delta.text = sent + content + (self._content_stops.flush() if ends_content else "")
