"""The bounds on bodies and gRPC messages: their bytes together, and the values in each."""

import asyncio
import json
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shoal import Chat, RequestError
from shoal.api.json_limits import MAX_VALUES, count_values
from shoal.api.proto import inference_pb2 as pb
from shoal.api.server import body_budget, grpc_messages
from shoal.api.server.admission import Admission
from shoal.api.server.body_budget import BodyBudget
from shoal.api.server.grpc_server import GrpcServer
from shoal.api.server.http_body import parse_json
from shoal.api.server.http_server import create_app
from shoal.config import ServerConfig
from shoal.errors import OverloadedError

MIB = 1 << 20


class Post:
    """One request to an ASGI app, whose body arrives as the test says."""

    def __init__(self, app):
        self.pieces, self.sent = asyncio.Queue(), asyncio.Queue()
        scope = {"type": "http", "method": "POST", "path": "/tokenize", "query_string": b""}
        scope["headers"] = [(b"content-type", b"application/json")]
        self.task = asyncio.create_task(app(scope, self.receive, self.sent.put))

    async def receive(self):
        piece = await self.pieces.get()
        self.pieces.task_done()
        return piece

    async def write(self, data, *, more=True):
        self.pieces.put_nowait({"type": "http.request", "body": data, "more_body": more})
        await self.pieces.join()

    async def status(self):
        await self.task
        return self.sent.get_nowait()["status"]


def test_the_oldest_unfinished_upload_gives_way_and_a_silent_one_ends(frontend, monkeypatch):
    async def run():
        config = ServerConfig(max_body_size="1MiB")
        app = create_app(frontend, config, Admission(frontend, config))
        uploads = [Post(app) for _ in range(5)]
        for upload in uploads:
            await upload.write(b" " * (MIB - 100))
        assert await uploads[0].status() == 429
        for upload in (Post(app), *uploads[1:]):
            await upload.write(b'{"prompt": "a"}', more=False)
            assert await upload.status() == 200
        config = ServerConfig(reader_timeout=0.1)
        assert await Post(create_app(frontend, config, Admission(frontend, config))).status() == 408

    monkeypatch.setattr(body_budget, "_MIN_LIMIT", 0)
    asyncio.run(run())


def test_large_bodies_count_until_their_requests_end_and_small_ones_always_fit():
    budget = BodyBudget(ServerConfig())
    with ExitStack() as open_requests:
        for _ in range(8):
            budget.add(open_requests.enter_context(budget.open()), 32 * MIB, is_last=True)
        with pytest.raises(OverloadedError, match="256MiB"), budget.open() as upload:
            budget.add(upload, 32 * MIB, is_last=True)
        for _ in range(1000):
            budget.add(open_requests.enter_context(budget.open()), MIB, is_last=True)
    assert budget.size == 0


def num_objects(value):
    items = [*value, *value.values()] if isinstance(value, dict) else value if isinstance(value, list) else []
    return isinstance(value, dict | list | str) + sum(map(num_objects, items))


TEXTS = st.text('"\\[{,é', max_size=5)


@given(st.recursive(TEXTS | st.integers(), lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner), max_leaves=9))
def test_values_are_counted_whatever_the_strings_hold(value):
    assert count_values(json.dumps(value, ensure_ascii=False)).objects == num_objects(value)


def test_the_limit_on_values_holds_exactly_and_spares_token_ids_and_text():
    def parse(template, item, number, encoding="utf-8"):
        return parse_json(bytearray(template % ",".join([item] * number), encoding))

    assert len(parse("[%s]", '""', MAX_VALUES - 1)) == MAX_VALUES - 1
    assert parse('{"prompt": [[%s]]}', "1", MAX_VALUES + 9) and parse('"%s"', "[{", MAX_VALUES)
    for item, number, encoding in (('""', 0, "utf-8"), ("[]", 0, "utf-16"), ("1", 2, "utf-8")):
        with pytest.raises(RequestError, match=f"at most {MAX_VALUES} values"):
            parse('{"metadata": [%s]}', item, MAX_VALUES + number, encoding)
    call = {"function": {"name": "f", "arguments": json.dumps({"a": [[]] * (MAX_VALUES // 2)})}}
    with pytest.raises(RequestError, match="arguments of the tool calls"):
        Chat([{"role": "assistant", "tool_calls": [call, call]}])


def test_stalled_and_oversized_grpc_messages_keep_no_other_out(frontend, monkeypatch):
    async def run():
        server = GrpcServer(frontend, config := ServerConfig(), Admission(frontend, config), "127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{server.port}") as channel:
            path = "/shoal.v1.Inference/Tokenize"
            tokenize = channel.unary_unary(path, None, pb.TokenizeResponse.FromString)
            stalled = [channel.stream_unary(path)() for _ in range(9)]  # they never send their message
            codes = [asyncio.ensure_future(call.code()) for call in stalled]
            assert await next(asyncio.as_completed(codes)) == grpc.StatusCode.RESOURCE_EXHAUSTED
            assert (await tokenize(pb.TokenizeRequest(text="a").SerializeToString())).token_ids[-1] == 97
            for call in stalled:
                call.cancel()

            many_values = pb.Chat(chat_template_kwargs=json.dumps({"a": [[]] * MAX_VALUES}))
            many_tools = pb.Chat(tools=[""] * (MAX_VALUES + 1))
            for chat in (many_values, many_tools, None):
                with pytest.raises(grpc.RpcError, match="at most 1048576 values" if chat else "not a valid") as error:
                    await tokenize(pb.TokenizeRequest(chat=chat).SerializeToString() if chat else b"\xff")
                assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        await server.stop(0)

    monkeypatch.setattr(grpc_messages, "_TICK_SECONDS", 0.01)
    asyncio.run(run())


def test_a_small_body_that_arrives_in_pieces_fits_beside_any_large_ones():
    budget = BodyBudget(ServerConfig())
    with ExitStack() as open_requests:
        with pytest.raises(OverloadedError):
            while True:
                budget.add(open_requests.enter_context(budget.open()), MIB + MIB // 8, is_last=True)
        with budget.open() as upload:
            budget.add(upload, MIB // 2, is_last=False)
            budget.add(upload, MIB // 2, is_last=True)
            assert not upload.is_dropped


def test_a_late_grpc_message_loses_its_turn_sooner_to_another_connection_than_to_its_own(frontend, monkeypatch):
    async def run():
        reader, arrived = grpc_messages.MessageReader(frontend, ServerConfig(max_body_size="64MiB")), asyncio.Event()
        monkeypatch.setattr(grpc_messages, "_TICK_SECONDS", 0)

        async def read():
            await arrived.wait()
            return b""

        def call(peer):
            context = SimpleNamespace(read=read, peer=lambda: peer)
            return asyncio.create_task(reader.call(lambda *_: asyncio.sleep(0, "answer"), pb.TokenizeRequest, context))

        burst = [call("one") for _ in range(6)]  # for four turns
        for _ in range(100):  # a tick takes two rounds of the event loop
            await asyncio.sleep(0)
        assert not any(each.done() for each in burst)
        other = call("another")
        with pytest.raises(OverloadedError, match="too slow"):
            await burst[0]
        arrived.set()
        assert await other == "answer"
        await asyncio.gather(*burst, return_exceptions=True)

    asyncio.run(run())
