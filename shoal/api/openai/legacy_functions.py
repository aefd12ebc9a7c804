"""OpenAI's older form of tool calling, with `functions`, `function_call` and the role "function", as tools."""

from typing import Any

from shoal.errors import RequestError


def function_call_to_tool_choice(function_call: str | dict[str, Any]) -> str | dict[str, Any]:
    if isinstance(function_call, dict):
        return {"type": "function", "function": function_call}
    if function_call not in ("auto", "none"):
        raise RequestError("function_call must be auto, none, or an object that names a function")
    return function_call


def with_tool_messages(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The messages with each `function_call` as a tool call, and the "function" message after it as its result.

    That form has no call ids, so each is made from its message's position, and is the same in every later turn.
    """
    converted, call_id = [], None
    for index, message in enumerate(messages):
        if message.get("function_call") and not message.get("tool_calls"):
            call_id = f"call_{index}"
            call = {"id": call_id, "type": "function", "function": message["function_call"]}
            message = message | {"tool_calls": [call]}
        elif message.get("role") == "function" and call_id:
            message = message | {"role": "tool", "tool_call_id": call_id, "content": message.get("content") or ""}
        converted.append(message)
    return converted
