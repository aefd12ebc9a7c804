"""Questions about a client's grammar or schema, which llguidance answers without the model's tokenizer.

Any of them may take long or crash, so they are asked only while `GrammarBuilder` builds a grammar in its own process.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from shoal.errors import RequestError
from shoal.worker.scheduling.grammar_process import parser_limits

# JSON's whitespace is fixed, or a model could spend all of its tokens on whitespace.
_FIXED_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def dump_schema(schema: Mapping[str, Any]) -> str:
    """A schema as text for llguidance."""
    return json.dumps({"x-guidance": _FIXED_WHITESPACE, **schema})


def schema_grammar(schema: Mapping[str, Any]) -> str:
    try:
        return LLMatcher.grammar_from_json_schema(dump_schema(schema))
    except ValueError as error:
        raise RequestError(f"the grammar is not valid: {error!s:.500}") from None


def schema_error(schema: Mapping[str, Any]) -> str | None:
    """The reason why llguidance cannot compile a schema, or None if it can."""
    grammar = schema_grammar(schema)
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar, limits=parser_limits(grammar))
    return messages[0] if is_error else None


def can_enforce_on_strings(keyword: str, value: str) -> bool:
    """Whether llguidance takes a `format` or a `pattern` within its default limits, since a schema may have many."""
    return not LLMatcher.validate_grammar_with_warnings(schema_grammar({"type": "string", keyword: value}))[0]


def _matcher(schema: Mapping[str, Any]) -> LLMatcher:
    """A matcher whose tokens are bytes."""
    grammar = schema_grammar(schema)
    return LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=parser_limits(grammar))


def matches_pattern(pattern: str, names: Sequence[str]) -> list[str]:
    """The names that match a schema's regular expression. Unlike Python's `re`, llguidance takes linear time."""
    matcher = _matcher({"type": "string", "pattern": pattern})
    encoded = {name: [*json.dumps(name, ensure_ascii=False).encode()] for name in names}
    return [name for name, data in encoded.items() if matcher.validate_tokens(data) == len(data)]


def pattern_allows_others(pattern: str, names: Sequence[str]) -> bool:
    """Whether any key but these matches a schema's regular expression, or llguidance cannot say."""
    others = {"properties": dict.fromkeys(names, False), "patternProperties": {pattern: {}}}
    matcher = _matcher({"type": "object", "additionalProperties": False} | others)
    return matcher.is_error() or matcher.validate_tokens([*b'{"']) == 2
