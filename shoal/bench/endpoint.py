"""The HTTP client of `shoal bench`: it requests streamed completions, and records when each chunk arrives."""

import time
from array import array
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from aiohttp.http_exceptions import HttpProcessingError

from shoal.bench.config import BenchConfig
from shoal.errors import ConfigError, EngineError

_KEEP_ALIVE_SECONDS = 2.0  # under uvicorn's 5 s, so that no request is sent just as the server closes its connection
_NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, OSError, UnicodeError)
_MAX_ERROR_BYTES = 1 << 16


class _Choice(msgspec.Struct):
    finish_reason: str | None = None


class _PromptTokensDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int
    prompt_tokens_details: _PromptTokensDetails | None = None


class _Chunk(msgspec.Struct):
    """The fields that the benchmark reads of one server-sent event."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class ServedModel(msgspec.Struct):
    """One entry of the server's /v1/models."""

    id: str
    max_model_len: int | None = None


class _ModelList(msgspec.Struct):
    data: list[ServedModel]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass(slots=True)
class Reply:
    """The timings and token counts of one streamed completion. Times are from `time.perf_counter`."""

    sent: float
    ended: float = 0.0
    chunk_times: "array[float]" = field(default_factory=lambda: array("d"))  # of each chunk that had tokens
    output_tokens: int = 0
    cached_tokens: int | None = None  # None if the server does not say
    error: str | None = None


def _printable(text: str) -> str:
    """Text from the server, shortened and without control characters, so that it is safe to print."""
    return "".join(char if char.isprintable() else "?" for char in " ".join(text.split())[:300])


def _error_message(body: bytes) -> str:
    """The message in an error response's body, in whichever of the usual shapes it comes."""
    try:
        content = msgspec.json.decode(body)
        error = content.get("error") or content
        return _printable(error if isinstance(error, str) else error["message"])
    except (ValueError, AttributeError, LookupError, TypeError, RecursionError):
        return _printable(body.decode(errors="replace"))


async def _http_error(response: aiohttp.ClientResponse) -> str:
    said = _error_message(await response.content.read(_MAX_ERROR_BYTES)) or _printable(response.reason or "")
    hint = " (check --api-key)" if response.status in (401, 403) else ""
    return f"HTTP {response.status}: {said}{hint}"


async def _read_stream(response: aiohttp.ClientResponse, reply: Reply) -> str | None:
    """Read a stream of chunks into `reply`. Returns an error message, or None on success."""
    finished, usage = False, None
    async for line in response.content:
        now = time.perf_counter()
        if not line.startswith(b"data:") or (data := line[5:].strip()) in (b"", b"[DONE]"):
            continue
        try:
            chunk = _decode_chunk(data)
        except (ValueError, RecursionError) as error:
            return f"a chunk is not in OpenAI's format: {_printable(str(error))}"
        if chunk.error:
            return f"the stream failed: {_error_message(data)}"
        if chunk.choices and not finished:
            reply.chunk_times.append(now)
            finished = chunk.choices[0].finish_reason is not None
            if chunk.choices[0].finish_reason in ("abort", "error"):
                return f"the stream failed: its finish_reason is {chunk.choices[0].finish_reason}"
        usage = chunk.usage or usage
    if not finished:
        return "the stream ended without a finish_reason"
    reply.output_tokens = usage.completion_tokens if usage else len(reply.chunk_times)
    if reply.output_tokens < 1:
        return "the answer has no tokens"
    del reply.chunk_times[reply.output_tokens :]  # some servers send the finish_reason in a chunk of its own
    if usage and usage.prompt_tokens_details:
        reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
    return None


class Endpoint:
    """A client of the server under test. `open_endpoint` makes one."""

    def __init__(self, config: BenchConfig, http: aiohttp.ClientSession) -> None:
        self._config = config
        self._http = http

    def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return f"nothing came for {self._config.timeout:g} s (see --timeout)"
        if isinstance(error, aiohttp.ClientPayloadError | aiohttp.ServerDisconnectedError):
            return "the server closed the connection"
        return _printable(str(error)) or type(error).__name__

    async def find_model(self) -> ServedModel:
        """The model that the config names, or else the first that the server lists."""
        url, wanted = f"{self._config.base_url}/v1/models", self._config.model
        try:
            async with self._http.get(url, allow_redirects=False) as response:
                if response.status == 404 and wanted:  # a gateway that lists none
                    return ServedModel(wanted)
                if response.status != 200:
                    raise EngineError(f"{url} answered {await _http_error(response)}")
                models = msgspec.json.decode(await response.read(), type=_ModelList).data
        except _NETWORK_ERRORS as error:
            raise EngineError(f"cannot reach {url}: {self._explain(error)}. Check --base-url") from None
        except (msgspec.DecodeError, RecursionError):
            raise EngineError(f"{url} is not OpenAI's list of models. Check --base-url") from None
        for model in models:
            if wanted in (None, model.id):
                return model
        listed = _printable(", ".join(model.id for model in models)) or "none"
        raise ConfigError(f"the server has no model{f' {wanted!r}' if wanted else ''}; it lists {listed}")

    async def complete(self, model: str, prompt: list[int], output_len: int) -> Reply:
        """Stream one completion of `output_len` tokens. A failure is not raised, but set as the reply's `error`."""
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": output_len,
            "ignore_eos": True,
            "temperature": self._config.temperature,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        url, data = f"{self._config.base_url}/v1/completions", msgspec.json.encode(body)
        reply = Reply(time.perf_counter())
        try:
            async with self._http.post(url, data=data, allow_redirects=False) as response:
                reply.error = await (_read_stream(response, reply) if response.status == 200 else _http_error(response))
        except _NETWORK_ERRORS as error:
            reply.error = self._explain(error)
        reply.ended = time.perf_counter()
        return reply


@asynccontextmanager
async def open_endpoint(config: BenchConfig, api_key: str | None) -> AsyncIterator[Endpoint]:
    """An `Endpoint` with no limit on its connections, which are closed on exit."""
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise ConfigError("the API key must be printable ASCII: look for a line break at its end")
    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
        timeout=aiohttp.ClientTimeout(sock_connect=config.timeout, sock_read=config.timeout),
        headers=headers,
        cookie_jar=aiohttp.DummyCookieJar(),  # a load balancer's cookie would pin every request to one server
    ) as http:
        yield Endpoint(config, http)
