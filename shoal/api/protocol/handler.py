"""The interface between a route's handler and its callers: the HTTP server and batch jobs."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from typing import Any, ClassVar

from shoal.api.frontend import Frontend
from shoal.errors import ShoalError

Event = dict[str, Any]  # the JSON body of a server-sent event


def resolve_model(frontend: Frontend, name: str | None) -> str:
    """The name by which a response calls the model that a body names. Raises UnknownModelError if it is not served."""
    frontend.find_lora(name)
    return name or frontend.model_name


def version_changes(runs: Mapping[int, str], stated: str) -> dict[str, Any]:
    """The field `weight_versions`, for runs of tokens or inputs that the `stated` weight version does not describe."""
    if runs in ({}, {0: stated}):
        return {}
    return {"weight_versions": [{"start": start, "version": version} for start, version in runs.items()]}


class RequestHandler(ABC):
    """Handles one request.

    The constructor takes the front end and the parsed JSON body, and validates the body. `prepare` tokenises it. Then
    `full_response` runs it or, if `is_streaming`, `StreamHandler.stream_chunks` does.
    """

    id: str
    is_streaming = False
    num_choices = 1  # the sequences that it runs, which count towards the server's limit on open requests
    prompt_token_ids: list[list[int]]  # for each prompt, once prepared

    @abstractmethod
    async def prepare(self) -> None:
        """Tokenise and validate every prompt."""

    @abstractmethod
    async def full_response(self) -> dict[str, Any]:
        """Run the request to its end, and return the body of a response that is not streamed."""


class StreamHandler(RequestHandler):
    """Handles one request whose response can be streamed."""

    # Whether each event is named after its `type`. If not, events have no names, and the stream ends with [DONE].
    NAMES_EVENTS: ClassVar[bool] = False

    @abstractmethod
    def stream_chunks(self) -> AsyncGenerator[Event]:
        """Run the request, and yield its events."""

    @abstractmethod
    def error_events(self, error: ShoalError) -> list[Event]:
        """The events that end a stream which has failed."""

    def keep_alive_events(self) -> list[Event]:
        """Events that add nothing to the answer, for a stream that has been silent for a while."""
        return []
