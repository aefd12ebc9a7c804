"""A server's shutdown: whether one has been asked for, and of which kind."""

import asyncio
import signal


class Shutdown:
    """A request to stop, either after draining the open requests or at once."""

    def __init__(self) -> None:
        self.begun = asyncio.Event()
        self.at_once = asyncio.Event()
        self.leaves_ports = False  # it takes no new connection while it drains, since other front ends will

    def drain(self, *, leaves_ports: bool = False) -> None:
        self.leaves_ports |= leaves_ports
        self.begun.set()

    def stop(self) -> None:
        self.at_once.set()
        self.begun.set()

    def follow_signals(self) -> None:
        """Drain on SIGTERM. Stop at once on SIGINT, or on a second signal."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self.stop)
        loop.add_signal_handler(signal.SIGTERM, lambda: self.stop() if self.begun.is_set() else self.drain())
