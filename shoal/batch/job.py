"""One run of a batch job, from checking its files to its summary."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import uvloop

from shoal.batch.config import BatchConfig
from shoal.batch.dispatcher import BatchEngine, RowDispatcher
from shoal.batch.file_output import FileOutput
from shoal.batch.ledger import Ledger
from shoal.batch.object_store_output import ObjectStoreOutput
from shoal.batch.output import BatchOutput
from shoal.batch.progress import BatchSummary, Progress
from shoal.batch.results import format_result, model_tag
from shoal.batch.rows import Row
from shoal.batch.storage import Location
from shoal.errors import ShoalError

_TICK_SECONDS = 0.05

_log = logging.getLogger("shoal")


class BatchJob:
    """Answers the rows of an input file that have no result in the output yet.

    Constructing it locks the output and checks both files. That needs no model, so a mistake is reported before the
    slow start of the engine.
    """

    def __init__(self, cleanup: ExitStack, input_name: str, output_name: str, config: BatchConfig) -> None:
        source, target = Location.parse(input_name), Location.parse(output_name)
        self._config = config
        self._ledger = Ledger(cleanup, source, config)
        self._output: BatchOutput = (
            FileOutput(target, source) if target.is_local else ObjectStoreOutput(target, config.part_seconds)
        )
        cleanup.callback(self._output.close)
        self._ledger.scan_output(self._output)
        self.stop_signal: int | None = None  # the signal that stopped the run early, if one did

    def run(self, engine: BatchEngine, report: Callable[[BatchSummary], None]) -> BatchSummary:
        """Run the remaining rows, or stop early on SIGINT or SIGTERM.

        However it ends, the finished results are stored and then `report` is called.
        """
        succeeded, failed = self._ledger.drop_stale_results(self._output, model_tag(engine.weights))
        summary = BatchSummary(self._ledger.rows, succeeded, failed, resumed=succeeded + failed)
        if summary.resumed:
            _log.info("Resuming: %d of %d rows have their results", summary.resumed, summary.rows)
        with ExitStack() as handlers:
            for signum in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, signum, signal.signal(signum, self._stop))
            try:
                with closing(Progress(summary)) as progress:
                    uvloop.run(self._process_rows(engine, progress))
            except* ShoalError as errors:
                if not self.stop_signal:  # else it follows from Ctrl-C, which reaches the workers too
                    raise _first_leaf(errors) from None
            finally:
                self._output.close(None if summary.left else asdict(summary))
                report(summary)
        return summary

    def _stop(self, signum: int, _: object) -> None:
        self.stop_signal = signum

    async def _process_rows(self, engine: BatchEngine, progress: Progress) -> None:
        tag = model_tag(engine.weights)

        def on_result(row: Row, status_code: int, body: dict[str, Any]) -> None:
            self._output.append(format_result(tag, row, status_code, body))
            if status_code == 200:
                progress.succeeded(body["usage"])
            else:
                progress.failed(row.line, body["error"]["message"])

        dispatcher = RowDispatcher(engine, self._config.window, on_result)
        async with asyncio.TaskGroup() as group:
            engine_loop = group.create_task(engine.run())
            dispatching = group.create_task(dispatcher.run(self._ledger.pending_rows()))
            while not dispatching.done() and not self.stop_signal:
                await asyncio.wait([dispatching], timeout=_TICK_SECONDS)
                self._output.tick()
                progress.tick()
            dispatching.cancel()
            await asyncio.wait([dispatching])
            engine_loop.cancel()


def _first_leaf(error: BaseException) -> BaseException:
    """The first exception in a nest of exception groups."""
    return _first_leaf(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
