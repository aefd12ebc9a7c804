"""The response format of /v1/chat/completions."""

from collections import Counter
from typing import Any

from shoal.api.frontend import Frontend
from shoal.api.openai.bodies import ChatBody
from shoal.api.openai.handler import ChoicesHandler
from shoal.api.openai.logprobs import clamp_logprob
from shoal.api.results import Choice
from shoal.request import Logprob


class ChatHandler(ChoicesHandler):
    """Handles one request to /v1/chat/completions."""

    _ID_PREFIX = "chatcmpl"
    _OBJECT_TYPES = ("chat.completion", "chat.completion.chunk")

    def __init__(self, frontend: Frontend, raw_body: object) -> None:
        body = ChatBody.read(raw_body)
        super().__init__(frontend, body, [body.chat()], body.params())
        self._include_reasoning = body.include_reasoning
        self._has_legacy_functions = bool(body.functions)
        self._num_tool_calls = Counter[int]()  # for each choice, its tool calls so far
        self._num_opened = 0  # the choices whose role has been sent

    def _opening_choices_before(self, index: int) -> list[dict[str, Any]]:
        """An empty delta for each earlier choice that has not begun: OpenAI's clients need choices to open in order."""
        earlier, self._num_opened = range(self._num_opened, index), max(self._num_opened, index)
        opening = {"role": "assistant", "content": ""}
        return [{"index": i, "delta": opening, "logprobs": None, "finish_reason": None} for i in earlier]

    def _format_content(self, delta: Choice, is_first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if delta.index >= self._num_opened else {}
        self._num_opened = max(self._num_opened, delta.index + 1)
        message["content"] = delta.text or (None if delta.tool_calls else "")
        if delta.reasoning and self._include_reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = delta.reasoning
        for call in delta.tool_calls:
            fields = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            position = {"index": self._num_tool_calls[delta.index]} if self.is_streaming else {}
            message.setdefault("tool_calls", []).append(position | fields)
            self._num_tool_calls[delta.index] += 1
        logprobs = None if self._params.logprobs is None else {"content": list(map(self._format_entry, delta.logprobs))}
        content: dict[str, Any] = {"delta" if self.is_streaming else "message": message, "logprobs": logprobs}
        if self._has_legacy_functions and delta.tool_calls:
            message["function_call"] = message.pop("tool_calls")[0]["function"]
        if self._has_legacy_functions and delta.finish_reason == "tool_calls":
            content["finish_reason"] = "function_call"
        return content

    def _format_entry(self, entry: Logprob) -> dict[str, Any]:
        top_logprobs = [self._format_logprob(*top) for top in entry.top]
        return self._format_logprob(entry.token_id, entry.logprob) | {"top_logprobs": top_logprobs}

    def _format_logprob(self, token: int, logprob: float) -> dict[str, Any]:
        data = list(self._frontend.tokenizer.token_bytes(token)) if self._has_text else None
        return {"token": self._token_text(token), "logprob": clamp_logprob(logprob), "bytes": data}
