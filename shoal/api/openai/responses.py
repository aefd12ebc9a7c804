"""The response format of /v1/responses: its output items, and its events."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec

from shoal.api.frontend import Frontend
from shoal.api.openai.errors import responses_error_body
from shoal.api.openai.responses_body import ResponsesBody
from shoal.api.openai.responses_tools import custom_input
from shoal.api.protocol.blocks import Block, BlockChange, BlockHandler, arguments_object
from shoal.api.protocol.handler import Event
from shoal.errors import RequestError, ShoalError

# For each type of item: the prefix of its id, the name of the events that carry its content, and that content's key.
_ITEM_TYPES = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
    "tool_search_call": ("tsc", None, "arguments"),
}


def _settings(body: ResponsesBody, raw_body: Any) -> dict[str, Any]:
    """The settings of the request, which a response repeats."""
    settings = {
        "instructions": body.instructions,
        "max_output_tokens": body.max_output_tokens,
        "metadata": body.metadata,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": raw_body.get("text") or {"format": {"type": "text"}},
        "tool_choice": raw_body.get("tool_choice") or "auto",
        "tools": raw_body.get("tools") or [],
    }
    for name, value in settings.items():
        try:
            msgspec.json.encode(value)
        except (UnicodeEncodeError, RecursionError):
            raise RequestError(f"{name} must hold only text in valid Unicode, and not be nested so deeply") from None
    return settings | {"background": False, "previous_response_id": None, "store": False, "truncation": "disabled"}


class ResponsesHandler(BlockHandler):
    """Handles one request to /v1/responses. Nothing is stored, so a client sends the whole conversation each time."""

    def __init__(self, frontend: Frontend, raw_body: object) -> None:
        body = ResponsesBody.read(raw_body)
        self._tools = body.flat_tools()
        self._unique = uuid.uuid4().hex  # for the ids of the items
        request_id = f"resp_{body.request_id or self._unique}"
        super().__init__(frontend, body, request_id, body.chat(self._tools), body.params())
        self._header = {"id": self.id, "object": "response", "created_at": int(time.time()), "model": self._model}
        self._header |= _settings(body, raw_body)
        self._sequence_numbers = itertools.count()

    async def prepare(self) -> None:
        await super().prepare()
        params = self._stream.choices[0].request.params  # with the checkpoint's defaults
        self._header |= {"temperature": float(params.temperature), "top_p": float(params.top_p)}

    async def full_response(self) -> dict[str, Any]:
        await self._run_to_end()
        return self._final_response()

    async def stream_chunks(self) -> AsyncGenerator[Event]:
        yield self._event("response.created", response=self._response("in_progress"))
        yield self._event("response.in_progress", response=self._response("in_progress"))
        async with aclosing(self._changes()) as changes:
            async for change in changes:
                for event in self._events(change):
                    yield event
        response = self._final_response()
        yield self._event(f"response.{response['status']}", response=response)

    def keep_alive_events(self) -> list[Event]:
        """A whole event, since Codex's idle timer takes no notice of comments."""
        return [self._event("response.in_progress", response=self._response("in_progress"))]

    def error_events(self, error: ShoalError) -> list[Event]:
        """`error` has its fields both at the top, as documented, and nested, which makes OpenAI's clients raise."""
        details = responses_error_body(error)["error"]
        failure = {"code": details["code"] or "invalid_prompt", "message": details["message"]}
        return [
            self._event("error", **failure, param=details["param"], error=details),
            self._event("response.failed", response=self._response("failed") | {"error": failure}),
        ]

    def _event(self, kind: str, **fields: object) -> Event:
        return {"type": kind, "sequence_number": next(self._sequence_numbers), **fields}

    def _events(self, change: BlockChange) -> list[Event]:
        block = change.block
        if change.action == "add":
            return self._content_events(change)
        if change.action == "open":
            empty: dict[str, Any] = self._item(block) | ({} if block.call else {"content": []})
            added = self._event("response.output_item.added", output_index=block.index, item=empty)
            return [added, *self._part_events(block, "added")]
        events = [*self._content_events(change), *self._part_events(block, "done")]
        return [*events, self._event("response.output_item.done", output_index=block.index, item=self._item(block))]

    def _content_events(self, change: BlockChange) -> list[Event]:
        """The event with a piece of an item's content or, as the item closes, with all of it."""
        block, item_type = change.block, self._item_type(change.block)
        _, name, key = _ITEM_TYPES[item_type]
        if name is None:
            return []
        fields: dict[str, Any] = self._place(block) | ({"logprobs": []} if item_type == "message" else {})
        if change.action == "close":
            return [self._event(f"response.{name}.done", **fields, **{key: self._content(block)})]
        delta = self._content(block) if block.call else change.text  # a call comes in one piece
        return [self._event(f"response.{name}.delta", **fields, delta=delta)]

    def _part_events(self, block: Block, action: str) -> list[Event]:
        parts = self._item(block).get("content", ())
        return [self._event(f"response.content_part.{action}", **self._place(block), part=part) for part in parts]

    def _place(self, block: Block) -> dict[str, Any]:
        place = {"output_index": block.index, "item_id": self._item_id(block)}
        return place if block.call else place | {"content_index": 0}

    def _item_type(self, block: Block) -> str:
        if block.call:
            return self._tools.called(block.call.name).item_type
        return "reasoning" if block.kind == "reasoning" else "message"

    def _item_id(self, block: Block) -> str:
        return f"{_ITEM_TYPES[self._item_type(block)][0]}_{self._unique}{block.index}"

    def _content(self, block: Block) -> str:
        return custom_input(block.text) if self._item_type(block) == "custom_tool_call" else block.text

    def _item(self, block: Block) -> dict[str, Any]:
        item_type, content = self._item_type(block), self._content(block)
        status = "in_progress" if not block.is_closed else "incomplete" if block.is_cut_off else "completed"
        item: dict[str, Any] = {"id": self._item_id(block), "type": item_type, "status": status}
        if block.call and item_type == "tool_search_call":
            return item | {"call_id": block.call.id, "execution": "client", "arguments": arguments_object(content)}
        if block.call:
            tool = self._tools.called(block.call.name)
            item |= {"call_id": block.call.id, "name": tool.name, _ITEM_TYPES[item_type][2]: content}
            return item | ({"namespace": tool.namespace} if tool.namespace else {})
        if item_type == "reasoning":
            return item | {"summary": [], "content": [{"type": "reasoning_text", "text": content}]}
        part = {"type": "output_text", "text": content, "annotations": [], "logprobs": []}
        return item | {"role": "assistant", "content": [part]}

    def _response(self, status: str) -> dict[str, Any]:
        unset = dict.fromkeys(("completed_at", "error", "incomplete_details", "usage"))
        return (
            self._header
            | unset
            | self._weight_fields()
            | {"status": status, "output": list(map(self._item, self._blocks))}
        )

    def _final_response(self) -> dict[str, Any]:
        usage = self._stream.usage
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._stream.choices[0].num_reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        if self._finish_reason in ("length", "abort"):
            details = {"reason": "max_output_tokens" if self._finish_reason == "length" else "abort"}
            return self._response("incomplete") | {"usage": counts, "incomplete_details": details}
        return self._response("completed") | {"usage": counts, "completed_at": int(time.time())}
