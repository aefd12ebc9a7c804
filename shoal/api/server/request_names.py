"""The ids by which clients abort their requests, on whichever front end those run."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext

from shoal.api.frontend import Frontend


class RequestNames:
    """The running requests that their clients have given an id."""

    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._claimed: set[str] = set()  # by this front end's requests, which the supervisor may yet refuse
        self._aborts: dict[str, Callable[[], None]] = {}  # of those that have their names

    @asynccontextmanager
    async def claim(self, name: str, abort: Callable[[], None]) -> AsyncIterator[bool]:
        """A context in which aborting `name` calls `abort`. It gives False if the name is taken. "" names nothing."""
        if not name or name in self._claimed:
            yield not name
            return
        self._claimed.add(name)
        shared = self._frontend.shared
        try:
            async with shared.claim_name(name, abort) if shared else nullcontext(True) as is_free:
                if is_free:
                    self._aborts[name] = abort
                yield is_free
        finally:
            self._claimed.remove(name)
            self._aborts.pop(name, None)

    async def abort(self, name: str) -> bool:
        """Abort the request with this id, and return whether there was one."""
        if abort := self._aborts.get(name):
            abort()
            return True
        return bool(self._frontend.shared and await self._frontend.shared.abort_named(name))
