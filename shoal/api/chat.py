"""`Chat`: a conversation in OpenAI's format, validated and normalised for chat templates."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from shoal.api.json_limits import check_json_size
from shoal.errors import RequestError
from shoal.request import MAX_NESTING, nesting

_MAX_TOOLS = 512
_TOOL_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True)
class Chat:
    """A chat prompt with tools or chat template options. Without those, a plain list of messages is a prompt too.

        Chat([{"role": "user", "content": "Is it cold in Oslo?"}], tools=[weather], tool_choice="required")

    Attributes:
        messages: The conversation, in OpenAI's format. Content is text, or a list of text parts. System and developer
            messages may come anywhere.
        tools: The functions that the model may call, each as
            `{"type": "function", "function": {"name": ..., "description": ..., "parameters": <JSON schema>}}`. With
            `"strict": true` beside the name, a call's arguments always follow the schema.
        tool_choice: "auto" lets the model choose, and "none" reads no calls from the output. "required" forces a call,
            and `{"function": {"name": ...}}` a call of that function. To allow only some of the tools, give
            `{"type": "allowed_tools", "allowed_tools": {"mode": "auto" or "required", "tools": [...]}}`.
        parallel_tool_calls: Whether one output may hold several calls.
        add_generation_prompt: Whether to open an assistant message after the last message. By default it does,
            unless `continue_final_message` is set.
        continue_final_message: Whether the model continues the last message, and does not answer it.
        chat_template_kwargs: Further variables for the chat template, such as `enable_thinking`.
        reasoning_effort: How much the model should reason, such as "low" or "high". "none" turns reasoning off. It sets
            the template variables for this that `chat_template_kwargs` leaves unset.

    Raises:
        RequestError: A message, a tool or the tool choice is malformed.
    """

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()
    tool_choice: str | Mapping[str, Any] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise RequestError("messages must be a list of at least one message")
        for name in ("messages", "tools", "chat_template_kwargs"):
            _validate_json(name, getattr(self, name))
        check_json_size("the arguments of the tool calls", "".join(_arguments_as_text(self.messages)))
        object.__setattr__(
            self, "messages", [_normalise_message(i, message) for i, message in enumerate(self.messages)]
        )
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError("continue_final_message and add_generation_prompt exclude each other")
        if len(self.tools) > _MAX_TOOLS:
            raise RequestError(f"there are {len(self.tools)} tools, but at most {_MAX_TOOLS} are allowed")
        names = [_read_function(tool, f"tools[{i}]")["name"] for i, tool in enumerate(self.tools)]
        if len(set(names)) < len(names):
            raise RequestError("two tools have the same name")
        if unknown := [name for name in self._chosen_names or () if name not in names]:
            raise RequestError(f"tool_choice names {unknown[0]!r:.100}, which is not among the tools")
        if self.forces_call and not self.callable_functions:
            raise RequestError("tool_choice is required, but there are no tools")
        if self.reasoning_effort not in (None, ""):
            variables = _effort_variables(self.reasoning_effort) | dict(self.chat_template_kwargs)
            object.__setattr__(self, "chat_template_kwargs", variables)

    @property
    def named_tool(self) -> str | None:
        """The name of the function that `tool_choice` forces, if it names one."""
        if self.tool_choice in _TOOL_CHOICES or self._allowed_tools:
            return None
        if isinstance(self.tool_choice, str):
            raise RequestError(f"tool_choice must be {', '.join(_TOOL_CHOICES)}, or an object that names a function")
        return str(_read_function(self.tool_choice, "tool_choice")["name"])

    @property
    def forces_call(self) -> bool:
        """Whether the output must be a tool call."""
        return (self._allowed_tools["mode"] if self._allowed_tools else self.tool_choice) not in ("auto", "none")

    @cached_property
    def callable_functions(self) -> dict[str, Mapping[str, Any]]:
        """The `function` objects of the tools that `tool_choice` lets the model call, by name."""
        functions = {tool["function"]["name"]: tool["function"] for tool in self.tools}
        return functions if (names := self._chosen_names) is None else {name: functions[name] for name in names}

    @property
    def _chosen_names(self) -> list[str] | None:
        """The names to which `tool_choice` narrows the tools, or None if it allows all."""
        if allowed := self._allowed_tools:
            return [_read_function(tool, "each of tool_choice's allowed_tools")["name"] for tool in allowed["tools"]]
        return [self.named_tool] if self.named_tool else [] if self.tool_choice == "none" else None

    @property
    def _allowed_tools(self) -> Mapping[str, Any] | None:
        if not isinstance(self.tool_choice, Mapping) or self.tool_choice.get("type") != "allowed_tools":
            return None
        match self.tool_choice.get("allowed_tools"):
            case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
                return {"mode": mode, "tools": tools}
        raise RequestError("tool_choice's allowed_tools needs a mode, auto or required, and a list of tools")


def _effort_variables(effort: object) -> dict[str, Any]:
    """The variables by which chat templates take a reasoning effort. A template ignores those that it does not know."""
    if not isinstance(effort, str) or not effort.isprintable():
        raise RequestError("reasoning_effort must be a word such as none, low, medium or high")
    return {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}


def _validate_json(name: str, value: object) -> None:
    if nesting(value) > MAX_NESTING:
        raise RequestError(f"{name} may be nested at most {MAX_NESTING} deep")
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        raise RequestError(f"{name} must hold only JSON values, and text in valid Unicode") from None


def _arguments_as_text(messages: Sequence[Any]) -> Iterator[str]:
    """The JSON inside messages that are yet to be validated."""
    for message in messages:
        calls = message.get("tool_calls") if isinstance(message, Mapping) else None
        for call in calls if isinstance(calls, list | tuple) else ():
            match call:
                case {"function": {"arguments": str(text)}}:
                    yield text


def _read_function(tool: Any, where: str) -> Mapping[str, Any]:
    """The validated `function` object of a tool, a tool choice or a tool call. `where` names it in an error."""
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name") or not isinstance(function["name"], str):
        raise RequestError(f'{where} must be like {{"type": "function", "function": {{"name": "..."}}}}')
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise RequestError(f"{where}'s parameters must be a JSON schema")
    if not isinstance(function.get("strict"), bool | None):
        raise RequestError(f"{where}'s strict must be true or false")
    return function


def _normalise_message(index: int, given: Any) -> dict[str, Any]:
    """A message with its content as one string, and with only the keys that chat templates read."""
    where = f"messages[{index}]"
    if not isinstance(given, Mapping) or not isinstance(role := given.get("role"), str):
        raise RequestError(f"{where} needs a role and content")
    if given.get("content") is None and role != "assistant":
        raise RequestError(f"{where} needs content")
    # Chat templates concatenate the content, so a message of only tool calls gets an empty string, not None.
    message: dict[str, Any] = {"role": role, "content": _content_text(given.get("content"), where)}
    reasoning = given.get("reasoning_content") or given.get("reasoning")
    extras = {"name": given.get("name"), "tool_call_id": given.get("tool_call_id"), "reasoning_content": reasoning}
    for name, value in extras.items():
        if not isinstance(value, str | None):
            raise RequestError(f"{where}'s {name} must be text")
        message |= {name: value} if value else {}
    if calls := given.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}'s tool_calls must be a list")
        message["tool_calls"] = [_normalise_tool_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def _content_text(content: Any, where: str) -> str:
    if isinstance(content, str | None):
        return content or ""
    texts = []
    for part in content if isinstance(content, list | tuple) else [None]:
        text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, Mapping) else None
            fault = f"has a part of type {kind!r:.50}" if kind not in (None, "text") else "is not text or text parts"
            raise RequestError(f"{where}'s content {fault}: Shoal reads only text, and no images, audio or files")
        texts.append(text)
    return "\n".join(texts)


def _normalise_tool_call(given: Any, where: str) -> dict[str, Any]:
    function = _read_function(given, where)
    normalised = {"name": function["name"], "arguments": _normalise_arguments(function.get("arguments") or {})}
    return {"id": str(given.get("id") or ""), "type": "function", "function": normalised}


def _normalise_arguments(given: Any) -> dict[str, Any] | str:
    """An earlier call's arguments as an object. Those that are no JSON object, as a model may write, stay text."""
    if not isinstance(given, str):
        return dict(given) if isinstance(given, Mapping) else json.dumps(given, ensure_ascii=False)
    try:
        arguments = json.loads(given)
        _validate_json("arguments", arguments)
    except (ValueError, RecursionError):
        return given
    return {} if arguments is None else arguments if isinstance(arguments, dict) else given
