"""The rendezvous store, called through torch's C++ as NCCL's process group calls it."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from shoal.cluster.worker_actor.rendezvous import RendezvousTable
from shoal.worker.distributed.groups import RendezvousStore


@pytest.fixture
def store():
    loop, table = asyncio.new_event_loop(), RendezvousTable()
    (host := threading.Thread(target=loop.run_forever)).start()

    async def swap(*arguments):
        return table.swap(*arguments)

    def on_host(call):
        return lambda *arguments: asyncio.run_coroutine_threadsafe(call(*arguments), loop).result()

    inner = RendezvousStore(on_host(table.get), on_host(swap))
    yield dist.PrefixStore("group", inner)
    loop.call_soon_threadsafe(loop.stop)
    host.join()
    loop.close()


def exercise(store):
    clone = store.clone()
    gc.collect()
    return [
        *(store.check(["id"]), store.set("id", b"\0\xff"), clone.check(["id"]), clone.wait(["id"]), clone.get("id")),
        *(store.set("id", "again"), store.get("id"), store.add("n", 2), clone.add("n", 3), store.get("n")),
        *(store.compare_set("c", old, new) for old, new in (("x", "a"), ("", "b"), ("x", "c"), ("b", "d"))),
        *(store.multi_set(["p", "q"], ["1", "2"]), store.append("p", "3"), store.multi_get(["p", "q"])),
        *(store.delete_key("id"), store.delete_key("id"), store.check(["id"])),
    ]


def test_it_answers_as_torchs_own_store_does(store):
    assert exercise(store) == exercise(dist.PrefixStore("group", dist.HashStore()))


def test_a_reader_waits_for_its_key_and_no_addition_is_lost(store):
    with ThreadPoolExecutor(5) as threads:
        reader = threads.submit(store.get, "late")
        assert sorted(threads.map(lambda _: store.add("n", 1), range(40))) == list(range(1, 41))
        assert not reader.done()
        store.set("late", "here")
        assert reader.result() == b"here"
