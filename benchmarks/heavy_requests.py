"""Heavy but legal requests, each sent beside small ones with a grammar, which must not notice.

The model is SmolLM2's tokenizer on two narrow layers of dummy weights. `HEAVY_REQUESTS` is also mixed into the soak. It
exits non-zero if a small request is slow, memory passes the cap, a worker restarts, or a heavy request ends badly.
"""

import argparse
import asyncio
import json
import random
import re
import string
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx
import psutil
from tiny_server import serving, write_model

MAX_SMALL_SECONDS = 5
MAX_EXTRA_BYTES = 1536 << 20  # over the idle server, in all of its processes
_JSON = {"content-type": "application/json"}
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_HELLO = [{"role": "user", "content": "Hello"}]
_small_numbers = count()

Send = Callable[[str], Awaitable[str]]


@dataclass(frozen=True)
class HeavyRequest:
    """`send` takes a server's URL, and returns the outcome: an HTTP status, "error event", or "left" if it hung up."""

    name: str
    send: Send
    clean: frozenset[str] = frozenset({"200"})


def _post(path: str, make_body: Callable[[], dict[str, Any] | bytes], leave_after: float | None = None) -> Send:
    """Send a body, and read the response without keeping it. With `leave_after`, hang up after so many seconds."""

    @cache
    def content() -> bytes:
        return body if isinstance(body := make_body(), bytes) else json.dumps(body).encode()

    async def send(url: str) -> str:
        body, tail = await asyncio.to_thread(content), b""
        with suppress(TimeoutError):
            async with (
                httpx.AsyncClient(timeout=None, trust_env=False) as http,
                asyncio.timeout(leave_after),
                http.stream("POST", url + path, content=body, headers=_JSON) as response,
            ):
                async for data in response.aiter_raw():
                    tail = (tail + data)[-4096:]
                return "error event" if b'data: {"error"' in tail else str(response.status_code)
        return "left"

    return send


def _together(sends: list[Send]) -> Send:
    async def send(url: str) -> str:
        return " and ".join(sorted(set(await asyncio.gather(*(each(url) for each in sends)))))

    return send


async def _unfinished_uploads(url: str) -> str:
    """Open 48 connections, send all of a 30 MiB body but its last byte on each, and hang up."""
    address, piece = urlsplit(url), b" " * (1 << 20)
    head = f"POST {_COMPLETIONS} HTTP/1.1\r\nHost: {address.netloc}\r\nContent-Type: application/json\r\n"
    async with AsyncExitStack() as connections:
        for _ in range(48):
            _, writer = await asyncio.open_connection(address.hostname, address.port)
            connections.callback(writer.close)
            writer.write(f"{head}Content-Length: {30 * len(piece) + 1}\r\n\r\n".encode())
            for _ in range(30):
                writer.write(piece)
                await writer.drain()
        await asyncio.sleep(1)
    return "left"


def _words(number: int, length: int) -> list[str]:
    rng = random.Random(length)
    return ["".join(rng.choices(string.ascii_letters, k=length)) for _ in range(number)]


def _tokens(length: int, seed: int = 0) -> list[int]:
    return random.Random(seed).choices(range(1000, 30_000), k=length)


def _completion(leave_after: float | None = None, **fields: Any) -> Send:
    """A completion with these fields, of which the large ones are given as functions."""

    def make_body() -> dict[str, Any]:
        return {"prompt": "Hello", "seed": 0} | {k: v() if callable(v) else v for k, v in fields.items()}

    return _post(_COMPLETIONS, make_body, leave_after)


def _many_examples() -> dict[str, Any]:
    return {"json": {"type": "object", "examples": [{"a": 10_000 + i} for i in range(15_000)]}}


def _optional_properties(number: int) -> dict[str, Any]:
    return {"type": "object", "properties": {name: {"type": "boolean"} for name in _words(number, 8)}}


def _slow_schema(seed: int) -> dict[str, Any]:
    """It takes seconds to compile."""
    return {"json": _optional_properties(7000) | {"title": str(seed)}}


def _many_tools() -> dict[str, Any]:
    parameters = _optional_properties(12)
    tools = [{"type": "function", "function": {"name": name, "parameters": parameters}} for name in _words(512, 9)]
    return {
        "messages": _HELLO,
        "tools": tools,
        "tool_choice": "required",
        "truncate_prompt_tokens": 64,
        "max_tokens": 32,
    }


def _with_metadata(body: dict[str, Any], value: bytes) -> bytes:
    return b'{"metadata": {"x": %b}, %b' % (value, json.dumps(body).encode()[1:])


def _ten_million_arrays(body: dict[str, Any]) -> bytes:
    return _with_metadata(body, b"[" + b"[]," * 10_000_000 + b"[]]")


_REFUSED, _LEFT = frozenset({"400"}), frozenset({"left"})
_PROMPTS = [f"Prompt {number}" for number in range(16)]
_AMBIGUOUS = {"grammar": "start: s\ns: s s | s s s | /[a-z ]/"}  # it compiles at once, and each bitmask takes longer
_USAGE = {"include_usage": True, "continuous_usage_stats": True}
_SCORED: dict[str, Any] = {"prompt": partial(_tokens, 2000), "n": 128, "max_tokens": 1}

HEAVY_REQUESTS = [
    HeavyRequest(
        "a 210 kB schema, 4 prompts, n=128",
        _completion(prompt=_PROMPTS[:4], n=128, max_tokens=2, structured_outputs=_many_examples),
    ),
    HeavyRequest(
        "the regex ((a{1000}){1000}){1000}, n=32",
        _completion(n=32, structured_outputs={"regex": "((a{1000}){1000}){1000}"}),
        _REFUSED,
    ),
    HeavyRequest(
        "a regex that explodes after its first token, n=32",
        _completion(n=32, structured_outputs={"regex": "[bc]((a{1000}){1000}){1000}"}),
        _REFUSED,
    ),
    HeavyRequest(
        "8 schemas that take seconds to compile, whose clients leave",
        _together([_completion(2, structured_outputs=partial(_slow_schema, seed)) for seed in range(8)]),
        _LEFT,
    ),
    HeavyRequest(
        "a grammar with slow bitmasks, n=128, whose client leaves",
        _completion(3, n=128, max_tokens=1000, min_tokens=1000, structured_outputs=_AMBIGUOUS),
        _LEFT | _REFUSED,
    ),
    HeavyRequest(
        "choice of 4,096 strings of 1,024 characters",
        _completion(structured_outputs=lambda: {"choice": _words(4096, 1024)}),
    ),
    HeavyRequest(
        "a schema with 2,000 optional properties",
        _completion(structured_outputs=lambda: {"json": _optional_properties(2000)}),
    ),
    HeavyRequest("a forced call among 512 tools", _post(_CHAT, _many_tools)),
    HeavyRequest("prompt_logprobs=20 of 2,000 tokens, n=128", _completion(prompt_logprobs=20, **_SCORED)),
    HeavyRequest(
        "echo and logprobs=20 of 2,000 tokens, n=128, streamed",
        _completion(logprobs=20, echo=True, stream=True, **_SCORED),
    ),
    HeavyRequest(
        "prompt_logprobs=20 of 16 such prompts, n=128",
        _completion(prompt_logprobs=20, prompt=lambda: [_tokens(2000, seed) for seed in range(16)], n=128),
        _REFUSED,
    ),
    HeavyRequest(
        "continuous_usage_stats, 16 prompts, n=128",
        _completion(prompt=_PROMPTS, n=128, max_tokens=4, stream=True, stream_options=_USAGE),
    ),
    HeavyRequest(
        "the most stop strings and logit_bias, 2,048 long choices, whose client leaves",
        _completion(
            3,
            prompt=_PROMPTS,
            n=128,
            max_tokens=1000,
            ignore_eos=True,
            stop=partial(_words, 64, 1024),
            logit_bias=lambda: dict.fromkeys(range(1000, 2024), 1),
        ),
        _LEFT,
    ),
    HeavyRequest(
        "2,048 embeddings of 64 tokens",
        _post("/v1/embeddings", lambda: {"input": [_tokens(64, seed) for seed in range(2048)]}),
    ),
    HeavyRequest("48 unfinished uploads of 30 MiB", _unfinished_uploads, _LEFT),
    HeavyRequest(
        "30 MB of metadata in one string, which Responses repeats",
        _post(
            "/v1/responses",
            lambda: _with_metadata({"input": "Hi", "max_output_tokens": 2}, b'"%b"' % (b"x" * 30_000_000)),
        ),
    ),
    HeavyRequest(
        "30 MB of metadata in small arrays, to three APIs",
        _together(
            [
                _post(_CHAT, partial(_ten_million_arrays, {"messages": _HELLO})),
                _post("/v1/responses", partial(_ten_million_arrays, {"input": "Hi"})),
                _post("/v1/messages", partial(_ten_million_arrays, {"messages": _HELLO, "max_tokens": 2})),
            ]
        ),
        _REFUSED,
    ),
    HeavyRequest(
        "30 MB of numbers in a message's unknown key",
        _post(
            _CHAT,
            lambda: (
                b'{"max_tokens": 2, "messages": [{"role": "user", "content": "Hi", "x": [%b1]}]}' % (b"1," * 15_000_000)
            ),
        ),
        _REFUSED,
    ),
    HeavyRequest(
        "a prompt of 15 million token ids",
        _post(_COMPLETIONS, lambda: b'{"prompt": [%b1]}' % (b"1," * 15_000_000)),
        _REFUSED,
    ),
]


def _memory(server: psutil.Process) -> int:
    """The proportional set size of a process and its descendants, which counts a shared page once."""
    total = 0
    for process in (server, *server.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


async def _time_small_request(http: httpx.AsyncClient) -> float:
    """Each has a grammar of its own, so that it is compiled too."""
    pattern, began = f"{next(_small_numbers)}[a-z]{{4}}", time.monotonic()
    response = await http.post(_COMPLETIONS, json={"prompt": "Hello", "structured_outputs": {"regex": pattern}})
    assert re.fullmatch(pattern, response.raise_for_status().json()["choices"][0]["text"])
    return time.monotonic() - began


async def _measure(heavy: HeavyRequest, url: str, http: httpx.AsyncClient, server: psutil.Process, idle: int) -> bool:
    """Send small requests while a heavy one lasts, and one after it. Print a row, and return whether all is well."""
    began, sending, peak = time.monotonic(), asyncio.ensure_future(heavy.send(url)), 0

    async def watch_memory() -> None:
        nonlocal peak
        while True:
            peak = max(peak, await asyncio.to_thread(_memory, server) - idle)
            await asyncio.sleep(0.2)

    watching, seconds = asyncio.create_task(watch_memory()), []
    while not (await asyncio.wait([sending], timeout=0.2))[0]:
        seconds.append(await _time_small_request(http))
    took, outcome = time.monotonic() - began, sending.result()
    seconds.append(await _time_small_request(http))
    watching.cancel()
    restarts = sum(worker["restarts"] for worker in (await http.get("/status")).json()["workers"])
    print(f"| {heavy.name} | {outcome} after {took:.1f} s | {max(seconds):.2f} s | {peak >> 20} MiB | {restarts} |")
    return outcome in heavy.clean and max(seconds) < MAX_SMALL_SECONDS and peak < MAX_EXTRA_BYTES and not restarts


async def _run(url: str, server: psutil.Process, chosen: list[HeavyRequest]) -> list[str]:
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        first, second, idle = await _time_small_request(http), await _time_small_request(http), _memory(server)
        print(f"The first small request takes {first:.2f} s, the next {second:.2f} s. The server has {idle >> 20} MiB.")
        print("| heavy request | its outcome | slowest small request | peak memory, over idle | restarts |")
        return [heavy.name for heavy in chosen if not await _measure(heavy, url, http, server, idle)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression for the names of the requests to send")
    only = parser.parse_args(arguments).only
    chosen = [heavy for heavy in HEAVY_REQUESTS if re.search(only, heavy.name)]
    with tempfile.TemporaryDirectory() as folder, serving(write_model(Path(folder)), "") as server:
        failed = asyncio.run(_run(server.url, server.process, chosen))
    if failed:
        sys.exit(f"These harmed others, or ended badly: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
