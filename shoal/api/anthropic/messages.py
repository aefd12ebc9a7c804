"""The response format of /v1/messages: its content blocks, and its events."""

import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec

from shoal.api.anthropic.bodies import MessagesBody
from shoal.api.anthropic.errors import anthropic_error_body
from shoal.api.frontend import Frontend
from shoal.api.protocol.blocks import Block, BlockChange, BlockHandler, arguments_object
from shoal.api.protocol.handler import Event
from shoal.errors import ShoalError

_SIGNATURE = "unsigned"  # clients drop a thinking block from their history if its signature is empty
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def _content_block(block: Block) -> dict[str, Any]:
    if block.call:
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments_object(block.text)}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": _SIGNATURE if block.is_closed else ""}
    return {"type": "text", "text": block.text}


def _block_events(change: BlockChange) -> list[Event]:
    block = change.block

    def event(name: str, **fields: object) -> Event:
        return {"type": f"content_block_{name}", "index": block.index, **fields}

    if change.action == "open":
        return [event("start", content_block=_content_block(block))]
    if change.action == "add":
        kind, key = _DELTAS[block.kind]
        text = msgspec.json.encode(arguments_object(change.text)).decode() if block.call else change.text
        return [event("delta", delta={"type": kind, key: text})]
    signature = event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
    return [signature, event("stop")] if block.kind == "reasoning" else [event("stop")]


class MessagesHandler(BlockHandler):
    """Handles one request to /v1/messages."""

    def __init__(self, frontend: Frontend, raw_body: object) -> None:
        body, chat, params = MessagesBody.read_with_chat(raw_body)
        super().__init__(frontend, body, f"msg_{body.request_id or uuid.uuid4().hex}", chat, params)
        self._has_started = False

    async def full_response(self) -> dict[str, Any]:
        await self._run_to_end()
        return self._empty_message() | {"content": list(map(_content_block, self._blocks))} | self._stop()

    async def stream_chunks(self) -> AsyncGenerator[Event]:
        async with aclosing(self._changes()) as changes:
            async for change in changes:
                for event in (*self._start_events(), *_block_events(change)):
                    yield event
        for event in self._start_events():
            yield event
        yield {"type": "message_delta", "delta": self._stop(), "usage": self._usage(), **self._weight_fields()}
        yield {"type": "message_stop"}

    def keep_alive_events(self) -> list[Event]:
        return [*self._start_events(), {"type": "ping"}]

    def error_events(self, error: ShoalError) -> list[Event]:
        return [anthropic_error_body(error)]

    def _start_events(self) -> list[Event]:
        """`message_start`, the first time. If it can, it waits for the first token, which brings the cache hits."""
        is_first, self._has_started = not self._has_started, True
        return [{"type": "message_start", "message": self._empty_message()}] if is_first else []

    def _empty_message(self) -> dict[str, Any]:
        header = {"id": self.id, "type": "message", "role": "assistant", "model": self._model}
        header |= self._weight_fields()
        return header | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}

    def _stop(self) -> dict[str, str | None]:
        sequence = self._stream.choices[0].stop_string if self._finish_reason == "stop" else None
        reasons = {"length": "max_tokens", "tool_calls": "tool_use", "abort": "pause_turn"}
        reason = reasons.get(str(self._finish_reason), "stop_sequence" if sequence else "end_turn")
        return {"stop_reason": reason, "stop_sequence": sequence}

    def _usage(self) -> dict[str, Any]:
        """The token counts so far. In this API, `input_tokens` leaves out those that were read from the cache."""
        usage = self._stream.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._stream.choices[0].num_reasoning_tokens},
        }
