"""Response templates, which describe how a model marks reasoning and tool calls in its output.

transformers defines their format, has templates for some model types, and parses output by them. All that is newer than
the oldest transformers that Shoal supports, so this module also says whether the installed version has it.
"""

from types import SimpleNamespace
from typing import Any

from shoal.errors import RequestError

ResponseTemplate = dict[str, Any]

# The parser came in 5.13. Its templates for known models, and typed tool arguments, came in this version.
PARSER_VERSION = "5.15"


def _installed_version() -> str:
    import transformers

    return str(transformers.__version__)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def can_parse_responses() -> bool:
    """Whether the installed transformers can parse responses. If it cannot, all output is content."""
    return _release(_installed_version()) >= _release(PARSER_VERSION)


def require_tool_call_parser() -> None:
    """Raise RequestError unless the installed transformers can parse a model's own tool calls."""
    if not can_parse_responses():
        raise RequestError(
            f"reading a model's own tool calls needs transformers {PARSER_VERSION}, but {_installed_version()} is "
            f"installed: install 'transformers>={PARSER_VERSION}', or set tool_choice to required, or to a function"
        )


def template_for_model_type(model_type: str | None) -> ResponseTemplate | None:
    """The template that transformers has for checkpoints of this type whose tokenizer brings none, if it has one."""
    from transformers.cli.serving.utils import get_response_template

    config: Any = SimpleNamespace(model_type=model_type)
    return get_response_template(None, config)


def make_response_parser(template: ResponseTemplate, prompt_suffix: str, tools: list[Any]) -> Any:
    """A transformers `ResponseParser` for the text that follows `prompt_suffix`."""
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser(template, prefix=prompt_suffix, tools=tools)
