"""Two real workers, with small device pools and a host tier: cache-aware routing, and the KV events behind it."""

import json
import subprocess
import time
from collections import Counter
from contextlib import closing

import httpx
import msgpack
import pytest
import zmq

from shoal import Client, Engine, SamplingParams
from tests.mirror import Mirror
from tests.processes import SHOAL, Server, fresh_status, shoal, total, wait_for, wait_until_routable
from tests.ray_nodes import free_port
from tests.worker.driver import Driver, random_tokens

BRIEF = SamplingParams(max_tokens=4, temperature=0, ignore_eos=True, logprobs=1)
KEPT_EVENTS = 40


@pytest.fixture(scope="module")
def ports():
    return {"stream": (first := free_port(4)), "replay": first + 2}


@pytest.fixture(scope="module")
def server(tiny, ports):
    cache = ["--kv-max-tokens", 2048, "--host-cache-size", "2MiB", "--event-buffer-max-size", KEPT_EVENTS]
    publish = ["--kv-events-endpoint", f"tcp://127.0.0.1:{ports['stream']}", "--kv-events-topic", "kv@pod@tiny"]
    replay = ["--kv-events-replay-endpoint", f"tcp://127.0.0.1:{ports['replay']}"]
    with Server(tiny, "--workers", 2, *cache, *publish, *replay) as running:
        yield running


def served(client):
    return Counter({worker["rank"]: worker["requests_served"] for worker in fresh_status(client)["workers"]})


def churn(client, seed, count=8):
    """Run enough long prompts to evict earlier blocks from the device."""
    wait_until_routable(client)
    client.generate_many([random_tokens(900, seed=seed + i) for i in range(count)], BRIEF)
    wait_until_routable(client)


def test_later_turns_find_their_cache(client):
    before, histories = served(client), [random_tokens(130, seed=i) for i in range(5)]
    for turn in range(3):
        for history in histories:
            answer = client.generate(history, BRIEF)
            assert answer.usage.cached_tokens == (len(history) - 41 if turn else 0)
            history += answer.token_ids + random_tokens(40, seed=turn)
            wait_until_routable(client)
    assert sorted((served(client) - before).values()) == [6, 9]
    wait_for(lambda: total(client, "actual_cached_tokens") == 5 * (133 + 177))
    assert total(client, "predicted_cached_tokens") == 5 * (128 + 160)  # whole blocks


def test_a_burst_on_one_prefix_spreads_and_each_worker_computes_it_once(client, server):
    before, prefix = served(client), random_tokens(1024, seed=10)
    body = {"prompt": [[*prefix, i] for i in range(48)], "max_tokens": 20, "ignore_eos": True}
    usage = httpx.post(f"{server.url}/v1/completions", json=body, timeout=60).json()["usage"]
    assert len(shares := served(client) - before) == 2
    assert min(shares.values()) >= 16
    assert usage["prompt_tokens_details"]["cached_tokens"] == 46 * 1024


def test_an_answer_from_the_host_equals_a_cold_one(client, tiny):
    prompt = random_tokens(600, seed=20)
    cold = client.generate(prompt, BRIEF)
    churn(client, 21, count=6)
    before = total(client, "onboarded_blocks")
    restored = client.generate(prompt, BRIEF)
    assert total(client, "onboarded_blocks") - before == 19
    assert (cold.usage.cached_tokens, restored.usage.cached_tokens) == (0, 599)
    assert restored.logprobs == cold.logprobs == Driver(tiny).ask(prompt, 4, logprobs=1).logprobs


@pytest.mark.slow
def test_an_early_reader_and_a_late_one_rebuild_the_same_index(client, server):
    with closing(client.events()) as events, Client(server.address) as other:
        early = Mirror(events).catch_up(client)
        for seed in range(30, 75):  # a little at a time
            client.generate(random_tokens(300, seed=seed), BRIEF)
        for seed in range(1000, 1400, 10):  # and in bursts, until one brings more between two gathers than a log holds
            churn(client, seed)
            with closing(other.events()) as from_now:
                late = Mirror(from_now).catch_up(client)
            while early.ranks != late.ranks:
                early.read()
            if early.kinds["created"] > 2:
                break
    assert early.kinds["created"] > 2  # a gap was filled by a snapshot
    assert min(early.kinds[kind] for kind in ("stored", "removed", "updated")) > 0
    assert all(set(blocks.values()) == {0, 1} for blocks in late.ranks.values())
    indexed = len({block for blocks in late.ranks.values() for block in blocks})
    wait_for(lambda: client.status()["controller"]["indexed_blocks"] == indexed)


@pytest.mark.slow
def test_retention_is_set_through_every_api_and_expires(client, server):
    def retention(priority):
        return {"token_range_retention_configs": [{"token_end": 32, "priority": priority, "duration_ms": 50}]}

    with subprocess.Popen([SHOAL, "events", "--address", server.address], stdout=subprocess.PIPE) as command:
        try:
            mirror = Mirror(map(json.loads, command.stdout)).catch_up(client)
            client.generate("a" * 40, SamplingParams(max_tokens=1, kv_cache_retention=retention(81)))
            httpx.post(f"{server.url}/v1/completions", json={"prompt": "b" * 40, "kv_cache_retention": retention(82)})
            flags = ["--raw", "--max-tokens", 1, "--kv-cache-retention", json.dumps(retention(83))]
            shoal("generate", "--address", server.address, "c" * 40, *flags, check=False)
            expired = set()
            while expired != {81, 82, 83}:
                if change := mirror.read()["data"].get("priority"):
                    assert change["new_value"] == 35
                    expired.add(change["old_value"])
        finally:
            command.terminate()


class VllmReader:
    """An event reader that knows only vLLM's format. Like Dynamo and llm-d, it names a block by its token prefix."""

    def __init__(self, rank):
        self.rank, self.sequence, self.names, self.held, self.kinds = rank, -1, {}, set(), Counter()

    def apply(self, topic, sequence, payload):
        timestamp, events, rank = msgpack.unpackb(payload)
        assert (topic, rank, len(sequence)) == (b"kv@pod@tiny", self.rank, 8)
        assert abs(timestamp - time.time()) < 3600
        assert int.from_bytes(sequence, "big") == self.sequence + 1 or events[0] == {"type": "AllBlocksCleared"}
        self.sequence = int.from_bytes(sequence, "big")
        for event in events:
            self.kinds[event["type"], event.get("medium")] += 1
            if event["type"] == "AllBlocksCleared":
                self.names, self.held = {None: ()}, set()
            elif event["type"] == "BlockRemoved":
                for block in event["block_hashes"]:
                    self.held.remove((self.names[block], event["medium"]))
            else:
                size, name = event["block_size"], self.names[event["parent_block_hash"]]
                assert (event["type"], event["lora_id"], event["lora_name"]) == ("BlockStored", None, None)
                assert len(event["token_ids"]) == size * len(event["block_hashes"])
                for i, block in enumerate(event["block_hashes"]):
                    name = self.names[block] = (*name, *event["token_ids"][i * size : (i + 1) * size])
                    self.held.add((name, event["medium"]))

    def replay(self, context, port):
        with context.socket(zmq.DEALER) as socket:
            socket.connect(f"tcp://127.0.0.1:{port + self.rank}")
            socket.send_multipart([b"", (self.sequence + 1).to_bytes(8, "big")])
            count = 0
            while int.from_bytes((frames := socket.recv_multipart()[1:])[1], "big", signed=True) != -1:
                self.apply(*frames)
                count += 1
        return count


@pytest.mark.slow
@pytest.mark.parametrize("rank", [0, 1])
def test_a_reader_of_vllms_format_follows_the_stream_and_its_replay(client, ports, rank):
    with zmq.Context() as context, context.socket(zmq.SUB) as stream:
        stream.subscribe(b"kv@")
        stream.connect(f"tcp://127.0.0.1:{ports['stream'] + rank}")
        seeds = iter(range(1000 * (rank + 1), 10_000))
        wait_for(lambda: client.generate(random_tokens(40, seed=next(seeds)), BRIEF) and stream.poll(0))
        live, polling = VllmReader(rank), VllmReader(rank)
        assert live.replay(context, ports["replay"]) and polling.replay(context, ports["replay"])
        while len(live.kinds) < 5 or live.sequence <= KEPT_EVENTS:
            prompt = random_tokens(300, seed=next(seeds))
            client.generate(prompt, BRIEF)
            polling.replay(context, ports["replay"])
            while stream.poll(0):
                if int.from_bytes((frames := stream.recv_multipart())[1], "big") > live.sequence:
                    live.apply(*frames)
        late = VllmReader(rank)
        assert late.replay(context, ports["replay"]) == 1  # the start is no longer kept, so it gets a snapshot

        def agree():
            for reader in (live, polling, late):
                reader.replay(context, ports["replay"])
            return live.sequence == polling.sequence == late.sequence

        wait_for(agree)
    assert live.held == polling.held == late.held
    assert {medium for _, medium in late.held} == {"GPU", "CPU"}


def test_a_salted_prompt_is_not_published_in_vllms_format(client, ports):
    salted, plain = random_tokens(32, seed=40_000), random_tokens(32, seed=40_001)
    client.generate(salted, SamplingParams(max_tokens=1, cache_salt="tenant"))
    with closing(client.events()) as events:
        next(event for event in events if [salted] == [each["tokens"] for each in event["data"].get("blocks", ())])
    client.generate(plain, SamplingParams(max_tokens=1))
    readers = [VllmReader(rank) for rank in range(2)]
    with zmq.Context() as context:

        def published():
            for reader in readers:
                reader.replay(context, ports["replay"])
            return {name for reader in readers for name, _ in reader.held}

        wait_for(lambda: tuple(plain) in published())
        assert tuple(salted) not in published()


@pytest.mark.slow
def test_the_gather_period_decides_how_events_are_batched(client, shared_ray, tiny):
    def batches(engine):
        with closing(engine.events()) as events:
            mirror = Mirror(events).catch_up(engine)
            prompts = [random_tokens(32, seed=500 + i) for i in range(10)]
            for prompt in prompts:
                engine.generate(prompt, SamplingParams(max_tokens=1))
                time.sleep(0.03)
            seen = {}
            while len(seen) < len(prompts):
                event = mirror.read()
                for block in event["data"].get("blocks", ()):
                    if block["tokens"] in prompts:
                        seen[block["block_hash"]] = event["batch"]
        return len(set(seen.values()))

    with Engine(tiny, workers=2, attention_dp_events_gather_period_ms=2000) as slow:
        assert batches(slow) <= 4 < 7 <= batches(client)
