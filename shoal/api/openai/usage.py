"""The `usage` object of completions and chat completions."""

from collections.abc import Sequence
from typing import Any

from shoal.api.request_stream import RequestStream
from shoal.api.results import Choice


class UsageCounter:
    """The token counts of a request's deltas so far. Reading them costs the same for any number of choices."""

    def __init__(self, streams: Sequence[RequestStream]) -> None:
        self._streams = streams
        self._n = len(streams[0].choices)
        self._prompt = sum(len(stream.prompt_token_ids) for stream in streams)
        self._completion = self._cached = self._moved = 0
        self._started: list[set[int]] = [set() for _ in streams]  # by prompt: the choices that have had a delta

    def add(self, delta: Choice) -> None:
        """Count a delta, indexed across the prompts. A prompt's cache hits count once all its choices have begun."""
        self._completion += len(delta.token_ids)
        started = self._started[delta.index // self._n]
        if len(started) < self._n:
            started.add(delta.index)
            if len(started) == self._n:
                usage = self._streams[delta.index // self._n].usage
                self._cached += usage.cached_tokens
                self._moved += usage.moved_tokens

    def as_json(self) -> dict[str, Any]:
        details = {"cached_tokens": self._cached} | ({"moved_tokens": self._moved} if self._moved else {})
        return {
            "prompt_tokens": self._prompt,
            "completion_tokens": self._completion,
            "total_tokens": self._prompt + self._completion,
            "prompt_tokens_details": details,
        }
