"""Reads the request of each unary gRPC call, within bounds on the memory that all such messages take together.

gRPC would buffer every call's message, of any number of calls, before its handler starts. So the calls are registered
as streams, and flow control holds a message at its client until it is read here.
"""

import asyncio
import traceback
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from shoal.api.frontend import Frontend
from shoal.api.json_limits import MAX_VALUES, check_num_values, count_values
from shoal.api.server.body_budget import BodyBudget
from shoal.config import ServerConfig
from shoal.errors import OverloadedError, RequestError

# Probing would widen each call's window to many megabytes. A call that is being read gets a wide window regardless.
FLOW_CONTROL_OPTIONS = {"grpc.http2.bdp_probe": 0}

_TICK_SECONDS = 0.25  # time is counted in ticks, so a pause of this process does not count against a client
_MAX_TICKS_WHILE_OTHERS_WAIT = 8
_MAX_TICKS_WHILE_OWN_CALLS_WAIT = 80  # a burst's messages share their connection, so they may all arrive at its end
_SMALL_BYTES = 1 << 20
_TOKEN_FIELDS = ("ids", "token_ids")
_JSON_FIELDS = ("tools", "tool_choice", "chat_template_kwargs", "arguments")

_Context = grpc.aio.ServicerContext[Any, Any]
_Rpc = Callable[[Any, _Context], Awaitable[Any]]


def _check_size(request: Message) -> None:
    """Apply the limit on a JSON body's values to a message's repeated fields, and to the JSON in it."""
    pending, count = [request], 0
    while pending:
        for field, value in pending.pop().ListFields():
            items: Any = [value] if isinstance(value, Message | str | bytes | int | float) else value
            check_num_values("a message", count := count + len(items) * (field.name not in _TOKEN_FIELDS))
            if field.name in _JSON_FIELDS:
                check_num_values("a message", count := count + sum(max(count_values(text)) for text in items))
            elif field.message_type and not field.message_type.GetOptions().map_entry:
                pending += items


def _parse(kind: type[Message], data: bytes) -> Message:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise RequestError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def _parse_and_check(kind: type[Message], data: bytes) -> Message:
    _check_size(request := _parse(kind, data))
    return request


class MessageReader:
    """Reads a few messages at a time, as many as would fit the budget if all had the largest size.

    While other connections wait for a turn, a message that takes over two seconds to arrive loses its own. Calls take
    turns in order, but the newest follows a slow or large message, so that a flood of those does not hold it up.
    """

    def __init__(self, frontend: Frontend, config: ServerConfig) -> None:
        self.budget = BodyBudget(config)
        self._frontend = frontend
        self._max_ticks = config.reader_timeout / _TICK_SECONDS
        self._free_turns = self.budget.limit // config.max_body_size
        self._waiting: deque[tuple[asyncio.Future[None], str]] = deque()  # each with its connection's peer

    async def call(self, rpc: _Rpc, kind: type[Message], context: _Context) -> Any:
        """Read a call's message, which is of this kind, and run `rpc` on it. The budget counts it until that ends."""
        try:
            return await self._call(rpc, kind, context)
        except BaseException as error:
            # gRPC keeps a call's error in a cycle, and its frames would keep the message until a full collection.
            cause: BaseException | None = error
            while cause:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__context__
            raise

    async def _call(self, rpc: _Rpc, kind: type[Message], context: _Context) -> Any:
        with self.budget.open() as upload:
            data = await self._read_in_turn(context)
            self.budget.add(upload, len(data), is_last=True)
            if len(data) > MAX_VALUES:
                request = await self._frontend.process_input(len(data), partial(_parse_and_check, kind, data))
            else:
                request = _parse(kind, data)
            del data
            return await rpc(request, context)

    async def _read_in_turn(self, context: _Context) -> bytes:
        await self._take_turn(peer := context.peer())
        reading, ticks, is_small = asyncio.ensure_future(context.read()), 0, False
        try:
            while not (await asyncio.wait([reading], timeout=_TICK_SECONDS))[0]:
                ticks += 1
                if ticks >= min(self._max_ticks, self._ticks_allowed(peer)):
                    raise OverloadedError("this call's message was too slow to arrive: try again later")
            if not isinstance(data := reading.result(), bytes):
                raise RequestError("the call has no message")
            is_small = len(data) <= _SMALL_BYTES
            return data
        finally:
            reading.cancel()
            self._pass_turn(to_newest=not is_small)

    def _ticks_allowed(self, peer: str) -> float:
        if any(other != peer for _, other in self._waiting):
            return _MAX_TICKS_WHILE_OTHERS_WAIT
        return _MAX_TICKS_WHILE_OWN_CALLS_WAIT if self._waiting else self._max_ticks

    async def _take_turn(self, peer: str) -> None:
        if self._free_turns:
            self._free_turns -= 1
            return
        self._waiting.append((turn := asyncio.get_running_loop().create_future(), peer))
        try:
            await asyncio.shield(turn)
        except asyncio.CancelledError:
            if turn.done():
                self._pass_turn(to_newest=False)
            else:
                self._waiting.remove((turn, peer))
            raise

    def _pass_turn(self, *, to_newest: bool) -> None:
        if self._waiting:
            (self._waiting.pop() if to_newest else self._waiting.popleft())[0].set_result(None)
        else:
            self._free_turns += 1
