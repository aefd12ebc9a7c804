"""The `shoal batch` command. Whatever is slow to import waits until the files have been checked."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from shoal.batch.settings import BatchConfig
from shoal.cli.flags import config_file_flag, engine_settings, flags, take
from shoal.config import EngineConfig, KvCacheConfig, ServerConfig
from shoal.errors import EngineError, ShoalError

if TYPE_CHECKING:
    from shoal.batch.feeder import Model

_RESUME = "Run the same command again to resume."


def _start_model(cleanup: ExitStack, config: EngineConfig) -> "Model":
    from shoal.batch.model import EngineModel

    return EngineModel(cleanup, config)


@click.command()
@click.argument("model", required=False, metavar="MODEL")
@click.option("-i", "--input-file", required=True, metavar="FILE|URL", help="Requests, in OpenAI's batch format.")
@click.option("-o", "--output-file", required=True, metavar="FILE|URL", help="Results. A URL names a folder of parts.")
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@flags(BatchConfig)
@config_file_flag
@flags(EngineConfig)
@flags(KvCacheConfig)
def batch(model: str | None, input_file: str, output_file: str, as_json: bool, **options: Any) -> None:
    """Answer a file of requests. Run it again to resume."""
    settings = engine_settings(model, options)
    take(settings, ServerConfig)  # so that one file serves both commands
    config = BatchConfig.from_dict(take(settings, BatchConfig))
    engine_config = EngineConfig.from_dict(settings)
    from shoal.batch.job import Job
    from shoal.batch.progress import Summary

    def report(summary: Summary) -> None:
        print(json.dumps(asdict(summary)) if as_json else summary, flush=True)

    with ExitStack() as cleanup:
        job = Job(cleanup, input_file, output_file, config)
        started = _start_model(cleanup, engine_config)
        try:
            summary = job.run(started, report)
        except EngineError as error:
            raise EngineError(f"{error}. {_RESUME}") from None
    if summary.left and job.stopped_by:
        print(f"Stopped. {_RESUME}", file=sys.stderr)
        sys.exit(128 + job.stopped_by)
    if (share := summary.failed / summary.rows) > config.max_failed_share:
        raise ShoalError(
            f"{100 * share:.3g}% of the rows failed, and --max-failed-share is {100 * config.max_failed_share:g}%. "
            f"Their errors are in {output_file}: mend the rows and run again, or add --retry-failed"
        )
