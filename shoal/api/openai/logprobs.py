"""Logprobs as the responses give them: values that JSON can hold, and each token's place in the text."""

from collections.abc import Sequence

from shoal.api.text.detokenizer import Detokenizer
from shoal.api.text.tokenizer import ModelTokenizer

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def clamp_logprob(logprob: float) -> float:
    """A logprob that JSON can hold."""
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def offsets_in_prompt(tokenizer: ModelTokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """Where each token of `text` starts in it. A token that the tokenizer adds, such as BOS, takes no characters."""
    assert tokenizer.backend is not None
    [encoding] = tokenizer.backend.encode_batch([text], add_special_tokens=add_special_tokens)
    offsets, previous_end = [], 0
    for start, end in encoding.offsets:
        # A span may leave out its leading space, an added token's is (0, 0), and a split character's are all equal.
        offsets.append(min(start, previous_end) if end else previous_end)
        previous_end = max(previous_end, end)
    return offsets


class TextOffsets:
    """Finds where tokens start in their detokenised text, as they come. `context` is the tokens before them."""

    def __init__(self, tokenizer: ModelTokenizer, context: Sequence[int], skip_special: bool, start: int = 0) -> None:
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer.backend, context, skip_special)
        self._length = start

    def add(self, token: int) -> int:
        """Take the next token, and return its offset. The tokens of a split character all get the first one's."""
        text, name = self._detokenizer.add(token), self._tokenizer.token_text(token)
        self._length += len(text)
        return self._length - len(name if text.endswith(name) else text)  # invalid bytes before it come out with it
