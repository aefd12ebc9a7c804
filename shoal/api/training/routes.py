"""A trainer's HTTP routes, under vLLM's names. They exist with --enable-weight-updates, and need the admin key."""

from collections.abc import Mapping
from typing import Any, Literal, Self

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from pydantic import ConfigDict, Field, StrictInt, model_validator

from shoal._fields import BOOLEAN, refuse_unknown
from shoal.api.frontend import Frontend
from shoal.api.protocol.body import Body, Items, Options
from shoal.api.server.http_admin import require_admin
from shoal.api.server.http_body import parse_json, read_body
from shoal.api.server.http_responses import json_response
from shoal.config import ServerConfig
from shoal.errors import RequestError
from shoal.training import WAIT, PauseParams, SleepParams, UpdateParams, WakeUpParams
from shoal.worker.loading.tensor_bytes import TensorSpec


class _TransferOptions(Options):
    """The options that `init_info` and `update_info` share."""

    packed: bool = False

    @model_validator(mode="after")
    def _refuse_packed(self) -> Self:
        if self.packed:
            raise ValueError("packed is not supported: broadcast each tensor alone, as shoal.WeightSender does")
        return self


class _InitInfo(_TransferOptions):
    master_address: str = Field(min_length=1, max_length=255)
    master_port: int = Field(ge=1, le=65535)
    rank_offset: int = Field(ge=1)
    world_size: int = Field(le=4096)
    backend: Literal["gloo", "nccl"] | None = None


class _UpdateInfo(_TransferOptions):
    names: Items[str]
    dtype_names: Items[str]
    shapes: Items[Items[int]]

    def specs(self) -> list[TensorSpec]:
        if not len(self.names) == len(self.dtype_names) == len(self.shapes):
            raise RequestError("names, dtype_names and shapes must be equally long")
        return list(map(TensorSpec.checked, self.names, self.dtype_names, self.shapes))


class _TrainingBody(Body):
    """The base of these routes' bodies, which take no unknown field."""

    model_config = ConfigDict(extra="forbid")


class _InitBody(_TrainingBody):
    init_info: _InitInfo


class _StartBody(_TrainingBody):
    is_checkpoint_format: Literal[True] = True


class _FinishBody(_TrainingBody):
    version: str | StrictInt | None = None
    weight_version: str | StrictInt | None = None  # vLLM's name for it
    mode: str = WAIT

    def params(self) -> UpdateParams:
        if None not in (self.version, self.weight_version):
            raise RequestError("only one of version and weight_version may be set")
        version = self.weight_version if self.version is None else self.version
        return UpdateParams.from_dict({"version": version, "mode": self.mode})


class _UpdateBody(_FinishBody):
    weight_dir: str | None = None
    update_info: _UpdateInfo | None = None


def _is_true(name: str, options: dict[str, Any]) -> bool:
    """Remove a boolean option, and return it. It is false by default."""
    try:
        return bool(BOOLEAN.parse(options.pop(name, False)))
    except (ValueError, TypeError, LookupError):
        raise RequestError(f"{name} must be true or false") from None


def add_training_routes(app: FastAPI, frontend: Frontend, config: ServerConfig) -> None:
    training = frontend.training

    async def check_key(request: Request) -> None:
        require_admin(config, request)

    router = APIRouter(dependencies=[Depends(check_key)])

    async def read_json(request: Request) -> object:
        has_body = int(request.headers.get("content-length", 0)) or "transfer-encoding" in request.headers
        return parse_json(await read_body(request, config.max_body_size)) if has_body else {}

    async def read_options(request: Request, *known: str) -> dict[str, Any]:
        """A call's options: from the query, where vLLM has them, and from the body, if there is one."""
        query = request.query_params
        if not isinstance(body := await read_json(request), Mapping):
            raise RequestError("the body must be a JSON object")
        options = {name: values if len(values := query.getlist(name)) > 1 else values[0] for name in query} | {**body}
        refuse_unknown(options, known, RequestError)
        return {name: value for name, value in options.items() if value is not None}

    @router.post("/update_weights")
    async def update_weights(request: Request) -> Response:
        body = _UpdateBody.read(await read_json(request))
        if body.weight_dir is not None and body.update_info is None:
            return json_response({"weight_version": await training.update_from_folder(body.weight_dir, body.params())})
        if body.update_info is None or body.model_fields_set != {"update_info"}:
            raise RequestError("the body must have either weight_dir, or update_info alone")
        await training.broadcast.receive(body.update_info.specs())
        return json_response({"message": "Weights received"})

    @router.get("/weight_info")
    async def weight_info() -> Response:
        return json_response({"weight_version": frontend.weight_version})

    @router.get("/get_world_size")
    async def get_world_size() -> Response:
        return json_response({"world_size": 1})  # one process receives a broadcast, for all workers

    @router.post("/init_weight_transfer_engine")
    async def init_weight_transfer_engine(request: Request) -> Response:
        info = _InitBody.read(await read_json(request)).init_info
        if info.rank_offset >= info.world_size:
            raise RequestError("rank_offset must be below world_size, which counts the trainer too")
        await training.broadcast.join(
            info.master_address, info.master_port, info.rank_offset, info.world_size, info.backend
        )
        return json_response({"message": "Weight transfer initialized"})

    @router.post("/start_weight_update")
    async def start_weight_update(request: Request) -> Response:
        _StartBody.read(await read_json(request))
        await training.broadcast.start()
        return json_response({"message": "Weight update started"})

    @router.post("/finish_weight_update")
    async def finish_weight_update(request: Request) -> Response:
        params = _FinishBody.read(await read_json(request)).params()
        return json_response({"weight_version": await training.finish_broadcast(params)})

    @router.post("/pause")
    async def pause(request: Request) -> Response:
        options = await read_options(request, "mode", "clear_cache", "wait_for_inflight_requests")
        clears_cache, waits = _is_true("clear_cache", options), _is_true("wait_for_inflight_requests", options)
        await training.pause(PauseParams.from_dict(({"mode": WAIT} if waits else {}) | options))
        if clears_cache:
            await training.reset_prefix_cache()
        return json_response({"status": "paused"})

    @router.post("/resume")
    async def resume(request: Request) -> Response:
        await read_options(request)
        await training.resume()
        return json_response({"status": "resumed"})

    @router.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": training.is_paused})

    @router.post("/sleep")
    async def sleep(request: Request) -> Response:
        await training.sleep(SleepParams.from_dict(await read_options(request, "level", "mode")))
        return json_response({"is_sleeping": True})

    @router.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        await training.wake_up(WakeUpParams.from_dict(await read_options(request, "tags")))
        return await is_sleeping()

    @router.get("/is_sleeping")
    async def is_sleeping() -> Response:
        return json_response({"is_sleeping": bool(training.sleeping)})

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache(request: Request) -> Response:
        if _is_true("reset_external", await read_options(request, "reset_external", "reset_running_requests")):
            raise RequestError("reset_external is not supported: stored blocks are keyed by their weights")
        await training.reset_prefix_cache()
        return json_response({"success": True})

    app.routes.extend(router.routes)
