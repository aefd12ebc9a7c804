"""The OpenAI API's request and response formats, whether they come over HTTP or as rows of a batch file."""

from shoal.api.frontend import Frontend
from shoal.api.openai.chat import ChatHandler
from shoal.api.openai.completions import CompletionHandler
from shoal.api.openai.errors import error_response
from shoal.api.openai.handler import RequestHandler
from shoal.errors import RequestError

__all__ = ["HANDLERS", "RequestHandler", "error_response", "prepare_request"]

HANDLERS: dict[str, type[ChatHandler | CompletionHandler]] = {
    "/v1/completions": CompletionHandler,
    "/v1/chat/completions": ChatHandler,
}


async def prepare_request(frontend: Frontend, url: str, body: object) -> RequestHandler:
    """Validate and tokenise the JSON body of a request to the route `url`, without submitting it."""
    if url not in HANDLERS:
        raise RequestError(f"url must be {' or '.join(HANDLERS)}, not {url!r:.100}")
    handler = HANDLERS[url](frontend, body)
    await handler.prepare()
    return handler
