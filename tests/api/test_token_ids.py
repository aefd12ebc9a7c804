"""Token ids in and out, with no tokenizer on the way: `detokenize=False` and `skip_tokenizer_init`."""

import asyncio
import json

import pytest

from shoal import Chat, ConfigError, Engine, RequestError, SamplingParams
from shoal.api import engine as engine_module
from shoal.api.routes import prepare_request
from shoal.api.text import tokenizer_files
from shoal.batch import frontend_engine
from shoal.cli import batch as batch_command
from shoal.config import EngineConfig
from tests.api.examples import HELLO, TOOLS
from tests.api.scripted import scripted_frontend
from tests.models import EOS

PROMPT, ANSWER = [1, 2, 3], [*b"Hi", EOS]


class Untouchable:
    """Stands in for a tokenizer that must not be used."""

    def __getattr__(self, name):
        raise AssertionError(f"the tokenizer's {name} was used")


def scripted(folder, **settings):
    frontend = scripted_frontend(folder, **settings)
    cluster = frontend.supervisor
    cluster.script, cluster.model.weights, frontend.run = "Hi", b"a" * 32, lambda: asyncio.Event().wait()
    return frontend


def post(frontend, path, **body):
    async def ask():
        return await (await prepare_request(frontend, path, body)).full_response()

    return asyncio.run(ask())


@pytest.fixture(params=["detokenize", "skip_tokenizer_init"])
def without_text(request, tiny, monkeypatch):
    """A front end whose tokenizer fails if it is loaded or used, and the fields that a request needs."""
    if request.param == "skip_tokenizer_init":
        monkeypatch.setattr(tokenizer_files, "load_tokenizer", Untouchable())
        return scripted(tiny, skip_tokenizer_init=True), {}
    frontend = scripted(tiny)
    frontend.tokenizer.backend = Untouchable()
    return frontend, {"detokenize": False}


def test_in_python(without_text, monkeypatch):
    frontend, fields = without_text
    monkeypatch.setattr(engine_module, "Frontend", lambda *_: frontend)
    with Engine("model") as engine:
        completion = engine.generate(PROMPT, SamplingParams(**fields))
    assert (completion.text, completion.token_ids, completion.finish_reason) == ("", ANSWER, "stop")


@pytest.mark.parametrize("echo", [False, True])
def test_over_http(without_text, echo):
    frontend, fields = without_text
    [choice] = post(frontend, "/v1/completions", prompt=PROMPT, logprobs=0, echo=echo, **fields)["choices"]
    assert (choice["text"], choice["prompt_token_ids"], choice["token_ids"]) == ("", PROMPT, ANSWER)
    tokens = PROMPT * echo + ANSWER
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in tokens]
    assert choice["logprobs"]["text_offset"] == [0] * len(tokens)


def test_in_a_batch_file(without_text, monkeypatch, tmp_path):
    frontend, fields = without_text
    monkeypatch.setattr(frontend_engine, "Frontend", lambda *_: frontend)
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    row = {"custom_id": "a", "method": "POST", "url": "/v1/completions", "body": {"prompt": PROMPT, **fields}}
    source.write_text(json.dumps(row))
    batch_command.batch.main(["model", "-i", str(source), "-o", str(target)], standalone_mode=False)
    [choice] = json.loads(target.read_text())["response"]["body"]["choices"]
    assert (choice["text"], choice["token_ids"]) == ("", ANSWER)


def test_over_grpc(client):
    plain, bare = (
        client.generate(PROMPT, SamplingParams(max_tokens=8, temperature=0, logprobs=1, detokenize=detokenize))
        for detokenize in (True, False)
    )
    assert plain.text and not bare.text
    assert (bare.token_ids, bare.logprobs) == (plain.token_ids, plain.logprobs)


def test_a_chat_is_rendered_and_its_answer_is_not_parsed(qwen):
    body = {"messages": HELLO, "tools": TOOLS, "tool_choice": "required", "logprobs": True, "detokenize": False}
    [choice] = post(scripted(qwen), "/v1/chat/completions", **body)["choices"]
    assert (choice["message"], choice["token_ids"]) == ({"role": "assistant", "content": ""}, ANSWER)
    first = choice["logprobs"]["content"][0]
    assert (first["token"], first["bytes"]) == ("token_id:72", None)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/completions", {"prompt": PROMPT, "stop": "."}, "stop needs detokenize"),
        ("/v1/chat/completions", {"messages": HELLO, "tools": TOOLS, "parallel_tool_calls": False}, "needs detokenize"),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 1}, "this API has no token ids"),
        ("/v1/responses", {"input": "Hi"}, "this API has no token ids"),
    ],
)
def test_what_needs_text_is_refused_without_detokenize(qwen, path, body, message):
    with pytest.raises(RequestError, match=message):
        post(scripted(qwen), path, detokenize=False, **body)


@pytest.mark.parametrize(("prompt", "params"), [("Hi", {}), (Chat(HELLO), {}), (PROMPT, {"stop": "."})])
def test_what_needs_a_tokenizer_is_refused_without_one(tiny, prompt, params):
    with pytest.raises(RequestError, match="skip_tokenizer_init is set"):
        asyncio.run(scripted(tiny, skip_tokenizer_init=True).prepare(prompt, SamplingParams(**params)))


def test_a_template_is_refused_without_a_tokenizer():
    with pytest.raises(ConfigError, match="leave out skip_tokenizer_init"):
        EngineConfig(model="m", skip_tokenizer_init=True, chat_template="a.jinja")
