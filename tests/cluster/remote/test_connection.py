"""The connection between processes, the remote tracker, and what else needs no Ray cluster."""

import asyncio
import pickle
import socket
from contextlib import asynccontextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from shoal import ConfigError, EngineError, RequestError, SamplingParams
from shoal.api.server.listeners import reserve_shared_port
from shoal.cluster.remote import connection as connection_module
from shoal.cluster.remote.client import SupervisorClient
from shoal.cluster.remote.connection import Connection, ConnectionLostError
from shoal.cluster.remote.messages import SharedState
from shoal.cluster.remote.supervisor_actor import _reduced
from shoal.cluster.remote.tracker import RemoteTracker
from shoal.cluster.sockets import Endpoint
from shoal.cluster.supervision.state import ClusterState
from shoal.config import EngineConfig
from shoal.request import LoraRef, Output, Request


class Handler:
    def __init__(self):
        self.notes = []
        self.note = self.notes.append

    async def refuse(self):
        raise RequestError("no")

    def crash(self):
        return 1 / 0


@asynccontextmanager
async def listening(handler):
    async def serve(reader, writer):
        if accepted := await Connection.accept(reader, writer, endpoint):
            await accepted.run(handler)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield (endpoint := Endpoint("127.0.0.1", server.sockets[0].getsockname()[1], 60))


def test_calls_keep_their_order_and_their_errors():
    async def scenario():
        async with listening(handler := Handler()) as endpoint:
            connection = await Connection.connect(endpoint)
            running = asyncio.create_task(connection.run(None))
            connection.notify("note", 1)
            await connection.call("note", 2)
            assert handler.notes == [1, 2]
            with pytest.raises(RequestError, match="no"):
                await connection.call("refuse")
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                await connection.call("crash")
            running.cancel()

    asyncio.run(scenario())


def test_nothing_is_unpickled_from_a_peer_without_the_secret_and_another_version_is_named(monkeypatch):
    async def scenario():
        async with listening(handler := Handler()) as endpoint:
            reader, writer = await asyncio.open_connection(endpoint.host, endpoint.port)
            call = pickle.dumps((0, 0, ("note", (1,))))
            writer.write(bytes(32) + len(call).to_bytes(8) + call)
            assert await reader.read() == b"" and not handler.notes
            writer.close()
            with pytest.raises(ConnectionLostError, match="another program listens there"):
                await Connection.connect(replace(endpoint, server_secret=bytes(32)))
            check = connection_module.require_same_version
            monkeypatch.setattr(connection_module, "require_same_version", lambda theirs: check(theirs + ".dev1"))
            with pytest.raises(ConfigError, match=r"but the cluster runs Shoal \S+\.dev1"):
                await Connection.connect(endpoint)

    asyncio.run(scenario())


def test_a_peer_that_falls_silent_fails_the_open_calls(monkeypatch):
    monkeypatch.setattr(connection_module, "_HEARTBEAT_SECONDS", 0.01)

    async def scenario():
        ours, theirs = socket.socketpair()
        connection, frozen = await Connection.of_socket(ours, 0.05), await Connection.of_socket(theirs, 1)
        frozen.notify("note", "alive")  # and it never runs
        running = asyncio.create_task(connection.run(Handler()))
        with pytest.raises(ConnectionLostError):
            await connection.call("anything")
        await running
        assert connection.has_timed_out

    asyncio.run(scenario())


def state(**changes):
    return SimpleNamespace(**{"namespace": b"old", "is_rolling": False, "loras": (LoraRef("a", b"1"),)} | changes)


@pytest.mark.parametrize(
    ("states", "has_weights", "goes_on"),
    [
        ([state()], True, True),
        ([state()], False, False),
        ([state(namespace=b"new")], True, False),
        ([state(loras=(LoraRef("a", b"2"),))], True, False),
        ([state(is_rolling=True), state()], True, False),
    ],
)
def test_after_a_lost_connection_a_request_goes_on_only_with_the_same_weights(states, has_weights, goes_on):
    async def scenario():
        tracker, received, second = RemoteTracker(state()), [], Mock()
        tracker.on_connected(Mock(), has_weights=True)
        tracked = tracker.submit(Request("r", [1], SamplingParams(model="a"), 9, [], 0), received.append)
        tracker.on_outputs([Output(tracked.id, 0, [5], 0), Output(tracked.id, 1, [6], 0)])
        tracker.on_disconnected()
        for each in states:
            tracker.on_state(each)
        tracker.on_connected(second, has_weights=has_weights)
        await asyncio.sleep(0)
        assert received.pop(0).tokens == [5, 6]
        if goes_on:
            [(method, _, request)] = second.notify.call_args.args[1]
            assert (method, request.generated, received) == ("submit", [5, 6], [])
        else:
            assert isinstance(received[0], EngineError) and not second.notify.called

    asyncio.run(scenario())


def test_open_requests_fail_if_the_supervisor_stays_away():
    async def scenario():
        async def serve(reader, writer):
            connection = await Connection.accept(reader, writer, client.endpoint)
            cluster = ClusterState(**dict.fromkeys(ClusterState.__annotations__, ()))
            shared = SharedState(replace(cluster, config=EngineConfig(model="m", placement_timeout=1)), None)
            calls = SimpleNamespace(
                hello=lambda _: connection.notify("on_state", shared), command=lambda _: die(writer)
            )
            await connection.run(calls)

        def die(writer):
            server.close()
            writer.close()

        server, received = await asyncio.start_server(serve, "127.0.0.1", 0), asyncio.Queue()
        client = SupervisorClient(Endpoint("127.0.0.1", server.sockets[0].getsockname()[1], 60), "node")
        await client.start()
        running = asyncio.create_task(client.run())
        client.tracker.submit(Request("r", [1], SamplingParams(), 9, [], 0), received.put_nowait)
        assert "restarting, or is out of reach" in str(await received.get()) and not running.done()

    asyncio.run(scenario())


def test_a_restart_that_failed_is_tried_with_the_fewest_workers_and_the_adapters_that_are_left(tmp_path):
    config = EngineConfig(model="m", workers=5, prefill_workers=1, enable_lora=True, lora_modules=[f"a={tmp_path}"])
    assert _reduced(config) == replace(config, workers=2, lora_modules=())


def test_a_reserved_grpc_port_is_not_free_for_another_command():
    with reserve_shared_port("127.0.0.1", 0, "--grpc-port") as holder:
        port = holder.getsockname()[1]
        with pytest.raises(ConfigError, match="change --host or --grpc-port"):
            reserve_shared_port("127.0.0.1", port, "--grpc-port")
        socket.create_server(("127.0.0.1", port), reuse_port=True).close()
