"""How a request's output is constrained and parsed, which depends on its tools, its format and the model's markup."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from shoal.api.chat import Chat
from shoal.api.text import grammar_makers
from shoal.api.text.format_parser import FormatParser, Start
from shoal.api.text.formats import OutputFormat
from shoal.api.text.grammar import JSON_LIST
from shoal.api.text.grammar_builder import MakeGrammar
from shoal.api.text.parsers import ArgumentsParser, OutputParser, TemplateParser
from shoal.api.text.tokenizer import ModelTokenizer
from shoal.request import StructuredOutputs

# This much of the prompt's end is searched for a tag that the chat template has opened, such as <think>.
_PROMPT_SUFFIX_TOKENS = 4096


@dataclass(frozen=True)
class OutputPlan:
    """What all the choices of one request share.

    Attributes:
        make_grammar: Makes the constraint for the workers, or None if the output is free.
        make_parser: Makes a choice's parser.
        markup: A text with every tag that the parser reads. Special tokens among them must reach it.
        is_plain: The output is one text without markup, so stop strings apply to all of it.
    """

    make_grammar: MakeGrammar | None = None
    make_parser: Callable[[], OutputParser] = OutputParser
    markup: str = ""
    is_plain: bool = True


def plan_output(
    tokenizer: ModelTokenizer,
    chat: Chat | None,
    prompt: list[int],
    structure: StructuredOutputs | None,
) -> OutputPlan:
    """Plan one request."""
    forces_call = chat is not None and chat.forces_call
    answer = _answer_maker(structure) if structure and not forces_call else None
    if chat is None or tokenizer.chat_template is None:
        return OutputPlan(answer)
    output_format, functions = tokenizer.chat_template.output_format, chat.callable_functions
    if forces_call and not tokenizer.chat_template.has_own_calls:
        return _plan_json_call(chat)
    if answer and not functions and not output_format.content_opens:
        return OutputPlan(answer)

    is_narrowed = 0 < len(functions) < len(chat.tools)
    needs_grammar = forces_call or answer or is_narrowed or any(each.get("strict") for each in functions.values())
    if tokenizer.response_template and not needs_grammar:
        suffix = tokenizer.decode(prompt[-_PROMPT_SUFFIX_TOKENS:])
        make_template_parser = partial(TemplateParser, chat, tokenizer.response_template, suffix)
        return OutputPlan(None, make_template_parser, tokenizer.response_markup, is_plain=False)

    output_format = output_format if functions else replace(output_format, calls=None)
    if output_format == OutputFormat():
        return OutputPlan()
    start = _find_start(output_format, chat, tokenizer.decode(prompt[-_PROMPT_SUFFIX_TOKENS:]))
    make_parser = partial(
        FormatParser,
        output_format,
        functions,
        start,
        single_call=not chat.parallel_tool_calls,
        is_continuation=chat.continue_final_message,
    )
    grammar = None
    if needs_grammar:
        tags = {text: id_ for id_, text in tokenizer.added_tokens.items() if text in output_format.markup}
        grammar = partial(grammar_makers.for_turn, output_format, start, _only_tools(chat), answer, tags)
    return OutputPlan(grammar, make_parser, output_format.markup, is_plain=False)


@lru_cache(maxsize=16)  # the builder then knows the function, and need not hash it again for each prompt of a request
def _answer_maker(structure: StructuredOutputs) -> MakeGrammar:
    return partial(grammar_makers.for_answer, structure)


def _plan_json_call(chat: Chat) -> OutputPlan:
    """The plan for a forced call of a model that has no format for calls."""
    grammar = partial(grammar_makers.for_json_call, _only_tools(chat))
    if chat.named_tool:
        return OutputPlan(grammar, partial(ArgumentsParser, chat.named_tool))
    return OutputPlan(grammar, partial(FormatParser, OutputFormat(calls=JSON_LIST), chat.callable_functions))


def _find_start(output_format: OutputFormat, chat: Chat, prompt_suffix: str) -> Start:
    opening, close = output_format.reasoning_open.strip(), output_format.reasoning_close.strip()
    if chat.continue_final_message:
        begun = chat.messages[-1]["content"].lstrip()
        return "reasoning" if opening and begun.startswith(opening) and close not in begun else "answer"
    if opening and prompt_suffix.rstrip().endswith(opening):
        return "reasoning"
    is_closed = close and not output_format.content_opens and prompt_suffix.rstrip().endswith(close)
    return "answer" if is_closed else "turn"


def _only_tools(chat: Chat) -> Chat:
    """The part of a chat that its grammar depends on, as plain JSON values. The turns of a conversation share it."""
    tools, choice = json.loads(json.dumps([chat.tools, chat.tool_choice], default=dict))
    return Chat([{"role": "user", "content": ""}], tools, choice, chat.parallel_tool_calls)
