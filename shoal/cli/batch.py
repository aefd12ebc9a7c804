"""`shoal batch`: offline inference over a file of requests."""

import json
import sys
from contextlib import ExitStack
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import click

from shoal.batch.config import BatchConfig
from shoal.cli.flags import config_file_flag, engine_settings, flags_for, pop_settings
from shoal.config import EngineConfig, KvCacheConfig, ServerConfig
from shoal.errors import EngineError, ShoalError

if TYPE_CHECKING:
    from shoal.batch.dispatcher import BatchEngine

_RESUME = "Run the same command again to resume."


def _start_engine(cleanup: ExitStack, config: EngineConfig) -> "BatchEngine":
    from shoal.batch.frontend_engine import FrontendEngine

    return FrontendEngine(cleanup, config)


@click.command()
@click.argument("model", required=False, metavar="MODEL")
@click.option("-i", "--input-file", required=True, metavar="FILE|URL", help="Requests, in OpenAI's batch format.")
@click.option(
    "-o",
    "--output-file",
    required=True,
    metavar="FILE|URL",
    help="Where results go: a file, or a folder in an object store.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the summary as JSON.")
@flags_for(BatchConfig)
@config_file_flag
@flags_for(EngineConfig)
@flags_for(KvCacheConfig)
def batch(model: str | None, input_file: str, output_file: str, as_json: bool, **options: Any) -> None:
    """Run a file of requests in OpenAI's batch format. Run it again to resume."""
    settings = engine_settings(model, options)
    pop_settings(settings, ServerConfig)  # ignored, so that the config file of `shoal serve` works here too
    config = BatchConfig.from_dict(pop_settings(settings, BatchConfig))
    engine_config = EngineConfig.from_dict(settings)
    from shoal.batch.job import BatchJob
    from shoal.batch.progress import BatchSummary

    def report(summary: BatchSummary) -> None:
        print(json.dumps(asdict(summary)) if as_json else summary, flush=True)

    with ExitStack() as cleanup:
        job = BatchJob(cleanup, input_file, output_file, config)
        engine = _start_engine(cleanup, engine_config)
        try:
            summary = job.run(engine, report)
        except EngineError as error:
            raise EngineError(f"{error}. {_RESUME}") from None
    if summary.left and job.stop_signal:
        print(f"Stopped. {_RESUME}", file=sys.stderr)
        sys.exit(128 + job.stop_signal)
    if (fraction := summary.failed / summary.rows) > config.max_failed_share:
        raise ShoalError(
            f"{100 * fraction:.3g}% of the rows failed, and --max-failed-share is {100 * config.max_failed_share:g}%. "
            f"Their errors are in {output_file}: fix the rows and run again, or add --retry-failed"
        )
