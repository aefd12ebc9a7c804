"""The request and response formats of /v1/embeddings."""

import asyncio
import base64
import time
import uuid
from dataclasses import fields
from typing import Any, Literal

from pydantic import ConfigDict, Field

from shoal.api.embedding.inputs import validate_num_inputs
from shoal.api.embedding.job import EmbeddingJob
from shoal.api.frontend import Frontend
from shoal.api.openai.fields import EMBEDDING_HINTS, EMBEDDING_UNSUPPORTED
from shoal.api.protocol.body import Body, effective_fields
from shoal.api.protocol.handler import RequestHandler, resolve_model, version_changes
from shoal.api.results import EmbeddingInput, Embeddings
from shoal.errors import RequestError
from shoal.request import PoolingParams


class EmbeddingBody(Body):
    """The body of /v1/embeddings. Besides the fields that it declares, it takes those of `PoolingParams`."""

    model_config = ConfigDict(extra="allow")

    input: Any
    encoding_format: Literal["float", "base64"] | None = None
    request_id: str | None = Field(None, pattern=r"^[!-~]{1,128}$")
    use_activation: bool | None = None  # vLLM's newer name for `normalize`

    def inputs(self) -> list[EmbeddingInput]:
        if not isinstance(self.input, str | list):
            raise RequestError("input must be text, a list of token ids, or a list of either")
        is_list = isinstance(self.input, list) and not (self.input and isinstance(self.input[0], int))
        return list(self.input) if is_list else [self.input]

    def params(self) -> PoolingParams:
        known = [*type(self).model_fields, *(field.name for field in fields(PoolingParams))]
        known += [*sorted(EMBEDDING_HINTS), *EMBEDDING_UNSUPPORTED]
        values = effective_fields(self.model_extra or {}, known, EMBEDDING_HINTS, EMBEDDING_UNSUPPORTED)
        return PoolingParams.from_dict({"normalize": self.use_activation} | values)


class EmbeddingHandler(RequestHandler):
    """Handles one request to /v1/embeddings."""

    def __init__(self, frontend: Frontend, raw_body: object) -> None:
        self._body = body = EmbeddingBody.read(raw_body)
        self._model_name = resolve_model(frontend, body.model)
        self._frontend = frontend
        self._inputs = body.inputs()
        validate_num_inputs(len(self._inputs))  # before admission, whose 429 would invite a retry
        self._params = frontend.with_model(body.params(), body.model)
        self._job: EmbeddingJob | None = None
        self.id = f"embd-{body.request_id or uuid.uuid4().hex}"
        self.num_choices = len(self._inputs)

    async def prepare(self) -> None:
        self._job = await self._frontend.prepare_embedding(self._inputs, self._params, self.id)
        self.prompt_token_ids = [request.prompt for request in self._job.requests]

    async def full_response(self) -> dict[str, Any]:
        assert self._job, "it has not been prepared"
        return await asyncio.to_thread(self._format, await self._job.run())

    def _format(self, result: Embeddings) -> dict[str, Any]:
        if self._body.encoding_format == "base64":
            values = [base64.b64encode(row.astype("<f4").tobytes()).decode() for row in result.vectors]
        else:
            values = result.vectors.tolist()
        num_tokens = result.usage.prompt_tokens
        return {
            "id": self.id,
            "object": "list",
            "created": int(time.time()),
            "model": self._model_name,
            "weight_version": result.weight_version,
            **version_changes(result.weight_versions, result.weight_version),
            "data": [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(values)],
            "usage": {
                "prompt_tokens": num_tokens,
                "completion_tokens": 0,
                "total_tokens": num_tokens,
                "prompt_tokens_details": {"cached_tokens": result.usage.cached_tokens},
            },
        }
