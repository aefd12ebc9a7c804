"""Reads a checkpoint's tokenizer and its templates, or the templates that the settings put in their place."""

import logging
from pathlib import Path
from typing import Any, NamedTuple

from shoal.api.text.formats import NAMED_FORMATS
from shoal.api.text.response_templates import (
    PARSER_VERSION,
    ResponseTemplate,
    can_parse_responses,
    make_response_parser,
)
from shoal.errors import ConfigError
from shoal.worker.loading.checkpoint import read_json
from shoal.worker.loading.tokenizer import load_tokenizer

_log = logging.getLogger("shoal")


class TokenizerFiles(NamedTuple):
    """What a checkpoint's tokenizer files hold. They can be read before the workers have loaded the model."""

    tokenizer: Any  # a transformers tokenizer, or None if the model has no tokenizer files
    response_template: ResponseTemplate | None = None  # transformers' description of the output, if one is given
    format_name: str | None = None  # a key of NAMED_FORMATS, if the settings name one

    @classmethod
    def read(
        cls, folder: Path, chat_template: str | None = None, response_template: str | None = None
    ) -> "TokenizerFiles":
        """Read the folder's files. `chat_template` and `response_template` are the settings of those names."""
        if (tokenizer := load_tokenizer(folder)) is None:
            if chat_template or response_template:
                raise ConfigError(
                    f"{folder} has no tokenizer files, so it can use no chat_template or response_template"
                )
            return cls(None)
        if chat_template:
            tokenizer.chat_template = _read_chat_template(Path(chat_template).expanduser())
        elif not tokenizer.chat_template:  # a multimodal model's processor may have saved it
            tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
        if response_template and response_template.lower() in NAMED_FORMATS:
            return cls(tokenizer, format_name=response_template.lower())
        if response_template:
            return cls(tokenizer, _read_response_template(Path(response_template).expanduser()))
        # A tokenizer's own response template describes what its own chat template makes the model write.
        own = None if chat_template else getattr(tokenizer, "response_template", None)
        if own and not can_parse_responses():
            _log.warning("The model's response template needs transformers %s, so it is not used", PARSER_VERSION)
            own = None
        return cls(tokenizer, own)


def _read_chat_template(file: Path) -> str:
    from jinja2 import TemplateSyntaxError
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        template = file.read_text(encoding="utf-8-sig")
        if file.suffix.lower() == ".json":
            template = read_json(file).get("chat_template", "")
        render_jinja_template([], chat_template=template)  # with no conversations, it only compiles the template
    except (OSError, UnicodeError, TypeError, TemplateSyntaxError) as error:
        raise ConfigError(f"cannot read the chat_template {file}: {error}") from None
    if not template.strip():
        raise ConfigError(f"the chat_template {file} is empty")
    return template


def _read_response_template(file: Path) -> ResponseTemplate:
    if not file.is_file():
        raise ConfigError(f"response_template must be one of {', '.join(NAMED_FORMATS)}, or a file, not {str(file)!r}")
    if not can_parse_responses():
        raise ConfigError(f"a response_template file needs transformers {PARSER_VERSION} or later")
    template = read_json(file)
    try:
        make_response_parser(template, "", [])
    except Exception as error:  # transformers passes on whatever its regular expressions raise
        raise ConfigError(f"{file} is not a response template of transformers: {error}") from None
    return template
