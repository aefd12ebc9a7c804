"""A conversation that comes as a flat list of items or blocks, as the messages of a `Chat`."""

from typing import Any


class History:
    """Builds chat messages. Reasoning, text and calls that follow each other make one assistant message."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []  # with a list of pieces for each text

    def add_text(self, role: str, text: str) -> None:
        if role == "assistant":
            self._add_to_assistant("content", text)
        else:
            self._messages.append({"role": role, "content": [text]})

    def add_reasoning(self, text: str) -> None:
        self._add_to_assistant("reasoning_content", text)

    def add_call(self, call_id: str, name: str, arguments: str | dict[str, Any]) -> None:
        function = {"name": name, "arguments": arguments}
        self._add_to_assistant("tool_calls", {"id": call_id, "type": "function", "function": function})

    def add_result(self, call_id: str, text: str) -> None:
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": [text]})

    def _add_to_assistant(self, key: str, piece: object) -> None:
        if not piece:
            return
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        self._messages[-1].setdefault(key, []).append(piece)

    def messages(self) -> list[dict[str, Any]]:
        return [
            message | {key: "\n".join(message[key]) for key in ("content", "reasoning_content") if key in message}
            for message in self._messages
        ]
