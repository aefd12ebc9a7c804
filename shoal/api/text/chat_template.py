"""A model's chat template: what it can render, its output format, and the rendering of a `Chat`."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any

from shoal.api.chat import Chat
from shoal.api.text import history, probing
from shoal.api.text.formats import HERMES, NAMED_FORMATS, OutputFormat, to_json
from shoal.api.text.history import Message
from shoal.api.text.probing import CONTENT, IDS, NAMES, QUESTION, REASONING, STRINGS, call_message
from shoal.errors import RequestError

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_SYSTEM, _RESULT = "zqSystem", "zqResult"


def _message(role: str, content: str) -> Message:
    return {"role": role, "content": content}


_USER, _ANSWER = _message("user", QUESTION), _message("assistant", CONTENT)


@dataclass(frozen=True)
class _Dialect:
    """The form in which a template takes messages, where templates differ."""

    content_as_parts: bool = False  # content is a list of text parts
    arguments_as_text: bool = False  # a call's arguments are JSON text, and not an object
    reasoning_key: str = "reasoning_content"
    content_as_reasoning: bool = False  # a message with calls may have content or reasoning, but not both
    make_id: Callable[[str, str, int], str] | None = None

    def convert(self, messages: Sequence[Message]) -> list[Message]:
        return list(map(self._convert, history.replace_ids([*messages], self.make_id) if self.make_id else messages))

    def _convert(self, given: Message) -> Message:
        message = dict(given)
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [call | {"function": self._convert_function(call["function"])} for call in calls]
            if self.content_as_reasoning and "reasoning_content" in message:
                joined = f"{message['reasoning_content']}\n\n{message['content']}".strip()
                message |= {"reasoning_content": joined, "content": ""}
        if "reasoning_content" in message:
            message[self.reasoning_key] = message["reasoning_content"]
        if self.content_as_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        return message

    def _convert_function(self, function: Message) -> Message:
        arguments = function["arguments"]
        if self.arguments_as_text:
            return function | {"arguments": arguments if isinstance(arguments, str) else to_json(arguments)}
        return function | {"arguments": history.arguments_object(arguments)}


class ChatTemplate:
    """Renders chats with a transformers tokenizer's chat template. Any thread may use it.

    The constructor renders probe messages, to learn what the template takes and how the model writes. `eos_texts` are
    the tokens that end the model's output. `format_name` is a key of NAMED_FORMATS, which replaces the derived format.
    `has_response_template` says that calls are read by a transformers response template.

    Attributes:
        output_format: How the model marks reasoning and calls. If it has no format for calls, the prompt asks for
            HERMES, and so that stands here.
        has_own_calls: Whether the format for calls is the model's own.
    """

    def __init__(
        self,
        tokenizer: Any,
        eos_texts: Sequence[str],
        format_name: str | None = None,
        *,
        has_response_template: bool = False,
    ) -> None:
        self._tokenizer = tokenizer
        self._source = str(tokenizer.chat_template)
        self._reserved_kwargs = set(inspect.signature(tokenizer.apply_chat_template).parameters) - {"documents"}
        self._nearest_effort = cache(self._find_nearest_effort)
        self._dialect = _Dialect()
        self._renders_calls = self._probe_dialect()
        self._probe_roles()
        self._choose_format(eos_texts, format_name)
        self._explains_calls = not self._shows_tools if self.has_own_calls else not has_response_template

    def _apply(self, messages: Sequence[Message], tools: Sequence[Any], **options: Any) -> str:
        converted = self._dialect.convert(messages)
        return str(self._tokenizer.apply_chat_template(converted, tools=[*tools] or None, tokenize=False, **options))

    def _probe(self, *messages: Message, **variables: Any) -> str:
        """The rendering of probe messages with the probe tools, which is empty if the template refuses them."""
        is_prompt = messages[-1]["role"] != "assistant"
        try:
            return self._apply(messages, probing.TOOLS, add_generation_prompt=is_prompt, **variables)
        except Exception:  # a template raises whatever its expressions do
            return ""

    def _adopt(self, candidates: Sequence[_Dialect], works: Callable[[], object]) -> bool:
        """Take the first of these dialects that `works`, and return whether one did."""
        before = self._dialect
        for self._dialect in candidates:
            if works():
                return True
        self._dialect = before
        return False

    def _probe_dialect(self) -> bool:
        """Find the template's dialect, and return whether it renders tool calls."""
        self._adopt([_Dialect(), _Dialect(content_as_parts=True)], lambda: QUESTION in self._probe(_USER))
        call = call_message(STRINGS)

        def shows_call() -> bool:
            text = self._probe(_USER, call).partition(QUESTION)[2]
            return NAMES[0] in text and all(value in text for value in STRINGS.values()) and str(STRINGS) not in text

        candidates = [
            replace(self._dialect, make_id=make_id, arguments_as_text=as_text)
            for make_id, as_text in product((None, history.named_id), (False, True))
        ]
        renders_calls = self._adopt(candidates, shows_call)
        if renders_calls and not self._probe(_USER, call | {"tool_calls": [call["tool_calls"][0] | {"id": "call_1"}]}):
            self._dialect = replace(self._dialect, make_id=history.short_id)

        reasoning, thinking = {"reasoning_content": REASONING}, {"enable_thinking": True, "thinking": True}
        self._adopt(
            [replace(self._dialect, reasoning_key=key) for key in _REASONING_KEYS],
            lambda: any(REASONING in self._probe(_USER, last | reasoning, **thinking) for last in (_ANSWER, call)),
        )
        if renders_calls and not self._probe(_USER, call | reasoning | {"content": CONTENT}):
            self._dialect = replace(self._dialect, content_as_reasoning=True)
        return renders_calls

    def _probe_roles(self) -> None:
        def shows_in_order(*messages: Message) -> bool:
            return bool(re.search(".*".join(m["content"] for m in messages), self._probe(*messages), re.DOTALL))

        def shows_anywhere(role: str) -> bool:
            first, second, late = (_message(role, f"{_SYSTEM}{place}") for place in "ABC")
            return shows_in_order(first, second, _USER, _ANSWER, late, _message("user", _RESULT))

        self._shows_tools = probing.DESCRIPTION in self._probe(_USER)
        self._shows_first_system = _SYSTEM in self._probe(_message("system", _SYSTEM), _USER)
        self._shows_leading_systems = shows_in_order(*(_message("system", _SYSTEM + place) for place in "AB"), _USER)
        self._shows_any_system = shows_anywhere("system")
        knows_developer = "developer" in self._source and _SYSTEM in self._probe(_message("developer", _SYSTEM), _USER)
        self._keeps_developer = knows_developer and (shows_anywhere("developer") or not self._shows_any_system)
        result = _message("tool", _RESULT) | {"tool_call_id": IDS[0], "name": NAMES[0]}
        self._shows_results = _RESULT in self._probe(_USER, call_message(STRINGS), result)
        self._shows_results_without_call = _RESULT in self._probe(_USER, result)
        self._shows_parallel_calls = NAMES[1] in self._probe(_USER, call_message({}, {})).partition(QUESTION)[2]

    def _choose_format(self, eos_texts: Sequence[str], format_name: str | None) -> None:
        def render(messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
            return self._probe(_USER, *messages, **variables).partition(QUESTION)[2]

        found = probing.derive_format(render, self._source, eos_texts)
        has_tags = "tool" in self._source and not (found.calls and found.calls.is_bare)
        if not found.reasoning_open and (has_tags or probing.THINK_TAGS[0] in self._tokenizer.get_added_vocab()):
            # Fine-tuning often teaches these tags, and leaves the template as it was.
            found = replace(found, reasoning_open=probing.THINK_TAGS[0], reasoning_close=probing.THINK_TAGS[1])
        if format_name:
            named = NAMED_FORMATS[format_name]
            found = replace(found, calls=named.calls) if named.calls and not named.reasoning_open else named
        self.has_own_calls = found.calls is not None
        self.output_format: OutputFormat = replace(found, calls=found.calls or HERMES)

    def _find_nearest_effort(self, effort: str) -> str:
        """The reasoning effort that the template takes and that is nearest to this one. Only "none" is near "none"."""
        level = _EFFORTS.index(effort)
        by_distance = sorted(_EFFORTS[bool(level) :], key=lambda other: abs(_EFFORTS.index(other) - level))
        return next((other for other in by_distance if self._probe(_USER, reasoning_effort=other)), effort)

    def render(self, chat: Chat) -> str:
        """The prompt's text. Raise RequestError if the template refuses the chat in every form."""
        # One reserved name is `chat_template`, with which a client could run a template of its own.
        if reserved := sorted(self._reserved_kwargs.intersection(chat.chat_template_kwargs)):
            raise RequestError(f"chat_template_kwargs may not set {reserved[0]}")
        options = dict(chat.chat_template_kwargs)
        if options.get("reasoning_effort") in _EFFORTS:
            options["reasoning_effort"] = self._nearest_effort(options["reasoning_effort"])
        options["continue_final_message"] = chat.continue_final_message
        options["add_generation_prompt"] = chat.add_generation_prompt is not False and not chat.continue_final_message
        errors = []
        for messages, tools in self._forms(chat):
            try:
                return self._apply(messages, tools, **options)
            except Exception as error:  # a template raises whatever its expressions do
                errors.append(error)
        raise RequestError(f"the model's chat template refuses these messages: {errors[-1]!s:.500}")

    def _forms(self, chat: Chat) -> Iterator[tuple[list[Message], list[Any]]]:
        """The chat's messages and tools in the forms to try, each further than the last from what the client sent."""
        messages, tools = self._adapt(chat), [*map(dict, chat.tools)]
        yield messages, tools
        defaults = {"description": "", "parameters": {"type": "object", "properties": {}}}
        for index, tool in enumerate(tools):
            given = {key: value for key, value in tool["function"].items() if value is not None}
            tools[index] = tool | {"function": given | {key: given.get(key, defaults[key]) for key in defaults}}
        yield messages, tools
        yield (messages := history.name_results(messages)), tools
        messages = history.fold_system_messages(messages, keep_first=self._shows_first_system)
        yield (messages := history.merge_turns(messages)), tools
        if headers := self.output_format.content_opens:
            messages = history.drop_markup(messages, [*headers, self.output_format.reasoning_open])
        yield (messages := history.open_with_user(history.merge_turns(history.drop_empty_answers(messages)))), tools
        if self._shows_tools and tools:  # the template may be unable to print these schemas
            yield history.describe_tools(messages, tools, self.output_format.calls), []
        messages = history.write_calls_as_text(messages, self.output_format.calls or HERMES)
        yield history.merge_turns(history.write_results_as_text(messages)), tools

    def _adapt(self, chat: Chat) -> list[Message]:
        """The chat's messages, rewritten wherever the probes showed that the template would drop or refuse them."""
        roles = {} if self._keeps_developer else {"developer": "system"}
        messages = [{**message, "role": roles.get(message["role"], message["role"])} for message in chat.messages]
        calls = self.output_format.calls or HERMES
        if chat.callable_functions and (self._explains_calls or not self._shows_tools):
            hidden_tools = () if self._shows_tools else chat.tools
            messages = history.describe_tools(messages, hidden_tools, calls if self._explains_calls else None)
        if not self._shows_any_system:
            kept = max(history.count_leading(messages, ["system"]) - 1, 0) if self._shows_leading_systems else 0
            messages[kept:] = history.fold_system_messages(messages[kept:], keep_first=self._shows_first_system)
        if not self._renders_calls:
            messages = history.write_calls_as_text(messages, calls)
        elif not self._shows_parallel_calls:
            messages = history.split_parallel_calls(messages)
        if not (self._shows_results and (self._renders_calls or self._shows_tools)):
            messages = history.write_results_as_text(messages)
        elif not self._shows_results_without_call:  # as when a client has cut old turns from its history
            messages = history.write_results_as_text(messages, only_without_call=True)
        return messages
