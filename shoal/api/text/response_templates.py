"""Response templates, which describe how a model marks reasoning and tool calls in its output.

transformers defines their format and parses output by them, and a tokenizer may bring one. That is newer than the
oldest transformers that Shoal supports, so this module also says whether the installed version has it.
"""

from typing import Any

ResponseTemplate = dict[str, Any]

# The parser came in 5.13. Typed tool arguments came in this version.
PARSER_VERSION = "5.15"


def _installed_version() -> str:
    import transformers

    return str(transformers.__version__)


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def can_parse_responses() -> bool:
    """Whether the installed transformers can parse responses."""
    return _release(_installed_version()) >= _release(PARSER_VERSION)


def make_response_parser(template: ResponseTemplate, prompt_suffix: str, tools: list[Any]) -> Any:
    """A transformers `ResponseParser` for the text that follows `prompt_suffix`."""
    from transformers.utils.chat_parsing import ResponseParser

    return ResponseParser(template, prefix=prompt_suffix, tools=tools)
