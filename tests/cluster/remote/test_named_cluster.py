"""A named cluster with two commands, `first` and `second`, whose front ends listen on different ports."""

import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import grpc
import httpx
import psutil
import pytest
from transformers import AutoModelForCausalLM

from shoal import Client, EngineError, OverloadedError, RequestError
from shoal.api.proto import inference_pb2 as pb
from shoal.api.results import Choice
from tests.adapters import save_adapter
from tests.cluster.supervision.injected.sitecustomize import HELD_AT
from tests.cluster.supervision.streams import holding, with_faults, workers
from tests.cluster.training.checkpoints import GREEDY, PROMPT, save_two
from tests.cluster.training.trainer import NO_DNS
from tests.processes import Server, is_alive, shoal, total, wait_for
from tests.ray_nodes import RayNodes

pytestmark = pytest.mark.slow
FLAGS = ("--kv-max-tokens", 4096, "--max-num-seqs", 2, "--enable-lora", "--enable-weight-updates")
SERVER_FLAGS = ("--max-queued-requests", 1, "--admin-key", "admin")


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """The tests run in order, and the last one stops the cluster."""
    with ExitStack() as cleanup:
        nodes = cleanup.enter_context(RayNodes())
        nodes.env = with_faults(nodes.env) | NO_DNS
        nodes.start_on_loopback({"num_cpus": 0}, {"num_cpus": 1})
        rig = SimpleNamespace(weights=save_two(tmp_path_factory.mktemp("weights")), env=nodes.env)
        rig.ray = ("--ray-address", nodes.address)
        rig.disk = tmp_path_factory.mktemp("disk")
        flags = (*FLAGS, *SERVER_FLAGS, "--disk-cache-dir", rig.disk)
        rig.command = (rig.weights[0].folder, "--name", "fish", *rig.ray, *flags)
        rig.first = cleanup.enter_context(Server(*rig.command, env=nodes.env))
        rig.second = cleanup.enter_context(Server("--join=fish", *rig.ray, *SERVER_FLAGS, env=nodes.env))
        rig.one, rig.other = (
            cleanup.enter_context(Client(s.address, api_key="admin")) for s in (rig.first, rig.second)
        )
        yield rig


def break_folder(folder):
    """Put a file in a folder's place. It fails if a worker that is saving makes the folder again just then."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.touch()
    return folder.is_file()


def metric(server, name):
    lines = httpx.get(f"{server.url}/metrics", timeout=60).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(name + "{"))


def test_the_limit_and_the_metrics_count_all_front_ends(rig):
    assert "Worker 0 on" in rig.first.log and len(rig.other.status()["front_ends"]) == 2
    with ThreadPoolExecutor() as threads, holding() as salt:
        calls = [
            threads.submit(c.generate, PROMPT, replace(GREEDY, cache_salt=salt)) for c in (rig.one, rig.one, rig.other)
        ]
        wait_for(lambda: rig.one.status()["open_requests"] == 3)
        with pytest.raises(OverloadedError, match="3 requests are open, and the limit is 3"):
            rig.other.generate("Hi")
        assert httpx.post(f"{rig.first.url}/v1/completions", json={"prompt": "Hi"}).status_code == 429
    assert [call.result().logprobs for call in calls] == [rig.weights[0].answer()] * 3
    for server in (rig.first, rig.second):
        assert metric(server, "vllm:generation_tokens_total") == 3 * GREEDY.max_tokens
        assert metric(server, "shoal:requests_refused_total") == 2
        assert metric(server, "vllm:e2e_request_latency_seconds_count") == 3
        assert len(httpx.get(f"{server.url}/live/state").json()["recent"]["finished"]) == 3


def test_a_request_is_aborted_by_name_from_another_front_end(rig):
    def generate(channel, salt):
        params = pb.SamplingParams(cache_salt=salt, ignore_eos=True, max_tokens=100)
        call = channel.unary_stream("/shoal.v1.Inference/Generate", bytes, pb.GenerateResponse.FromString)
        return call(pb.GenerateRequest(text="Hi", params=params, request_id="mine").SerializeToString())

    with grpc.insecure_channel(rig.first.address) as one, grpc.insecure_channel(rig.second.address) as other:
        abort = other.unary_unary("/shoal.v1.Inference/Abort", bytes, pb.AbortResponse.FromString)
        name = pb.AbortRequest(request_id="mine").SerializeToString()
        with holding() as salt:
            next(stream := generate(one, salt))
            with pytest.raises(grpc.RpcError) as raised:
                next(generate(other, salt))
            assert raised.value.code() == grpc.StatusCode.ALREADY_EXISTS
            assert abort(name).found and list(stream)[-1].finish_reason == "abort"
        wait_for(lambda: not abort(name).found)


def test_an_adapter_and_kv_events_reach_every_front_end(rig, tmp_path):
    save_adapter(tmp_path, AutoModelForCausalLM.from_pretrained(rig.weights[0].folder))
    rig.one.load_lora_adapter("tuned", tmp_path)
    assert rig.other.generate(PROMPT, replace(GREEDY, model="tuned")).logprobs != rig.weights[0].answer()
    assert any(event["data"].get("lora_name") == "tuned" for event in rig.one.events())
    rig.other.unload_lora_adapter("tuned")
    with pytest.raises(RequestError, match="not 'tuned'"):
        rig.one.generate(PROMPT, replace(GREEDY, model="tuned"))


def test_what_cannot_join_is_told_why(rig, tmp_path):
    def refusal(*arguments, **env):
        result = shoal("serve", *arguments, "--port", 0, "--grpc-port", 0, env=rig.env | env)
        assert result.returncode == 1 and "Traceback" not in result.stderr
        return result.stderr

    assert "no Shoal cluster named fesh: it has fish" in refusal("--join", "fesh", *rig.ray)
    assert "with another max_model_len: change it with `shoal roll`" in refusal(*rig.command, "--max-model-len", 99)
    (tmp_path / "shoal-9.9.dist-info").mkdir()
    (tmp_path / "shoal-9.9.dist-info" / "METADATA").write_text("Name: shoal\nVersion: 9.9\n")
    newer = refusal("--join", "fish", *rig.ray, PYTHONPATH=str(tmp_path))
    assert "this is Shoal 9.9, but the cluster runs Shoal 0." in newer


def test_a_stream_goes_on_across_a_restart_of_the_supervisor_even_if_the_disk_is_gone(rig):
    status, whole = rig.one.status(), Choice(0)
    old = [psutil.Process(each["pid"]) for each in (status["controller"], *status["workers"])]
    with ThreadPoolExecutor() as threads:
        with holding() as salt:
            stream = rig.other.stream(PROMPT, replace(GREEDY, cache_salt=salt))
            reading = threads.submit(lambda: [whole.extend(piece) for piece in stream])
            wait_for(lambda: len(whole.token_ids) == HELD_AT)
            wait_for(lambda: break_folder(rig.disk))
            os.kill(status["supervisor"]["pid"], signal.SIGKILL)
            wait_for(lambda: httpx.get(f"{rig.first.url}/ready").status_code == 503)
        reading.result()
    assert whole.logprobs == rig.weights[0].answer() and not any(map(is_alive, old))
    assert rig.one.generate(PROMPT, GREEDY).logprobs == whole.logprobs and total(rig.one, "failed_loads")


def test_a_trainers_calls_hold_for_every_front_end(rig):
    old, new = rig.weights
    rig.one.sleep()
    with pytest.raises(EngineError, match="asleep"):
        rig.other.generate("Hi")
    rig.other.wake_up()
    assert rig.one.update_weights(new.tensors, version="new") == "new"
    answer = rig.other.generate(PROMPT, GREEDY)
    assert (answer.weight_version, answer.logprobs) == ("new", new.answer())
    trainer = [sys.executable, "-m", "tests.cluster.training.trainer", rig.second.url, old.folder]
    subprocess.run(trainer, env=os.environ | NO_DNS, check=True)
    answer = rig.one.generate(PROMPT, GREEDY)
    assert (answer.weight_version, answer.logprobs) == ("sent", old.answer())
    with pytest.raises(RequestError, match="came from a trainer"):
        rig.one.roll(max_num_seqs=4)


def test_the_workers_outlive_the_command_that_started_them_until_the_cluster_is_stopped(rig):
    status = rig.other.status()
    actors = [psutil.Process(each["pid"]) for each in (status["supervisor"], status["controller"], *status["workers"])]
    with ThreadPoolExecutor() as threads, holding() as salt:
        doomed, processes = (
            threads.submit(rig.one.generate, PROMPT, replace(GREEDY, cache_salt=salt)),
            rig.first.descendants(),
        )
        wait_for(lambda: total(rig.other, "running"))
        rig.first.process.kill()
        assert isinstance(doomed.exception(), EngineError)
        wait_for(lambda: not total(rig.other, "running") and not any(map(is_alive, processes)))
    assert rig.other.generate(PROMPT, GREEDY).usage.cached_tokens == len(PROMPT) - 1
    assert workers(rig.other)[0]["pid"] == actors[-1].pid and len(rig.other.status()["front_ends"]) == 1

    assert shoal("stop", "fish", *rig.ray, env=rig.env).returncode == 0
    assert rig.second.process.wait(60) == 0 and "has been stopped" in rig.second.log
    wait_for(lambda: not any(map(is_alive, actors)))
    assert "Traceback" not in rig.first.log + rig.second.log
    # The actor prints nothing itself. Ray reports a retry if an earlier test's kill happened to land during a poll.
    assert "SupervisorActor" not in rig.first.log.replace("Task SupervisorActor.poll failed", "")
