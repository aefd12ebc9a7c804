"""Groups a worker's outputs into messages for the front end, as `stream_period_ms` says."""

import time
from collections.abc import Callable

from shoal.config import EngineConfig
from shoal.request import Output

_CPU_STREAM_PERIOD_MS = 30  # the front end and local clients take their time from the cores that run the model


class OutputBatcher:
    """Holds outputs back for up to one period. A request's first and last outputs are sent at once, with all others."""

    def __init__(
        self,
        config: EngineConfig,
        device: str,
        send: Callable[[list[Output]], object],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        default_ms = _CPU_STREAM_PERIOD_MS if device == "cpu" else 0
        self._period = (default_ms if config.stream_period_ms is None else config.stream_period_ms) / 1000
        self._send = send
        self._clock = clock
        self._held: list[Output] = []
        self._send_at = 0.0

    def add(self, outputs: list[Output], *, flush: bool) -> None:
        """Take a step's outputs, and send all that are held if `flush` is set or the period has passed."""
        self._held += outputs
        if self._held and (flush or self._clock() >= self._send_at):
            self._send(self._held)
            self._held, self._send_at = [], self._clock() + self._period
