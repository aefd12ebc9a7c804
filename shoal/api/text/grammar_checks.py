"""Questions about a client's grammar or schema, which llguidance answers without the model's tokenizer."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from shoal.errors import RequestError

# JSON's whitespace is fixed, or a model could spend all of its tokens on whitespace.
_FIXED_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

# llguidance recurses along chains of rules, so a long grammar can overflow the stack and end the process. A long one is
# first compiled in a subprocess, on a smaller stack than the server's and the workers' threads have.
_MAX_SAFE_CHARACTERS = 2048
_COMPILE_TIMEOUT_SECONDS = 20
_COMPILE_SCRIPT = """
import resource, sys, threading
from llguidance import LLMatcher, LLTokenizer
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(1 << 20)
grammar = sys.stdin.buffer.read().decode()
threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), grammar).compute_bitmask()).start()
"""


@lru_cache(maxsize=256)
def _compiles_in_subprocess(grammar: str) -> bool:
    command = [sys.executable, "-P", "-c", _COMPILE_SCRIPT]
    return (
        subprocess.run(
            command, input=grammar.encode(), capture_output=True, timeout=_COMPILE_TIMEOUT_SECONDS
        ).returncode
        == 0
    )


def refuse_if_unsafe(grammar: str) -> None:
    """Raise RequestError if compiling this grammar would crash or stall a process."""
    try:
        if len(grammar) > _MAX_SAFE_CHARACTERS and not _compiles_in_subprocess(grammar):
            raise RequestError("the grammar's rules or references are chained too deeply: flatten it")
    except subprocess.TimeoutExpired:
        raise RequestError(f"the grammar takes over {_COMPILE_TIMEOUT_SECONDS} s to compile: simplify it") from None


def dump_schema(schema: Mapping[str, Any]) -> str:
    """A schema as text for llguidance."""
    return json.dumps({"x-guidance": _FIXED_WHITESPACE, **schema})


def _schema_grammar(schema: Mapping[str, Any]) -> str:
    try:
        grammar = LLMatcher.grammar_from_json_schema(dump_schema(schema))
    except ValueError as error:
        raise RequestError(f"the grammar is not valid: {error!s:.500}") from None
    refuse_if_unsafe(grammar)
    return grammar


def schema_error(schema: Mapping[str, Any]) -> str | None:
    """The reason why llguidance cannot compile a schema, or None if it can."""
    is_error, messages = LLMatcher.validate_grammar_with_warnings(_schema_grammar(schema))
    return messages[0] if is_error else None


def _matcher(schema: Mapping[str, Any]) -> LLMatcher:
    """A matcher whose tokens are bytes."""
    return LLMatcher(LLTokenizer("byte"), _schema_grammar(schema), log_level=0)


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
