"""Streams that are held in mid-generation, so that a test can inject a fault at that point."""

import contextlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from shoal import SamplingParams
from shoal.api.results import Choice
from tests.cluster.supervision.injected.sitecustomize import HELD_AT
from tests.processes import fresh_status, wait_for

EOS = 257
LETTERS = {"seed": 5, "logprobs": 1, "frequency_penalty": 0.5, "repetition_penalty": 1.2, "max_tokens": 60}
SCHEMA = {"properties": {"name": {"type": "string", "pattern": "^[a-z]{30}$"}}, "required": ["name"]}


def with_faults(env=os.environ):
    """The environment for a server whose workers can be asked for the faults in injected/sitecustomize.py."""
    folders = [str(Path(__file__).with_name("injected")), *filter(None, [env.get("PYTHONPATH")])]
    return {**env, "PYTHONPATH": os.pathsep.join(folders)}


def workers(client):
    """Each worker's status, by rank."""
    return {worker["rank"]: worker for worker in fresh_status(client)["workers"]}


def wait_until_ready(client, count=2):
    wait_for(lambda: [worker["state"] for worker in workers(client).values()] == ["ready"] * count)


def stateful_requests(client):
    """Three requests' parameters, and their undisturbed answers.

    At token HELD_AT, one is inside a JSON object, one is inside a stop string, and one is below min_tokens.
    """
    plain = SamplingParams(**LETTERS, logit_bias=dict.fromkeys(b"abcdefghijklmnop", 100))
    text = client.generate("Hello", plain).text
    requests = [
        SamplingParams(
            **LETTERS, structured_outputs={"json": SCHEMA | {"type": "object", "additionalProperties": False}}
        ),
        replace(plain, stop=text[HELD_AT - 4 : HELD_AT + 4]),
        SamplingParams(**LETTERS, min_tokens=HELD_AT + 10, logit_bias={EOS: 100}),
    ]
    answers = [client.generate("Hello", params) for params in requests]
    assert [len(answer.token_ids) for answer in answers] == [42, HELD_AT + 4, HELD_AT + 11]
    return requests, answers


@contextlib.contextmanager
def holding(tokens=HELD_AT):
    """Yields a cache salt. Requests with that salt are held after so many tokens, until the context ends."""
    with tempfile.NamedTemporaryFile() as file:
        yield f"hold:{tokens}:{file.name}"


@contextlib.contextmanager
def unaffected_streams(client):
    """Hold three streams on each of two workers during the context. Afterwards, they must equal undisturbed runs."""
    requests, expected = stateful_requests(client)
    received = [Choice(0) for _ in range(2 * len(requests))]

    def read(whole, params):
        for piece in client.stream("Hello", params):
            whole.extend(piece)
        return piece.usage

    with ThreadPoolExecutor(len(received)) as threads:
        with holding() as salt:
            usages = []
            for number, whole in enumerate(received):
                usages.append(threads.submit(read, whole, replace(requests[number // 2], cache_salt=salt)))
                wait_for(lambda whole=whole: len(whole.token_ids) == HELD_AT)
            assert [worker["running"] for worker in workers(client).values()] == [3, 3]
            yield
        for number, (whole, usage) in enumerate(zip(received, usages, strict=True)):
            wanted = expected[number // 2]
            assert usage.result() == replace(wanted.usage, cached_tokens=0)
            assert whole == wanted.choices[0]
