"""Incremental detokenisation, and stop strings."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache

from tokenizers import Tokenizer
from tokenizers.decoders import ByteLevel, DecodeStream

_CONTEXT_TOKENS = 8  # from the prompt's end: they decide, say, whether the first new token has a leading space
# DecodeStream decodes all pending tokens again for each new one, so a long run of invalid bytes is emitted in parts.
_MAX_PENDING_TOKENS = 32
_MAX_CHARACTER_BYTES = 4
_FIRST_MASK = 0xD800  # decoded text holds no surrogate, so one can stand for a token
_MAX_MASKS = 0x800


@lru_cache(maxsize=8)
def _special_ids(tokenizer: Tokenizer) -> frozenset[int]:
    return frozenset(id_ for id_, token in tokenizer.get_added_tokens_decoder().items() if token.special)


@lru_cache(maxsize=8)
def _whole_texts(tokenizer: Tokenizer) -> dict[int, str] | None:
    """A table for the texts of tokens that are whole characters. None if a token's text may depend on its context."""
    return {} if isinstance(tokenizer.decoder, ByteLevel) else None


@lru_cache(maxsize=16)  # so that a request's choices share the result
def _with_masked_forms(texts: tuple[str, ...], masks: tuple[tuple[int, str], ...]) -> tuple[str, ...]:
    masked = list(texts)
    for mask, token_text in masks:
        masked = [text.replace(token_text, chr(mask)) for text in masked]
    return tuple(dict.fromkeys([*texts, *masked]))


class Detokenizer:
    """Turns tokens into text as they come, holding back a character's first bytes until it is whole.

    `prompt` is the tokens that the output continues. Without a tokenizer, all text is empty.

    `skip_special` spares two kinds of special token. Those in `kept` come out as their text. Those in `masked`, which
    has their texts by id, come out as one character each: stop strings can match that, and `drop_masked` removes it.
    """

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        prompt: Sequence[int],
        skip_special: bool = True,
        kept: Collection[int] = (),
        masked: Mapping[int, str] | None = None,
    ) -> None:
        self._skipped = _special_ids(tokenizer).difference(kept) if tokenizer and skip_special else frozenset()
        hidden = [token for token in masked or () if token in self._skipped][:_MAX_MASKS]
        self._masks = {token: chr(_FIRST_MASK + index) for index, token in enumerate(hidden)}
        self._masked_texts = {ord(mask): (masked or {})[token] for token, mask in self._masks.items()}
        self.has_masks = bool(self._masks)
        self._tokenizer = tokenizer
        self._whole_texts = _whole_texts(tokenizer) if tokenizer else None
        self._stream = DecodeStream(skip_special_tokens=False)
        self._pending: list[int] = []  # tokens whose text has not been emitted
        self._prompt_text = ""
        for token in prompt[-_CONTEXT_TOKENS:]:
            self.add(token)
        # The text of the prompt's pending tokens will come out with the first new text, and must be cut from it.
        self._prompt_text = self._decode(self._pending).removesuffix("\ufffd")

    def add(self, token: int) -> str:
        """Take the next token, and return the text that it completes."""
        if self._tokenizer is None or token in self._skipped:
            return self._masks.get(token, "")
        if not self._pending and (texts := self._whole_texts) is not None:  # the stream need not see such a token
            if (text := texts.get(token)) is None:
                text = texts[token] = "" if "\ufffd" in (alone := self._decode([token])) else alone
            if text:
                return text
        self._pending.append(token)
        try:
            text = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers raises the bare class when a new token changes the text of earlier ones
            self._stream = DecodeStream(skip_special_tokens=False)
            self._stream.step(self._tokenizer, token)  # or the next token would be decoded as a text's first
            text = self._decode(self._pending)
        if text is not None:
            return self._emit(text)
        return self._emit_invalid_bytes() if len(self._pending) > _MAX_PENDING_TOKENS else ""

    def _emit_invalid_bytes(self) -> str:
        """Emit all pending tokens but the last few, which may yet begin a valid character."""
        head, tail = self._pending[:-_MAX_CHARACTER_BYTES], self._pending[-_MAX_CHARACTER_BYTES:]
        if self._decode(head) + self._decode(tail) != self._decode(self._pending):
            return ""  # the split would fall inside a character
        self._stream = DecodeStream(skip_special_tokens=False)
        return self._emit(self._decode(head)) + "".join(map(self.add, tail))

    def flush(self) -> str:
        """Return the pending text, at the output's end."""
        return self._emit(self._decode(self._pending))

    def with_masked_forms(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """These texts, and each as `add` would give it if the masked tokens in it were generated as such."""
        return _with_masked_forms(texts, tuple(self._masked_texts.items()))

    def unmask(self, text: str) -> str:
        return text.translate(self._masked_texts)

    def drop_masked(self, text: str) -> str:
        return text.translate(dict.fromkeys(self._masked_texts)) if self._masks else text

    def _decode(self, tokens: list[int]) -> str:
        if not (self._tokenizer and tokens):
            return ""
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def _emit(self, text: str) -> str:
        text = text.removeprefix(self._prompt_text)
        self._pending, self._prompt_text = [], ""
        return text


class StopStrings:
    """Ends streamed text at its first stop string, holding back any suffix that may be the start of one.

    With `keep`, the stop string itself is a part of the text.
    """

    def __init__(self, stops: Sequence[str], *, keep: bool = False) -> None:
        self._keep = keep
        self.stopped = False
        self.found: str | None = None  # the stop string that ended the text
        self._stops = stops
        self._pending = ""

    def add(self, text: str, *, may_stop: bool = True) -> str:
        """Take the next text, and return what can be sent. Unless `may_stop`, a stop string is ordinary text."""
        if not self._stops:
            return text
        seen, text = len(self._pending), self._pending + text
        found = [(at, len(stop)) for stop in self._stops if (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0]
        if found and may_stop:
            self.stopped, self._pending = True, ""
            at, length = min(found)
            self.found = text[at : at + length]
            return text[: at + length * self._keep]
        first = max(0, len(text) - max(map(len, self._stops)) + 1)
        starts = (at for at in range(first, len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        split = next(starts, len(text))
        self._pending = text[split:]
        return text[:split]

    def flush(self) -> str:
        """Return the text that was held back, at the output's end."""
        pending, self._pending = self._pending, ""
        return pending
