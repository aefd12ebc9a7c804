"""The host copy of a weight update, in Ray's object store.

It belongs to the supervisor's process, so it outlives any worker. Workers on the supervisor's node map it as shared
memory, and Ray sends it once to each other node.
"""

import hashlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import ObjectStoreFullError, OutOfDiskError

from shoal._fields import format_size
from shoal.cache.hashing import digest
from shoal.errors import ConfigError, EngineError, RequestError
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.config_match import require_same_config
from shoal.worker.loading.tensor_bytes import Bucket, TensorBytes, TensorSpec, copy_in_buckets

_HASH_THREADS = 4
_MAX_TENSORS = 1 << 20


def _tensor_hash(tensor: TensorBytes) -> bytes:
    return digest(repr(tuple(tensor.spec)).encode(), hashlib.sha256(tensor.data.data).digest())


class HostWeights:
    """One update's tensors, as they arrive. Its methods block, and only one may run at a time."""

    def __init__(self, max_bytes: int, served_config: Mapping[str, Any]) -> None:
        self.buckets: list[Any] = []  # references into the object store
        self.max_bytes = max_bytes
        self._served_config = served_config
        self._names: set[str] = set()
        self._hashes: list[bytes] = []
        self._num_bytes = 0

    @property
    def fingerprint(self) -> bytes:
        """A hash of every tensor's name, type, shape and values, whatever their order."""
        return digest(*sorted(self._hashes))

    def announce(self, specs: Iterable[TensorSpec]) -> None:
        """Note tensors that are about to be stored. Raises RequestError before memory is taken for too many."""
        for spec in specs:
            if spec.name in self._names:
                raise RequestError(f"the update has {spec.name} twice")
            self._names.add(spec.name)
            self._num_bytes += spec.nbytes
            if self._num_bytes > self.max_bytes or len(self._names) > _MAX_TENSORS:
                limits = f"{format_size(self.max_bytes)} and {_MAX_TENSORS:,} tensors"
                raise RequestError(f"with {spec.name}, the update is past the limits for this model: {limits}")

    def store(self, bucket: Bucket) -> None:
        """Hash and store tensors that have been announced."""
        with ThreadPoolExecutor(_HASH_THREADS) as threads:
            hashes = threads.map(_tensor_hash, bucket)
            try:
                self.buckets.append(ray.put(bucket))
            except (ObjectStoreFullError, OutOfDiskError) as error:
                raise EngineError(f"Ray's object store has no room for the update: {error}") from None
            self._hashes += hashes

    def discard(self) -> None:
        """Free a failed update now. Its exception's traceback would keep it until a garbage collection."""
        self.buckets.clear()

    def add(self, bucket: Bucket) -> None:
        self.announce(tensor.spec for tensor in bucket)
        self.store(bucket)

    def add_folder(self, path: str) -> None:
        """Add a checkpoint's tensors. They are copied, so the folder may be overwritten or deleted afterwards."""
        from shoal.worker.loading.weights import open_safetensors

        try:
            if not (folder := Path(path).expanduser()).is_dir():
                raise ConfigError(f"{path!r:.500} is not a folder on the supervisor's node")
            require_same_config(self._served_config, folder)
            readers = open_safetensors(Checkpoint(str(folder), None).weight_files())
        except (ValueError, OSError, RuntimeError) as error:
            raise RequestError(str(error)[:1000]) from None
        for bucket in copy_in_buckets((name, read()) for name, read in readers.items()):
            self.add(bucket)
