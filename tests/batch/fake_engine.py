"""`shoal batch` with a stand-in for the engine, and helpers for its files.

Run as a module, this is the `shoal` command with that stand-in. If HANG is set, the prompt "hang" never finishes.
"""

import asyncio
import json
import os
import sys
from functools import partial
from pathlib import Path

from shoal.batch.dispatcher import PreparedRequest
from shoal.cli import batch as command
from shoal.cli import main as cli
from shoal.errors import RequestError

FAKE_SHOAL = (sys.executable, "-m", "tests.batch.fake_engine")
ROOT = Path(__file__).parents[2]


class FakeEngine:
    """Answers with the prompt in capitals. A test's `during` is awaited with each prompt, before its answer."""

    capacity = 2

    def __init__(self, weights=b"a" * 32, during=None, refuses=("refused",)):
        self.weights = weights
        self.asked = []
        self.prepared = 0
        self._during = during
        self._refuses = refuses

    async def run(self):
        await asyncio.Event().wait()

    async def prepare(self, url, body):
        self.prepared += 1
        if body["prompt"] in self._refuses:
            raise RequestError("the model refuses it")
        return PreparedRequest(
            [list(map(ord, body["prompt"]))], body.get("n", 1), partial(self._answer, body["prompt"])
        )

    async def _answer(self, prompt):
        self.asked.append(prompt)
        await (self._during(prompt) if self._during else asyncio.sleep(0))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 1}}
        return {"choices": [{"text": prompt.upper()}], "usage": usage}

    def error_response(self, error, url):
        status = 400 if isinstance(error, RequestError) else 500
        return status, {"error": {"message": str(error), "type": "invalid_request_error", "param": None, "code": None}}


def row(custom_id, prompt=None, **body):
    body = {"prompt": prompt or f"say {custom_id}", **body}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body})


def text(*lines):
    return "".join(f"{line}\n" for line in lines).encode()


def parse(data):
    return [json.loads(line) for line in data.splitlines()]


def answers(data):
    """The texts of the rows that succeeded, none of which may be there twice."""
    good = [result for result in parse(data) if not result["error"]]
    texts = {result["custom_id"]: result["response"]["body"]["choices"][0]["text"] for result in good}
    assert len(texts) == len(good)
    return texts


def errors(data):
    """The error rows by their line, none of which may be there twice."""
    bad = [result for result in parse(data) if result["error"]]
    by_line = {result["error"]["line"]: result for result in bad}
    assert len(by_line) == len(bad)
    return by_line


class _ConstantMemoryEngine(FakeEngine):
    capacity = 64

    async def _answer(self, prompt):
        self.asked.clear()
        if prompt == "hang" and "HANG" in os.environ:
            print("hanging", file=sys.stderr, flush=True)
            await asyncio.Event().wait()
        return await super()._answer(prompt)


if __name__ == "__main__":
    command._start_engine = lambda cleanup, config: _ConstantMemoryEngine()
    cli.main()
