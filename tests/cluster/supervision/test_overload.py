"""Overload: a request that exceeds a limit is refused or paused, and the others are unaffected."""

import asyncio
import json
from collections import Counter
from contextlib import ExitStack

import aiohttp
import httpx
import pytest

from shoal import OverloadedError, RequestError, SamplingParams
from tests.cluster.supervision.streams import holding, unaffected_streams, workers
from tests.processes import total, wait_for, wait_until_idle

LIMIT = 2 * 64 + 1024


@pytest.mark.slow
def test_2000_streams_at_once_are_each_served_or_refused(client, server):
    before, outcomes = [worker["pid"] for worker in workers(client).values()], Counter()

    async def stream(http, salt):
        body = {"prompt": "a", "max_tokens": 21, "ignore_eos": True, "stream": True, "cache_salt": salt}
        async with http.post("/v1/completions", json=body | {"return_token_ids": True}) as response:
            outcomes[response.status] += 1
            text = await response.text()
        if response.status == 429:
            assert response.headers["Retry-After"] and f"the limit is {LIMIT}" in text
        else:
            events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
            assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 21
            assert text.endswith("data: [DONE]\n\n")

    async def flood():
        async with aiohttp.ClientSession(server.url, connector=aiohttp.TCPConnector(limit=0)) as http:
            with holding() as salt:
                streams = asyncio.gather(*(stream(http, salt) for _ in range(2000)))
                while outcomes.total() < 2000 and not streams.done():
                    assert (await http.get("/health")).status == 200
                    await asyncio.sleep(0.1)
                with pytest.raises(OverloadedError):
                    await client.agenerate("a")
            await streams

    asyncio.run(flood())
    assert outcomes == {200: LIMIT, 429: 2000 - LIMIT}
    assert [worker["pid"] for worker in workers(client).values()] == before


@pytest.mark.slow
def test_a_slow_reader_pauses_its_request_and_loses_nothing(client, server):
    body = {"prompt": "a", "max_tokens": 2000, "ignore_eos": True, "seed": 1, "logprobs": 20, "n": 4}
    expected = client.generate("a", SamplingParams(max_tokens=2000, ignore_eos=True, seed=1, n=4))
    body |= {"stream": True, "return_token_ids": True, "return_tokens_as_token_ids": True}
    body |= {"stream_options": {"continuous_usage_stats": True}}  # far more in all than the sockets' buffers hold
    served, tokens = total(client, "requests_served"), [[] for _ in range(4)]
    with ExitStack() as connection:
        with holding(1999) as salt:  # so that only a pause can take it off its workers
            steps, body["cache_salt"] = total(client, "steps"), salt
            reply = connection.enter_context(httpx.stream("POST", f"{server.url}/v1/completions", json=body))
            wait_for(lambda: total(client, "steps") > steps + 256)
            wait_until_idle(client)
            assert total(client, "requests_served") == served
        for line in reply.iter_lines():
            if line.startswith("data: {"):
                [choice] = json.loads(line[6:])["choices"]
                tokens[choice["index"]] += choice["token_ids"]
    assert tokens == [choice.token_ids for choice in expected.choices]


def test_huge_prompts_and_bodies_are_refused_beside_live_streams(client, server):
    with unaffected_streams(client):
        refusal = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a " * 2_500_000})
        assert "5000000 characters, far more than the 2048 tokens" in refusal.json()["error"]["message"]
        with pytest.raises(RequestError, match="characters, far more"):
            client.tokenize([{"role": "user", "content": "a " * 2_500_000}, {"role": "user", "content": "b"}])
        assert len(client.tokenize("a " * 50_000)) == 100_001
        for content in (b" " * (7 << 20), iter([b" " * (1 << 20)] * 7)):  # with a length, and without
            refusal = httpx.post(
                f"{server.url}/tokenize", content=content, headers={"content-type": "application/json"}
            )
            assert (refusal.status_code, "6MiB" in refusal.text) == (413, True)
        nested = httpx.post(
            f"{server.url}/tokenize", content="[" * 100_000, headers={"content-type": "application/json"}
        )
        assert "nested too deeply" in nested.text
        with pytest.raises(RequestError, match="characters, far more"):  # past gRPC's own default of 4 MiB
            client.generate("a" * (5 << 20))
        with pytest.raises(RequestError, match="max_body_size"):
            client.generate("a" * (7 << 20))


def test_a_repeated_request_id_harms_nothing(client, server):
    async def ask_together(body):
        async with httpx.AsyncClient(base_url=server.url) as http:
            return await asyncio.gather(*(http.post("/v1/completions", json=body) for _ in range(4)))

    answers = asyncio.run(ask_together({"prompt": "a", "seed": 1, "max_tokens": 99, "request_id": "same"}))
    assert len({(answer.headers["x-request-id"], answer.json()["choices"][0]["text"]) for answer in answers}) == 1
