"""The `shoal bench` command. Whatever is slow to import waits until it runs."""

import json
from typing import Any

import click

from shoal.bench.config import BenchConfig
from shoal.cli.flags import flags, given
from shoal.errors import EngineError


@click.command()
@flags(BenchConfig)
@click.option("--api-key", envvar="SHOAL_API_KEY", show_envvar=True, metavar="KEY", help="Sent as a bearer token.")
@click.option("--json", "as_json", is_flag=True, help="Print the outcome as JSON.")
def bench(api_key: str | None, as_json: bool, **options: Any) -> None:
    """Measure a server of the OpenAI API, under shared prefixes or a replayed trace."""
    config = BenchConfig.from_dict(given(options))
    import asyncio

    from shoal.bench.report import describe, summarise
    from shoal.bench.run import Run

    run, interrupted = Run(config, api_key), False
    try:
        asyncio.run(run.measure())
    except KeyboardInterrupt:
        if not run.records:
            raise
        interrupted = True
    about = {"model": run.model, "seed": run.seed, "interrupted": interrupted, "too_long": run.too_long}
    summary: dict[str, Any] = about | summarise(run.records)
    print(json.dumps(summary, indent=2) if as_json else describe(summary), flush=True)
    if interrupted:
        raise click.Abort
    if summary["failed"]:
        first = next(iter(summary["errors"]))
        raise EngineError(f"{summary['failed']:,} of {len(run.records):,} requests failed, most often with: {first}")
