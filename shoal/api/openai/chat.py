"""/v1/chat/completions."""

from collections import Counter
from typing import Any

from shoal.api.frontend import Frontend
from shoal.api.openai.bodies import ChatBody
from shoal.api.openai.call import Call, finite
from shoal.api.results import Choice


class ChatCall(Call):
    _ID_PREFIX = "chatcmpl"
    _OBJECTS = ("chat.completion", "chat.completion.chunk")

    def __init__(self, frontend: Frontend, given: object) -> None:
        body = ChatBody.read(given)
        super().__init__(frontend, body, [body.chat()], body.params())
        self._calls = Counter[int]()  # for each choice, its tool calls so far
        self._introduced = 0  # choices whose role has been sent

    def _introduce_those_before(self, index: int) -> list[dict[str, Any]]:
        """OpenAI's own clients need a stream's choices to appear in the order of their numbers."""
        earlier, self._introduced = range(self._introduced, index), max(self._introduced, index)
        delta = {"role": "assistant", "content": ""}
        return [{"index": i, "delta": delta, "logprobs": None, "finish_reason": None} for i in earlier]

    def _format(self, piece: Choice, is_first: bool) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant"} if piece.index >= self._introduced else {}
        self._introduced = max(self._introduced, piece.index + 1)
        message["content"] = piece.text or (None if piece.tool_calls else "")
        if piece.reasoning:  # clients know it by either name
            message["reasoning"] = message["reasoning_content"] = piece.reasoning
        for call in piece.tool_calls:
            entry = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            place = {"index": self._calls[piece.index]} if self.streams else {}
            message.setdefault("tool_calls", []).append(place | entry)
            self._calls[piece.index] += 1
        scores = [
            self._token(score.token_id, score.logprob) | {"top_logprobs": [self._token(*top) for top in score.top]}
            for score in piece.logprobs
        ]
        logprobs = None if self._params.logprobs is None else {"content": scores}
        return {"delta" if self.streams else "message": message, "logprobs": logprobs}

    def _token(self, token: int, logprob: float) -> dict[str, Any]:
        spelt = self._frontend.vocabulary.bytes_of(token)
        return {"token": self._spell(token), "logprob": finite(logprob), "bytes": list(spelt)}
