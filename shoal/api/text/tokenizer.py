"""The model's tokenizer and chat template."""

import json
import operator
import re
import sys
from array import array
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property

import numpy as np
from tokenizers import Tokenizer

from shoal.api.chat import Chat
from shoal.api.results import NOT_A_PROMPT, NormalisedPrompt
from shoal.api.text.chat_template import ChatTemplate
from shoal.api.text.tokenizer_files import TokenizerFiles
from shoal.errors import ContextLengthError, RequestError

__all__ = ["NO_TOKENIZER", "ModelTokenizer", "TokenizerFiles", "context_length_error"]

NO_TOKENIZER = "skip_tokenizer_init is set, or this model has no tokenizer files"
_MAX_UNCHECKED_CHARACTERS = 2**20  # longer text is tokenised only if it might fit


def context_length_error(fault: str, prompt_tokens: int, max_tokens: int, limit: int) -> ContextLengthError:
    """The error for a prompt that is too long. It has OpenAI's words, on which clients shorten their history."""
    words = f"This model's maximum context length is {limit} tokens (context_length_exceeded)"
    return ContextLengthError(f"{fault}. {words}", prompt_tokens, max_tokens, limit)


class ModelTokenizer:
    """Converts between text and a model's token ids. Any thread may use it.

    Without tokenizer files, or with `skip_tokenizer_init`, `backend` is None, and only prompts of token ids work.
    """

    def __init__(self, files: TokenizerFiles, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self.vocab_size = vocab_size
        self._tokenizer, self.response_template, format_name = files
        self.backend: Tokenizer | None = getattr(self._tokenizer, "backend_tokenizer", None)
        candidates = (*eos_ids, getattr(self._tokenizer, "eos_token_id", None))
        self.eos_ids = sorted({token for token in candidates if token is not None and 0 <= token < vocab_size})
        self.chat_template: ChatTemplate | None = None
        if self.backend and self._tokenizer.chat_template:
            eos_texts = list(filter(None, map(self.backend.id_to_token, self.eos_ids)))
            reads_calls = "tool_calls" in (self.response_template or {}).get("fields", ())
            self.chat_template = ChatTemplate(
                self._tokenizer, eos_texts, format_name, has_response_template=reads_calls
            )
        self.token_text = cache(self._token_text)
        self.token_bytes = cache(self._token_bytes)

    def encode(
        self,
        prompt: NormalisedPrompt,
        add_special_tokens: bool | None = None,
        *,
        limit: int = sys.maxsize,
        truncate: bool = False,
    ) -> list[int]:
        """A prompt's token ids, of which there may be more than `limit`.

        `limit` only saves the cost of tokenising a huge text that cannot fit. Such a text is refused or, with
        `truncate`, cut from the left. By default, special tokens are added to plain text only.
        """
        if not isinstance(prompt, str | Chat):
            try:
                return list(map(operator.index, prompt))
            except TypeError:
                raise RequestError(NOT_A_PROMPT) from None
        text = prompt if isinstance(prompt, str) else self._render(prompt)
        if len(text) > _MAX_UNCHECKED_CHARACTERS and len(text) > (max_length := limit * self._max_token_length):
            if not truncate:
                fault = f"the prompt has {len(text)} characters, far more than the {limit} tokens allowed"
                raise context_length_error(fault, -(-len(text) // self._max_token_length), 0, limit)  # a lower bound
            text = text[-2 * max_length :]
        # A chat template writes the special tokens itself, so adding them would double BOS.
        return self._encode_text(text, isinstance(prompt, str) if add_special_tokens is None else add_special_tokens)

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        if self.backend is None:
            raise RequestError(f"{NO_TOKENIZER}: send token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the prompt is not valid Unicode at character {error.start}") from None
        # Unlike `encode`, the batch form lets other threads run meanwhile.
        return list(self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)

    def _render(self, chat: Chat) -> str:
        if self.backend is None:
            raise RequestError(f"{NO_TOKENIZER}: send token ids")
        if self.chat_template is None:
            raise RequestError(
                "this model has no chat template: send plain text (--raw) or token ids, or start with --chat-template"
            )
        return self.chat_template.render(chat)

    @cached_property
    def response_markup(self) -> str:
        """A text with every tag of the response template, without the escapes of its regular expressions."""
        return json.dumps((self.response_template or {}).get("fields"), ensure_ascii=False).replace("\\", "")

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The text of each special token, by id."""
        added = self.backend.get_added_tokens_decoder() if self.backend else {}
        return {id_: token.content for id_, token in added.items() if token.special}

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        """The text of each token, special or not, that was added to the vocabulary and that the model has, by id."""
        added = self.backend.get_added_tokens_decoder() if self.backend else {}
        return {id_: token.content for id_, token in added.items() if id_ < self.vocab_size}

    @cached_property
    def _max_token_length(self) -> int:
        """An upper bound on the characters that one token stands for."""
        return max(map(len, self.backend.get_vocab())) if self.backend else 1

    def validate_ids(self, what: str, ids: Sequence[int]) -> None:
        """Raise RequestError if an id is outside the vocabulary. `what` names the ids in the message."""
        with suppress(OverflowError, TypeError):  # for a long list, this is four times as fast as `min` and `max`
            if isinstance(ids, list) and ids and np.asarray(array("I", ids)).max() < self.vocab_size:
                return
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            bad = min(ids) if min(ids) < 0 else max(ids)
            raise RequestError(f"{what} has token id {bad}, but this model's run from 0 to {self.vocab_size - 1}")

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode_batch([list(ids)], skip_special_tokens=False)[0]) if self.backend else ""

    def _token_text(self, token: int) -> str:
        r"""One token's text, as it reads inside a text. A token that is not whole UTF-8 is like `bytes:\xe7\x9a`."""
        data = self.token_bytes(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

    def _token_bytes(self, token: int) -> bytes:
        """One token's UTF-8 bytes, which may be only a part of a character."""
        if self.backend is None or (name := self.backend.id_to_token(token)) is None:
            return f"token_id:{token}".encode()
        once = self.backend.decode([token], skip_special_tokens=False)  # a text's first token may lose its space
        if "\ufffd" in once and re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        if "\ufffd" in once and (alphabet := _byte_alphabet()).keys() >= set(name):
            return bytes(map(alphabet.__getitem__, name))
        return str(self.backend.decode([token, token], skip_special_tokens=False)[len(once) :]).encode()


@cache
def _byte_alphabet() -> dict[str, int]:
    """The byte that each character of a byte-level BPE vocabulary stands for."""
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {name: byte for byte, name in bytes_to_unicode().items()}
