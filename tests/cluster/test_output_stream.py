"""The stream of outputs from a worker to the supervisor, on real sockets and without Ray."""

import asyncio
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shoal.cluster.output_stream import OutputSender, open_stream, read_stream
from shoal.cluster.supervision.worker_handle import Shard, WorkerHandle
from shoal.request import Output


def actor_of(sender, *, has_firewall=False, **calls):
    async def listen():
        endpoint = await sender.listener.listen("127.0.0.1", 60)
        if has_firewall:
            sender.listener.close()
        return endpoint

    async def start_relay():
        sender.start_relay()

    calls |= {"listen_for_supervisor": listen, "start_relay": start_relay, "relay_outputs": sender.relay}
    return SimpleNamespace(**{name: SimpleNamespace(remote=call) for name, call in calls.items()})


@pytest.mark.parametrize("has_firewall", [False, True])
def test_a_worker_never_waits_for_its_reader_and_merges_what_does_not_fit(has_firewall, caplog):
    def engine_thread(sender):
        sender.send([Output("large", 0, [1], 0, embedding=bytes(16 << 20))])  # more than a socket holds
        for step in range(1000):
            sender.send([Output(name, step, [step], 0) for name in "ab"])
        sender.send([Output("a", -1, [], 0, finish_reason="failed", error="no")])

    async def scenario():
        sender, received = OutputSender(), []
        with ExitStack() as cleanup:
            read = await open_stream(cleanup, actor_of(sender, has_firewall=has_firewall))
            engine_thread(sender)  # on the reader's own thread, so a wait would never end
            await asyncio.gather(read_stream(read, received.extend), asyncio.to_thread(sender.close))
        return received

    large, *merged, error = asyncio.run(scenario())
    assert (len(large.embedding), error.error) == (16 << 20, "no")
    assert merged == [Output(name, 0, list(range(1000)), 0) for name in "ab"]
    assert ("go through Ray" in caplog.text) == has_firewall


def test_a_reader_gets_each_step_at_once_or_all_that_it_has_missed_together():
    async def scenario():
        sender, received = OutputSender(), asyncio.Queue()
        with ExitStack() as cleanup:
            reading = asyncio.create_task(
                read_stream(await open_stream(cleanup, actor_of(sender)), received.put_nowait)
            )
            for tokens in ([0], [1], [2, 3, 4], [5]):
                for token in tokens:
                    sender.send([Output("a", token, [token], 0)])
                assert await received.get() == [Output("a", tokens[0], tokens, 0)]
            reading.cancel()
        for _ in range(3):  # the reader has gone, as from a drained worker
            await asyncio.to_thread(sender.send, [Output("a", 6, [6], 0, embedding=bytes(16 << 20))])
        await asyncio.to_thread(sender.close)

    asyncio.run(scenario())


def test_only_a_client_with_the_secret_is_served_and_then_the_port_closes():
    async def scenario():
        sender = OutputSender()
        endpoint = await sender.listener.listen("127.0.0.1", 60)
        with pytest.raises(EOFError):
            await replace(endpoint, client_secret=bytes(32)).connect()
        reader, writer = await endpoint.connect()
        with pytest.raises(ConnectionRefusedError):
            await endpoint.connect()
        sender.send([Output("a", 0, [7], 0)])
        sender.close()
        assert await reader.read()
        writer.close()

    asyncio.run(scenario())


def test_no_port_is_opened_beside_a_ray_that_encrypts(monkeypatch, caplog):
    async def scenario():
        with ExitStack() as cleanup:
            assert await open_stream(cleanup, actor_of(sender := OutputSender())) == sender.relay

    monkeypatch.setenv("RAY_USE_TLS", "1")
    asyncio.run(scenario())
    assert "RAY_USE_TLS is set" in caplog.text


def test_the_stream_of_a_worker_that_crashed_before_the_supervisor_came_ends_at_once():
    async def scenario():
        (sender := OutputSender()).close()
        with ExitStack() as cleanup:
            await read_stream(await open_stream(cleanup, actor_of(sender)), pytest.fail)

    asyncio.run(scenario())


def test_requests_wait_for_the_stream_and_its_loss_fails_a_worker_that_lives():
    async def scenario():
        async def submit(_):
            sender.send([Output("a", 0, [7], 0)])
            sender.close()

        sender, received = OutputSender(), []
        worker = WorkerHandle(0, 0, deployment=SimpleNamespace(config=SimpleNamespace(worker_timeout=0)))
        worker.shards.append(Shard(actor_of(sender, submit=submit, wait_for_crash=asyncio.Future)))
        worker.abort("any")
        sending = asyncio.create_task(worker.send_commands())
        failure = await worker.receive_outputs(received.extend)
        sending.cancel()
        assert len(received) == 1 and "connection" in failure.reason and not failure.crashed

    asyncio.run(scenario())
