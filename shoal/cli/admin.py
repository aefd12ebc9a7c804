"""The commands that inspect and manage a running server: `status`, `scale`, `roll`, `stop` and `events`."""

import json
import time
from typing import Any

import click

from shoal.cli.connect import client_flags, connect
from shoal.cli.flags import config_file_flag, drop_unset, flags_for, pop_settings, read_config_file
from shoal.config import EngineConfig, KvCacheConfig, ServerConfig
from shoal.config.engine import PATH_SETTINGS, absolute_path
from shoal.errors import EngineError

_POLL_SECONDS = 0.2


@click.command()
@client_flags
@click.option("--json", "as_json", is_flag=True, help="Print the full status as JSON.")
def status(as_json: bool, **server: Any) -> None:
    """Show a server's workers, their load and their KV caches."""
    from shoal.cli.status_table import print_status

    with connect(**server, timeout=10) as client:
        state = client.status()
    if as_json:
        print(json.dumps(state, indent=2))
    else:
        print_status(state)


@click.command()
@click.argument("workers", type=click.IntRange(1, 4096), metavar="N")
@click.option(
    "--drain",
    type=click.IntRange(0, 2**31 - 1),
    metavar="RANK",
    help="Drain the worker of this rank, even if N does not require it.",
)
@click.option("--wait", is_flag=True, help="Return when N workers are ready, and fail if a new one does not start.")
@client_flags
def scale(workers: int, drain: int | None, wait: bool, **server: Any) -> None:
    """Add or drain workers until a running server has N. Without --wait it returns at once."""
    from shoal.cli.status_table import print_status

    with connect(**server, timeout=30) as client:
        failures = {worker["rank"]: worker["last_failure"] for worker in client.status()["workers"]}
        client.scale(workers, drain=drain)
        status = client.status()
        while wait and [worker["state"] for worker in status["workers"]] != ["ready"] * workers:
            for worker in status["workers"]:
                if worker["last_failure"] not in (None, failures.get(worker["rank"])):
                    raise EngineError(f"worker {worker['rank']} failed in {worker['last_failure']}")
            time.sleep(_POLL_SECONDS)
            status = client.status()
        print_status(status)


@click.command()
@click.argument("model", required=False, metavar="[MODEL]")
@click.option("--version", metavar="TEXT", help="The new weight_version. By default it changes only if the weights do.")
@click.option("--drain-first", is_flag=True, help="Stop each old worker before its replacement starts.")
@client_flags
@config_file_flag
@flags_for(EngineConfig)
@flags_for(KvCacheConfig)
def roll(model: str | None, version: str | None, drain_first: bool, **options: Any) -> None:
    """Replace a running server's workers one at a time, with no failed request.

    The new workers have MODEL and the settings that are given here, and otherwise those of the old ones. With neither,
    they read the model's folder again.
    """
    from shoal.cli.status_table import print_status

    server = {name: options.pop(name) for name in ("address", "api_key", "tls", "ssl_ca_certs")}
    changes = read_config_file(options.pop("config")) | drop_unset(options | {"model": model})
    pop_settings(changes, ServerConfig)  # ignored, so that the config file of `shoal serve` works here too
    changes |= {name: absolute_path(changes[name]) for name in PATH_SETTINGS if isinstance(changes.get(name), str)}
    with connect(**server) as client:
        client.roll(version=version, drain_first=drain_first, **changes)
        print_status(client.status())


@click.command()
@click.argument("name")
@click.option("--ray-address", metavar="TEXT", help="The Ray cluster. Default: the enclosing Ray job's, else auto.")
def stop(name: str, ray_address: str | None) -> None:
    """Stop the cluster that `shoal serve --name NAME` started. Its front ends exit too."""
    from shoal.cluster.remote.named_cluster import stop_cluster

    stop_cluster(name, ray_address)
    print(f"The cluster {name} has been stopped")


@click.command()
@client_flags
def events(**server: Any) -> None:
    """Stream a server's KV cache events, as one JSON object per line."""
    with connect(**server) as client:
        for event in client.events():
            print(json.dumps(event), flush=True)
