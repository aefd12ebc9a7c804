"""What a request's choices have in common is computed, held and sent to the workers once."""

import asyncio

import pytest

from shoal import OverloadedError, PoolingParams, RequestError, SamplingParams
from shoal.api.openai import response_size
from shoal.api.prompt_logprobs import SharedPromptLogprobs
from shoal.api.request_stream import RequestStream
from shoal.api.results import Choice
from shoal.api.routes import prepare_request
from shoal.api.server.admission import Admission
from shoal.config import ServerConfig
from shoal.request import Logprob

PATH = "/v1/completions"


def test_all_prompts_and_choices_share_their_parameters_and_grammar(scripted):
    body = {"prompt": ["a", "b", "c"], "n": 2, "top_p": 0, "structured_outputs": {"regex": "Hi"}, "prompt_logprobs": 0}
    scripted.request_for(PATH, **body)
    for name in ("params", "grammar", "stop_ids"):
        assert len({id(getattr(request, name)) for request in scripted.requests}) == 1
    assert len({request.parent_id or request.id for request in scripted.requests}) == 1
    assert [request.scores_prompt for request in scripted.requests] == [True, False] * 3


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_every_choice_has_the_prompt_logprobs_that_the_first_computed(api, client, max_tokens):
    prompt, options = f"{max_tokens} herrings " * 20, {"max_tokens": max_tokens, "seed": 1}
    several = client.generate(prompt, SamplingParams(n=3, prompt_logprobs=2, **options))
    alone = client.generate(prompt, SamplingParams(prompt_logprobs=2, **options))
    assert alone.prompt_logprobs and [each.prompt_logprobs for each in several.choices] == [alone.prompt_logprobs] * 3
    echoed = api.completions.create(model="tiny", prompt=prompt, n=3, echo=True, logprobs=2, **options)
    for choice in echoed.choices:
        assert choice.logprobs.token_logprobs[1:][: len(alone.prompt_logprobs)] == [
            entry.logprob for entry in alone.prompt_logprobs
        ]
        assert len(choice.logprobs.top_logprobs) == len(choice.logprobs.tokens)


def test_choices_that_begin_before_the_first_wait_for_its_prompt_logprobs():
    shared, logprobs = SharedPromptLogprobs(), [Logprob(1, -1.0, [])]
    assert shared.add(Choice(1, "a")) == shared.add(Choice(1, "b")) == []
    ready = shared.add(Choice(0, "c", prompt_logprobs=logprobs))
    assert [(each.text, each.prompt_logprobs) for each in ready] == [("a", logprobs), ("b", []), ("c", logprobs)]
    assert shared.add(Choice(2))[0].prompt_logprobs is logprobs


def test_continuous_usage_reads_each_prompts_choices_once(frontend, monkeypatch):
    async def chunks():
        options = {"include_usage": True, "continuous_usage_stats": True}
        body = {"prompt": ["a", "b"], "n": 8, "stream": True, "stream_options": options}
        return [chunk async for chunk in (await prepare_request(frontend, PATH, body)).stream_chunks()]

    reads, read = [], RequestStream.usage.fget
    monkeypatch.setattr(RequestStream, "usage", property(lambda stream: reads.append(1) or read(stream)))
    frontend.supervisor.script = "abc"
    assert [chunk["usage"]["completion_tokens"] for chunk in asyncio.run(chunks())] == [*range(1, 65), 64]
    assert len(reads) == 4  # as its choices have all begun, and as they have all ended


def test_a_response_that_would_be_too_large_is_refused_before_it_runs(frontend):
    def prepare(**body):
        return asyncio.run(prepare_request(frontend, PATH, {"prompt": [97] * 4000, "prompt_logprobs": 20} | body))

    prepare(n=98), prepare(n=128, stream=True)
    with pytest.raises(RequestError, match=r"over 4194304 logprobs.*stream it"):
        prepare(n=99)
    with pytest.raises(RequestError, match="over 4194304 logprobs"):
        prepare(prompt=[[97] * 4000] * 50, stream=True)


def test_generated_logprobs_and_echoed_tokens_count_only_for_several_choices(scripted, monkeypatch):
    monkeypatch.setattr(response_size, "MAX_RESPONSE_LOGPROBS", 50)
    for body in ({"logprobs": 20}, {"prompt": "a" * 900, "echo": True}):
        assert scripted.post(PATH, **body).status_code == 200
        assert "over 50 logprobs" in scripted.post(PATH, n=2, **body).json()["error"]["message"]
    assert scripted.post(PATH, n=2, logprobs=20, stream=True).text.count("top_logprobs") == 6


def test_a_request_with_more_choices_than_the_queue_holds_leaves_room_for_another(frontend):
    async def run():
        admission = Admission(frontend, ServerConfig())
        async with admission.admit_request(2048), admission.admit_request(1):
            with pytest.raises(OverloadedError):
                async with admission.admit_request(1):  # the scripted cluster runs one at a time
                    pass

    asyncio.run(run())


def test_long_embedding_inputs_are_tokenised_in_parts_and_keep_their_numbers(frontend, monkeypatch):
    lengths, process_input = [], frontend.process_input
    monkeypatch.setattr(frontend, "process_input", lambda size, call: lengths.append(size) or process_input(size, call))
    inputs = [[index] * 3999 for index in range(120)]
    job = asyncio.run(frontend.prepare_embedding(inputs, PoolingParams(), "e"))
    assert [(each.id, each.prompt) for each in job.requests] == [(f"e-{i}", each) for i, each in enumerate(inputs)]
    assert lengths == [204_000, 204_000, 72_000]
    with pytest.raises(RequestError, match="input 120: it is empty"):
        asyncio.run(frontend.prepare_embedding([*inputs, []], PoolingParams()))
