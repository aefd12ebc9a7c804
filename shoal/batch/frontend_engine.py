"""The real engine behind a batch job."""

from contextlib import ExitStack
from typing import Any

from shoal.api.frontend import Frontend
from shoal.api.routes import error_response, prepare_request
from shoal.batch.dispatcher import PreparedRequest
from shoal.cache.hashing import digest
from shoal.config import EngineConfig
from shoal.errors import RequestError, ShoalError


class FrontendEngine:
    """A `BatchEngine` on which rows take the same path as HTTP requests. Constructing it starts the workers."""

    def __init__(self, cleanup: ExitStack, config: EngineConfig) -> None:
        self._frontend = Frontend(cleanup, config)
        state = self._frontend.supervisor.state
        adapters = [part for lora in sorted(state.loras) for part in (lora.name.encode(), lora.key)]
        self.weights = digest(state.model.weights, *adapters) if adapters else state.model.weights

    @property
    def capacity(self) -> int:
        return self._frontend.supervisor.state.capacity

    async def run(self) -> None:
        await self._frontend.run()

    async def prepare(self, url: str, body: dict[str, Any]) -> PreparedRequest:
        handler = await prepare_request(self._frontend, url, body)
        if handler.is_streaming:
            raise RequestError("a row of a batch cannot be streamed: leave stream out")
        return PreparedRequest(handler.prompt_token_ids, handler.num_choices, handler.full_response)

    def error_response(self, error: ShoalError, url: str) -> tuple[int, dict[str, Any]]:
        return error_response(error, url)
