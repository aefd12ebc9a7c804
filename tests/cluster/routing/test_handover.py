"""A request that leaves a live worker, such as a prefill worker, is routed a second time."""

import asyncio
from array import array

import pytest

from shoal.cache.events import EventBatch
from shoal.cluster.messages import Report, RoutedDeployment, RoutingRequest, encode
from shoal.cluster.routing.cache_map import CacheMap
from shoal.cluster.routing.controller import Controller, _route
from shoal.cluster.routing.router import Router
from shoal.config import EngineConfig, KvCacheConfig
from tests.cluster.routing.test_controller import FakeWorker
from tests.cluster.routing.test_rates import GPU
from tests.cluster.routing.test_router import FULL, PREFIX, prompt, report, route, serve, stored

TOKENS = array("i", range(1024)).tobytes()


def disaggregated(num_ranks):
    cache_map = CacheMap(KvCacheConfig(), b"", [FULL])
    router = Router("cache-aware", num_ranks, cache_map, prefill_min_tokens=512, eviction_policy="adaptive")
    router.add_rank(0, prefill_only=True)
    return router


def test_it_gets_the_same_hint_and_counts_neither_as_a_reuse_nor_as_a_hit():
    router = disaggregated(2)
    router._history.lifetimes = (1, 2, 4, 8)
    for number, ends in enumerate([(0, 0, 0), (1024, 0, 0), (1024, 1024, 0)]):
        _, _, first = _route(router, RoutingRequest(f"prefill {number}", TOKENS, None))
        rank, _, second = _route(router, RoutingRequest(f"decode {number}", TOKENS, None, has_kv_source=True))
        router.prefilled(f"decode {number}", 1024)
        assert (rank, first, second) == (1, (ends, (1, 2, 4, 8)), first)
    assert router.loads.predicted_cached_tokens[1] == router.loads.actual_cached_tokens[1] == 0


def test_a_prefix_that_a_decode_worker_is_still_waiting_for_is_not_computed_there():
    router = disaggregated(3)
    assert route(router, "prefill", PREFIX) == 0
    rank = router.route("decode", prompt(PREFIX), has_kv_source=True)
    assert route(router, "second prefill", [*PREFIX, 7]) == 0
    assert router.route("second decode", prompt([*PREFIX, 7]), has_kv_source=True) == rank
    report(router, rank, stored(PREFIX))
    router.prefilled("decode", 2048)
    assert serve(router, [*PREFIX, 8]) == rank


@pytest.mark.parametrize(("first_rate", "handover_rate"), [(25e9, 2e9), (2e9, 25e9)])
def test_pulls_that_wait_for_a_prefill_can_only_raise_the_rate(first_rate, handover_rate):
    async def run():
        controller, worker = Controller(config := EngineConfig(model="m"), 0), FakeWorker(EventBatch())
        await controller.attach([RoutedDeployment(0, config, [(0, 0, False, worker)], b"model", [FULL])])
        await worker.polls.get()

        async def pulls_pay_after(rate, num_reports=8, **news):
            for _ in range(num_reports):
                worker.reports.put_nowait(Report(EventBatch(), measured=GPU._replace(pulled=(int(rate), 1)), **news))
                await worker.polls.get()
            return controller._routers[0].rates.pull_cost < 1

        await pulls_pay_after(first_rate)
        await controller.route(encode([RoutingRequest("decode", TOKENS, None, has_kv_source=True)]), [])
        assert await pulls_pay_after(handover_rate)
        assert await pulls_pay_after(handover_rate, 1, prefilled=[("decode", 1024)])
        assert not await pulls_pay_after(2e9)

    asyncio.run(run())
