"""Autoscaling with real workers. benchmarks/autoscaling.py also has Ray's autoscaler add and remove their nodes."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from shoal import Client, ConfigError, RequestError, SamplingParams
from shoal.cluster.runtime.placement import Placement
from shoal.cluster.supervision.deployment import Deployment
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_handle import WorkerHandle
from shoal.cluster.supervision.worker_pool import WorkerPool
from shoal.cluster.supervision.worker_slot import WorkerSlot
from shoal.config import EngineConfig
from tests.cluster.supervision.streams import holding, wait_until_ready, with_faults, workers
from tests.processes import Server, total, wait_for
from tests.worker.driver import random_tokens

pytestmark = pytest.mark.slow


def test_a_queue_adds_a_worker_which_shares_it_and_hands_over_its_blocks_when_it_ends(tiny):
    flags = ["--max-workers", 2, "--upscale-delay", 1, "--downscale-delay", 2, "--max-num-seqs", 1]
    prompts = [random_tokens(70, seed=seed) for seed in range(10)]
    params = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=1)
    with Server(tiny, *flags, "--kv-max-tokens", 8192, env=with_faults()) as server, Client(server.address) as client:
        expected = [client.generate(prompt, params).choices for prompt in prompts]
        assert list(workers(client)) == [0]
        with pytest.raises(RequestError, match="autoscaling keeps from 1 to 2 workers, not 3"):
            client.scale(3)
        with ThreadPoolExecutor(1) as thread:
            with holding(4) as salt:
                params = replace(params, cache_salt=salt)
                answers = thread.submit(client.generate_many, prompts, params)
                wait_for(
                    lambda: [(each["running"], each["waiting"]) for each in workers(client).values()] == [(1, 4)] * 2
                )
            assert [answer.choices for answer in answers.result()] == expected
        wait_until_ready(client, 1)
        assert total(client, "pulled_blocks") > 0
        assert min(client.generate(prompt, params).usage.cached_tokens for prompt in prompts) >= 64
        assert re.findall(r"Autoscaling from (\d) to (\d)", server.log) == [("1", "2"), ("2", "1")]


def test_a_worker_waits_for_its_node_past_the_placement_timeout_unless_a_roll_started_it(shared_ray):
    async def start(*, for_roll=False, **settings):
        config = EngineConfig(model="m", device="cpu", placement_timeout=1, **settings)
        deployment = Deployment(0, config, None, Placement(config, None, is_private=True))
        deployment.model = SimpleNamespace(namespace=b"")
        deployment.placement._actor_options["resources"] = {"absent": 1}
        slot = WorkerSlot(WorkerGroup([WorkerHandle(0, 0, deployment=deployment)]))
        slot.first_start = asyncio.Future() if for_roll else None
        with slot.group.cleanup:
            await WorkerPool._start(SimpleNamespace(deployment=deployment, _record_nodes=None), slot)

    async def test():
        waiting = asyncio.create_task(start(max_workers=2))
        for settings in ({}, {"max_workers": 2, "for_roll": True}):
            with pytest.raises(ConfigError, match="no room in 1 s"):
                await start(**settings)
        assert not waiting.done()

    asyncio.run(test())
