"""A trainer's HTTP routes, the weight version in each API's answers, and the broadcast."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from shoal import AccessError, WeightSender
from tests.cluster.supervision.injected.sitecustomize import HELD_AT
from tests.cluster.supervision.streams import holding, workers
from tests.cluster.training.checkpoints import GREEDY, PROMPT
from tests.cluster.training.trainer import NO_DNS
from tests.processes import progress, shoal, wait_for

CHAT = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 30},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 30},
    "/v1/responses": {"input": CHAT, "max_output_tokens": 30},
    "/v1/messages": {"messages": CHAT, "max_tokens": 30},
}
ADMIN_ROUTES = {
    "GET": "/get_world_size /is_paused /is_sleeping /weight_info",
    "POST": "/update_weights /init_weight_transfer_engine /start_weight_update /finish_weight_update /pause /resume "
    "/sleep /wake_up /reset_prefix_cache",
}


def across_an_update(client, http, path, folder, mode, **body):
    """The response to a request that has HELD_AT tokens when the weights become version "new"."""
    with ThreadPoolExecutor(1) as thread, holding() as salt:
        steps = progress(client)
        answer = thread.submit(http.post, path, json=BODIES[path] | {"ignore_eos": True, "cache_salt": salt} | body)
        wait_for(lambda: progress(client) >= steps + HELD_AT)
        progress(client)  # its outputs were sent before this status
        update = http.post("/update_weights", json={"weight_dir": str(folder), "version": "new", "mode": mode})
        assert update.json() == {"weight_version": "new"} == http.get("/weight_info").json()
    return answer.result()


@pytest.mark.parametrize("path", BODIES)
def test_every_api_names_its_weights_and_says_where_they_changed(client, http, weights, path):
    plain = http.post(path, json=BODIES[path])
    assert plain.json()["weight_version"] == "old" and "weight_versions" not in plain.text
    answer = across_an_update(client, http, path, weights[1].folder, "keep").json()
    first, second = answer.get("choices", [answer])[0]["weight_versions"]
    assert (first, second["version"], answer["weight_version"]) == ({"start": 0, "version": "old"}, "new", "new")
    assert 0 < second["start"] <= HELD_AT


def test_a_stream_names_its_weights_in_every_chunk(client, http, weights):
    text = across_an_update(
        client, http, "/v1/completions", weights[1].folder, "keep", stream=True, return_token_ids=True
    )
    chunks = [json.loads(line[6:]) for line in text.text.splitlines() if line.startswith("data: {")]
    versions = [chunk["weight_version"] for chunk in chunks for _ in chunk["choices"][0]["token_ids"]]
    [[change]] = [runs for chunk in chunks if (runs := chunk["choices"][0].get("weight_versions"))]
    assert versions == ["old"] * change["start"] + ["new"] * (30 - change["start"])
    assert http.post("/v1/embeddings", json={"input": "a"}).json()["weight_version"] == "new"


def test_an_aborted_answer_is_not_called_complete(client, http, weights):
    response = across_an_update(client, http, "/v1/responses", weights[1].folder, "abort").json()
    assert (response["status"], response["incomplete_details"]) == ("incomplete", {"reason": "abort"})
    assert (
        across_an_update(client, http, "/v1/messages", weights[1].folder, "abort").json()["stop_reason"] == "pause_turn"
    )


def test_a_prompt_that_is_aborted_before_it_runs_has_a_null_for_each_logprob(client, http):
    client.pause()
    with ThreadPoolExecutor(1) as thread:
        body = {"prompt": [1, 2, 3], "echo": True, "logprobs": 1, "prompt_logprobs": 1}
        answer = thread.submit(http.post, "/v1/completions", json=body)
        wait_for(lambda: client.status()["open_requests"])
        client.pause("abort")
    client.resume()
    [choice] = answer.result().json()["choices"]
    assert choice["logprobs"]["token_logprobs"] == choice["prompt_logprobs"] == [None] * 3


def test_pause_and_sleep_as_vllms_clients_call_them(client, http):
    assert http.post("/pause?mode=keep&clear_cache=false").is_success and http.get("/is_paused").json()["is_paused"]
    assert http.post("/resume").is_success and not http.get("/is_paused").json()["is_paused"]
    assert http.post("/reset_prefix_cache").json() == {"success": True}
    assert http.post("/sleep?level=1").is_success and http.get("/is_sleeping").json() == {"is_sleeping": True}
    refused = http.post("/v1/completions", json=BODIES["/v1/completions"] | {"stream": True})
    assert refused.status_code == 503 and "asleep" in refused.text
    assert http.post("/wake_up?tags=weights").json() == {"is_sleeping": True}
    assert http.post("/wake_up?tags=weights&tags=kv_cache").json() == {"is_sleeping": False}


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/sleep?level=3", None, "level must be"),
        ("/sleep?levle=2", None, "did you mean"),
        ("/sleep", {"level": "deep"}, "level must be"),
        ("/pause?mode=soon", None, "mode must be"),
        ("/pause?clear_cache=perhaps", None, "clear_cache must be true or false"),
        ("/wake_up?tags=kv", None, "tags must be"),
        ("/reset_prefix_cache?reset_external=true", None, "reset_external is not supported"),
        ("/update_weights", {}, "either weight_dir"),
        ("/update_weights", {"weights_dir": "a"}, "weights_dir"),
        ("/update_weights", {"weight_dir": "a\0"}, "is not a folder"),
        ("/update_weights", {"weight_dir": "a", "version": "v" * 200}, "version must be"),
        ("/update_weights", {"update_info": {"names": ["a"], "dtype_names": [], "shapes": []}}, "equally long"),
        ("/update_weights", {"update_info": {"names": [], "dtype_names": [], "shapes": [], "packed": True}}, "packed"),
        ("/finish_weight_update", None, "no update has been started"),
    ],
)
def test_a_bad_call_is_refused_by_name(http, path, body, message):
    response = http.post(path, json=body)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_the_routes_need_the_admin_key_and_refuse_web_pages(server, http):
    for method, path in ((method, path) for method, paths in ADMIN_ROUTES.items() for path in paths.split()):
        assert http.request(method, path, headers={"Authorization": ""}).status_code == 401
        assert http.request(method, path, headers={"Authorization": "Bearer user"}).status_code == 403
        assert http.request(method, path, headers={"Origin": "https://example.org"}).status_code == 403
    with pytest.raises(AccessError, match="admin key"):
        WeightSender(server.url, api_key="user").send({})


def test_the_api_key_alone_is_not_enough_to_start(tiny):
    result = shoal("serve", tiny, "--enable-weight-updates", "--api-key", "user", "--port", 0, "--grpc-port", 0)
    assert result.returncode and "set --admin-key" in result.stderr


@pytest.mark.slow
def test_a_broadcast_is_all_or_nothing(server, client, http, weights):
    old, new = weights
    epochs = [worker["epoch"] for worker in workers(client).values()]
    trainer = [sys.executable, "-m", "tests.cluster.training.trainer", server.url, new.folder]
    assert subprocess.run([*trainer, "dies"], env=os.environ | NO_DNS).returncode == 9
    wait_for(lambda: "no update has been started" in http.post("/finish_weight_update").text)
    assert client.generate(PROMPT, GREEDY).logprobs == old.answer()

    subprocess.run(trainer, env=os.environ | NO_DNS, check=True)
    answer = client.generate(PROMPT, GREEDY)
    assert (answer.logprobs, answer.weight_version) == (new.answer(), "sent")
    assert epochs == [worker["epoch"] for worker in workers(client).values()]

    assert http.post("/start_weight_update").is_success
    huge = {"names": ["a"], "dtype_names": ["float32"], "shapes": [[1 << 20, 1 << 20]]}
    assert "past the limits" in http.post("/update_weights", json={"update_info": huge}).text
