"""The cluster's LoRA adapters: which name means which content, and getting that content to every worker.

An adapter is read once and kept in memory, so its files may change or go as soon as it is loaded. Workers know it only
by its key, a hash of the content. A request takes the key that its name has when it is submitted, and keeps it through
failover. So a key stays on the workers, and is given to new ones, until it has neither a name nor an open request.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from shoal.cluster.supervision.group_calls import call_groups, call_leaders, call_shards
from shoal.cluster.supervision.startup import startup_results
from shoal.cluster.supervision.worker_group import WorkerGroup
from shoal.cluster.supervision.worker_pool import WorkerPool
from shoal.config import EngineConfig
from shoal.errors import ConfigError, EngineError, RequestError, ShoalError, UnknownModelError
from shoal.request import LoadLoraRequest, LoraRef
from shoal.worker.lora.peft_files import PeftAdapter, read_adapter

_POLL_SECONDS = 0.1


@contextmanager
def _naming(name: str, error_type: type[ShoalError]) -> Iterator[None]:
    """Raise an adapter's refusal as that type, and with the adapter's name."""
    try:
        yield
    except RequestError as error:
        raise error_type(f"cannot load the adapter {name!r}: {error}") from None


def read_lora_modules(config: EngineConfig) -> dict[str, PeftAdapter]:
    """The adapters of the setting `lora_modules`, by name. It needs no worker, so a wrong path is refused at once."""
    adapters = {}
    for name, _, path in (each.partition("=") for each in config.lora_modules):
        with _naming(name, ConfigError):
            adapters[name] = read_adapter(path, config.max_lora_rank)
    return adapters


class LoraRegistry:
    """Keeps the adapters, and is the `StartHook` that gives them to a starting worker.

    The constructor blocks until the first workers have the `initial` adapters. After that, use the registry only from
    the event loop that awaits `run`.
    """

    def __init__(self, pool: WorkerPool, initial: dict[str, PeftAdapter]) -> None:
        self._pool = pool
        self._adapters = {adapter.key: adapter for adapter in initial.values()}  # every serving worker has these
        self._open_requests = Counter[bytes]()  # by key
        self._may_have_unused = asyncio.Event()
        self._set_names({name: adapter.key for name, adapter in initial.items()})
        for name, adapter in initial.items():
            stored, groups = ray.put(adapter), pool.serving_groups()
            with _naming(name, ConfigError):
                startup_results([shard.actor.add_lora.remote(stored) for group in groups for shard in group.shards])
        pool.start_hooks.append(self)

    @property
    def _config(self) -> EngineConfig:
        return self._pool.deployment.config

    def _set_names(self, keys: dict[str, bytes]) -> None:
        self._keys = keys
        self.named = tuple(LoraRef(name, key) for name, key in keys.items())  # any thread may read it
        self._may_have_unused.set()

    async def load(self, request: LoadLoraRequest) -> None:
        """Give every worker the adapter, and then give it the name. If this raises, the name means what it did."""
        name, path, load_inplace = request.lora_name, request.lora_path, request.load_inplace
        self._check_name(name, load_inplace)
        with _naming(name, RequestError):
            adapter = await asyncio.to_thread(read_adapter, path, self._config.max_lora_rank)
        # Only a worker can tell whether the adapter fits, and one that does not would fail every later start.
        deadline = time.monotonic() + self._config.placement_timeout
        while not await asyncio.shield(self._try_to_add(name, adapter, load_inplace)):
            if time.monotonic() > deadline:
                raise EngineError(f"cannot load the adapter {name!r}: no worker is ready")
            await asyncio.sleep(_POLL_SECONDS)

    async def _try_to_add(self, name: str, adapter: PeftAdapter, load_inplace: bool) -> bool:
        """Returns whether any worker was alive to take it."""
        async with self._pool.lock:
            self._check_name(name, load_inplace)
            if adapter.key not in self._adapters:
                with _naming(name, RequestError):
                    if not await self._send(adapter):
                        return False
                self._adapters[adapter.key] = adapter
            self._set_names(self._keys | {name: adapter.key})
            return True

    async def _send(self, adapter: PeftAdapter) -> list[Any]:
        stored, groups = await asyncio.to_thread(ray.put, adapter), self._pool.serving_groups()
        try:
            return await call_groups(groups, lambda group: call_shards(group, "add_lora", stored), may_refuse=True)
        except ShoalError:
            await self._remove(adapter.key)  # some shards may have taken it
            raise

    def _check_name(self, name: str, may_exist: bool) -> None:
        self._require_enabled()
        if name in self._config.model_names:
            raise RequestError(f"{name!r} is the base model's name: give the adapter another")
        if name in self._keys and not may_exist:
            raise RequestError(f"the adapter {name!r} has already been loaded: set load_inplace to replace it")

    def _require_enabled(self) -> None:
        if not self._config.enable_lora:
            raise RequestError("LoRA is off: start the engine with enable_lora")

    def unload(self, name: str) -> None:
        """Refuse the name from now on. The requests that have it go on to their ends."""
        self._require_enabled()
        self._key_of(name)
        self._set_names({other: key for other, key in self._keys.items() if other != name})

    def _key_of(self, name: str) -> bytes:
        if not isinstance(name, str) or name not in self._keys:
            raise UnknownModelError(f"no adapter is loaded as {name!r:.200}")
        return self._keys[name]

    def acquire(self, name: str) -> LoraRef:
        """The adapter that has this name now. The workers keep it until a matching `release`."""
        self._open_requests[key := self._key_of(name)] += 1
        return LoraRef(name, key)

    def release(self, lora: LoraRef) -> None:
        self._open_requests[lora.key] -= 1
        if not self._open_requests[lora.key]:
            del self._open_requests[lora.key]
            if self._keys.get(lora.name) != lora.key:
                self._may_have_unused.set()

    async def run(self) -> None:
        """Drop the adapters that have neither a name nor a request, until cancelled."""
        while True:
            await self._may_have_unused.wait()
            self._may_have_unused.clear()
            async with self._pool.lock:
                for key in self._adapters.keys() - self._keys.values() - self._open_requests.keys():
                    del self._adapters[key]
                    await self._remove(key)

    async def _remove(self, key: bytes) -> None:
        await call_groups(self._pool.serving_groups(), lambda group: call_leaders(group, "remove_lora", key))

    async def before_load(self, group: WorkerGroup) -> None:
        pass

    async def before_ready(self, group: WorkerGroup) -> None:
        for adapter in self._adapters.values():
            await call_shards(group, "add_lora", await asyncio.to_thread(ray.put, adapter))
