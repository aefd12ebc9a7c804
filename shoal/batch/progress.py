"""The progress display of a batch job, and its final summary."""

import logging
import time
from dataclasses import dataclass
from typing import Any

from tqdm import tqdm

_LOG_SECONDS = 10.0
_ERRORS_SHOWN = 5

_log = logging.getLogger("shoal")


@dataclass
class BatchSummary:
    """A job's counts, as `--json` prints them. Rows cover the whole output; tokens and seconds, only this run."""

    rows: int
    succeeded: int
    failed: int
    resumed: int  # results that earlier runs had stored
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0

    @property
    def left(self) -> int:
        """The number of rows that have no result yet."""
        return self.rows - self.succeeded - self.failed

    def __str__(self) -> str:
        rows = f"{self.rows:,} rows: {self.succeeded:,} succeeded, {self.failed:,} failed"
        rows += f", {self.left:,} left" * bool(self.left) + f" ({self.resumed:,} from before)" * bool(self.resumed)
        return (
            f"{rows}. In {self.seconds:,.1f} s: {self.prompt_tokens:,} prompt tokens "
            f"({self.cached_tokens / (self.prompt_tokens or 1):.0%} cached), {self.completion_tokens:,} generated "
            f"({self.completion_tokens / (self.seconds or 1):,.0f} a second)."
        )


def _token_counts(usage: dict[str, Any]) -> tuple[int, int, int]:
    """The (prompt, cached, completion) tokens in a response's `usage`, for which each API has its own keys."""
    if "cache_read_input_tokens" in usage:
        cached = usage["cache_read_input_tokens"]
        return usage["input_tokens"] + cached, cached, usage["output_tokens"]
    if "input_tokens" in usage:
        return usage["input_tokens"], usage["input_tokens_details"]["cached_tokens"], usage["output_tokens"]
    return usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"], usage["completion_tokens"]


class Progress:
    """Counts results into a summary, and shows a progress bar. Without a terminal, it logs a line every 10 seconds."""

    def __init__(self, summary: BatchSummary) -> None:
        self._summary = summary
        self._began = self._logged = time.monotonic()
        self._errors = 0
        self._bar = tqdm(total=summary.rows, initial=summary.resumed, unit=" rows", leave=False, disable=None)

    def succeeded(self, usage: dict[str, Any]) -> None:
        summary = self._summary
        summary.succeeded += 1
        prompt, cached, completion = _token_counts(usage)
        summary.prompt_tokens += prompt
        summary.cached_tokens += cached
        summary.completion_tokens += completion
        self._bar.update()

    def failed(self, line: int, message: str) -> None:
        self._summary.failed += 1
        self._errors += 1
        if self._errors <= _ERRORS_SHOWN:
            with tqdm.external_write_mode():
                _log.warning("Line %d failed: %.500s", line, message)
        self._bar.set_postfix_str(f"{self._summary.failed:,} failed", refresh=False)
        self._bar.update()

    def tick(self) -> None:
        summary, now = self._summary, time.monotonic()
        if self._bar.disable and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            done = summary.rows - summary.left
            rate = (done - summary.resumed) / (now - self._began)
            wait = tqdm.format_interval(summary.left / rate) if rate else "?"
            _log.info(
                f"{done:,} of {summary.rows:,} rows, {summary.failed:,} failed, {rate:,.1f} a second, {wait} to go"
            )

    def close(self) -> None:
        self._summary.seconds = round(time.monotonic() - self._began, 3)
        self._bar.close()
