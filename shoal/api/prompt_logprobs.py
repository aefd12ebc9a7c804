"""Prompt logprobs for several choices: the first computes them, and the others share its list."""

from shoal.api.results import Choice
from shoal.request import Logprob


class SharedPromptLogprobs:
    """Gives each choice's first delta the first choice's prompt logprobs. Deltas are held until those have come."""

    def __init__(self) -> None:
        self._logprobs: list[Logprob] | None = None
        self._held: list[Choice] = []
        self._started: set[int] = set()

    def add(self, delta: Choice) -> list[Choice]:
        """Take a delta, and return those that can be sent now."""
        self._held.append(delta)
        if self._logprobs is None and delta.index == 0:
            self._logprobs = delta.prompt_logprobs
        if self._logprobs is None:
            return []
        held, self._held = self._held, []
        for each in held:
            if each.index not in self._started:
                self._started.add(each.index)
                each.prompt_logprobs = self._logprobs
        return held
