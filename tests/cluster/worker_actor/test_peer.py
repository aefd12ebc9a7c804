"""A `Peer` and a `BlockServer`, on real sockets and without Ray."""

import asyncio
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from shoal.cache.group import Retention
from shoal.cluster.framing import frame
from shoal.cluster.messages import encode
from shoal.cluster.sockets import set_blocking_timeout
from shoal.cluster.worker_actor.block_server import BlockServer, LoadHeader
from shoal.cluster.worker_actor.peer import Peer
from shoal.cluster.worker_actor.transfer_calls import TransferCalls
from shoal.worker.transfer.export import ExportedBlocks

BLOCKS = np.random.default_rng(0).integers(0, 256, (3, 4 << 20), np.uint8)  # more than a socket holds
RETENTIONS = [Retention(), Retention(90, 5000, 1.5), Retention(0, 1, None)]
REFS = [(0, bytes([number])) for number in range(4)]  # the last is not cached


class Holder(TransferCalls):
    """A worker's real calls for its peers, around a cache that has `BLOCKS`."""

    _worker = _loop = _between_steps = None

    def __init__(self):
        super().__init__()
        self.before_export = lambda: None
        self.running = []
        core = SimpleNamespace(
            contains_blocks=lambda refs: [ref in REFS[:3] for ref in refs],
            export_blocks=self._export_now,
            scheduler=SimpleNamespace(queues=self),
        )
        self._worker = SimpleNamespace(core=core, hardware_fingerprint=b"ours")
        self._loop = SimpleNamespace(core=core, call_soon=lambda call: call())

    def _export_now(self, refs, answer):
        self.before_export()
        answer.set_result(ExportedBlocks(BLOCKS[: len(refs)], RETENTIONS[: len(refs)]))

    async def _result_or_crash(self, future):
        return future.result()


@pytest.fixture
def holder(monkeypatch):
    """Its `calls` lists the Ray calls that it has had."""
    loop, holder = asyncio.new_event_loop(), Holder()
    (thread := threading.Thread(target=loop.run_forever)).start()
    holder.calls, holder.run = [], lambda coroutine: asyncio.run_coroutine_threadsafe(coroutine, loop)

    class Actor:
        def __getattr__(self, name):
            def remote(*arguments):
                holder.calls.append(name)
                return SimpleNamespace(future=lambda: holder.run(getattr(holder, name)(*arguments)))

            return SimpleNamespace(remote=remote)

    monkeypatch.setattr("ray.get_actor", lambda name: Actor())
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    yield holder
    loop.call_soon_threadsafe(holder._block_server._listener.close)
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


def pull(peer):
    result = peer.load(REFS, out := np.zeros((4, BLOCKS.shape[1]), np.uint8))
    assert result.retentions == RETENTIONS and np.array_equal(out[:3], BLOCKS) and not out[3].any()
    return result


def test_blocks_and_their_priorities_come_over_one_connection_and_not_through_ray(holder):
    peer = Peer("holder", b"ours")
    assert peer.contains(REFS) == [True, True, True, False]
    assert pull(peer).wait_seconds is None
    holder.running.append("a request")
    assert pull(peer).wait_seconds is not None
    assert holder.calls == ["listen_for_peers"] and len(peer._idle) == 1


def test_loads_overlap(holder):
    peer, holder.before_export = Peer("holder", b"ours"), threading.Barrier(3).wait
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(pull, [peer] * 3))


@pytest.mark.parametrize("obstacle", ["firewall", "tls"])
def test_blocks_go_through_ray_if_there_can_be_no_connection(holder, obstacle, monkeypatch, caplog):
    if obstacle == "tls":
        monkeypatch.setenv("RAY_USE_TLS", "1")
    else:
        monkeypatch.setattr(socket, "create_connection", Mock(side_effect=TimeoutError))
    peer = Peer("holder", b"ours")
    assert peer.contains(REFS) == [True, True, True, False] and pull(peer)
    assert holder.calls == ["listen_for_peers", "contains_blocks", "export_blocks"]
    assert caplog.text.count("go through Ray") == 1


def test_a_client_without_the_secret_gets_nothing(holder):
    endpoint = holder.run(holder.listen_for_peers()).result()
    with pytest.raises(ConnectionError, match="closed the connection"):
        replace(endpoint, client_secret=bytes(32)).connect_blocking(60)
    with pytest.raises(ConnectionError, match="another program"):
        replace(endpoint, server_secret=bytes(32)).connect_blocking(60)
    pull(Peer("holder", b"ours"))


def test_a_peer_with_other_hardware_gets_nothing(holder):
    peer = Peer("holder", b"theirs")
    assert not any(peer.contains(REFS)) and not peer.load(REFS, np.empty_like(BLOCKS)).retentions


def test_blocks_of_another_size_are_refused(holder):
    with pytest.raises(ValueError, match="and ours 8"):
        Peer("holder", b"ours").load(REFS, np.empty((4, 8), np.uint8))


@pytest.mark.parametrize("error", [ConnectionError, TimeoutError])
def test_a_batch_that_stops_half_way_is_an_error_and_its_connection_is_not_used_again(holder, error, monkeypatch):
    given_up = Future()

    def send_half(server, connected, query):
        connected.sendall(frame(encode(LoadHeader(BLOCKS.shape[1], RETENTIONS, False))) + BLOCKS[0].tobytes())
        if error is TimeoutError:
            given_up.result()
        raise OSError

    peer = Peer("holder", b"ours")
    peer.contains(REFS)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(BlockServer, "_send_blocks", send_half)
        if error is TimeoutError:
            set_blocking_timeout(peer._idle[0][0], receive=0.05, send=60)
        pull(peer)
    given_up.set_result(None)
    pull(peer)
