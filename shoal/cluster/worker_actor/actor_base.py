"""What the base classes of `WorkerActor`, each with the calls for one job, need of the actor itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING, TypeVar

from shoal.cluster.worker_actor.engine_loop import EngineLoop

if TYPE_CHECKING:
    from shoal.worker.build import Worker

T = TypeVar("T")


class ActorBase(ABC):
    """The loaded worker, its engine loop, and the ways to wait for the engine thread."""

    @property
    @abstractmethod
    def _worker(self) -> "Worker": ...

    @property
    @abstractmethod
    def _loop(self) -> EngineLoop: ...

    @abstractmethod
    async def _between_steps(self, call: Callable[[], T]) -> T: ...

    @abstractmethod
    async def _result_or_crash(self, future: Future[T]) -> T: ...
