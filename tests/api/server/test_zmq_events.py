"""KV events over real ZeroMQ sockets, from real caches. tests/cluster/routing/test_one_cache.py has a real server."""

import asyncio
import inspect
import random
import socket
from array import array
from contextlib import ExitStack, asynccontextmanager
from dataclasses import replace
from functools import wraps

import msgpack
import pytest
import zmq
import zmq.asyncio

from shoal import ConfigError, EngineError
from shoal.api.kv_events import event_to_dict
from shoal.api.server import zmq_events
from shoal.api.server.vllm_events import VllmEventTranslator
from shoal.cache.events import Created, Event, EventBatch, Stored, StoredBlock
from shoal.cache.transfer import commit_imports, hot_blocks
from shoal.cluster.messages import GatheredEvents, decode, encode
from shoal.config import KvCacheConfig, ServerConfig
from tests.api.server.llmd_subscriber import LlmdSubscriber
from tests.cache.rig import WINDOW, Rig, span
from tests.ray_nodes import free_port

KEPT_MESSAGES = 20


class Cluster:
    """Workers without Ray, whose events reach a publisher as the supervisor would give them."""

    def __init__(self, context):
        self.workers = {rank: Rig(8, 6) for rank in range(3)}
        self.context, self.port = context, free_port(8)
        self.replay_port = self.port + 4
        self._batches = asyncio.Queue()
        self._random = random.Random(0)

    @asynccontextmanager
    async def publisher(self, **settings):
        endpoints = {
            "kv_events_endpoint": f"tcp://127.0.0.1:{self.port}",
            "kv_events_replay_endpoint": f"tcp://127.0.0.1:{self.replay_port}",
        }
        config = ServerConfig(**{"kv_events_format": "llm-d", "kv_events_topic": "kv@pod@m"} | endpoints | settings)
        cache = KvCacheConfig(tokens_per_block=4, event_buffer_max_size=KEPT_MESSAGES)
        with ExitStack() as cleanup:
            async with asyncio.TaskGroup() as tasks:
                task = tasks.create_task(self._publish(zmq_events.ZmqPublisher(cleanup, config, cache, 3)))
                for rank in self.workers:
                    await self.send_snapshot(rank)
                yield
                task.cancel()

    async def _publish(self, publisher):
        while True:
            try:
                await publisher.run(self._events())
            except* EngineError:
                self._batches.task_done()

    async def _events(self):
        while gathered := await self._batches.get():
            yield gathered
            self._batches.task_done()
        raise EngineError("the supervisor was lost")

    async def lose_supervisor(self):
        self._batches.put_nowait(None)
        await self._batches.join()

    async def send(self, rank, batch):
        self._batches.put_nowait(decode(encode(GatheredEvents(0, rank, 0, batch)), GatheredEvents))
        await self._batches.join()

    async def send_snapshot(self, rank):
        self.workers[rank].cache.log.take()
        await self.send(rank, self.workers[rank].cache.event_snapshot())

    async def run(self, rank, prompt, **params):
        self.workers[rank].run(prompt, **params)
        await self.send(rank, self.workers[rank].cache.log.take())

    async def churn(self, count):
        """Run prompts that share prefixes, on any workers, and enough of them to offload and evict blocks."""
        for _ in range(count):
            prompt = [token for _ in range(4) for token in span(10 * self._random.randrange(2), 4)]
            await self.run(self._random.choice(list(self.workers)), prompt)

    async def remove(self, rank):
        del self.workers[rank]
        await self.send(rank, EventBatch(0, 1, [Event.of(0, WINDOW, Created([]))], snapshot=True))

    def cached(self):
        """What the workers hold, in the form of `LlmdSubscriber.index`."""
        index = set()
        for blocks in (worker.cache.groups[0].tree.blocks for worker in self.workers.values()):
            keys = {}
            for block in sorted(blocks.values(), key=lambda block: block.block_index):
                root = ("m", block.cache_salt) if block.cache_salt else ("m",)
                keys[block.hash] = (*keys.get(block.parent_hash, root), *array("i", block.tokens))
                index.add((keys[block.hash], "GPU" if block.on_device else "CPU"))
        return index

    def subscriber(self, *, replays=True):
        return LlmdSubscriber(self.context, self.port, self.replay_port if replays else None)

    async def agree(self, *subscribers):
        """Return once each subscriber has read up to a new block. Its index must then be what the workers hold."""
        await self.run(min(self.workers), prompt := span(self._random.randrange(100, 10**6), 4))
        for each in subscribers:
            await each.read_until(
                lambda each=each: (("m", *prompt), "GPU") in each.index and each.index == self.cached()
            )


def with_cluster(test):
    async def run(**fixtures):
        context = zmq.asyncio.Context()
        try:
            await asyncio.wait_for(test(Cluster(context), **fixtures), 60)
        finally:
            context.destroy(linger=0)

    @wraps(test)
    def wrapper(**fixtures):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(zmq_events, "_SNAPSHOT_PAUSE_SECONDS", 0)
            patch.setattr(zmq_events, "_SNAPSHOT_PART_TOKENS", 4)  # so that a snapshot outgrows the replay buffer
            asyncio.run(run(**fixtures))

    wrapper.__signature__ = (whole := inspect.signature(test)).replace(parameters=[*whole.parameters.values()][1:])
    return wrapper


@pytest.mark.parametrize("replays", [True, False])
@with_cluster
async def test_llm_d_sees_all_workers_as_one_cache(cluster, replays):
    async with cluster.publisher():
        await cluster.agree(subscriber := cluster.subscriber(replays=replays))
        for _ in range(30):
            await cluster.churn(3)
            await cluster.agree(subscriber)
        assert {medium for _, medium in subscriber.index} == {"GPU", "CPU"}
        held = [set(worker.cache.groups[0].tree.blocks) for worker in cluster.workers.values()]
        assert held[1] & held[2] and held[1] - held[0]
        await cluster.send_snapshot(1)  # as after the publisher has fallen behind
        await cluster.agree(subscriber)
        cluster.workers[3] = Rig(8, 6)  # a new worker starts before an old one leaves
        await cluster.send_snapshot(3)
        await cluster.churn(10)
        await cluster.remove(1)
        await cluster.agree(subscriber)
        assert subscriber.num_orphans == subscriber.num_rejected_replays == subscriber.num_restarts == 0


@with_cluster
async def test_llm_d_joins_after_the_first_message_has_left_the_buffer(cluster):
    async with cluster.publisher():
        await cluster.agree(early := cluster.subscriber())
        await cluster.churn(3 * KEPT_MESSAGES)
        await cluster.agree(early)
        assert len(cluster.cached()) > KEPT_MESSAGES
        await cluster.agree(late := cluster.subscriber(), early)
        await cluster.churn(5)
        await cluster.agree(early, late)
        assert early.num_restarts


@with_cluster
async def test_llm_d_rejects_the_replay_of_the_default_format(cluster):
    async with cluster.publisher(kv_events_format="vllm"):
        await cluster.churn(6 * KEPT_MESSAGES)
        await (subscriber := cluster.subscriber()).read_until(lambda: True)
        assert subscriber.num_rejected_replays == 1 and not subscriber.index


@pytest.mark.parametrize(("num_lost", "restarts"), [(3, False), (3 * KEPT_MESSAGES, True)])
@with_cluster
async def test_llm_d_recovers_from_lost_messages(cluster, num_lost, restarts):
    async with cluster.publisher():
        await cluster.agree(subscriber := cluster.subscriber())
        while not subscriber.num_live:
            await subscriber.read()
        for i in range(num_lost):
            await cluster.run(i % 3, span(1000 + i, 4))
            await subscriber.socket.recv_multipart()
        await cluster.agree(subscriber)
        assert bool(subscriber.num_restarts) == restarts


@pytest.mark.parametrize("replays", [True, False])
@with_cluster
async def test_llm_d_learns_of_warm_workers_from_a_restarted_publisher(cluster, replays):
    async with cluster.publisher():
        await cluster.agree(subscriber := cluster.subscriber(replays=replays))
        for _ in range(4 * KEPT_MESSAGES):
            await cluster.agree(subscriber)
    cluster.workers[2].run(span(500, 12))
    async with cluster.publisher():
        await cluster.agree(subscriber)
    assert (("m", *span(500, 12)), "GPU") in subscriber.index


@with_cluster
async def test_workers_that_a_new_supervisor_does_not_have_are_forgotten(cluster):
    async with cluster.publisher():
        await cluster.churn(10)
        await cluster.agree(subscriber := cluster.subscriber())
        cluster.workers = {0: Rig(8, 6)}
        await cluster.lose_supervisor()
        await cluster.send_snapshot(0)
        await cluster.agree(subscriber)
        assert len(subscriber.index) == 1


@with_cluster
async def test_a_prefix_stays_known_when_the_worker_with_its_old_weights_leaves(cluster):
    scheduler = cluster.workers[2].scheduler
    scheduler.config = replace(scheduler.config, namespace=b"new weights")
    async with cluster.publisher():
        await cluster.agree(subscriber := cluster.subscriber())
        await cluster.run(1, span(0, 8))
        cluster.workers[2].add(span(0, 8))
        cluster.workers[2].core.step()
        await cluster.send(2, cluster.workers[2].cache.log.take())
        assert cluster.workers[1].blocks(span(0, 8)) and not cluster.workers[2].blocks(span(0, 8))
        await cluster.remove(1)
        await cluster.agree(subscriber)
        assert (("m", *span(0, 8)), "GPU") in subscriber.index


@with_cluster
async def test_salts_are_published_on_request_also_for_blocks_that_were_handed_over(cluster):
    async with cluster.publisher(kv_events_salts=True):
        await cluster.agree(subscriber := cluster.subscriber())
        await cluster.run(1, span(0, 8), cache_salt="tenant")
        metas = [meta for _, meta in hot_blocks(cluster.workers[1].cache.groups, 1)]
        commit_imports(cluster.workers[2].cache.groups[0], metas)
        await cluster.send(2, cluster.workers[2].cache.log.take())
        await cluster.remove(1)
        await cluster.agree(subscriber)
        assert {key for key, _ in subscriber.index if 0 in key} == {("m", "tenant", *span(0, n)) for n in (4, 8)}


def test_salted_blocks_are_left_out_by_default_and_no_public_event_has_a_salt():
    (rig := Rig(2, 2)).cache.log.take()
    for start in (0, 10, 20):
        rig.run(span(start, 8), cache_salt="tenant")
    gathered, translator = GatheredEvents(0, 0, 0, rig.cache.log.take()), VllmEventTranslator(4)
    public = [event_to_dict(gathered, event) for event in gathered.events.events]
    assert {event["data"]["type"] for event in public} == {"stored", "updated", "removed"}
    assert "tenant" not in str(public)
    assert translator.translate(gathered.events.events) == [] and translator.snapshot() == [
        {"type": "AllBlocksCleared"}
    ]


@pytest.mark.parametrize(("lora_name", "extra_keys"), [(None, [["s"], None]), ("a", [["a", "s"], ["a"]])])
def test_extra_keys_are_laid_out_as_in_vllm(lora_name, extra_keys):
    blocks = [StoredBlock(i, array("i", [i]).tobytes(), 0, 35) for i in (1, 2)]
    stored = Stored(None, blocks, lora_name=lora_name, cache_salt="s")
    (event,) = VllmEventTranslator(1, publish_salts=True).translate([Event.of(0, WINDOW, stored)])
    assert event["extra_keys"] == extra_keys


@with_cluster
async def test_a_new_rank_whose_port_was_taken_gets_it_later_and_its_frames_are_vllms(cluster, caplog):
    async with cluster.publisher(kv_events_format="vllm"):
        cluster.workers[3] = Rig()
        with socket.create_server(("127.0.0.1", cluster.replay_port + 3)):
            await cluster.send_snapshot(3)
            await cluster.run(3, span(0, 4))
        assert caplog.text.count("for rank 3's KV events") == 1
        with cluster.context.socket(zmq.DEALER) as replay:
            replay.connect(f"tcp://127.0.0.1:{cluster.replay_port + 3}")
            await replay.send_multipart([b"", bytes(8)])
            while not await replay.poll(100):  # ZeroMQ frees the other port of the first attempt in the background
                await cluster.send_snapshot(3)
            *frames, payload = await replay.recv_multipart()
    _, (cleared, stored), rank = msgpack.unpackb(payload)
    assert (frames, cleared, rank) == ([b"", b"kv@pod@m", bytes(8)], {"type": "AllBlocksCleared"}, 3)
    assert list(stored.items()) == [
        ("type", "BlockStored"),
        ("block_hashes", [int.from_bytes(cluster.workers[3].blocks(span(0, 4))[0].hash[:8])]),
        *(("parent_block_hash", None), ("token_ids", span(0, 4)), ("block_size", 4)),
        *(("lora_id", None), ("medium", "GPU"), ("lora_name", None)),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_events_salts": True}, "need kv_events_endpoint"),
        ({"kv_events_format": "llm-d"}, "need kv_events_endpoint"),
        ({"kv_events_format": "llm-d", "kv_events_endpoint": "tcp://127.0.0.1:1"}, "to kv@POD@MODEL"),
    ],
)
def test_settings_that_would_have_no_effect_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        ServerConfig(**settings)
