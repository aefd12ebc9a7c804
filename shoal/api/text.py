"""From tokens to an answer's text, as they come."""

from collections.abc import Sequence

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

_CONTEXT_TOKENS = 8  # of the prompt, that decide how the first new token is spelt


class Detokenizer:
    """Turns tokens into text as they come, holding back the start of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int], skip_special: bool = True) -> None:
        self._skip_special = skip_special
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=self._skip_special)
        self._held: list[int] = []
        self._owed = ""
        for token in prompt[-_CONTEXT_TOKENS:]:
            self.add(token)
        # What the prompt left unspoken will come out with the first new text, and is not part of the answer.
        self._owed = self._decode_held().removesuffix("\ufffd")

    def add(self, token: int) -> str:
        if self._tokenizer is None:
            return ""
        self._held.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # the bare class, when a new token changes how earlier ones read
            self._stream = DecodeStream(skip_special_tokens=self._skip_special)
            self._stream.step(self._tokenizer, token)  # so that the next token is not spelt as a text's first
            text = self._decode_held()
        return "" if text is None else self._speak(text)

    def flush(self) -> str:
        return self._speak(self._decode_held())

    def _decode_held(self) -> str:
        if not (self._tokenizer and self._held):
            return ""
        return str(self._tokenizer.decode(self._held, skip_special_tokens=self._skip_special))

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
