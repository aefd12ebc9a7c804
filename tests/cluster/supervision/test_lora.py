"""LoRA adapters on a real server: every API, loading and unloading, routing, failover and scaling."""

import copy
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace

import httpx
import psutil
import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from shoal import AccessError, Client, ConfigError, Engine, PoolingParams, RequestError, SamplingParams
from shoal.api.results import Choice
from shoal.cli.batch import batch
from tests.adapters import save_adapter
from tests.api.scripted_server import BODIES
from tests.batch.fake_engine import parse, row, text
from tests.cluster.supervision.streams import holding, wait_until_ready, with_faults, workers
from tests.models import save_model
from tests.processes import Server, wait_for, wait_until_idle, wait_until_routable
from tests.worker.comparison import largest_error
from tests.worker.driver import Answer, random_tokens

pytestmark = pytest.mark.slow

API_KEY, ADMIN_KEY = "made-up-key", "made-up-admin-key"
PROMPT = random_tokens(70)
PARAMS = SamplingParams(max_tokens=12, seed=1, ignore_eos=True, logprobs=1)


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    """The folder and PEFT's model of each of two adapters, by name. "misfit" is for another model."""
    root, model = tmp_path_factory.mktemp("adapters"), AutoModelForCausalLM.from_pretrained(tiny)
    models = {"first": model, "second": model, "misfit": save_model(root / "other", hidden_size=48)}
    return {name: (root / name, save_adapter(root / name, models[name], seed)) for seed, name in enumerate(models)}


@pytest.fixture(scope="module")
def server(tiny, adapters):
    modules = [f"{name}={adapters[name][0]}" for name in ("first", "second")]
    keys = ("--api-key", API_KEY, "--admin-key", ADMIN_KEY)
    flags = ("--workers", 2, "--served-model-name", "tiny", "--kv-max-tokens", 4096, *keys)
    with Server(tiny, *flags, "--enable-lora", "--lora-modules", *modules, env=with_faults()) as running:
        yield running


@pytest.fixture
def client(server):
    """Each test must leave the two first adapters, and no other, on two ready workers."""
    with Client(server.address, api_key=ADMIN_KEY) as connected:
        yield connected
        wait_until_ready(connected)
        wait_until_idle(connected)
        wait_for(lambda: loaded(connected) == [2, 2])


@pytest.fixture
def http(server):
    with httpx.Client(base_url=server.url, headers={"authorization": f"Bearer {ADMIN_KEY}"}) as connected:
        yield connected


def loaded(client):
    return [worker["loaded_loras"] for worker in workers(client).values()]


def ask(client, model, **params):
    return client.generate(PROMPT, replace(PARAMS, model=model, **params))


def assert_matches_peft(completion, adapted):
    answer = Answer(completion.token_ids, completion.logprobs)
    assert largest_error(answer, adapted.get_base_model(), PROMPT) < 1e-3


@contextmanager
def held(client, model):
    """Hold a request after four tokens during the context. It yields the choice, which is whole afterwards."""
    whole = Choice(0)

    def read(salt):
        for piece in client.stream(PROMPT, replace(PARAMS, model=model, cache_salt=salt)):
            whole.extend(piece)

    with ThreadPoolExecutor(1) as thread:
        with holding(4) as salt:
            reading = thread.submit(read, salt)
            wait_for(lambda: len(whole.token_ids) == 4)
            yield whole
        reading.result()


def test_every_api_takes_an_adapter_as_its_model(client, http, adapters):
    assert_matches_peft(ask(client, "first"), adapters["first"][1])
    assert ask(client, "tiny").choices == ask(client, None).choices
    listed = http.get("/v1/models").json()["data"]
    assert [(each["id"], each.get("parent")) for each in listed] == [
        ("tiny", None),
        ("first", "tiny"),
        ("second", "tiny"),
    ]
    assert http.get("/v1/models/second").json() == listed[2]
    assert client.status()["loras"] == ["first", "second"]
    for path, body in BODIES.items():
        length = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 16}
        for model in ("tiny", "first", "second"):
            answer = http.post(path, json=body | length | {"model": model, "temperature": 0}).json()
            prompt = "Hello" if path == "/v1/completions" else BODIES["/v1/messages"]["messages"]
            expected = client.generate(prompt, SamplingParams(max_tokens=16, temperature=0, model=model)).text
            assert answer["model"] == model and expected and json.dumps(expected) in json.dumps(answer)
        assert http.post(path, json=body | {"model": "third"}).status_code == 404
    vectors = [client.embed("Hello", PoolingParams(model=model)).vectors[0].tolist() for model in (None, "first")]
    answer = http.post("/v1/embeddings", json={"input": "Hello", "model": "first"}).json()
    assert answer["data"][0]["embedding"] == vectors[1] != vectors[0]
    with pytest.raises(RequestError, match="'tiny' or one of its adapters, not 'third'"):
        ask(client, "third")


def test_the_routes_need_the_admin_key_and_name_each_refusal(server, client, http, adapters):
    load = {"lora_name": "new", "lora_path": str(adapters["second"][0])}
    for path in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert http.post(path, json=load, headers={"authorization": f"Bearer {API_KEY}"}).status_code == 403
    with Client(server.address, api_key=API_KEY) as user:
        with pytest.raises(AccessError):
            user.load_lora_adapter(*load.values())
        with pytest.raises(AccessError):
            user.unload_lora_adapter("first")
    for changes, cause in (
        ({"lora_name": "first"}, "set load_inplace"),
        ({"lora_name": "tiny", "load_inplace": True}, "the base model's name"),
        ({"lora_name": ""}, "lora_name must be"),
        ({"lora_path": "/no/such/folder"}, "cannot load the adapter 'new': '/no/such/folder' is no folder"),
        ({"lora_path": "/\0"}, "is no folder"),
        (
            {"lora_name": "first", "lora_path": str(adapters["misfit"][0]), "load_inplace": True},
            "'first': model.layers",
        ),
        ({"load_in_place": True}, "load_in_place"),
    ):
        response = http.post("/v1/load_lora_adapter", json=load | changes)
        assert response.status_code == 400 and cause in response.json()["error"]["message"]
    assert_matches_peft(ask(client, "first"), adapters["first"][1])

    assert http.post("/v1/load_lora_adapter", json=load).text == "Success: LoRA adapter 'new' added successfully."
    assert ask(client, "new").choices == ask(client, "second").choices
    assert [http.post("/v1/unload_lora_adapter", json=load).status_code for _ in range(2)] == [200, 404]
    assert http.get("/v1/models/new").status_code == 404


def test_the_router_follows_an_adapter_and_its_blocks(client, adapters, llama_adapter):
    client.load_lora_adapter("routed", llama_adapter(10))
    with closing(client.events()) as events:
        for prompt in ("a", "b", "c", "d"):  # which share no block
            client.generate(prompt, replace(PARAMS, model="routed"))
            wait_until_routable(client)
        assert sum("routed" in worker["lora_slots"] for worker in workers(client).values()) == 1
        next(event for event in events if event["data"].get("lora_name") == "routed")
    ask(client, "routed")
    wait_until_routable(client)
    before = sum(worker["predicted_cached_tokens"] for worker in workers(client).values())
    assert ask(client, "routed").usage.cached_tokens == len(PROMPT) - 1
    wait_until_routable(client)
    assert sum(worker["predicted_cached_tokens"] for worker in workers(client).values()) == before + 64
    client.unload_lora_adapter("routed")


@pytest.fixture
def llama_adapter(tiny, tmp_path):
    """A function that saves the adapter of a seed, always into the same folder."""

    def save(seed):
        save_adapter(tmp_path / "adapter", AutoModelForCausalLM.from_pretrained(tiny), seed)
        return tmp_path / "adapter"

    return save


def test_a_request_keeps_its_version_through_a_reload_an_unload_and_the_loss_of_every_worker(client, llama_adapter):
    client.load_lora_adapter("policy", llama_adapter(20))
    old = ask(client, "policy")
    with held(client, "policy") as on_old:
        client.load_lora_adapter("policy", folder := llama_adapter(21), load_inplace=True)
        shutil.rmtree(folder)
        new = ask(client, "policy")
        assert new.logprobs != old.logprobs and new.usage.cached_tokens == 0
        with held(client, "policy") as on_new:
            client.unload_lora_adapter("policy")
            with pytest.raises(RequestError, match="not 'policy'"):
                ask(client, "policy")
            before = workers(client)
            for worker in before.values():
                psutil.Process(worker["pid"]).kill()
            wait_for(lambda: all(worker["state"] != "ready" for worker in client.status()["workers"]))
            client.load_lora_adapter("late", llama_adapter(22))  # which waits for a worker
            wait_until_ready(client)
            assert all(workers(client)[rank]["epoch"] > worker["epoch"] for rank, worker in before.items())
            assert loaded(client) == [5, 5]
        wait_for(lambda: loaded(client) == [4, 4])
    assert (on_old, on_new) == (old.choices[0], new.choices[0])
    client.unload_lora_adapter("late")


def test_a_request_moves_to_an_added_worker_with_its_blocks(client):
    expected = ask(client, "second")
    with held(client, "second") as moved:
        [(rank, _)] = [each for each in workers(client).items() if each[1]["running"]]
        client.scale(2, drain=rank)
        wait_for(lambda: rank not in workers(client))
        wait_until_ready(client)
        assert loaded(client) == [2, 2] and sum(each["cache"]["pulled_blocks"] for each in workers(client).values())
    assert moved == expected.choices[0]


def test_a_sharded_engine_with_one_slot_across_a_weight_update_and_a_sleep(shared_ray, tiny, adapters, tmp_path):
    (first, _), (second, _), retrained = adapters["first"], adapters["second"], save_model(tmp_path, seed=1)
    settings = {"tensor_parallel_size": 2, "kv_max_tokens": 1024, "enable_lora": True, "max_loras": 1}
    with Engine(tiny, lora_modules=[f"first={first}"], **settings) as engine:
        with pytest.raises(RequestError, match="cannot load the adapter 'misfit'"):
            engine.load_lora_adapter("misfit", adapters["misfit"][0])
        assert_matches_peft(ask(engine, "first"), adapters["first"][1])

        engine.update_weights(retrained.state_dict())
        assert_matches_peft(updated := ask(engine, "first"), PeftModel.from_pretrained(copy.deepcopy(retrained), first))
        assert updated.usage.cached_tokens == 0

        engine.sleep(level=2)
        engine.load_lora_adapter("second", second)
        engine.wake_up()
        engine.update_weights(tmp_path)
        assert workers(engine)[0]["lora_slots"] == ["first"]
        answers = engine.generate_many([PROMPT] * 2, [replace(PARAMS, model=name) for name in ("first", "second")])
        assert answers[0].logprobs == updated.logprobs
        assert_matches_peft(answers[1], PeftModel.from_pretrained(retrained, second))

        engine.unload_lora_adapter("first")
        wait_for(lambda: loaded(engine) == [1])
        assert ask(engine, "second").choices == answers[1].choices


def test_a_wrong_path_stops_the_start_before_any_worker(tiny):
    with pytest.raises(ConfigError, match="cannot load the adapter 'a': '/no/such/folder'"):
        Engine(tiny, enable_lora=True, lora_modules=["a=/no/such/folder"])


def test_a_batch_job(shared_ray, client, tiny, adapters, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_bytes(text(row("x", "Hello", model="tuned", max_tokens=8, temperature=0)))
    flags = ["--kv-max-tokens", 1024, "--enable-lora", "--lora-modules", f"tuned={adapters['first'][0]}"]
    batch.main([*map(str, [tiny, "-i", source, "-o", target, *flags])], standalone_mode=False)
    [result] = parse(target.read_bytes())
    expected = client.generate("Hello", SamplingParams(max_tokens=8, temperature=0, model="first"))
    assert result["response"]["body"]["choices"][0]["text"] == expected.text
