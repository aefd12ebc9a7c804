"""Rewrites of a conversation, for chat templates that cannot render it as it is.

Each rewrite leaves every message's text where it was, and changes a message only by those before or beside it. So the
prompt of a longer conversation still begins with that of a shorter one, and is found in the prefix cache.
"""

import hashlib
import itertools
import re
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shoal.api.text.formats import CallFormat, to_json

Message = dict[str, Any]
_INSTRUCTION_ROLES = ("system", "developer")
_SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


def _in_paragraphs(messages: list[Message]) -> list[Message]:
    """Copies whose content is a list of paragraphs, so that joining many messages takes linear time."""
    return [message | {"content": [message["content"]]} for message in messages]


def _in_text(messages: list[Message]) -> list[Message]:
    """The reverse of `_in_paragraphs`."""
    return [message | {"content": "\n\n".join(filter(None, message["content"]))} for message in messages]


def describe_tools(
    messages: list[Message], tools: Sequence[Mapping[str, Any]], calls: CallFormat | None
) -> list[Message]:
    """Add to the system message a list of `tools`, if there are any, and how to call one, if `calls` is given."""
    lines = []
    if tools:
        lines += ["You can use these tools:", *(to_json(tool["function"]) for tool in tools), ""]
    if calls:
        example = calls.write([("tool_name", {"argument_name": "value"})])
        lines += ["To call a tool, write this, and you will be sent its result:", example]
    text = "\n".join(lines).strip()
    if messages[0]["role"] in _INSTRUCTION_ROLES:
        return [*_in_text([messages[0] | {"content": [messages[0]["content"], text]}]), *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def fold_system_messages(messages: list[Message], *, keep_first: bool) -> list[Message]:
    """Join the leading system and developer messages, and make each later one a part of the user's side.

    A later one joins the user message or tool result before it, where there is one: a new user message would make many
    templates drop the reasoning of earlier turns. Without `keep_first`, the leading ones open the first user message.
    """
    folded: list[Message] = []
    is_open = False  # the last message is a user message that holds only instructions
    for message in _in_paragraphs(messages):
        [text], is_instruction = message["content"], message["role"] in _INSTRUCTION_ROLES
        previous = folded[-1]["role"] if folded else None
        if not is_instruction and not (is_open and message["role"] == "user"):
            folded.append(message)
            is_open = False
        elif previous is None and keep_first:
            folded.append(message)
        elif previous in _INSTRUCTION_ROLES or not is_instruction:
            folded[-1]["content"].append(text)
            is_open = False
        elif previous in ("user", "tool"):
            folded[-1]["content"].append(f"<system>\n{text}\n</system>")
        else:
            folded.append({"role": "user", "content": [f"<system>\n{text}\n</system>" if folded else text]})
            is_open = True
    return _in_text(folded)


def merge_turns(messages: list[Message]) -> list[Message]:
    """Join messages so that the user's side and the assistant alternate, and a tool result follows only a call."""
    merged: list[Message] = []
    for message in _in_paragraphs(messages):
        previous = merged[-1] if merged else {"role": None}
        if message["role"] == "tool" and previous["role"] != "tool" and not previous.get("tool_calls"):
            message = _result_as_text(message)
        if message["role"] == "user" and previous["role"] in ("user", "tool"):
            merged[-1]["content"] += message["content"]
        elif message["role"] == previous["role"] == "assistant" and not previous.get("tool_calls"):
            merged[-1]["content"] += message.pop("content")
            merged[-1] |= message
        else:
            merged.append(message)
    return _in_text(merged)


def drop_empty_answers(messages: list[Message]) -> list[Message]:
    """Remove each assistant message that holds no content and no call. The last message stays."""
    return [m for m in messages[:-1] if m["role"] != "assistant" or m["content"] or "tool_calls" in m] + messages[-1:]


def drop_markup(messages: list[Message], markups: Sequence[str]) -> list[Message]:
    """Remove these markups from the content and the reasoning of the assistant's messages."""
    pattern = re.compile("|".join(map(re.escape, markups)))

    def clean(message: Message) -> Message:
        return message | {
            key: pattern.sub("", message[key]) for key in ("content", "reasoning_content") if key in message
        }

    return [clean(message) if message["role"] == "assistant" else message for message in messages]


def open_with_user(messages: list[Message]) -> list[Message]:
    """Put an empty user message after the leading instructions, unless a user message is there."""
    at = count_leading(messages, _INSTRUCTION_ROLES)
    is_there = at < len(messages) and messages[at]["role"] == "user"
    return messages if is_there else [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]


def count_leading(messages: list[Message], roles: Sequence[str]) -> int:
    """The number of messages at the start that have one of these roles."""
    return next((at for at, message in enumerate(messages) if message["role"] not in roles), len(messages))


def _result_as_text(message: Message) -> Message:
    """A tool result as a user message. Both are in paragraphs."""
    return {"role": "user", "content": [f"<tool_response>\n{text}\n</tool_response>" for text in message["content"]]}


def write_results_as_text(messages: list[Message], *, only_without_call: bool = False) -> list[Message]:
    """Make each run of tool results one user message or, with `only_without_call`, each run that follows no call."""
    written: list[Message] = []
    for previous, message in zip([{"role": None}, *messages], _in_paragraphs(messages), strict=False):
        last = written[-1] if written else {"role": None}
        if message["role"] != "tool" or (only_without_call and (last["role"] == "tool" or "tool_calls" in last)):
            written.append(message)
        elif previous["role"] == "tool":
            written[-1]["content"] += _result_as_text(message)["content"]
        else:
            written.append(_result_as_text(message))
    return _in_text(written)


def write_calls_as_text(messages: list[Message], calls: CallFormat) -> list[Message]:
    """Move each message's tool calls into its content, in this format."""

    def write(message: Message) -> Message:
        functions = [call["function"] for call in message["tool_calls"]]
        text = calls.write((function["name"], arguments_object(function["arguments"])) for function in functions)
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": "\n".join(filter(None, (message["content"], text)))}

    return [write(message) if "tool_calls" in message else message for message in messages]


def arguments_object(arguments: Mapping[str, Any] | str) -> Mapping[str, Any]:
    """A call's arguments for a format that needs an object. Malformed ones, which `Chat` keeps as text, are empty."""
    return {} if isinstance(arguments, str) else arguments


def split_parallel_calls(messages: list[Message]) -> list[Message]:
    """Give each call a message of its own, followed by its result."""
    split: list[Message] = []
    waiting = OrderedDict[int, Message]()  # by position, the last assistant message's calls that are not in `split`
    positions = defaultdict[str, deque[int]](deque)  # of the waiting calls, by id
    counter = itertools.count()
    turn: Message = {}  # what else that message holds, until its first call takes it

    def add_call(id_: str | None = None) -> None:
        """Add the first waiting call with this id, or else the first of all."""
        with_id = (id_ and positions[id_]) or positions[next(iter(waiting.values()))["id"]]
        split.append({"role": "assistant", "content": ""} | turn | {"tool_calls": [waiting.pop(with_id.popleft())]})
        turn.clear()

    for message in [*messages, {"role": None}]:
        if message["role"] == "tool" and waiting:
            add_call(message.get("tool_call_id"))
        while message["role"] != "tool" and waiting:
            add_call()
        if len(message.get("tool_calls", ())) > 1:
            for call in message["tool_calls"]:
                waiting[position := next(counter)] = call
                positions[call["id"]].append(position)
            turn |= message
        else:
            split.append(message)
    return split[:-1]


def name_results(messages: list[Message]) -> list[Message]:
    """Give each tool result the name of the function that was called."""
    names = {call["id"]: call["function"]["name"] for message in messages for call in message.get("tool_calls", ())}
    return [
        {"name": names.get(message.get("tool_call_id", ""), "tool")} | message if message["role"] == "tool" else message
        for message in messages
    ]


def short_id(id_: str, name: str, index: int) -> str:
    """A call's id as Mistral's templates demand it: nine letters and digits."""
    return id_ if _SHORT_ID.fullmatch(id_) else hashlib.sha256(id_.encode()).hexdigest()[:9]


def named_id(id_: str, name: str, index: int) -> str:
    """A call's id for a template that writes no name, as Kimi's models have it."""
    return f"functions.{name}:{index}"


def replace_ids(messages: list[Message], make_id: Callable[[str, str, int], str]) -> list[Message]:
    """Replace the ids of calls and results. `make_id` gets a call's id, its name, and the number of earlier calls."""
    replaced: list[Message] = []
    new_ids: dict[str, str] = {}
    count = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            new_ids[call["id"]] = make_id(call["id"], call["function"]["name"], count)
            calls.append(call | {"id": new_ids[call["id"]]})
            count += 1
        if message["role"] == "tool":
            id_ = message.get("tool_call_id", "")
            message = message | {"tool_call_id": new_ids.get(id_) or make_id(id_, message.get("name", "tool"), count)}
        replaced.append(message | {"tool_calls": calls} if calls else message)
    return replaced
