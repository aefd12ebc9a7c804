"""N-gram speculative decoding (prompt lookup): drafts the tokens that followed the sequence's suffix earlier on."""

from array import array
from itertools import cycle, islice

from shoal.cache.hashing import TOKEN_BYTES

_MIN_NGRAM, _MAX_NGRAM = 3, 48
_MAX_SEARCHED_TOKENS = 32_768  # the latest ones. Every step searches them


class NgramProposer:
    """Proposes draft tokens for one request.

    It adapts to the text. A draft whose first token is rejected doubles the n-gram that must match before the next
    draft, and one that is wholly accepted halves it. A longer match earns a longer draft.
    """

    def __init__(self, max_draft_tokens: int, encoder_input: "array[int] | None") -> None:
        """An encoder's input is searched too, since the answer may quote it."""
        self.max_draft_tokens = max_draft_tokens
        self._text = bytearray(encoder_input or b"")
        self._num_seen = 0  # of the sequence's tokens, those already in `_text`
        self._required_ngram = _MIN_NGRAM

    def propose(self, tokens: "array[int]") -> tuple[int, ...]:
        """Return a draft, possibly empty, to follow all of the sequence's tokens so far."""
        self._text += tokens[self._num_seen :].tobytes()
        self._num_seen = len(tokens)
        n, start = self._required_ngram, self._find_continuation(self._required_ngram)
        if not start:
            return ()
        while n < _MAX_NGRAM and (after_longer := self._find_continuation(2 * n)):
            n, start = 2 * n, after_longer
        length = min(self.max_draft_tokens, 2 * n - 2)
        continuation = array("i", self._text[start : start + length * TOKEN_BYTES])
        return tuple(islice(cycle(continuation), length))  # if it reaches the text's end, the text is periodic

    def _find_continuation(self, n: int) -> int:
        """Return the byte offset after the latest earlier occurrence of the last `n` tokens, or 0 if there is none."""
        text, size = self._text, n * TOKEN_BYTES
        first, end = max(0, len(text) - _MAX_SEARCHED_TOKENS * TOKEN_BYTES), len(text) - TOKEN_BYTES
        while (at := text.rfind(text[-size:], first, end)) > 0 and at % TOKEN_BYTES:  # it straddles two tokens
            end = at + size - 1
        return at + size if at >= 0 else 0

    def record_acceptance(self, num_drafted: int, num_accepted: int) -> None:
        if not num_accepted:
            self._required_ngram = min(2 * self._required_ngram, _MAX_NGRAM)
        elif num_accepted == num_drafted:
            self._required_ngram = max(self._required_ngram // 2, _MIN_NGRAM)
