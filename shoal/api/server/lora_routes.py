"""The HTTP routes that load and unload LoRA adapters. Their bodies and their answers are vLLM's."""

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import ConfigDict

from shoal.api.frontend import Frontend
from shoal.api.protocol.body import Body
from shoal.api.server.http_admin import require_admin
from shoal.api.server.http_body import parse_json, read_body
from shoal.config import ServerConfig
from shoal.request import LoadLoraRequest


class LoadLoraBody(Body):
    """The body of /v1/load_lora_adapter."""

    model_config = ConfigDict(extra="forbid")

    lora_name: str
    lora_path: str
    load_inplace: bool = False


class UnloadLoraBody(Body):
    """The body of /v1/unload_lora_adapter. Some clients send it the body with which they loaded the adapter."""

    lora_name: str


def add_lora_routes(app: FastAPI, frontend: Frontend, config: ServerConfig) -> None:
    async def read(request: Request) -> object:
        require_admin(config, request)
        return parse_json(await read_body(request, config.max_body_size))

    @app.post("/v1/load_lora_adapter")
    async def load_lora_adapter(request: Request) -> Response:
        body = LoadLoraBody.read(await read(request))
        await frontend.supervisor.load_lora_adapter(LoadLoraRequest(**body.model_dump(exclude={"model"})))
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload_lora_adapter(request: Request) -> Response:
        body = UnloadLoraBody.read(await read(request))
        await frontend.supervisor.unload_lora_adapter(body.lora_name)
        return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")
