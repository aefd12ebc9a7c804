"""Tensor parallelism and expert parallelism on Ray: a worker group starts, fails and restarts as one."""

import os
import signal

import psutil
import pytest
import ray

from shoal import Client, ConfigError, Engine, RequestError, SamplingParams
from tests.cluster.supervision.streams import unaffected_streams, wait_until_ready, with_faults, workers
from tests.models import save_model
from tests.processes import Server, is_alive, total, wait_for, wait_until_idle
from tests.worker.comparison import largest_error
from tests.worker.driver import Answer, random_tokens

pytestmark = pytest.mark.slow

PROMPT = random_tokens(200)
SCORED = SamplingParams(max_tokens=8, temperature=0, logprobs=2, prompt_logprobs=2, ignore_eos=True)


def processes(worker):
    return [psutil.Process(shard["pid"]) for shard in worker["members"]]


def error(client, reference):
    answer = client.generate(PROMPT, SCORED)
    return largest_error(Answer(answer.token_ids, answer.logprobs, answer.prompt_logprobs), reference, PROMPT)


def test_a_shard_is_killed_or_frozen_and_only_its_rank_restarts(tmp_path):
    reference = save_model(tmp_path)
    flags = ("--workers", 2, "--tensor-parallel-size", 2, "--kv-max-tokens", 4096, "--worker-timeout", 6)
    with Server(tmp_path, *flags, env=with_faults()) as server, Client(server.address) as client:
        assert error(client, reference) < 1e-3
        everyone = [process for worker in workers(client).values() for process in processes(worker)]
        assert len(set(everyone)) == 4
        listening = [c for p in everyone for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} == {"127.0.0.1"}

        for epoch, (number, reason) in enumerate([(signal.SIGKILL, "is gone"), (signal.SIGSTOP, "froze")]):
            wait_until_ready(client)
            group_processes = processes(workers(client)[0])
            with unaffected_streams(client):
                os.kill(group_processes[1].pid, number)
                wait_for(lambda: workers(client)[1]["running"] == 6)
            assert reason in workers(client)[0]["last_failure"]
            wait_for(lambda group_processes=group_processes: not any(map(is_alive, group_processes)))
            wait_until_ready(client)
            assert [worker["epoch"] for worker in workers(client).values()] == [epoch + 1, 0]
        wait_until_idle(client)


def test_expert_parallel_workers_step_idle_and_restart_together(tmp_path):
    reference = save_model(tmp_path, "qwen3_moe")
    flags = ("--expert-parallel", "--kv-max-tokens", 4096)
    with Server(tmp_path, *flags, env=with_faults()) as server, Client(server.address) as client:
        assert error(client, reference) < 1e-3
        wait_until_idle(client)
        steps = 8 - total(client, "accepted_tokens")
        wait_for(lambda: total(client, "steps") >= 2 * steps)  # the idle rank counts its last step after the answer
        assert [(w["steps"], w["requests_served"]) for w in workers(client).values()] == [(steps, 1), (steps, 0)]
        with pytest.raises(RequestError, match="fixed at start"):
            client.scale(3)

        group_processes = [process for worker in workers(client).values() for process in processes(worker)]
        with unaffected_streams(client):
            wait_for(lambda: client.status()["controller"]["indexed_blocks"])
            os.kill(group_processes[1].pid, signal.SIGKILL)
            wait_for(lambda: client.status()["failovers"] == 6)
        assert [worker["epoch"] for worker in workers(client).values()] == [1, 1]
        assert not any(map(is_alive, group_processes))
        wait_until_idle(client)


def test_a_size_that_does_not_divide_leaves_no_placement_group(shared_ray, tiny):
    earlier = set(ray.util.placement_group_table())  # other tests on this Ray have made and removed some

    def new_groups():
        return [group for key, group in ray.util.placement_group_table().items() if key not in earlier]

    with pytest.raises(ConfigError, match="These do: 1, 2"):
        Engine(tiny, tensor_parallel_size=3)
    [group] = new_groups()
    assert (group["strategy"], len(group["bundles"])) == ("PACK", 3)
    wait_for(lambda: [each["state"] for each in new_groups()] == ["REMOVED"])
