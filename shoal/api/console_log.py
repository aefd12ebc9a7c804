"""The log of the processes that the `shoal` command runs. As a library, Shoal leaves logging to its host."""

import logging


def log_to_console() -> None:
    log = logging.getLogger("shoal")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
