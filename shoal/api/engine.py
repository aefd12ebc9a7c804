"""An engine inside the caller's own program."""

import os
from collections.abc import AsyncGenerator, Sequence
from contextlib import ExitStack, aclosing
from typing import Any

from shoal.api.engine_client import EngineClient
from shoal.api.frontend import Frontend
from shoal.api.results import Choice, Prompt
from shoal.config import EngineConfig
from shoal.request import SamplingParams


class Engine(EngineClient):
    """Starts a controller and workers for `model`, a hub id or a folder. Close it, or use it in `with`.

    The settings are the command line's flags, with underscores. Those of the cache may also be given
    together, as `kv_cache_config=KvCacheConfig(...)`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        config = EngineConfig.from_dict({"model": os.fspath(model), **settings})
        with ExitStack() as cleanup:
            self._frontend = Frontend(cleanup, config)
            super().__init__(cleanup.pop_all())
        self._running = self._start(self._frontend.supervisor.run())

    async def _pieces(self, prompt: Prompt, params: SamplingParams) -> AsyncGenerator[Choice]:
        generation = await self._frontend.prepare(prompt, params)
        async with aclosing(generation.pieces()) as pieces:
            async for piece in pieces:
                yield piece

    def _events(self) -> AsyncGenerator[dict[str, Any]]:
        return self._frontend.events()

    async def _tokenize(self, prompt: Prompt) -> list[int]:
        return await self._frontend.tokenize(prompt)

    async def _detokenize(self, tokens: Sequence[int]) -> str:
        return await self._frontend.detokenize(tokens)

    async def _scale(self, workers: int, drain: int | None) -> None:
        self._frontend.supervisor.fleet.scale(workers, drain)

    async def _status(self) -> dict[str, Any]:
        return await self._frontend.status()
