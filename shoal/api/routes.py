"""The routes that run the model, each with its handler and its API's error format. HTTP and batch jobs share them."""

from collections.abc import Callable
from typing import Any

from shoal.api.anthropic.errors import anthropic_error_body
from shoal.api.anthropic.messages import MessagesHandler
from shoal.api.frontend import Frontend
from shoal.api.openai.chat import ChatHandler
from shoal.api.openai.completions import CompletionHandler
from shoal.api.openai.embeddings import EmbeddingHandler
from shoal.api.openai.errors import error_body, responses_error_body
from shoal.api.openai.responses import ResponsesHandler
from shoal.api.protocol.errors import ErrorBody, error_status
from shoal.api.protocol.handler import RequestHandler
from shoal.errors import RequestError, ShoalError

HANDLERS: dict[str, Callable[[Frontend, object], RequestHandler]] = {
    "/v1/completions": CompletionHandler,
    "/v1/chat/completions": ChatHandler,
    "/v1/responses": ResponsesHandler,
    "/v1/messages": MessagesHandler,
    "/v1/embeddings": EmbeddingHandler,
}
# Each also covers the paths below it, such as /v1/messages/count_tokens.
_ERROR_BODIES: dict[str, ErrorBody] = {"/v1/responses": responses_error_body, "/v1/messages": anthropic_error_body}


async def prepare_request(frontend: Frontend, url: str, body: object) -> RequestHandler:
    """Validate and tokenise the JSON body of a request to the route `url`, without submitting it."""
    if url not in HANDLERS:
        raise RequestError(f"url must be {' or '.join(HANDLERS)}, not {url!r:.100}")
    handler = HANDLERS[url](frontend, body)
    await handler.prepare()
    return handler


def error_response(error: ShoalError, url: str = "") -> tuple[int, dict[str, Any]]:
    """The HTTP status and the JSON body for an error, in the format of the API that `url` belongs to."""
    body = next((body for root, body in _ERROR_BODIES.items() if f"{url}/".startswith(f"{root}/")), error_body)
    return error_status(error), body(error)
