"""The chat core of /v1/responses and /v1/messages, whose answers are lists of blocks: reasoning, text and calls."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, Literal

import msgspec

from shoal.api.chat import Chat
from shoal.api.frontend import Frontend
from shoal.api.protocol.body import SamplingBody, Unsupported
from shoal.api.protocol.handler import StreamHandler, resolve_model, version_changes
from shoal.api.request_stream import RequestStream
from shoal.api.results import Choice, ToolCall
from shoal.request import SamplingParams

# The fields of `SamplingParams` for which an answer in blocks has no place.
UNSUPPORTED_IN_BLOCKS = {
    "detokenize": Unsupported("this API has no token ids; use /v1/completions", (True,)),
    "n": Unsupported("this API gives one answer; use /v1/chat/completions", (1,)),
    "logprobs": Unsupported("use /v1/chat/completions"),
    "prompt_logprobs": Unsupported("use /v1/chat/completions"),
}
_MAX_MAX_TOKENS = 2**31 - 1


def cap_max_tokens(max_tokens: int | None) -> int | None:
    """A body's limit on the answer, as a value that `SamplingParams` takes. `prepare` clamps it to the context."""
    return max_tokens and min(max_tokens, _MAX_MAX_TOKENS)


def arguments_object(arguments: str) -> dict[str, Any]:
    """A call's arguments, where an API promises an object. Any others are wrapped, so that the tool can report them."""
    try:
        return msgspec.json.decode(arguments or "{}", type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError):
        return {"INVALID_JSON": arguments}


@dataclass
class Block:
    """A run of reasoning or of text, or one tool call. The Responses API calls it an output item."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    is_closed: bool = False
    is_cut_off: bool = False  # by max_tokens, or by a pause that aborts requests

    @property
    def text(self) -> str:
        """The content so far. That of a call is its arguments."""
        return "".join(self.pieces)


@dataclass(frozen=True)
class BlockChange:
    """One step in an answer: a block opens, grows by `text`, or closes. One block is open at a time."""

    action: Literal["open", "add", "close"]
    block: Block
    text: str = ""


class BlockHandler(StreamHandler):
    """Runs one chat, and divides its answer into `_blocks`. An oversized `max_tokens` is clamped.

    Calls come after all the text, as they do in a chat message. A delta does not order its text and its calls, so any
    other order would depend on how the tokens were grouped.
    """

    NAMES_EVENTS = True

    def __init__(
        self, frontend: Frontend, body: SamplingBody, request_id: str, chat: Chat, params: SamplingParams
    ) -> None:
        self.id = request_id
        self.is_streaming = bool(body.stream)
        self.prompt_token_ids = []
        self._model = resolve_model(frontend, body.model)
        self._frontend = frontend
        self._chat = chat
        self._params = frontend.with_model(params, body.model)
        self._stream: RequestStream  # once prepared
        self._blocks: list[Block] = []
        self._finish_reason: str | None = None

    async def prepare(self) -> None:
        self._stream = await self._frontend.prepare(self._chat, self._params, self.id, clamp_max_tokens=True)
        self.prompt_token_ids.append(self._stream.prompt_token_ids)

    def _weight_fields(self) -> dict[str, Any]:
        """The fields that name the weights behind the answer so far."""
        version = self._stream.weight_version
        return {"weight_version": version} | version_changes(self._stream.weight_versions[0], version)

    async def _run_to_end(self) -> None:
        async with aclosing(self._changes()) as changes:
            async for _ in changes:
                pass

    async def _changes(self) -> AsyncGenerator[BlockChange]:
        """Submit the request, and yield each change to `_blocks` as it is made."""
        async with aclosing(self._pieces()) as pieces:
            async for kind, text, call in pieces:
                if not self._blocks or call or self._blocks[-1].kind != kind:
                    if self._blocks:
                        yield self._close()
                    self._blocks.append(Block(len(self._blocks), kind, call))
                    yield BlockChange("open", self._blocks[-1])
                self._blocks[-1].pieces.append(text)
                yield BlockChange("add", self._blocks[-1], text)
        if self._blocks:
            self._blocks[-1].is_cut_off = self._finish_reason in ("length", "abort") and not self._blocks[-1].call
            yield self._close()

    def _close(self) -> BlockChange:
        self._blocks[-1].is_closed = True
        return BlockChange("close", self._blocks[-1])

    async def _pieces(self) -> AsyncGenerator[tuple[Literal["reasoning", "text", "call"], str, ToolCall | None]]:
        """The answer as (kind, text, call). Whitespace beside calls is only their layout, and makes no text block."""
        held, has_text = Choice(0), False
        async with aclosing(self._stream.deltas()) as deltas:
            async for delta in deltas:
                self._finish_reason = delta.finish_reason
                held.text += delta.text
                held.tool_calls += delta.tool_calls
                has_text = has_text or bool(delta.text.strip())
                if delta.reasoning:
                    yield "reasoning", delta.reasoning, None
                if held.text and (has_text or (delta.finish_reason and not held.tool_calls)):
                    text, held.text = held.text, ""
                    yield "text", text, None
        for call in held.tool_calls:
            yield "call", call.arguments, call
