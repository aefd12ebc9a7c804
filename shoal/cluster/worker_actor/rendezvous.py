"""The contents of a worker group's torch.distributed store, which the group's first actor hosts."""

import asyncio
from typing import TYPE_CHECKING, Any

from shoal.cluster.worker_actor.peer import wait_for

if TYPE_CHECKING:
    from shoal.worker.distributed.groups import RendezvousStore


def store_hosted_by(actor: Any) -> "RendezvousStore":
    """A shard's store, whose calls go to the `RendezvousTable` of a `WorkerActor`."""
    from shoal.worker.distributed.groups import RendezvousStore

    return RendezvousStore(
        lambda key, wait: wait_for(actor.rendezvous_get.remote(key, wait)),
        lambda key, expected, value: wait_for(actor.rendezvous_swap.remote(key, expected, value)),
    )


class RendezvousTable:
    """The keys and values behind every shard's `RendezvousStore`. For one event loop only."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._changed = asyncio.Event()

    async def get(self, key: str, wait: bool) -> bytes | None:
        """Return a key's value. If it has none, wait for one or return None."""
        while wait and key not in self._values:
            self._changed.clear()
            await self._changed.wait()
        return self._values.get(key)

    def swap(self, key: str, expected: bytes | None, value: bytes | None) -> bytes | None:
        """Set a key's value if it is `expected`, and return what it was. None stands for no value."""
        if (found := self._values.get(key)) == expected:
            if value is None:
                self._values.pop(key, None)
            else:
                self._values[key] = value
            self._changed.set()
        return found
