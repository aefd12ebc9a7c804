"""`Engine`: a front end and its cluster, inside the caller's own program."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing
from typing import Any

from shoal.api.engine_client import EngineClient
from shoal.api.frontend import Frontend
from shoal.api.results import Choice, EmbeddingInput, Embeddings, Prompt
from shoal.api.training.methods import TrainingBackend
from shoal.config import EngineConfig
from shoal.errors import EngineError
from shoal.request import LoadLoraRequest, PoolingParams, SamplingParams

_log = logging.getLogger("shoal")


class Engine(EngineClient):
    """Runs a model for this program, on workers that it starts with Ray. Close it, or use it in `with`.

        with Engine("HuggingFaceTB/SmolLM2-135M-Instruct", workers=2) as engine:
            print(engine.generate("The capital of France is", SamplingParams(max_tokens=8)).text)

    The constructor blocks until the workers are ready. Any thread and any event loop may call the methods, and
    concurrent requests are batched together.

    Args:
        model: A Hugging Face hub id, or a folder.
        **settings: The engine and cache flags of `shoal serve`, with underscores: `max_model_len=4096`. The cache's
            may also be given together, as `kv_cache_config=KvCacheConfig(...)`.

    Raises:
        ConfigError: The engine cannot start with this model, these settings or this cluster.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        config = EngineConfig.from_dict({"model": os.fspath(model), "enable_weight_updates": True, **settings})
        with ExitStack() as cleanup:
            self._frontend = Frontend(cleanup, config)
            super().__init__(cleanup.pop_all())
        self._crash = self._loop.submit(self._run_frontend())

    @property
    def _training(self) -> TrainingBackend:
        if self._frontend.failure:
            self._loop.run(self._raise_if_crashed())
        return self._frontend.training

    async def _run_frontend(self) -> BaseException | None:
        """Run the front end until the engine closes. If it crashes first, log the exception and return it."""
        try:
            await self._frontend.run()
        except Exception as error:
            _log.exception("The engine has stopped")
            cause: BaseException = error
            while isinstance(cause, BaseExceptionGroup):
                cause = cause.exceptions[0]
            return cause
        return None

    async def _raise_if_crashed(self) -> None:
        # The front end fails its requests while it unwinds, so the exception itself may be a moment later.
        if self._frontend.failure and (cause := await asyncio.shield(asyncio.wrap_future(self._crash))):
            raise EngineError(f"{self._frontend.failure}: {type(cause).__name__}: {cause}") from cause

    async def _stream(self, prompt: Prompt, params: SamplingParams) -> AsyncGenerator[Choice]:
        stream = await self._frontend.prepare(prompt, params)
        try:
            async with aclosing(stream.deltas()) as deltas:
                async for delta in deltas:
                    yield delta
        except EngineError:
            await self._raise_if_crashed()
            raise

    async def _embed(self, inputs: Sequence[EmbeddingInput], params: PoolingParams) -> Embeddings:
        job = await self._frontend.prepare_embedding(inputs, params)
        try:
            return await job.run()
        except EngineError:
            await self._raise_if_crashed()
            raise

    async def _events(self) -> AsyncGenerator[dict[str, Any]]:
        await self._raise_if_crashed()
        async with aclosing(self._frontend.events()) as events:
            async for event in events:
                yield event

    async def _tokenize(self, prompt: Prompt) -> list[int]:
        return await self._frontend.tokenize(prompt)

    async def _detokenize(self, tokens: Sequence[int]) -> str:
        return await self._frontend.detokenize(tokens)

    async def _scale(self, workers: int, drain: int | None) -> None:
        await self._raise_if_crashed()
        await self._frontend.supervisor.scale(workers, drain)

    async def _roll(self, changes: dict[str, Any], version: str | None, drain_first: bool) -> None:
        await self._raise_if_crashed()
        await self._frontend.roll(changes, version, drain_first)

    async def _load_lora_adapter(self, request: LoadLoraRequest) -> None:
        await self._raise_if_crashed()
        await self._frontend.supervisor.load_lora_adapter(request)

    async def _unload_lora_adapter(self, name: str) -> None:
        await self._raise_if_crashed()
        await self._frontend.supervisor.unload_lora_adapter(name)

    async def _status(self) -> dict[str, Any]:
        await self._raise_if_crashed()
        return await self._frontend.status()
