"""A worker's reports to the controller: its KV events, and which requests have finished prefill or ended."""

import time
from concurrent.futures import Future

from shoal.cluster.messages import Report, encode
from shoal.worker.core import EngineCore


class ControllerReporter:
    """Collects updates between the controller's long polls, and answers the waiting poll as soon as there is one."""

    def __init__(self, core: EngineCore, kv_bytes_per_token: float, peer_bytes_per_second: float) -> None:
        self._core = core
        self._pull_seconds_per_token = kv_bytes_per_token / peer_bytes_per_second if peer_bytes_per_second else None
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

    def poll(self, controller_epoch: int, answer: Future[bytes]) -> None:
        """Put the next report into `answer`. A controller that has been replaced never gets one."""
        if controller_epoch == self._controller_epoch:
            self._poll = answer

    def note(self, prefilled: list[tuple[str, int]], ended: list[str]) -> None:
        self._prefilled += prefilled
        self._ended += ended

    def report_if_polled(self) -> None:
        loras = [lora.key for lora in self._core.scheduler.loras.resident]
        if not (self._core.has_kv_events or self._prefilled or self._ended or loras != self._loras):
            return
        self._oldest_update_at = self._oldest_update_at or time.monotonic()
        if self._poll:
            age = time.monotonic() - self._oldest_update_at
            report = Report(self._core.take_kv_events(), self._prefilled, self._ended, age, self._pull_cost(), loras)
            self._loras = loras
            self._poll.set_result(encode(report))
            self._poll, self._oldest_update_at, self._prefilled, self._ended = None, None, [], []

    def _pull_cost(self) -> float | None:
        """Return the time to pull a token's KV from a peer, over the time to compute it."""
        pulling, computing = self._pull_seconds_per_token, self._core.prefill_seconds_per_token
        return pulling / computing if pulling and computing else None
