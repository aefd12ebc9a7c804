"""The model's tokenizer and chat template."""

import inspect
import json
import logging
import operator
import re
import sys
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from shoal.api.chat import Chat
from shoal.api.results import NOT_A_PROMPT, NormalisedPrompt
from shoal.api.text.response_templates import (
    PARSER_VERSION,
    ResponseTemplate,
    can_parse_responses,
    template_for_model_type,
)
from shoal.errors import ConfigError, ContextLengthError, RequestError
from shoal.worker.loading.checkpoint import read_json

_log = logging.getLogger("shoal")
_MAX_UNCHECKED_CHARACTERS = 2**20  # longer text is tokenised only if it might fit


def context_length_error(fault: str, prompt_tokens: int, max_tokens: int, limit: int) -> ContextLengthError:
    """The error for a prompt that is too long. It has OpenAI's words, on which clients shorten their history."""
    words = f"This model's maximum context length is {limit} tokens (context_length_exceeded)"
    return ContextLengthError(f"{fault}. {words}", prompt_tokens, max_tokens, limit)


class TokenizerFiles(NamedTuple):
    """What a checkpoint's tokenizer files hold. They can be read before the workers have loaded the model."""

    tokenizer: Any  # a transformers tokenizer, or None if the model has no tokenizer files
    response_template: ResponseTemplate | None  # None if the model's markup for reasoning and tool calls is not known

    @classmethod
    def read(cls, folder: Path) -> "TokenizerFiles":
        import transformers  # a slow import, so it is done here, while Ray starts

        if (folder / "tokenizer.json").exists():
            tokenizer_class: Any = transformers.TokenizersBackend  # unlike AutoTokenizer, it does not import torch
        elif (folder / "tokenizer.model").exists() or (folder / "vocab.json").exists():
            tokenizer_class = transformers.AutoTokenizer
        else:
            return cls(None, None)
        try:
            tokenizer = tokenizer_class.from_pretrained(folder, trust_remote_code=False)
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()
        except Exception as error:  # tokenizers raises the bare class
            raise ConfigError(f"cannot read the tokenizer in {folder}: {error}") from None
        return cls(tokenizer, _find_response_template(tokenizer, folder))


def _find_response_template(tokenizer: Any, folder: Path) -> ResponseTemplate | None:
    """The tokenizer's own response template; or, if its chat template has tools or reasoning, its model type's."""
    has_markup = re.search("tool|think", str(tokenizer.chat_template))
    if not can_parse_responses():
        if has_markup:
            _log.warning(
                "Warning: this model's reasoning is returned as content, and tool_choice auto is refused. To parse "
                "them, install 'transformers>=%s'.",
                PARSER_VERSION,
            )
        return None
    template: ResponseTemplate | None = getattr(tokenizer, "response_template", None)
    if template is None and has_markup:
        return template_for_model_type(read_json(folder / "config.json").get("model_type"))
    return template


class ModelTokenizer:
    """Converts between text and a model's token ids. Any thread may use it.

    For a model without tokenizer files, `backend` is None, and only prompts of token ids work.
    """

    def __init__(self, files: TokenizerFiles, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self.vocab_size = vocab_size
        self._tokenizer, self.response_template = files
        self.backend: Tokenizer | None = getattr(self._tokenizer, "backend_tokenizer", None)
        candidates = (*eos_ids, getattr(self._tokenizer, "eos_token_id", None))
        self.eos_ids = sorted({token for token in candidates if token is not None and 0 <= token < vocab_size})
        self._chat_template = str(getattr(self._tokenizer, "chat_template", None) or "")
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
        text = prompt if isinstance(prompt, str) else self._apply_chat_template(prompt)
        if len(text) > _MAX_UNCHECKED_CHARACTERS and len(text) > (max_length := limit * self._max_token_length):
            if not truncate:
                fault = f"the prompt has {len(text)} characters, far more than the {limit} tokens allowed"
                raise context_length_error(fault, -(-len(text) // self._max_token_length), 0, limit)  # a lower bound
            text = text[-2 * max_length :]
        # A chat template writes the special tokens itself, so adding them would double BOS.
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

    def _apply_chat_template(self, chat: Chat) -> str:
        if not self._chat_template:
            raise RequestError("this model has no chat template: send plain text (--raw) or token ids")
        # One reserved name is `chat_template`, with which a client could run a template of its own.
        if reserved := sorted(self._reserved_kwargs.intersection(chat.chat_template_kwargs) - {"documents"}):
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}")
        roles = {} if "developer" in self._chat_template else {"developer": "system"}
        messages = [{**message, "role": roles.get(message["role"], message["role"])} for message in chat.messages]
        add_generation_prompt = chat.add_generation_prompt is not False and not chat.continue_final_message
        try:
            rendered = self._tokenizer.apply_chat_template(
                messages,
                tools=[*map(dict, chat.tools)] or None,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **chat.chat_template_kwargs,
            )
        except Exception as error:  # a template raises whatever its expressions do
            raise RequestError(f"the model's chat template refuses these messages: {error!s:.500}") from None
        return str(rendered)

    @cached_property
    def _reserved_kwargs(self) -> set[str]:
        return set(inspect.signature(self._tokenizer.apply_chat_template).parameters)

    @cached_property
    def markup_has_special_tokens(self) -> bool:
        """Whether a tag of the response template is a special token, which detokenisation must then keep."""
        markup = json.dumps((self.response_template or {}).get("fields"), ensure_ascii=False).replace("\\", "")
        added = self._tokenizer.added_tokens_decoder.items()
        return any(token.special and id_ not in self.eos_ids and token.content in markup for id_, token in added)

    @property
    def supports_auto_tool_choice(self) -> bool:
        """Whether the chat template shows tools to the model, and the response template describes its tool calls."""
        return "tools" in self._chat_template and "tool_calls" in (self.response_template or {}).get("fields", ())

    @cached_property
    def _max_token_length(self) -> int:
        """An upper bound on the characters that one token stands for."""
        return max(map(len, self.backend.get_vocab())) if self.backend else 1

    def validate_ids(self, what: str, ids: Sequence[int]) -> None:
        """Raise RequestError if an id is outside the vocabulary. `what` names the ids in the message."""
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
