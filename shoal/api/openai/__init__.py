"""OpenAI's formats, apart from how they travel: over HTTP, or as rows of a batch file."""

from shoal.api.frontend import Frontend
from shoal.api.openai.call import Call
from shoal.api.openai.chat import ChatCall
from shoal.api.openai.completions import CompletionCall
from shoal.api.openai.errors import error_response
from shoal.errors import RequestError

__all__ = ["CALLS", "Call", "error_response", "prepare_call"]

CALLS: dict[str, type[ChatCall | CompletionCall]] = {
    "/v1/completions": CompletionCall,
    "/v1/chat/completions": ChatCall,
}


async def prepare_call(frontend: Frontend, url: str, body: object) -> Call:
    if url not in CALLS:
        raise RequestError(f"url must be {' or '.join(CALLS)}, not {url!r:.100}")
    call = CALLS[url](frontend, body)
    await call.prepare()
    return call
