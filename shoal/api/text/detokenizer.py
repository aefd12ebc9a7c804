"""From tokens to an answer's text, as they come."""

from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 8  # of the prompt, that decide how the first new token is spelt
# A stream decodes all that it holds again for each token, so a long run of invalid bytes is let go in parts.
_MOST_HELD, _LONGEST_CHARACTER = 32, 4


@lru_cache(maxsize=8)
def _special_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return frozenset(id_ for id_, token in tokenizer.get_added_tokens_decoder().items() if token.special)


class Detokenizer:
    """Turns tokens into text as they come, holding back the start of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int], skip_special: bool = True) -> None:
        self._skip_special = skip_special
        self._skipped = _special_ids(tokenizer) if tokenizer and skip_special else frozenset()
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=self._skip_special)
        self._held: list[int] = []
        self._owed = ""
        for token in prompt[-_CONTEXT_TOKENS:]:
            self.add(token)
        # What the prompt left unspoken will come out with the first new text, and is not part of the answer.
        self._owed = self._decode(self._held).removesuffix("\ufffd")

    def add(self, token: int) -> str:
        if self._tokenizer is None or token in self._skipped:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # the bare class, when a new token changes how earlier ones read
            self._stream = DecodeStream(skip_special_tokens=self._skip_special)
            self._stream.step(self._tokenizer, token)  # so that the next token is not spelt as a text's first
            text = self._decode(self._held)
        if text is not None:
            return self._speak(text)
        return self._let_go() if len(self._held) > _MOST_HELD else ""

    def _let_go(self) -> str:
        head, tail = self._held[:-_LONGEST_CHARACTER], self._held[-_LONGEST_CHARACTER:]
        if self._decode(head) + self._decode(tail) != self._decode(self._held):
            return ""  # that would cut a character
        self._stream = DecodeStream(skip_special_tokens=self._skip_special)
        return self._speak(self._decode(head)) + "".join(map(self.add, tail))

    def flush(self) -> str:
        return self._speak(self._decode(self._held))

    def _decode(self, tokens: list[int]) -> str:
        if not (self._tokenizer and tokens):
            return ""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special))

    def _speak(self, text: str) -> str:
        text = text.removeprefix(self._owed)
        self._held, self._owed = [], ""
        return text


class StopStrings:
    """Passes text on, holding back an ending that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self._keep = keep
        self.stopped = False
        self._stops = stops
        self._held = ""

    def add(self, text: str, *, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        found = [(at, len(stop)) for stop in self._stops if (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0]
        if found and may_stop:
            self.stopped, self._held = True, ""
            at, length = min(found)
            return text[: at + length * self._keep]
        first = max(0, len(text) - max(map(len, self._stops)) + 1)
        starts = (at for at in range(first, len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        keep = next(starts, len(text))
        self._held = text[keep:]
        return text[:keep]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
