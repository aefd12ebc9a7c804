"""`shoal serve --api-server-count`, without a name for the cluster."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import psutil
import pytest

from shoal import Client, SamplingParams
from tests.cluster.supervision.streams import holding, with_faults
from tests.processes import Server, is_alive, total, wait_for

pytestmark = pytest.mark.slow
BODY = {"prompt": "Hello " * 20, "max_tokens": 30, "temperature": 0, "ignore_eos": True}


def front_ends(server):
    return {each["pid"] for each in httpx.get(f"{server.url}/status", timeout=60).json()["front_ends"]}


def owner(response, pids):
    """The front end that has a response's connection."""
    own_port = response.extensions["network_stream"].get_extra_info("client_addr")[1]
    [pid] = [p for p in pids if any(c.raddr and c.raddr.port == own_port for c in psutil.Process(p).net_connections())]
    return pid


def streamed_text(response):
    lines = [line[6:] for line in response.iter_lines() if line.startswith("data: {")]
    return "".join(httpx.Response(200, text=line).json()["choices"][0]["text"] for line in lines)


def test_a_front_end_that_dies_or_freezes_costs_only_its_own_streams_and_all_ends_with_the_command(tiny):
    flags = ("--api-server-count", 2, "--kv-max-tokens", 16384, "--worker-timeout", 6)
    with Server(tiny, *flags, env=with_faults()) as server, ExitStack() as streams:
        url, pids = f"{server.url}/v1/completions", front_ends(server)
        assert len(pids) == 2 and server.process.pid not in pids
        expected = httpx.post(url, json=BODY, timeout=60).json()["choices"][0]["text"]
        [worker] = httpx.get(f"{server.url}/status").json()["workers"]

        with holding() as salt:
            held = {}  # a stream on each front end
            while len(held) < 2:
                with ExitStack() as one:
                    body = BODY | {"stream": True, "cache_salt": salt}
                    response = one.enter_context(httpx.stream("POST", url, json=body, timeout=60))
                    if held.setdefault(owner(response, pids), response) is response:
                        streams.enter_context(one.pop_all())
            victim, survivor = held
            os.kill(victim, signal.SIGKILL)
            with pytest.raises(httpx.TransportError):
                streamed_text(held[victim])
            with Client(server.address) as client:
                wait_for(lambda: total(client, "running") == client.status()["open_requests"] == 1)
        assert streamed_text(held[survivor]) == expected

        pids = wait_for(lambda: len(now := front_ends(server)) == 2 and victim not in now and now)
        frozen = psutil.Process(survivor)
        frozen.suspend()
        wait_for(lambda: not is_alive(frozen))
        wait_for(lambda: len(now := front_ends(server)) == 2 and survivor not in now)
        assert "it got signal 9" in server.log and "it froze" in server.log

        with ExitStack() as one:
            with holding() as salt:
                body = BODY | {"stream": True, "cache_salt": salt}
                response = one.enter_context(httpx.stream("POST", url, json=body, timeout=60))
                os.kill(owner(response, front_ends(server)), signal.SIGTERM)
                wait_for(lambda: "Draining" in server.log)
                assert [httpx.post(url, json=BODY, timeout=60).status_code for _ in range(4)] == [200] * 4
            assert streamed_text(response) == expected
        wait_for(lambda: "it exited with status 0" in server.log and len(front_ends(server)) == 2)

        with Client(server.address) as client, ThreadPoolExecutor() as threads:
            params = {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
            again = client.generate(BODY["prompt"], SamplingParams(**params))
            assert again.text == expected and again.usage.cached_tokens > 100
            assert client.status()["workers"][0]["pid"] == worker["pid"]

            processes = server.descendants()
            with holding() as salt:
                drained = threads.submit(client.generate, BODY["prompt"], SamplingParams(**params, cache_salt=salt))
                wait_for(lambda: total(client, "running"))
                server.process.terminate()
                wait_for(lambda: server.log.count("Draining") == 3)
            assert drained.result().text == expected
        assert server.process.wait(60) == 0 and "Traceback" not in server.log
        wait_for(lambda: not any(map(is_alive, processes)))
