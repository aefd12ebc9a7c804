"""Exponential back-off between the starts of a process that keeps failing."""

_MIN_BACKOFF_SECONDS = 0.25
MAX_BACKOFF_SECONDS = 30.0


def next_backoff(seconds: float) -> float:
    return min(max(2 * seconds, _MIN_BACKOFF_SECONDS), MAX_BACKOFF_SECONDS)
