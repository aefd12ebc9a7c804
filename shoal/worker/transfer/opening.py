"""Opens the external store that the settings name: the disk tier, or the user's connector."""

import logging
import pkgutil
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from shoal.cache import Connector
from shoal.cache.disk import DiskCache
from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.worker.transfer.store_log import StoreLog

_log = logging.getLogger(__name__)
_DEFAULT_DISK_BYTES = 16 << 30
_RETRY_SECONDS = 60.0


def open_connector(config: EngineConfig, block_bytes: int, log: StoreLog, *, is_required: bool) -> Connector | None:
    """Return the disk tier or the user's connector, whichever the settings name. `block_bytes` covers all groups.

    A store that `is_required` raises ConfigError if it cannot be opened. Any other is opened in the background.
    """
    cache = config.kv_cache_config
    connect: Callable[[], Connector]
    if cache.disk_cache_dir:
        if (limit := cache.disk_cache_size or _DEFAULT_DISK_BYTES) < 2 * block_bytes:  # with room for rounding
            raise ConfigError(f"disk_cache_size holds no block: it must be at least {2 * block_bytes} bytes")
        connect = partial(DiskCache, cache.disk_cache_dir, limit, log.note_listing)
    elif cache.disk_cache_size:
        raise ConfigError("disk_cache_size needs disk_cache_dir")
    elif config.kv_connector:
        connect = partial(_construct, config.kv_connector, config.kv_connector_extra_config or {})
    else:
        return None
    return connect() if is_required else _OptionalConnector(connect)


def _construct(name: str, arguments: dict[str, object]) -> Connector:
    try:
        connector = pkgutil.resolve_name(name)(**arguments)
    except Exception as error:  # it is the user's own code
        raise ConfigError(f"kv_connector {name} failed on a worker: {error!r}") from None
    if not isinstance(connector, Connector):
        raise ConfigError(f"kv_connector {name} must be a subclass of shoal.cache.Connector")
    return connector


class _OptionalConnector(Connector):
    """A connector that a thread opens, trying again until it succeeds, so that a worker can start without it.

    Calls wait for the first try, as they would for a slow store. After a failed try they raise, which is a miss.
    """

    def __init__(self, connect: Callable[[], Connector]) -> None:
        self._connector: Connector | None = None
        self._error = ""  # of the last try
        self._was_tried = threading.Event()
        threading.Thread(target=self._open, args=(connect,), name="shoal-store-opener", daemon=True).start()

    def _open(self, connect: Callable[[], Connector]) -> None:
        while self._connector is None:
            try:
                self._connector = connect()
            except ConfigError as error:
                if not self._error:
                    _log.warning("%s. This worker runs without it, and tries again every %g s", error, _RETRY_SECONDS)
                self._error = str(error)
                self._was_tried.set()
                time.sleep(_RETRY_SECONDS)
        self._was_tried.set()

    def _opened(self) -> Connector:
        self._was_tried.wait()
        if self._connector is None:
            raise ConnectionError(self._error)
        return self._connector

    def contains(self, keys: Sequence[bytes]) -> Sequence[bool]:
        return self._opened().contains(keys)

    def load(self, key: bytes) -> bytes | None:
        return self._opened().load(key)

    def save(self, key: bytes, entry: bytes) -> None:
        self._opened().save(key, entry)
