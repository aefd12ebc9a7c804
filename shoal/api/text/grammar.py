"""From the form that a request asks for to a grammar for llguidance."""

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

# With free whitespace, a model can spend all of its tokens on it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_ARGUMENTS = {"type": "object", "additionalProperties": False}

# llguidance recurses along chains of rules, so a long grammar can overflow the stack and end the process. Each is first
# tried in a process of its own, on a smaller stack than the server's and the workers' threads have.
_SAFE_CHARACTERS = 2048
_TRIAL_SECONDS = 20
_TRIAL = """
import resource, sys, threading
from llguidance import LLMatcher, LLTokenizer
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(1 << 20)
grammar = sys.stdin.buffer.read().decode()
threading.Thread(target=lambda: LLMatcher(LLTokenizer("byte"), grammar).compute_bitmask()).start()
"""


@lru_cache(maxsize=256)
def _survives_trial(grammar: str) -> bool:
    command = [sys.executable, "-P", "-c", _TRIAL]
    return subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_TRIAL_SECONDS).returncode == 0


def refuse_if_unsafe(grammar: str) -> None:
    try:
        if len(grammar) > _SAFE_CHARACTERS and not _survives_trial(grammar):
            raise RequestError("the grammar's rules or references are chained too deeply: flatten it")
    except subprocess.TimeoutExpired:
        raise RequestError(f"the grammar takes over {_TRIAL_SECONDS} s to compile: simplify it") from None


def _spaced(schema: Mapping[str, Any]) -> str:
    return json.dumps({"x-guidance": _SPACING, **schema})


def structured_grammar(form: StructuredOutputs) -> str:
    try:
        if form.choice:
            return LLMatcher.grammar_from_lark("start: " + " | ".join(map(_literal, form.choice)))
        if form.regex or form.grammar:
            return grammar_from("regex", form.regex) if form.regex else grammar_from("grammar", str(form.grammar))
        return LLMatcher.grammar_from_json_schema(_spaced(json.loads(str(form.json or '{"type": "object"}'))))
    except ValueError as error:
        raise RequestError(f"the grammar is not valid: {error!s:.500}") from None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def tool_grammar(chat: Chat) -> str:
    """A JSON list of calls, each {"name", "arguments"}; or for a named tool, its arguments alone.

    Each schema is a rule of its own, so that its references still start from its own root.
    """
    rules, calls = [], []
    for number, function in enumerate(tool["function"] for tool in chat.tools):
        if chat.named_tool in (None, function["name"]):
            schema = {"type": "object", **(function.get("parameters") or _NO_ARGUMENTS)}
            rules.append(f"arguments{number}: %json {_spaced(schema)}")
            opening = _literal(f'{{"name": {_literal(function["name"])}, "arguments": ')
            calls.append(f"arguments{number}" if chat.named_tool else f'{opening} arguments{number} "}}"')
    start = "call" if chat.named_tool else '"[" call (", " call)* "]"' if chat.parallel_tool_calls else '"[" call "]"'
    lark = "\n".join([f"start: {start}", f"call: {' | '.join(calls)}", *rules])
    if len(lark) > MAX_SCHEMA_CHARACTERS:
        raise RequestError(f"the tools that a call is forced among may take at most {MAX_SCHEMA_CHARACTERS} characters")
    return LLMatcher.grammar_from_lark(lark)
