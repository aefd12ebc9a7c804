"""`shoal simulate`: a trace replayed through the router and the KV caches, without a model."""

import gc
import json
from pathlib import Path
from typing import Any

import click

from shoal.cli.flags import drop_unset, flags_for, pop_settings
from shoal.config import EngineConfig, KvCacheConfig, SimulationConfig
from shoal.errors import ConfigError

_SIMULATED_CACHE_FIELDS = (
    *("max_tokens", "tokens_per_block", "host_cache_size", "attention_dp_events_gather_period_ms"),
    *("enable_block_reuse", "enable_partial_reuse", "copy_on_partial_reuse"),
)
_AUTOSCALING_FIELDS = ("min_workers", "max_workers", "upscale_queue_length", "upscale_delay", "downscale_delay")


@click.command()
@click.argument("trace", metavar="TRACE")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option("--plot", metavar="FILE", help="Also plot the results, to a .png, .svg or .pdf file.")
@flags_for(
    EngineConfig,
    only=("workers", "routing", "eviction_policy", "max_num_seqs", "peer_bytes_per_second", *_AUTOSCALING_FIELDS),
)
@flags_for(KvCacheConfig, only=_SIMULATED_CACHE_FIELDS, tokens_per_block=256)  # a trace's blocks are larger still
@flags_for(SimulationConfig)
def simulate(trace: str, as_json: bool, plot: str | None, **options: Any) -> None:
    """Replay a Mooncake-format trace through the router and KV caches, without a model."""
    from tqdm import tqdm

    from shoal.cli import simulation_report
    from shoal.cluster.simulation.autoscaled import AutoscaledSimulation
    from shoal.cluster.simulation.simulator import Simulation
    from shoal.cluster.simulation.trace import read_trace

    if plot and not (plot.lower().endswith((".png", ".svg", ".pdf")) and Path(plot).parent.is_dir()):
        raise ConfigError(f"--plot needs a .png, .svg or .pdf file in a folder that exists, not {plot}")
    timing = SimulationConfig.from_dict(drop_unset(pop_settings(options, SimulationConfig)))
    config = EngineConfig.from_dict(drop_unset(options) | {"model": "none"})
    if timing.startup_seconds != SimulationConfig.startup_seconds and not config.max_workers:
        raise ConfigError("startup_seconds is for autoscaling, which max_workers turns on")
    simulation = (AutoscaledSimulation if config.max_workers else Simulation)(config, timing)
    requests = read_trace(trace)
    gc.disable()  # it would keep scanning millions of blocks for reference cycles, of which they have none
    with tqdm(total=len(requests), unit=" requests", delay=2, leave=False, disable=None) as progress:
        simulation.run(requests, progress.update)
    summary = simulation.summary()
    print(json.dumps(summary, indent=2) if as_json else simulation_report.describe(summary))
    if plot:
        simulation_report.plot(summary, simulation.served, plot)
