"""A worker's reports to the controller: its KV events, its requests' progress, its store, and its measured rates."""

import time
from concurrent.futures import Future
from typing import TYPE_CHECKING

from shoal.cluster.messages import Measurements, Report, encode
from shoal.config import EngineConfig

if TYPE_CHECKING:
    from shoal.worker.build import Worker


class ControllerReporter:
    """Collects updates between the controller's long polls, and answers the waiting poll as soon as there is one."""

    def __init__(self, worker: "Worker", config: EngineConfig, node: str) -> None:
        """`node` is equal for the workers that share a disk."""
        self._worker = worker
        self._core = worker.core
        self._store_log = worker.store_log if config.routing == "cache-aware" else None
        self._node = node
        # Tokens are most of the cost of a report. The router needs them only for `cache_reuse`.
        self._sends_tokens = bool(config.kv_cache_config.cache_reuse)
        self._controller_epoch = -1
        self._poll: Future[bytes] | None = None
        self._prefilled: list[tuple[str, int]] = []  # (request id, its cached tokens)
        self._ended: list[str] = []
        self._loras: list[bytes] = []  # the adapters in slots, as the controller knows them
        self._oldest_update_at: float | None = None

    def attach(self, controller_epoch: int) -> None:
        """Report to this controller from now on, unless a newer one has attached already."""
        if controller_epoch >= self._controller_epoch:
            self._controller_epoch, self._poll, self._loras = controller_epoch, None, []
            if self._store_log:
                self._store_log.start_again()

    def poll(self, controller_epoch: int, answer: Future[bytes]) -> None:
        """Put the next report into `answer`. A controller that has been replaced never gets one."""
        if controller_epoch == self._controller_epoch:
            self._poll = answer

    def snapshot(self, is_for_reader: bool) -> bytes:
        """Return the cache's encoded snapshot. After one for a reader of KV events, reports have whole events."""
        self._sends_tokens |= is_for_reader
        return encode(self._core.kv_event_snapshot())

    def note(self, prefilled: list[tuple[str, int]], ended: list[str]) -> None:
        self._prefilled += prefilled
        self._ended += ended

    def report_if_polled(self) -> None:
        loras = [lora.key for lora in self._core.scheduler.loras.resident]
        log = self._store_log
        store_is_due = log and log.has_update and (log.is_urgent or self._core.is_idle)
        if not (self._core.has_kv_events or self._prefilled or self._ended or loras != self._loras or store_is_due):
            return
        self._oldest_update_at = self._oldest_update_at or time.monotonic()
        if self._poll:
            age = time.monotonic() - self._oldest_update_at
            events = self._core.take_kv_events()
            events = events if self._sends_tokens else events.hashes_only()
            report = Report(events, self._prefilled, self._ended, age, self._measure(), loras)
            if log and log.has_update:
                report.store = log.take(self._node, self._worker.hardware_fingerprint)
            self._loras = loras
            self._poll.set_result(encode(report))
            self._poll, self._oldest_update_at, self._prefilled, self._ended = None, None, [], []

    def _measure(self) -> Measurements:
        pulled = self._core.take_pulled()
        return Measurements(self._core.prefill_tokens_per_second, self._worker.kv_bytes_per_token, pulled)
