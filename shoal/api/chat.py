"""A conversation as OpenAI's clients write it, checked and put in the form that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from shoal.errors import RequestError
from shoal.request import MAX_NESTING, nesting

_MAX_TOOLS = 512
_CHOICES = ("auto", "none", "required")


@dataclass(frozen=True)
class Chat:
    """A prompt of messages, with tools or template options. Without those, the list of messages alone will do."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]] = ()  # each {"type": "function", "function": {"name", "parameters", ...}}
    tool_choice: str | Mapping[str, Any] = "auto"  # "none", "required", or {"function": {"name": ...}}
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None  # by default, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.messages, list | tuple) or not self.messages:
            raise RequestError("messages must be a list of at least one message")
        for name in ("messages", "tools", "chat_template_kwargs"):
            _check_plain(name, getattr(self, name))
        object.__setattr__(self, "messages", [_message(i, message) for i, message in enumerate(self.messages)])
        if self.add_generation_prompt and self.continue_final_message:
            raise RequestError("continue_final_message and add_generation_prompt exclude each other")
        if len(self.tools) > _MAX_TOOLS:
            raise RequestError(f"there are {len(self.tools)} tools, but at most {_MAX_TOOLS} are allowed")
        names = [_function(tool, f"tools[{i}]")["name"] for i, tool in enumerate(self.tools)]
        if len(set(names)) < len(names):
            raise RequestError("two tools have the same name")
        if self.tool_choice not in _CHOICES and self.named_tool not in names:
            raise RequestError(f"tool_choice names {self.named_tool!r:.100}, which is not among the tools")
        if self.tool_choice == "required" and not names:
            raise RequestError("tool_choice is required, but there are no tools")

    @property
    def named_tool(self) -> str | None:
        if self.tool_choice in _CHOICES:
            return None
        if isinstance(self.tool_choice, str):
            raise RequestError(f"tool_choice must be {', '.join(_CHOICES)}, or an object that names a function")
        return str(_function(self.tool_choice, "tool_choice")["name"])

    @property
    def forces_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")


def _check_plain(name: str, value: object) -> None:
    if nesting(value) > MAX_NESTING:
        raise RequestError(f"{name} may be nested at most {MAX_NESTING} deep")
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError):
        raise RequestError(f"{name} must hold only JSON values, and text in valid Unicode") from None


def _function(holder: Any, where: str) -> Mapping[str, Any]:
    function = holder.get("function") if isinstance(holder, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name") or not isinstance(function["name"], str):
        raise RequestError(f'{where} must be like {{"type": "function", "function": {{"name": "..."}}}}')
    if not isinstance(function.get("parameters") or {}, Mapping):
        raise RequestError(f"{where}'s parameters must be a JSON schema")
    return function


def _message(index: int, given: Any) -> dict[str, Any]:
    where = f"messages[{index}]"
    if not isinstance(given, Mapping) or not isinstance(role := given.get("role"), str):
        raise RequestError(f"{where} needs a role and content")
    if given.get("content") is None and role != "assistant":
        raise RequestError(f"{where} needs content")
    # Templates join content to other text, so even a turn of tool calls alone gets some.
    message: dict[str, Any] = {"role": role, "content": _text(given.get("content"), where)}
    reasoning = given.get("reasoning_content") or given.get("reasoning")
    extras = {"name": given.get("name"), "tool_call_id": given.get("tool_call_id"), "reasoning_content": reasoning}
    for name, value in extras.items():
        if not isinstance(value, str | None):
            raise RequestError(f"{where}'s {name} must be text")
        message |= {name: value} if value else {}
    if calls := given.get("tool_calls"):
        if not isinstance(calls, list | tuple):
            raise RequestError(f"{where}'s tool_calls must be a list")
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def _text(content: Any, where: str) -> str:
    if isinstance(content, str | None):
        return content or ""
    texts = []
    for part in content if isinstance(content, list | tuple) else [None]:
        text = part.get("text", part.get("refusal")) if isinstance(part, Mapping) else part
        if not isinstance(text, str):
            raise RequestError(f"{where}'s content must be text or a list of text parts: this model reads only text")
        texts.append(text)
    return "\n".join(texts)


def _call(given: Any, where: str) -> dict[str, Any]:
    """On the wire the arguments are JSON text, but templates take an object."""
    function = _function(given, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError):
            raise RequestError(f"{where}'s arguments are not valid JSON") from None
        _check_plain(f"{where}'s arguments", arguments)
    called = {"name": function["name"], "arguments": arguments}
    return {"id": str(given.get("id") or ""), "type": "function", "function": called}
