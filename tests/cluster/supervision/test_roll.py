"""Rolling upgrades on a real server. The tests run in order, and each starts from what the last one left."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from shoal import Client, EngineError, RequestError
from shoal.api.results import Choice
from tests.cluster.supervision.injected.sitecustomize import HELD_AT
from tests.cluster.supervision.streams import holding, wait_until_ready, with_faults, workers
from tests.cluster.training.checkpoints import GREEDY, PROMPT, save_two
from tests.mirror import assert_index_is_true
from tests.processes import Server, shoal, wait_for, wait_until_routable

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return save_two(tmp_path_factory.mktemp("weights"))


@pytest.fixture(scope="module")
def folder(weights, tmp_path_factory):
    """The served folder, which starts as a copy of the first weights."""
    return shutil.copytree(weights[0].folder, tmp_path_factory.mktemp("served") / "model")


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--workers", 2, "--kv-max-tokens", 4096, env=with_faults()) as running:
        yield running


@pytest.fixture
def client(server):
    with Client(server.address) as connected:
        yield connected


def start_held_stream(threads, client, salt):
    """Returns the future of a stream's whole choice, once the stream has HELD_AT tokens."""
    whole, stream = Choice(0), client.stream(PROMPT, replace(GREEDY, cache_salt=salt))
    reading = threads.submit(lambda: [whole.extend(piece) for piece in stream] and whole)
    wait_for(lambda: len(whole.token_ids) == HELD_AT)
    return reading


def states(client):
    return sorted((worker["state"], worker["weight_version"]) for worker in workers(client).values())


def test_overwritten_weights_refuse_a_scale_and_are_rolled_to_with_streams_open(server, client, weights, folder):
    old, new = (each.answer() for each in weights)
    shutil.copytree(weights[1].folder, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text("new:{{ messages[0].content }}")
    scaled = shoal("scale", 3, "--address", server.address)
    assert scaled.returncode == 1 and "have changed since the workers loaded them" in scaled.stderr

    with ThreadPoolExecutor() as threads:
        with holding() as salt:
            streams = [start_held_stream(threads, client, salt) for _ in range(4)]
            assert all(worker["running"] for worker in workers(client).values())
            rolling = threads.submit(shoal, "roll", "--version", "v2", "--max-num-seqs", 7, "--address", server.address)
            while states(client) != [("draining", "default"), ("ready", "v2"), ("ready", "v2")]:
                answer = client.generate(PROMPT, replace(GREEDY, n=2))
                expected = {"default": old, "v2": new}[answer.weight_version]
                assert [choice.logprobs for choice in answer.choices] == [expected] * 2 and not rolling.done()
            assert client.status()["roll"] == {"state": "rolling", "done": 2, "total": 2}
            assert client.generate(PROMPT, GREEDY).logprobs == new
            with pytest.raises(RequestError, match="a roll is in progress"):
                client.scale(3)
        assert [(each.result().logprobs, each.result().weight_versions) for each in streams] == [
            (old, {0: "default"})
        ] * 4
        assert rolling.result().returncode == 0, rolling.result().stderr
    status = client.status()
    assert (status["roll"], status["weight_version"], status["failovers"]) == (None, "v2", 0)
    assert [(w["max_num_seqs"], w["restarts"], w["last_failure"]) for w in status["workers"]] == [(7, 0, None)] * 2
    assert list(workers(client)) == [0, 1]
    wait_until_routable(client)
    assert_index_is_true(client)
    assert client.detokenize(client.tokenize([{"role": "user", "content": "Hi"}])) == "new:Hi"


def test_a_model_that_cannot_serve_the_same_requests_is_refused_before_any_worker_starts(client, folder, tmp_path):
    other = shutil.copytree(folder, tmp_path / "other")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    before = [worker["pid"] for worker in workers(client).values()]
    with pytest.raises(RequestError, match="another vocabulary"):
        client.roll(model=other)
    with pytest.raises(RequestError, match="cannot read the chat_template"):
        client.roll(chat_template=tmp_path / "missing.jinja")
    assert [worker["pid"] for worker in workers(client).values()] == before


def test_with_no_room_a_worker_that_does_not_start_gives_way_to_an_old_one(server, client, weights):
    assert shoal("scale", 1, "--wait", "--address", server.address).returncode == 0
    with ThreadPoolExecutor() as threads:
        rolling = threads.submit(shoal, "roll", "--drain-first", "--max-model-len", 64, "--address", server.address)
        wait_for(lambda: states(client) == [("starting", "v2")])
        assert client.generate(PROMPT, GREEDY).logprobs == weights[1].answer()  # it waits for a worker
    assert rolling.result().returncode == 1
    assert "it holds 64 tokens" in rolling.result().stderr and "The old workers go on" in rolling.result().stderr
    wait_until_ready(client, 1)


def test_a_stream_fails_cleanly_if_the_last_worker_with_its_weights_dies(client, weights):
    name = client.status()["model"]
    with ThreadPoolExecutor() as threads, holding() as salt:
        stream = start_held_stream(threads, client, salt)
        rolling = threads.submit(client.roll, model=weights[0].folder)
        [last] = wait_for(lambda: [worker for worker in workers(client).values() if worker["state"] == "draining"])
        os.kill(last["pid"], signal.SIGKILL)
        with pytest.raises(EngineError, match="the last worker with this request's weights was lost"):
            stream.result()
        rolling.result()
    answer = client.generate(PROMPT, GREEDY)
    assert answer.logprobs == weights[0].answer() and answer.weight_version not in ("default", "v2")
    assert client.status()["model"] == name
