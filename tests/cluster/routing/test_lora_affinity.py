"""The router's choices for requests with LoRA adapters."""

from array import array

from shoal.cache.events import Event, Stored, StoredBlock
from shoal.cache.hashing import HashChain, short_hash
from shoal.cache.specs import FullAttention
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.router import Router
from shoal.config import KvCacheConfig
from shoal.request import LoraRef

FULL = FullAttention(4096)
A, B, C = (LoraRef(name, name.encode()) for name in "abc")


def make_router(policy="cache-aware", max_loras=4):
    return Router(policy, 2, CacheMap(KvCacheConfig(), b"model", [FULL]), max_loras=max_loras)


def route(router, request_id, lora, tokens=(1, 2, 3)):
    return router.route(str(request_id), router.map.hash_prompt(tokens, None, lora))


def test_a_rank_that_holds_the_adapter_is_preferred_until_it_is_busier():
    router = make_router()
    router.loads.adapters[1].reported = frozenset([A.key])
    assert [route(router, i, A) for i in range(6)] == [1, 1, 0, 0, 1, 0]


def test_a_burst_keeps_each_adapter_on_one_rank_before_any_report():
    router = make_router()
    assert [route(router, i, lora) for i, lora in enumerate([A, B, B, A, A, B])] == [0, 1, 1, 0, 0, 1]


def test_a_rank_whose_slots_are_all_in_use_is_avoided_until_a_request_ends():
    router = make_router(max_loras=1)
    router.loads.adapters[0].reported = frozenset([C.key])
    router.loads.requests[1] = 4
    assert [route(router, "first", A), route(router, "second", C)] == [0, 1]
    router.ended("first"), router.ended("second")
    assert route(router, "third", C) == 0


def test_other_policies_ignore_adapters():
    router = make_router("least-loaded")
    router.loads.adapters[1].reported = frozenset([A.key])
    assert [route(router, i, A) for i in range(4)] == [0, 1, 0, 1]


def test_only_the_blocks_of_the_same_content_overlap():
    router, tokens = make_router(), list(range(65))
    hashes = HashChain(b"model", None, array("i", tokens), 32, A).hashes()
    blocks = [StoredBlock(short_hash(each), b"", 0, 35) for each in hashes]
    router.map.apply(1, Event.of(0, FULL.window_size, Stored(None, blocks)))
    loras = [A, A._replace(name="renamed"), A._replace(key=b"retrained"), None]
    assert [router.map.overlaps(router.map.hash_prompt(tokens, None, lora))[2] for lora in loras] == [2, 2, 0, 0]
