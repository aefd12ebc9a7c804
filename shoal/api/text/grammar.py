"""Grammars in llguidance's format, for structured output and for forced tool calls."""

import json
import subprocess
import sys
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher, grammar_from

from shoal.api.chat import Chat
from shoal.errors import RequestError
from shoal.request import MAX_SCHEMA_CHARACTERS, StructuredOutputs

# JSON's whitespace is fixed, or a model could spend all of its tokens on whitespace.
_FIXED_WHITESPACE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}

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


def _dump_schema(schema: Mapping[str, Any]) -> str:
    return json.dumps({"x-guidance": _FIXED_WHITESPACE, **schema})


def structured_output_grammar(spec: StructuredOutputs) -> str:
    try:
        if spec.choice:
            return LLMatcher.grammar_from_lark("start: " + " | ".join(map(_literal, spec.choice)))
        if spec.regex or spec.grammar:
            return grammar_from("regex", spec.regex) if spec.regex else grammar_from("grammar", str(spec.grammar))
        return LLMatcher.grammar_from_json_schema(_dump_schema(json.loads(str(spec.json or '{"type": "object"}'))))
    except ValueError as error:
        raise RequestError(f"the grammar is not valid: {error!s:.500}") from None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def tool_call_grammar(chat: Chat) -> str:
    """The grammar of a forced tool call: a JSON list of {"name", "arguments"}, or for a named tool only its arguments.

    Each tool's schema is a rule of its own, so that its `$ref`s still start from its own root.
    """
    rules, calls = [], []
    for number, function in enumerate(tool["function"] for tool in chat.tools):
        if chat.named_tool in (None, function["name"]):
            schema = {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
            rules.append(f"arguments{number}: %json {_dump_schema(schema)}")
            opening = _literal(f'{{"name": {_literal(function["name"])}, "arguments": ')
            calls.append(f"arguments{number}" if chat.named_tool else f'{opening} arguments{number} "}}"')
    start = "call" if chat.named_tool else '"[" call (", " call)* "]"' if chat.parallel_tool_calls else '"[" call "]"'
    lark = "\n".join([f"start: {start}", f"call: {' | '.join(calls)}", *rules])
    if len(lark) > MAX_SCHEMA_CHARACTERS:
        raise RequestError(f"the tools that a call is forced among may take at most {MAX_SCHEMA_CHARACTERS} characters")
    return LLMatcher.grammar_from_lark(lark)
