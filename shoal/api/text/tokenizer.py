"""A model's tokens and templates."""

import inspect
import json
import operator
import re
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from shoal.api.chat import Chat
from shoal.api.results import NOT_A_PROMPT
from shoal.errors import ConfigError, RequestError
from shoal.worker.loading.checkpoint import read_json

_ALWAYS_TOKENISED = 2**20  # characters


class TokenizerFiles(NamedTuple):
    tokenizer: Any  # transformers' own; None if the model has none
    response_template: dict[str, Any] | None  # how the model marks reasoning and tool calls, if that is known

    @classmethod
    def read(cls, folder: Path) -> "TokenizerFiles":
        import transformers  # slow, so it waits until Ray is starting

        if (folder / "tokenizer.json").exists():
            kind: Any = transformers.TokenizersBackend  # which, unlike the other, does not import torch
        elif (folder / "tokenizer.model").exists() or (folder / "vocab.json").exists():
            kind = transformers.AutoTokenizer
        else:
            return cls(None, None)
        try:
            tokenizer = kind.from_pretrained(folder, trust_remote_code=False)
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        except Exception as error:  # tokenizers raises the bare class
            raise ConfigError(f"cannot read the tokenizer in {folder}: {error}") from None
        if not re.search("tool|think", str(tokenizer.chat_template)):
            return cls(tokenizer, tokenizer.response_template)
        from transformers.cli.serving.utils import get_response_template

        config: Any = SimpleNamespace(model_type=read_json(folder / "config.json").get("model_type"))
        return cls(tokenizer, get_response_template(tokenizer, config))


class ModelTokenizer:
    """Without tokenizer files it still takes and gives token ids. Any thread may use it."""

    def __init__(self, files: TokenizerFiles, size: int, eos_ids: Sequence[int]) -> None:
        self.size = size
        self._tokenizer, self.response_template = files
        self.backend: Tokenizer | None = getattr(self._tokenizer, "backend_tokenizer", None)
        listed = (*eos_ids, getattr(self._tokenizer, "eos_token_id", None))
        self.eos_ids = sorted({token for token in listed if token is not None and 0 <= token < size})
        self._template = str(getattr(self._tokenizer, "chat_template", None) or "")
        self.spell = cache(self._spell)

    def encode(
        self,
        prompt: str | Sequence[int] | Chat,
        add_special_tokens: bool | None = None,
        *,
        limit: int = sys.maxsize,
        keep_end: bool = False,
    ) -> list[int]:
        """Text that cannot fit in `limit` tokens is refused, or cut to its end, without the cost of tokenising it."""
        if not isinstance(prompt, str | Chat):
            try:
                return list(map(operator.index, prompt))
            except TypeError:
                raise RequestError(NOT_A_PROMPT) from None
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        if len(text) > _ALWAYS_TOKENISED and len(text) > (most := limit * self._longest_token):
            if not keep_end:
                raise RequestError(f"the prompt has {len(text)} characters, far more than the {limit} tokens allowed")
            text = text[-2 * most :]
        # A chat's template writes the special tokens itself, so more would double BOS.
        return self._encode_text(text, isinstance(prompt, str) if add_special_tokens is None else add_special_tokens)

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        if self.backend is None:
            raise RequestError("this model has no tokenizer files: send token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from None
        # Unlike `encode`, the batch form lets other threads run meanwhile.
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def _render(self, chat: Chat) -> str:
        if not self._template:
            raise RequestError("this model has no chat template: send plain text (--raw) or token ids")
        # Among them is `chat_template`, with which a client could run a template of its own.
        if reserved := sorted(self._render_arguments.intersection(chat.chat_template_kwargs) - {"documents"}):
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}")
        roles = {} if "developer" in self._template else {"developer": "system"}
        messages = [{**message, "role": roles.get(message["role"], message["role"])} for message in chat.messages]
        begins_turn = chat.add_generation_prompt is not False and not chat.continue_final_message
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages,
                tools=[*map(dict, chat.tools)] or None,
                add_generation_prompt=begins_turn,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **chat.chat_template_kwargs,
            )
        except Exception as error:  # a template raises whatever its expressions do
            raise RequestError(f"the model's chat template refuses these messages: {error!s:.500}") from None
        return str(rendered)

    @cached_property
    def _render_arguments(self) -> set[str]:
        return set(inspect.signature(self._tokenizer.apply_chat_template).parameters)

    @cached_property
    def marks_with_special_tokens(self) -> bool:
        marks = json.dumps((self.response_template or {}).get("fields"), ensure_ascii=False).replace("\\", "")
        added = self._tokenizer.added_tokens_decoder.items()
        return any(token.special and id_ not in self.eos_ids and token.content in marks for id_, token in added)

    @property
    def chooses_tools(self) -> bool:
        """Whether it is shown the tools, and its calls can be read."""
        return "tools" in self._template and "tool_calls" in (self.response_template or {}).get("fields", ())

    @cached_property
    def _longest_token(self) -> int:
        """In characters, or more."""
        return max(map(len, self.backend.get_vocab())) if self.backend else 1

    def check_ids(self, what: str, ids: Sequence[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.size:
            bad = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(f"{what} has token id {bad}, but this model's run from 0 to {self.size - 1}")

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode_batch([list(ids)], skip_special_tokens=False)[0]) if self.backend else ""

    def _spell(self, token: int) -> str:
        """One token as it reads within a text. A part of a character goes by its name in the vocabulary."""
        if self.backend is None or (name := self.backend.id_to_token(token)) is None:
            return f"token_id:{token}"
        alone = self.backend.decode([token], skip_special_tokens=False)  # which may have lost its leading space
        text = self.backend.decode([token, token], skip_special_tokens=False)[len(alone) :]
        return str(name if "\ufffd" in alone else text)

    def bytes_of(self, token: int) -> bytes:
        spelt = self.spell(token)
        if self.backend is None or "\ufffd" not in self.backend.decode([token]):
            return spelt.encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", spelt):
            return bytes.fromhex(spelt[3:5])
        alphabet = _byte_alphabet()
        return bytes(map(alphabet.__getitem__, spelt)) if alphabet.keys() >= set(spelt) else spelt.encode()


@cache
def _byte_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {name: byte for byte, name in bytes_to_unicode().items()}
