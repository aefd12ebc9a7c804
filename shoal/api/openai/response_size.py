"""The limit on a response's logprobs and echoed tokens, which grow with the prompts, `n` and the top k at once."""

from shoal.errors import RequestError

MAX_RESPONSE_LOGPROBS = 1 << 22


class ResponseSize:
    """Counts what the server holds for one request's response. One choice alone is bounded by the model's context."""

    def __init__(self, num_choices: int, is_streaming: bool) -> None:
        self._is_limited = num_choices > 1
        self._advice = "split the request" if is_streaming else "stream it, lower n, or split the request"
        self._size = 0.0

    def add(self, num_logprobs: int, num_repeated: int = 0, num_echoed_tokens: int = 0) -> None:
        """Count more, and raise RequestError past the limit. A repeated logprob takes memory only as JSON text."""
        self._size += num_logprobs + num_repeated / 2 + num_echoed_tokens / 16
        if self._is_limited and self._size > MAX_RESPONSE_LOGPROBS:
            limit = f"{MAX_RESPONSE_LOGPROBS} logprobs, or as much in echoed tokens"
            raise RequestError(f"the response would hold over {limit}: {self._advice}")
