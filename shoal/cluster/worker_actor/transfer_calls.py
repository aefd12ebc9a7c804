"""The calls by which peers pull a worker's KV blocks, and by which a draining worker hands them over."""

import asyncio
import time
from concurrent.futures import Future
from functools import partial

import ray

from shoal.cache.transfer import HANDOVER_FRACTION, ImportList
from shoal.cluster.sockets import Endpoint
from shoal.cluster.worker_actor.actor_base import ActorBase
from shoal.cluster.worker_actor.block_server import BlockQuery, BlockServer
from shoal.worker.transfer.export import NO_BLOCKS, ExportedBlocks

_POLL_SECONDS = 0.02
_PEER_QUIET_SECONDS = 0.5  # after so long without a call from a peer, none is taken to be pulling


class TransferCalls(ActorBase):
    """A base class of `WorkerActor`. A peer whose hardware would have computed other bits finds no block here."""

    def __init__(self) -> None:
        super().__init__()
        self._block_server = BlockServer(self._contains, self._export, self._is_busy)
        self._last_peer_call = 0.0

    # Calls from peers.

    async def listen_for_peers(self) -> Endpoint:
        """Return where peers can connect, to make the next two calls at less cost."""
        return await self._block_server.endpoint(ray.util.get_node_ip_address())

    async def contains_blocks(self, query: BlockQuery) -> list[bool]:
        return self._contains(query)

    async def export_blocks(self, query: BlockQuery) -> ExportedBlocks:
        return await self._result_or_crash(self._export(query))

    def _is_busy(self) -> bool:
        return bool(self._loop.core.scheduler.queues.running)

    def _contains(self, query: BlockQuery) -> list[bool]:
        self._last_peer_call, worker = time.monotonic(), self._worker
        is_compatible = query.hardware_fingerprint == worker.hardware_fingerprint
        return worker.core.contains_blocks(query.refs) if is_compatible else [False] * len(query.refs)

    def _export(self, query: BlockQuery) -> Future[ExportedBlocks]:
        self._last_peer_call, loop, answer = time.monotonic(), self._loop, Future[ExportedBlocks]()
        if query.hardware_fingerprint == self._worker.hardware_fingerprint:
            loop.call_soon(partial(loop.core.export_blocks, query.refs, answer))
        else:
            answer.set_result(NO_BLOCKS)
        return answer

    # Calls from the supervisor, to drain a worker.

    async def export_hot_blocks(self) -> ImportList:
        """Abort all requests, and return the cached blocks that another worker should import before this one exits."""
        self._last_peer_call, loop = time.monotonic(), self._loop

        def drain() -> ImportList:
            loop.apply(loop.core.request_ids())
            return loop.core.hot_blocks(HANDOVER_FRACTION)

        return await self._between_steps(drain)

    async def import_blocks(self, peer: str, imports: ImportList) -> None:
        """Pull these blocks from a draining worker, and return when that has ended."""
        loop, core = self._loop, self._loop.core
        await self._between_steps(lambda: None if loop.is_paused else core.import_blocks(peer, imports))
        while core.is_importing(peer):
            await asyncio.sleep(_POLL_SECONDS)

    async def finish_kv_transfers(self) -> None:
        """Return when this worker's blocks have been saved to the store, and no peer is pulling any."""
        core = self._loop.core
        while time.monotonic() < self._last_peer_call + _PEER_QUIET_SECONDS or await self._between_steps(
            lambda: core.is_transferring_kv
        ):
            await asyncio.sleep(_POLL_SECONDS)
