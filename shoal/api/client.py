"""`Client`: a gRPC client with the same methods as `Engine`. It needs neither Ray nor torch."""

import json
import os
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from shoal.api import protobufs
from shoal.api.engine_client import EngineClient
from shoal.api.proto import inference_pb2 as pb
from shoal.api.protobufs import SERVICE
from shoal.api.results import Choice, EmbeddingInput, Embeddings, Prompt
from shoal.api.training.grpc_calls import GrpcTraining
from shoal.api.training.methods import TrainingBackend
from shoal.config import ServerConfig
from shoal.errors import AccessError, EngineError, GenerationError, OverloadedError, RequestError
from shoal.request import LoadLoraRequest, PoolingParams, SamplingParams

_ERRORS_BY_CODE = {
    grpc.StatusCode.INVALID_ARGUMENT: RequestError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: OverloadedError,
    grpc.StatusCode.INTERNAL: GenerationError,
    grpc.StatusCode.UNAUTHENTICATED: AccessError,
    grpc.StatusCode.PERMISSION_DENIED: AccessError,
}


class Client(EngineClient):
    """A connection to `shoal serve`, with the same methods as `Engine`. Close it, or use it in `with`.

        with Client("127.0.0.1:50051") as client:
            print(client.generate([{"role": "user", "content": "Hello"}]).text)

    It connects on the first call. Any thread and any event loop may call the methods.

    Args:
        address: The server's host and gRPC port.
        timeout: The seconds that a call may take, after which it is aborted and raises TimeoutError. For a stream,
            that is the whole stream. `events` has no limit.
        api_key: The server's API key or admin key. The default is the environment variable SHOAL_API_KEY.
        tls: True to use TLS and trust the usual certificate authorities, or a PEM file to trust in their place.
    """

    _MAX_CONCURRENT_CHOICES = 512  # so that generate_many fits a server's default queue

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
    ) -> None:
        key = ServerConfig(api_key=api_key or os.environ.get("SHOAL_API_KEY") or None).api_key
        self._metadata = [("authorization", f"Bearer {key}")] if key else []
        roots = None if isinstance(tls, bool) else Path(tls).read_bytes()
        self._credentials = grpc.ssl_channel_credentials(roots) if tls else None
        super().__init__(ExitStack())
        self._address = address
        self._timeout = timeout
        self._channel = self._loop.run(self._connect())

    async def _connect(self) -> grpc.aio.Channel:
        options = [("grpc.max_receive_message_length", -1)]
        if self._credentials:
            return grpc.aio.secure_channel(self._address, self._credentials, options)
        return grpc.aio.insecure_channel(self._address, options)

    async def _disconnect(self) -> None:
        await self._channel.close()

    @property
    def _training(self) -> TrainingBackend:
        return GrpcTraining(partial(self._start_rpc, timeout=self._timeout), self._translate_errors)

    def _start_rpc(self, name: str, request: Message | None, timeout: float | None) -> Any:
        """Start an RPC. If its requests are a stream, `request` is None, and the caller writes them."""
        method = SERVICE.methods_by_name[name]
        make_stub = getattr(self._channel, protobufs.rpc_kind(method))
        sent, received = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        stub = make_stub(f"/{SERVICE.full_name}/{name}", sent.SerializeToString, received.FromString)
        return stub(request, timeout=timeout, metadata=self._metadata)

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Turn a gRPC error into the error that `Engine` would raise."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            if "larger than max" in (error.details() or ""):  # gRPC gives this the same code as an overload
                raise RequestError(f"{error.details()}: the server's max_body_size sets that") from None
            if error.code() in _ERRORS_BY_CODE:
                raise _ERRORS_BY_CODE[error.code()](error.details()) from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise EngineError(f"{self._address} does not have this call: it is an older Shoal, or none") from None
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                raise TimeoutError(f"{self._address} did not finish within {self._timeout} s") from None
            raise EngineError(f"no answer from Shoal's gRPC port at {self._address}: {error.details()}") from None

    async def _read_stream(self, name: str, request: Message, timeout: float | None) -> AsyncGenerator[Any]:
        rpc = self._start_rpc(name, request, timeout)
        try:
            with self._translate_errors():
                while (message := await rpc.read()) is not grpc.aio.EOF:
                    yield message
        finally:
            rpc.cancel()

    async def _stream(self, prompt: Prompt, params: SamplingParams) -> AsyncGenerator[Choice]:
        request = pb.GenerateRequest(**protobufs.prompt_fields(prompt), params=protobufs.write_params(params))
        async with aclosing(self._read_stream("Generate", request, self._timeout)) as messages:
            async for message in messages:
                yield protobufs.read_delta(message)

    async def _embed(self, inputs: Sequence[EmbeddingInput], params: PoolingParams) -> Embeddings:
        request = protobufs.write_embed_request(inputs, params)
        with self._translate_errors():
            return protobufs.read_embeddings(await self._start_rpc("Embed", request, self._timeout))

    async def _events(self) -> AsyncGenerator[dict[str, Any]]:
        async with aclosing(self._read_stream("SubscribeKvEvents", pb.SubscribeKvEventsRequest(), None)) as messages:
            async for message in messages:
                yield protobufs.read_event(message)

    async def _tokenize(self, prompt: Prompt) -> list[int]:
        request = pb.TokenizeRequest(**protobufs.prompt_fields(prompt))
        with self._translate_errors():
            return list((await self._start_rpc("Tokenize", request, self._timeout)).token_ids)

    async def _detokenize(self, tokens: Sequence[int]) -> str:
        request = pb.DetokenizeRequest(token_ids=protobufs.prompt_fields(tokens)["token_ids"].ids)
        with self._translate_errors():
            return str((await self._start_rpc("Detokenize", request, self._timeout)).text)

    async def _scale(self, workers: int, drain: int | None) -> None:
        with self._translate_errors():
            await self._start_rpc("Scale", pb.ScaleRequest(workers=workers, drain_rank=drain), self._timeout)

    async def _roll(self, changes: dict[str, Any], version: str | None, drain_first: bool) -> None:
        request = pb.RollRequest(settings_json=json.dumps(changes), version=version or "", drain_first=drain_first)
        with self._translate_errors():
            await self._start_rpc("Roll", request, self._timeout)

    async def _load_lora_adapter(self, request: LoadLoraRequest) -> None:
        with self._translate_errors():
            await self._start_rpc("LoadLoraAdapter", pb.LoadLoraAdapterRequest(**asdict(request)), self._timeout)

    async def _unload_lora_adapter(self, name: str) -> None:
        with self._translate_errors():
            await self._start_rpc("UnloadLoraAdapter", pb.UnloadLoraAdapterRequest(lora_name=name), self._timeout)

    async def _status(self) -> dict[str, Any]:
        with self._translate_errors():
            return protobufs.to_dict(await self._start_rpc("GetStatus", pb.GetStatusRequest(), self._timeout))
