"""Response templates, which describe how a model marks reasoning and tool calls in its output.

transformers defines their format, and its `ResponseParser` follows them. That parser is newer than the oldest
transformers that Shoal supports, so this module also says which requests the installed version can serve.
"""

from functools import cache
from typing import Any

from shoal.errors import RequestError

ResponseTemplate = dict[str, Any]

PARSER_VERSION = "5.13"  # the first transformers with `ResponseParser`
_TYPED_ARGUMENTS_VERSION = "5.15"  # the first whose parser converts arguments to the types in the tool's schema


def _qwen_template(end_tokens: str, tool_calls: dict[str, Any]) -> ResponseTemplate:
    """Whitespace before a tag counts as a part of the tag, so that it does not come out as content."""
    fields = {
        "reasoning_content": {"open": "<think>", "close": "</think>", "content": "text"},
        "tool_calls": tool_calls | {"repeats": True},
        "content": {"close_pattern": rf"\s*<\|(?:{end_tokens})\|>", "content": "text"},
    }
    return {"start_anchor": "<|im_start|>assistant\n", "fields": fields}


# <tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>
_QWEN_JSON = _qwen_template(
    "im_end|endoftext|eot_id",
    {
        "open_pattern": r"\s*<tool_call>",
        "close": "</tool_call>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
)
# <tool_call><function=weather><parameter=city>Oslo</parameter></function></tool_call>
_QWEN_XML = _qwen_template(
    "im_end|endoftext",
    {
        "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>\n]+)>",
        "close_pattern": r"</function>\s*</tool_call>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</parameter>"},
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
    },
)
# By `model_type`, for checkpoints whose tokenizer has no response template of its own.
BUILT_IN_TEMPLATES = {
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next"), _QWEN_JSON),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"), _QWEN_XML),
}


def _installed_version() -> str:
    import transformers

    return str(transformers.__version__)


@cache
def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, version.split(".")[:2]))


def _has_transformers(version: str) -> bool:
    return _release(_installed_version()) >= _release(version)


def can_parse_responses() -> bool:
    """Whether the installed transformers has a response parser. Without one, all output is content."""
    return _has_transformers(PARSER_VERSION)


def require_tool_call_parser(template: ResponseTemplate) -> None:
    """Raise RequestError unless the installed transformers can parse this template's tool calls."""
    is_json = template["fields"]["tool_calls"].get("content") == "json"  # in other markup, every value is text
    needed = PARSER_VERSION if is_json else _TYPED_ARGUMENTS_VERSION
    if not _has_transformers(needed):
        raise RequestError(
            f"reading this model's own tool calls needs transformers {needed}, but {_installed_version()} is "
            f"installed: install 'transformers>={needed}', or set tool_choice to required, or to a function"
        )


def make_response_parser(template: ResponseTemplate, prompt_suffix: str, tools: list[Any]) -> Any:
    """A transformers `ResponseParser` for the text that follows `prompt_suffix`."""
    from transformers.utils.chat_parsing import ResponseParser

    if _has_transformers(_TYPED_ARGUMENTS_VERSION):
        return ResponseParser(template, prefix=prompt_suffix, tools=tools)
    return ResponseParser(template, prefix=prompt_suffix)
