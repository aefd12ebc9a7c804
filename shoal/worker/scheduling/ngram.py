"""Guesses a sequence's next tokens from what followed its latest ones before. A guess never changes an answer."""

from array import array
from itertools import cycle, islice

from shoal.cache.hashing import TOKEN_BYTES

_SHORTEST, _LONGEST = 3, 48  # of the run that must repeat
_SEARCHED_TOKENS = 32_768  # the latest, since every step searches them


class NgramProposer:
    """A draft that misses at once doubles the run that must repeat before the next. One that holds halves it."""

    def __init__(self, most: int, before: "array[int] | None") -> None:
        """`before` is text that the sequence may quote, but does not hold."""
        self._most = most
        self._text = bytearray(before or b"")
        self._seen = 0
        self._needed = _SHORTEST

    def propose(self, tokens: "array[int]") -> tuple[int, ...]:
        self._text += tokens[self._seen :].tobytes()
        self._seen = len(tokens)
        run, start = self._needed, self._after(self._needed)
        if not start:
            return ()
        while run < _LONGEST and (better := self._after(2 * run)):
            run, start = 2 * run, better
        length = min(self._most, 2 * run - 2)
        following = array("i", self._text[start : start + length * TOKEN_BYTES])
        return tuple(islice(cycle(following), length))  # if it reaches the end, the text is going round in a loop

    def _after(self, run: int) -> int:
        """The offset that follows the latest earlier copy of the last `run` tokens; or 0."""
        text, size = self._text, run * TOKEN_BYTES
        first, end = max(0, len(text) - _SEARCHED_TOKENS * TOKEN_BYTES), len(text) - TOKEN_BYTES
        while (at := text.rfind(text[-size:], first, end)) > 0 and at % TOKEN_BYTES:
            end = at + size - 1
        return at + size if at >= 0 else 0

    def learn(self, drafted: int, accepted: int) -> None:
        if not accepted:
            self._needed = min(2 * self._needed, _LONGEST)
        elif accepted == drafted:
            self._needed = max(self._needed // 2, _SHORTEST)
