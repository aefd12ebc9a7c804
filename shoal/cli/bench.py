"""`shoal bench`: a load test of a running server."""

import json
from typing import Any

import click

from shoal.bench.config import BenchConfig
from shoal.cli.flags import drop_unset, flags_for
from shoal.errors import EngineError


@click.command()
@flags_for(BenchConfig)
@click.option("--api-key", envvar="SHOAL_API_KEY", show_envvar=True, metavar="KEY", help="Sent as a bearer token.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
def bench(api_key: str | None, as_json: bool, **options: Any) -> None:
    """Measure an OpenAI-compatible server's latency and throughput, on shared prefixes or a replayed trace."""
    config = BenchConfig.from_dict(drop_unset(options))
    import asyncio

    from shoal.bench.report import describe, summarise
    from shoal.bench.run import run_benchmark

    run = asyncio.run(run_benchmark(config, api_key))
    about = {"model": run.model, "seed": run.seed, "interrupted": run.interrupted, "too_long": run.too_long}
    summary: dict[str, Any] = about | summarise(run.measurements)
    print(json.dumps(summary, indent=2) if as_json else describe(summary), flush=True)
    if run.interrupted:
        raise click.Abort
    if failed := summary["failed"]:
        commonest = next(iter(summary["errors"]))
        raise EngineError(f"{failed:,} of {len(run.measurements):,} requests failed, most often with: {commonest}")
