"""What the router and the cache's bookkeeping cost at scale. No model is involved."""

import random
import statistics
import time
import tracemalloc
from array import array

from shoal.cache.events import Event, Stored, StoredBlock
from shoal.cache.group import GroupPlan
from shoal.cache.hashing import HashChain
from shoal.cache.kv_cache import KvCache
from shoal.cache.specs import FullAttention
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.router import Router
from shoal.config import KvCacheConfig

CONFIG = KvCacheConfig()
SIZE, KIND = CONFIG.tokens_per_block, FullAttention(2**20)
RANKS, INDEXED_BLOCKS, PROMPT = 256, 1_000_000, 8000


def chain(tokens: "array[int]") -> HashChain:
    return HashChain(b"", None, tokens, SIZE)


def random_tokens(rng: random.Random, count: int) -> "array[int]":
    return array("i", rng.randbytes(4 * count))


def routing(rng: random.Random) -> None:
    """Every rank holds the system prompt, and its own conversations that go on from there."""
    system = random_tokens(rng, 1024)
    conversations: list[array[int]] = []
    while len(conversations) * ((PROMPT - 2048) // SIZE) < INDEXED_BLOCKS:
        conversations.append(system + random_tokens(rng, PROMPT - 2048))
    tracemalloc.start()
    router = Router("cache-aware", RANKS, CacheMap(CONFIG, b"", [KIND]))
    for number, tokens in enumerate(conversations):
        blocks = [StoredBlock(block, b"", 0, 35) for block in router.map.hash_prompt(tokens, None).blocks]
        router.map.apply(number % RANKS, Event.of(0, KIND.window_size, Stored(None, blocks)))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    print(f"index: {len(router.map):,} blocks on {RANKS} ranks, {held / len(router.map):.0f} bytes each")

    for name, known in (("a later turn", conversations), ("a new conversation", [system])):
        times = []
        for number in range(2000):
            start = rng.choice(known)
            tokens = start + random_tokens(rng, PROMPT - len(start))
            began = time.perf_counter()
            router.route(str(number), router.map.hash_prompt(tokens, None))
            times.append(1000 * (time.perf_counter() - began))
            router.ended(str(number - 500))
        for number in range(2000):
            router.ended(str(number))
        median, slow = statistics.median(times), statistics.quantiles(times, n=100)[-1]
        print(f"hash, route and book {name} of {PROMPT:,} tokens: median {median:.2f} ms, p99 {slow:.2f} ms")


def allocation(rng: random.Random, capacity: int) -> None:
    """In a full pool, so that every block which is allocated and committed also evicts one."""
    cache = KvCache(CONFIG, [GroupPlan(KIND, capacity, 0)])
    blocks, times = 64, []
    for _ in range(capacity // blocks + 2000):
        tokens = chain(random_tokens(rng, blocks * SIZE))
        tokens.hashes()
        began = time.perf_counter()
        lease = cache.acquire(tokens, cache.match_prefix(tokens, blocks * SIZE - 1), blocks * SIZE, None)
        cache.allocate(lease, 0, blocks * SIZE)
        cache.commit(lease, blocks * SIZE)
        cache.release(lease, blocks * SIZE, blocks * SIZE)
        times.append((time.perf_counter() - began) / blocks)
        cache.log.take()
    each = 1e6 * statistics.median(times[-2000:])
    print(f"evict, allocate, commit and release in {capacity:,} blocks: {each:.1f} us each")


if __name__ == "__main__":
    routing(random.Random(0))
    for pool in (32_000, 320_000):
        allocation(random.Random(0), pool)
