"""One run of a batch job, from the checks to the summary."""

import asyncio
import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import uvloop

from shoal.batch.feeder import Feeder, Model
from shoal.batch.file_output import FileOutput
from shoal.batch.ledger import Ledger
from shoal.batch.output import Output
from shoal.batch.parts_output import PartsOutput
from shoal.batch.progress import Progress, Summary
from shoal.batch.records import model_tag, write_record
from shoal.batch.rows import Row
from shoal.batch.settings import BatchConfig
from shoal.batch.storage import Location
from shoal.errors import ShoalError

_TICK_SECONDS = 0.05

_log = logging.getLogger("shoal")


class Job:
    """Making one checks all that can be checked without the model, which is slow to load."""

    def __init__(self, cleanup: ExitStack, input_name: str, output_name: str, config: BatchConfig) -> None:
        source, target = Location.find(input_name), Location.find(output_name)
        self._config = config
        self._ledger = Ledger(cleanup, source, config)
        self._output: Output = (
            FileOutput(target, source) if target.is_local else PartsOutput(target, config.part_seconds)
        )
        cleanup.callback(self._output.close)
        self._ledger.compare(self._output)
        self.stopped_by: int | None = None  # a signal

    def run(self, model: Model, report: Callable[[Summary], None]) -> Summary:
        """Returns early after SIGINT or SIGTERM. However it ends, the results are stored before `report` is called."""
        succeeded, failed = self._ledger.settle(self._output, model_tag(model.weights))
        summary = Summary(self._ledger.rows, succeeded, failed, resumed=succeeded + failed)
        if summary.resumed:
            _log.info("Resuming: %d of %d rows have their results", summary.resumed, summary.rows)
        with ExitStack() as handlers:
            for number in (signal.SIGINT, signal.SIGTERM):
                handlers.callback(signal.signal, number, signal.signal(number, self._stop))
            try:
                with closing(Progress(summary)) as progress:
                    uvloop.run(self._work(model, progress))
            except* ShoalError as errors:
                if not self.stopped_by:  # Ctrl-C reaches the workers too
                    raise _first(errors) from None
            finally:
                self._output.close(None if summary.left else asdict(summary))
                report(summary)
        return summary

    def _stop(self, number: int, _: object) -> None:
        self.stopped_by = number

    async def _work(self, model: Model, progress: Progress) -> None:
        tag = model_tag(model.weights)

        def finish(row: Row, status_code: int, body: dict[str, Any]) -> None:
            self._output.append(write_record(tag, row, status_code, body))
            if status_code == 200:
                progress.succeeded(body["usage"])
            else:
                progress.failed(row.line, body["error"]["message"])

        async with asyncio.TaskGroup() as group:
            carrying = group.create_task(model.run())
            feeding = group.create_task(Feeder(model, self._config.window, finish).run(self._ledger.pending()))
            while not feeding.done() and not self.stopped_by:
                await asyncio.wait([feeding], timeout=_TICK_SECONDS)
                self._output.tick()
                progress.tick()
            feeding.cancel()
            await asyncio.wait([feeding])
            carrying.cancel()


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
