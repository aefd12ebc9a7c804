"""A trainer's calls over gRPC: the client's side, and the server's reading of an upload.

If a server ends a call while its client is writing, gRPC's client replaces the reason with an internal error. So the
client writes nothing until the server has accepted the call, and the server then reads it to its end.
"""

from collections.abc import AsyncIterable, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import grpc
import numpy as np
from google.protobuf.message import Message

from shoal.api import protobufs
from shoal.api.proto import inference_pb2 as pb
from shoal.errors import RequestError, ShoalError
from shoal.training import PauseParams, SleepParams, UpdateParams, WakeUpParams
from shoal.worker.loading.tensor_bytes import BUCKET_BYTES, Bucket, TensorBytes, TensorSpec

if TYPE_CHECKING:
    from shoal.cluster.remote.training import RemoteTraining, RemoteUpload
    from shoal.cluster.training.control import TrainingControl, Upload

_CHUNK_BYTES = 1 << 20
ACCEPTED = ("shoal-upload", "accepted")  # the header with which a server accepts an UpdateWeights call

StartRpc = Callable[[str, Message | None], Any]  # by the RPC's name. One that streams its requests takes None
TranslateErrors = Callable[[], AbstractContextManager[None]]


def _tensor_messages(tensor: TensorBytes) -> Iterator[pb.UpdateWeightsRequest]:
    yield pb.UpdateWeightsRequest(tensor=pb.UpdateWeightsRequest.Tensor(**tensor.spec._asdict()))
    for start in range(0, len(tensor.data), _CHUNK_BYTES):
        yield pb.UpdateWeightsRequest(data=tensor.data[start : start + _CHUNK_BYTES].tobytes())


class _GrpcUpload:
    """One UpdateWeights call."""

    def __init__(self, rpc: Any, translate_errors: TranslateErrors) -> None:
        self._rpc = rpc
        self._translate_errors = translate_errors

    async def add(self, bucket: Bucket) -> None:
        for tensor in bucket:
            for message in _tensor_messages(tensor):
                await self._write(message)

    async def finish(self, params: UpdateParams, folder: str | None = None) -> str:
        finish = pb.UpdateWeightsRequest.Finish(weight_dir=folder, **asdict(params))
        await self._write(pb.UpdateWeightsRequest(finish=finish))
        with self._translate_errors():
            await self._rpc.done_writing()
            return str((await self._rpc).weight_version)

    async def aclose(self) -> None:
        self._rpc.cancel()

    async def _write(self, message: pb.UpdateWeightsRequest) -> None:
        with self._translate_errors():
            if not self._rpc.done():
                with suppress(grpc.aio.AioRpcError):
                    return await self._rpc.write(message)  # type: ignore[no-any-return]
            await self._rpc  # the server has ended the call, and this raises its reason


class GrpcTraining:
    """The `TrainingBackend` of a `Client`."""

    def __init__(self, start_rpc: StartRpc, translate_errors: TranslateErrors) -> None:
        self._start_rpc = start_rpc
        self._translate_errors = translate_errors

    async def start_upload(self) -> _GrpcUpload:
        rpc = self._start_rpc("UpdateWeights", None)
        with self._translate_errors():
            if ACCEPTED not in list(await rpc.initial_metadata()):
                await rpc  # which raises the reason
        return _GrpcUpload(rpc, self._translate_errors)

    async def update_from_folder(self, folder: str, params: UpdateParams) -> str:
        return await (await self.start_upload()).finish(params, folder)

    async def pause(self, params: PauseParams) -> None:
        await self._call("Pause", pb.PauseRequest(**asdict(params)))

    async def resume(self) -> None:
        await self._call("Resume", pb.ResumeRequest())

    async def sleep(self, params: SleepParams) -> None:
        await self._call("Sleep", pb.SleepRequest(**asdict(params)))

    async def wake_up(self, params: WakeUpParams) -> None:
        await self._call("WakeUp", pb.WakeUpRequest(**asdict(params)))

    async def reset_prefix_cache(self) -> None:
        await self._call("ResetPrefixCache", pb.ResetPrefixCacheRequest())

    async def _call(self, name: str, request: Message) -> None:
        with self._translate_errors():
            await self._start_rpc(name, request)


async def apply_upload(
    training: "TrainingControl | RemoteTraining", messages: AsyncIterable[pb.UpdateWeightsRequest]
) -> str:
    """Read an UpdateWeights call, apply the update if the call reaches its `finish`, and return its version."""
    async with aclosing(await training.start_upload()) as upload:
        try:
            folder, params = await _read_upload(upload, messages)
        except ShoalError:
            await upload.aclose()
            await _skip_to_end(messages)
            raise
        await _skip_to_end(messages)
        return await (upload.finish(params) if folder is None else training.update_from_folder(folder, params))


async def _skip_to_end(messages: AsyncIterable[object]) -> None:
    async for _ in messages:
        pass


async def _read_upload(
    upload: "Upload | RemoteUpload", messages: AsyncIterable[pb.UpdateWeightsRequest]
) -> tuple[str | None, UpdateParams]:
    """Add a call's tensors to the upload, and return the folder and the arguments that its `finish` has."""
    bucket, bucket_bytes, spec, data = Bucket(), 0, None, bytearray()
    async for message in messages:
        if message.HasField("data"):
            data += message.data
            if spec is None or len(data) > min(spec.nbytes, upload.max_bytes):
                raise RequestError("there is more data than the last tensor's shape calls for, or than the model takes")
            continue
        if spec:
            if len(data) != spec.nbytes:
                raise RequestError(f"{spec.name} has {len(data)} bytes, but its shape and type call for {spec.nbytes}")
            bucket.append(TensorBytes(spec, np.frombuffer(data, np.uint8)))
            bucket_bytes += len(data) + message.ByteSize()  # so that tensors without data fill a bucket too
        if bucket and (bucket_bytes >= BUCKET_BYTES or message.HasField("finish")):
            await upload.add(bucket)
            bucket, bucket_bytes = [], 0
        if message.HasField("finish"):
            options = protobufs.to_dict(message.finish, only_set=True)
            folder, params = options.pop("weight_dir", None), UpdateParams.from_dict(options)
            if folder is not None and spec:
                raise RequestError("an update has either a weight_dir or tensors")
            return folder, params
        spec, data = TensorSpec.checked(message.tensor.name, message.tensor.dtype, message.tensor.shape), bytearray()
    raise RequestError("the call ended without `finish`, so the weights are unchanged")
