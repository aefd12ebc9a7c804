"""Text in and out: the chat template, tokens, and stop strings."""

import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from shoal.api.results import Prompt
from shoal.errors import ConfigError, RequestError
from shoal.worker.checkpoint import read_json

_CONTEXT_TOKENS = 8  # of the prompt, that decide how the first new token is spelt


class Vocabulary:
    """A model's tokens. Without tokenizer files it still takes and gives token ids."""

    def __init__(self, folder: Path, size: int, eos_ids: int | list[int] | None) -> None:
        from transformers import AutoTokenizer  # slow, so it waits until Ray is starting

        self.size = size
        self._tokenizer: Any = None
        self.backend: Tokenizer | None = None
        if any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            try:
                self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
                self.backend = self._tokenizer.backend_tokenizer
            except Exception as error:  # tokenizers raises the bare class
                raise ConfigError(f"cannot read the tokenizer in {folder}: {error}") from None
        sources = (
            read_json(folder / "generation_config.json").get("eos_token_id"),
            eos_ids,
            getattr(self._tokenizer, "eos_token_id", None),
        )
        listed = [token for ids in sources for token in (ids if isinstance(ids, list) else [ids])]
        self.eos_ids = sorted({token for token in listed if token is not None and 0 <= token < self.size})

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self._encode_text(prompt, add_special_tokens=True)
        try:
            if len(prompt) and all(isinstance(message, Mapping) for message in prompt):
                # The template writes the special tokens itself; adding them again would double BOS.
                return self._encode_text(self._render(prompt), add_special_tokens=False)
            return list(map(operator.index, prompt))  # type: ignore[arg-type]
        except TypeError:
            raise RequestError("a prompt must be text, a list of token ids, or a list of chat messages") from None

    def _encode_text(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self.backend is None:
            raise RequestError("this model has no tokenizer files: send token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def _render(self, messages: Sequence[Any]) -> str:
        if not getattr(self._tokenizer, "chat_template", None):
            raise RequestError("this model has no chat template: send plain text (--raw) or token ids")
        if not all(isinstance(message.get(key), str) for message in messages for key in ("role", "content")):
            raise RequestError("each chat message needs a role and content, both text")
        try:
            chat = [dict(message) for message in messages]
            return str(self._tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        except TemplateError as error:
            raise RequestError(f"the model's chat template refuses these messages: {error}") from None

    def check_ids(self, what: str, ids: Sequence[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.size:
            bad = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(f"{what} has token id {bad}, but this model's run from 0 to {self.size - 1}")

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False)) if self.backend else ""

    def spell(self, token: int) -> str:
        """One token as it reads within a text. A part of a character goes by its name in the vocabulary."""
        if self.backend is None or (name := self.backend.id_to_token(token)) is None:
            return f"token_id:{token}"
        alone = self.decode([token])  # which may have lost its leading space
        text = self.decode([token, token])[len(alone) :]
        return str(name) if "\ufffd" in alone else text


class Detokenizer:
    """Turns tokens into text as they come, holding back the start of a character until it is whole."""

    def __init__(self, tokenizer: Tokenizer | None, prompt: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._stream = DecodeStream(skip_special_tokens=True)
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
            self._stream = DecodeStream(skip_special_tokens=True)
            self._stream.step(self._tokenizer, token)  # so that the next token is not spelt as a text's first
            text = self._decode_held()
        return "" if text is None else self._speak(text)

    def flush(self) -> str:
        return self._speak(self._decode_held())

    def _decode_held(self) -> str:
        return str(self._tokenizer.decode(self._held)) if self._tokenizer and self._held else ""

    def _speak(self, text: str) -> str:
        text = text.removeprefix(self._owed)
        self._held, self._owed = [], ""
        return text


class StopStrings:
    """Passes text on, holding back an ending that may be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def add(self, text: str, *, may_stop: bool = True) -> str:
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        found = [at for stop in self._stops if (at := text.find(stop, max(0, seen - len(stop) + 1))) >= 0]
        if found and may_stop:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        first = max(0, len(text) - max(map(len, self._stops)) + 1)
        starts = (at for at in range(first, len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        keep = next(starts, len(text))
        self._held = text[keep:]
        return text[:keep]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
