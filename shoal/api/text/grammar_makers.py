"""The functions that make a request's grammar. Given all but the tokenizer, each is a `MakeGrammar`."""

from collections.abc import Mapping

from llguidance import LLMatcher, LLTokenizer

from shoal.api.chat import Chat
from shoal.api.text.argument_grammar import refuse_if_malformed
from shoal.api.text.format_parser import Start
from shoal.api.text.formats import OutputFormat
from shoal.api.text.grammar import json_call_grammar, structured_output_grammar, turn_grammar
from shoal.api.text.grammar_builder import MakeGrammar
from shoal.request import StructuredOutputs
from shoal.worker.scheduling.grammar_process import parser_limits


def for_answer(structure: StructuredOutputs, _: LLTokenizer) -> str:
    return structured_output_grammar(structure)


def for_json_call(chat: Chat, tokenizer: LLTokenizer) -> str:
    return _blame_tools(json_call_grammar(chat), chat, tokenizer)


def for_turn(
    output_format: OutputFormat,
    start: Start,
    chat: Chat,
    answer: MakeGrammar | None,
    added_tokens: Mapping[str, int],
    tokenizer: LLTokenizer,
) -> str:
    """`added_tokens` has the ids of the format's tags. llguidance matches some of them by id, and never as text."""
    special = {text: id_ for text, id_ in added_tokens.items() if tokenizer.is_special_token(id_)}
    grammar = turn_grammar(output_format, start, chat, answer(tokenizer) if answer else None, special)
    return _blame_tools(grammar, chat, tokenizer)


def _blame_tools(grammar: str, chat: Chat, tokenizer: LLTokenizer) -> str:
    """Return the grammar, unless one of the tools makes it invalid: RequestError then names that tool."""
    if LLMatcher.validate_grammar_with_warnings(grammar, tokenizer, limits=parser_limits(grammar))[0]:
        for function in chat.callable_functions.values():
            refuse_if_malformed(function)
    return grammar
