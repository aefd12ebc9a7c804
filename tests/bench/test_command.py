"""`shoal bench` against a real server, and against a fake one that fails in chosen ways."""

import asyncio
import json
import signal
import socket
import subprocess
import threading

import pytest
from click.testing import CliRunner

from shoal.bench.config import BenchConfig
from shoal.bench.endpoint import open_endpoint
from shoal.cli.main import shoal
from shoal.errors import ConfigError, EngineError
from tests.bench.fake_server import FakeServer, chunk, whole_answer
from tests.processes import SHOAL, total, wait_for

SMALL = ("--prefix-len", 8, "--suffix-len", 4, "--output-len", 3, "--num-warmups", 0)


@pytest.fixture
def fake():
    with FakeServer() as running:
        yield running


def invoke(url, *flags, key=None):
    return CliRunner().invoke(shoal, ["bench", "--base-url", url, *map(str, flags)], env={"SHOAL_API_KEY": key})


def measure(url, *flags, **options):
    result = invoke(url, "--json", *flags, **options)
    assert result.exception is None
    return json.loads(result.stdout)


def refusal(url, *flags, error_type=ConfigError, **options):
    error = invoke(url, *flags, **options).exception
    assert isinstance(error, error_type)
    return str(error)


def test_shared_prefixes_hit_a_real_cache(server, client):
    served = total(client, "requests_served")
    flags = ("--num-prompts", 12, "--num-prefixes", 2, "--turns", 3, "--prefix-len", 200, "--suffix-len", 50)
    flags += ("--output-len", 6, "--max-concurrency", 1, "--seed", 77)
    cold = measure(f"{server.url}/v1/", *flags)
    assert (cold["model"], cold["completed"], cold["output_tokens"], cold["prompt_tokens"]) == ("tiny", 12, 72, 3600)
    shared = 2 * 200 + 4 * (250 + 300)
    assert cold["ideal_hit_rate"] == shared / 3600
    assert shared <= cold["cached_tokens"] <= shared + 12  # a random token may match what an earlier test left
    assert 0 < cold["ttft_ms"]["p50"] < cold["e2e_ms"]["p50"]
    assert total(client, "requests_served") == served + 12 + 1
    assert "hit rate    99.7% of prompt tokens; the workload allows 72.2%" in invoke(server.url, *flags).stdout


def test_a_trace_is_replayed_on_a_real_server(server, client, tmp_path):
    rows = [(0, 1024, 8, [1, 2]), (30, 1500, 0, [1, 2, 3]), (40, 10_000, 8, list(range(20))), (50, 600, 16, [1, 4])]
    keys = ("timestamp", "input_length", "output_length", "hash_ids")
    (trace := tmp_path / "trace").write_text("\n".join(json.dumps(dict(zip(keys, row, strict=True))) for row in rows))
    outcome = measure(server.url, "--trace", trace, "--shrink", 4, "--speedup", 1, "--max-concurrency", 1, "--seed", 78)
    assert (outcome["completed"], outcome["too_long"], outcome["output_tokens"]) == (3, 1, 2 + 1 + 4)
    assert outcome["prompt_tokens"] == 256 + 375 + 150
    assert 256 + 128 <= outcome["cached_tokens"] <= 256 + 128 + 3
    assert outcome["send_delay_ms"]["p10"] >= 0  # none left before its time


def test_concurrency_is_reached_and_never_passed(fake):
    together, inside, most = threading.Barrier(3, timeout=60), [], []

    def answer(body):
        inside.append(body)
        together.wait()
        most.append(len(inside))
        together.wait()
        inside.remove(body)
        return whole_answer(body)

    fake.answer = answer
    assert measure(fake.url, *SMALL, "--num-prompts", 9, "--max-concurrency", 3)["completed"] == 9
    assert max(most) == 3


def test_a_rate_does_not_wait_for_answers(fake):
    everyone = threading.Barrier(110, timeout=60)  # more than an HTTP client's usual pool
    fake.answer = lambda body: [everyone.wait(), whole_answer(body)][1]
    assert measure(fake.url, *SMALL, "--num-prompts", 110, "--request-rate", 10_000)["completed"] == 110


def test_prompts_are_new_unless_the_seed_is_given(fake):
    flags = (*SMALL, "--num-prompts", 1)
    seed = measure(fake.url, *flags)["seed"]
    measure(fake.url, *flags)
    measure(fake.url, *flags, "--seed", seed)
    assert fake.bodies[0] == fake.bodies[2] != fake.bodies[1]


@pytest.mark.parametrize(
    ("answer", "error"),
    [
        ((429, '{"error": {"message": "full"}}'), "HTTP 429: full"),
        ((502, "Bad\n\x1b[2Jgateway"), "HTTP 502: Bad ?[2Jgateway"),
        ([chunk(), {"error": {"message": "lost"}}], "the stream failed: lost"),
        ([chunk(), chunk("abort")], "the stream failed: its finish_reason is abort"),
        ([chunk()], "the stream ended without a finish_reason"),
        ([chunk("stop"), {"usage": {"completion_tokens": 0}}], "the answer has no tokens"),
        ([{"choices": 3}], "a chunk is not in OpenAI's format"),
    ],
)
def test_a_failure_is_named_and_left_out_of_the_figures(fake, answer, error):
    fake.answer = lambda body: answer if len(fake.bodies) == 2 else whole_answer(body)
    result = invoke(fake.url, *SMALL, "--num-prompts", 3, "--max-concurrency", 1, "--json")
    outcome = json.loads(result.stdout)
    assert (outcome["completed"], outcome["failed"], outcome["output_tokens"]) == (2, 1, 6)
    assert isinstance(result.exception, EngineError)
    assert f"1 of 3 requests failed, most often with: {error}" in str(result.exception)


def test_a_request_times_out(fake):
    async def ask():
        async with open_endpoint(BenchConfig(base_url=fake.url, timeout=0.05), None) as endpoint:
            return await endpoint.complete("fake", [40], 1)

    released = threading.Event()
    fake.answer = lambda _: [released.wait(60)]
    assert asyncio.run(ask()).error == "nothing came for 0.05 s (see --timeout)"
    released.set()


def test_a_run_in_which_all_fail_lists_why(fake):
    fake.answer = lambda _: (503, "")
    assert "failure     2 x HTTP 503: Service Unavailable" in invoke(fake.url, *SMALL, "--num-prompts", 2).stdout


def test_servers_without_a_model_list_or_usage_are_measured(fake):
    fake.models = (404, "")
    fake.answer = lambda _: [chunk(), chunk("stop"), {"usage": {"completion_tokens": 1}}]  # the reason comes alone
    outcome = measure(fake.url, *SMALL, "--num-prompts", 2, "--model", "unlisted")
    assert (outcome["output_tokens"], outcome["cut_short"], outcome["itl_ms"]) == (2, 2, None)
    assert (outcome["hit_rate"], fake.bodies[0]["model"]) == (None, "unlisted")
    fake.answer = lambda _: [chunk(), chunk(), chunk("length")]  # no usage
    assert measure(fake.url, *SMALL, "--num-prompts", 2, "--model", "unlisted")["output_tokens"] == 6


def test_the_api_key_is_sent_and_never_printed(fake):
    fake.key, flags = "secret", (*SMALL, "--num-prompts", 1)
    assert "HTTP 401: Unauthorized (check --api-key)" in refusal(fake.url, error_type=EngineError)
    assert measure(fake.url, *flags, key="secret")["completed"] == 1
    assert measure(fake.url, *flags, "--api-key", "secret", key="other")["completed"] == 1
    message = refusal(fake.url, key="secret\n")
    assert "line break" in message and "secret" not in message


def test_an_interrupted_run_reports_what_it_has(fake):
    released = threading.Event()
    fake.answer = lambda body: whole_answer(body) if len(fake.bodies) < 3 else [released.wait(60)]
    command = [SHOAL, "bench", "--base-url", fake.url, "--json", "--max-concurrency", "1", *map(str, SMALL)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        wait_for(lambda: len(fake.bodies) == 3)
        process.send_signal(signal.SIGINT)
        outcome = json.load(process.stdout)
    released.set()
    assert (process.returncode, outcome["interrupted"], outcome["completed"]) == (130, True, 2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--base-url", "127.0.0.1:8000"], "base_url must be an address such as http://"),
        (["--base-url", "http://127.0.0.1:99999"], "base_url must be an address such as http://"),
        (["--request-rate", "nan"], "request_rate must be a number from"),
        (["--speedup", 2], "--speedup needs --trace"),
        (["--trace", "t", "--output-len", 5], "--output-len does not go with --trace"),
        (["--trace", "t", "--speedup", 2, "--request-rate", 1], "give one of them"),
        (["--trace", "t", "--shrink", 3], "shrink must be a power of two"),
        (["--trace", "not/here"], "cannot read not/here"),
        (["--model", "other"], "the server has no model 'other'; it lists fake"),
        (["--prefix-len", 2000], "have 2192 tokens, but the server allows 2048: lower --prefix-len"),
    ],
)
def test_bad_settings_send_nothing(fake, flags, message):
    assert message in refusal(fake.url, *flags)
    assert not fake.bodies


def test_a_server_that_cannot_be_measured(fake):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "cannot reach" in refusal(f"http://127.0.0.1:{closed.getsockname()[1]}", error_type=EngineError)
    fake.answer = lambda _: (400, '{"message": "no token ids here"}')
    assert refusal(fake.url, error_type=EngineError) == "the warm-up request failed: HTTP 400: no token ids here"
    fake.models = (200, "<html>")
    assert "is not OpenAI's list of models" in refusal(fake.url, error_type=EngineError)
