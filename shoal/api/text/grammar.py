"""Grammars in llguidance's format, for structured output and for tool calls."""

import json
import re
from collections.abc import Mapping

from llguidance import LLMatcher, grammar_from

from shoal.api.chat import Chat
from shoal.api.text.argument_grammar import ArgumentGrammar
from shoal.api.text.format_parser import Start
from shoal.api.text.formats import CALL_ID, CALL_INDEX, NAME, CallFormat, OutputFormat, first_unit, to_json
from shoal.api.text.grammar_checks import schema_grammar
from shoal.api.text.lark import ANY_TEXT, LarkGrammar
from shoal.api.text.schemas import enforceable
from shoal.errors import RequestError
from shoal.request import MAX_SCHEMA_CHARACTERS, StructuredOutputs

_FIELD_REGEXES = {CALL_ID: "/[a-zA-Z0-9]{9}/", CALL_INDEX: "/[0-9]{1,4}/"}
_MAX_GROWTH = 32  # of the rules for calls, over the limit on their tools
_NEWLINES = r'"\n"? "\n"?'

# The form of a forced call, for a model that has none of its own: a JSON list, or for a named tool only its arguments.
JSON_LIST = CallFormat(
    section_open="[",
    head=f'{{"name": "{NAME}", "arguments": ',
    tail="}",
    separator=", ",
    section_close="]",
    object_keys=("name", "arguments"),
)


def structured_output_grammar(spec: StructuredOutputs) -> str:
    try:
        if spec.choice:  # as one lexeme, since the parser would follow each string by itself
            return LLMatcher.grammar_from_lark("start: CHOICE\nCHOICE: " + " | ".join(map(to_json, spec.choice)))
        if spec.regex or spec.grammar:
            return grammar_from("regex", spec.regex) if spec.regex else grammar_from("grammar", str(spec.grammar))
    except ValueError as error:
        raise RequestError(f"the grammar is not valid: {error!s:.500}") from None
    schema = json.loads(str(spec.json or '{"type": "object"}'))
    return schema_grammar(enforceable(schema, strict=spec.strict, subject="the response's schema"))


def _new_lark(chat: Chat, special_tokens: Mapping[str, int]) -> LarkGrammar:
    """Rules are longer than their tools, and may also be shorter, so the limit on characters is met by either."""
    size = sum(len(name) + len(to_json(each.get("parameters") or {})) for name, each in chat.callable_functions.items())
    return LarkGrammar(special_tokens, MAX_SCHEMA_CHARACTERS * (_MAX_GROWTH if size <= MAX_SCHEMA_CHARACTERS else 1))


def json_call_grammar(chat: Chat) -> str:
    """The grammar of a forced call in JSON_LIST's form."""
    lark = _new_lark(chat, {})
    if chat.named_tool:
        return lark.build(
            ArgumentGrammar(lark, chat.callable_functions[chat.named_tool]).expression(JSON_LIST.arguments)
        )
    return lark.build(f"{lark.markup(JSON_LIST.opening)} {_calls_after_opening(lark, JSON_LIST, chat)}")


def turn_grammar(
    output_format: OutputFormat, start: Start, chat: Chat, answer: str | None, special_tokens: Mapping[str, int]
) -> str:
    """The grammar of a turn in the model's own format: free reasoning, and then either calls or an answer.

    If the chat forces a call there is no answer. Otherwise the answer follows the grammar `answer`, or without one is
    free text, which calls may follow.
    """
    lark = _new_lark(chat, {text: id_ for text, id_ in special_tokens.items() if text in output_format.markup})
    calls = output_format.calls
    after_opening = _calls_after_opening(lark, calls, chat) if calls else ""
    choices = [f"{lark.markup(calls.opening)} {after_opening}"] if calls else []
    if not chat.forces_call:
        has_header = output_format.content_opens and start != "answer"
        header = lark.markup(output_format.content_opens[0]) if has_header else ""
        if answer or has_header or not calls:
            choices.append(f"{header} {'@answer' if answer else ANY_TEXT}")
        else:
            choices = _text_or_calls(lark, calls, after_opening)
    body = lark.rule(" | ".join(choices))

    if start != "answer" and output_format.reasoning_open:
        close = output_format.reasoning_close
        reasoning = f"{lark.text_until(close.strip())} {'' if output_format.content_opens else _NEWLINES}"
        if start == "turn":
            # The markup may stand after a newline, which the derived format leaves out.
            reasoning = f'("\\n"? {lark.markup(output_format.reasoning_open.rstrip())} {reasoning})?'
        body = f"{reasoning} {body}"
    grammar = lark.build(body)
    return _with_subgrammar(grammar, "answer", answer) if answer and not chat.forces_call else grammar


def _calls_after_opening(lark: LarkGrammar, calls: CallFormat, chat: Chat) -> str:
    """A section of calls, from the first call's head."""

    def fill(markup: str, name: str) -> str:
        parts = re.split(f"([{CALL_ID}{CALL_INDEX}])", markup.replace(NAME, name))
        return " ".join(_FIELD_REGEXES.get(part) or lark.markup(part) for part in parts if part)

    bodies = []
    for name, function in chat.callable_functions.items():
        written = to_json(name)[1:-1] if calls.object_keys else name
        arguments = ArgumentGrammar(lark, function).expression(calls.arguments)
        bodies.append(f"{fill(calls.head, written)} {arguments} {fill(calls.tail, written)}")
    call = lark.rule(f"({' | '.join(bodies)}) {lark.markup(calls.call_close)}")
    is_parallel = calls.is_parallel and chat.parallel_tool_calls and not chat.named_tool
    further = f"({lark.markup(calls.separator + calls.call_open)} {call})*" if is_parallel else ""
    return lark.rule(f"{call} {further} {lark.markup(calls.section_close)}")


def _text_or_calls(lark: LarkGrammar, calls: CallFormat, after_opening: str) -> list[str]:
    """The choices for free text in which the opening tag of calls is always followed by valid calls."""
    if calls.is_bare:
        first = re.escape((calls.opening + calls.head).lstrip()[0])
        return [f"{lark.markup(calls.opening)} {after_opening}", rf"/[^\s{first}](?s:.*)/"]
    opening = calls.opening.lstrip()
    tag = first_unit(opening) if len(first_unit(opening)) > 1 else opening
    return [f"{lark.text_until(tag)} {lark.markup(opening.removeprefix(tag))} {after_opening}", ANY_TEXT]


def _with_subgrammar(grammar: str, name: str, subgrammar: str) -> str:
    """A grammar in which `@name` stands for another. llguidance takes a list of grammars as JSON, or one as Lark."""

    def as_list(text: str) -> list[dict[str, object]]:
        return json.loads(text)["grammars"] if text.lstrip().startswith("{") else [{"lark_grammar": text}]

    first, *others = as_list(subgrammar)
    return json.dumps({"grammars": [*as_list(grammar), first | {"name": name}, *others]})
