"""A front end's stand-ins for the `TrainingControl` in the supervisor's process, and for the objects that it gives."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from shoal.cluster.remote.connection import Connection
from shoal.cluster.remote.messages import TrainingState
from shoal.training import PauseParams, SleepParams, UpdateParams, WakeUpParams
from shoal.worker.loading.tensor_bytes import Bucket, TensorSpec

if TYPE_CHECKING:
    from shoal.cluster.remote.client import SupervisorClient


class RemoteUpload:
    """Stands in for an `Upload`. It ends with the connection on which it began."""

    def __init__(self, connection: Connection, upload_id: int, max_bytes: int) -> None:
        self.max_bytes = max_bytes
        self._connection = connection
        self._id = upload_id

    async def add(self, bucket: Bucket) -> None:
        await self._connection.call("add_to_upload", self._id, bucket)

    async def finish(self, params: UpdateParams) -> str:
        return str(await self._connection.call("finish_upload", self._id, params))

    async def aclose(self) -> None:
        self._connection.notify("close_upload", self._id)


class RemoteBroadcast:
    """Stands in for the `BroadcastSession`, so a trainer's calls may each reach another front end."""

    def __init__(self, client: "SupervisorClient") -> None:
        self._client = client

    async def join(self, address: str, port: int, rank: int, size: int, backend: str | None) -> None:
        await self._client.change("training.broadcast.join", address, port, rank, size, backend)

    async def start(self) -> None:
        await self._client.change("training.broadcast.start")

    async def receive(self, specs: Sequence[TensorSpec]) -> None:
        await self._client.change("training.broadcast.receive", specs)


class RemoteTraining:
    """Stands in for `TrainingControl`."""

    def __init__(self, client: "SupervisorClient") -> None:
        self.broadcast = RemoteBroadcast(client)
        self._client = client

    @property
    def _state(self) -> TrainingState:
        assert self._client.shared_state.training
        return self._client.shared_state.training

    @property
    def is_paused(self) -> bool:
        return self._state.is_paused

    @property
    def sleeping(self) -> tuple[str, ...]:
        return self._state.sleeping

    @property
    def why_not_serving(self) -> str | None:
        return self._state.why_not_serving

    async def pause(self, params: PauseParams) -> None:
        await self._client.change("training.pause", params)

    async def resume(self) -> None:
        await self._client.change("training.resume")

    async def reset_prefix_cache(self) -> None:
        await self._client.change("training.reset_prefix_cache")

    async def sleep(self, params: SleepParams) -> None:
        await self._client.change("training.sleep", params)

    async def wake_up(self, params: WakeUpParams) -> None:
        await self._client.change("training.wake_up", params)

    async def update_from_folder(self, folder: str, params: UpdateParams) -> str:
        return str(await self._client.change("training.update_from_folder", folder, params))

    async def finish_broadcast(self, params: UpdateParams) -> str:
        return str(await self._client.change("training.finish_broadcast", params))

    async def start_upload(self) -> RemoteUpload:
        connection, upload_id = await self._client.connected(), self._client.new_id()
        return RemoteUpload(connection, upload_id, await connection.call("start_upload", upload_id))
