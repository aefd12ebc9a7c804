"""The JSON schemas of the request bodies, for /openapi.json."""

from dataclasses import fields
from typing import Any

from pydantic import create_model
from pydantic.json_schema import models_json_schema

from shoal.api.anthropic.bodies import CountTokensBody, MessagesBody
from shoal.api.openai.bodies import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from shoal.api.openai.embeddings import EmbeddingBody
from shoal.api.openai.responses_body import ResponsesBody
from shoal.api.protocol.body import Body, SamplingBody
from shoal.api.server.lora_routes import LoadLoraBody, UnloadLoraBody
from shoal.request import PoolingParams, SamplingParams

_BODIES: dict[str, type[Body]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
    "/v1/messages/count_tokens": CountTokensBody,
    "/v1/embeddings": EmbeddingBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
    "/v1/load_lora_adapter": LoadLoraBody,
    "/v1/unload_lora_adapter": UnloadLoraBody,
}


def _with_parameter_fields(body: type[Body]) -> type[Body]:
    """The body with the fields that it takes without declaring them: those of its parameters' class."""
    if issubclass(body, SamplingBody):
        undeclared = [field for field in fields(SamplingParams) if field.name not in body.UNSUPPORTED]
    else:
        undeclared = list(fields(PoolingParams)) if body is EmbeddingBody else []
    added: dict[str, Any] = {
        field.name: (field.type | None, None)  # type: ignore[operator]
        for field in undeclared
        if field.name not in body.model_fields
    }
    return create_model(body.__name__, __base__=body, **added)


def add_body_schemas(document: dict[str, Any]) -> dict[str, Any]:
    """Add the request bodies to an OpenAPI document. The routes parse their own bodies, so FastAPI omits them."""
    models = {path: _with_parameter_fields(body) for path, body in _BODIES.items()}
    references, definitions = models_json_schema(
        [(model, "validation") for model in models.values()], ref_template="#/components/schemas/{model}"
    )
    for path, model in models.items():
        content = {"application/json": {"schema": references[model, "validation"]}}
        document["paths"][path]["post"]["requestBody"] = {"required": True, "content": content}
    return document | {"components": {"schemas": definitions["$defs"]}}
