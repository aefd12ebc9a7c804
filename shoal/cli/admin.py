"""`shoal status`, `shoal scale` and `shoal events`: the commands that inspect and manage a running server."""

import json
from typing import Any

import click

from shoal.cli.connect import client_flags, connect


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
@client_flags
def scale(workers: int, drain: int | None, **server: Any) -> None:
    """Add or drain workers until a running server has N. It returns at once: follow it with `shoal status`."""
    from shoal.cli.status_table import print_status

    with connect(**server, timeout=10) as client:
        client.scale(workers, drain=drain)
        print_status(client.status())


@click.command()
@client_flags
def events(**server: Any) -> None:
    """Stream a server's KV cache events, as one JSON object per line."""
    with connect(**server) as client:
        for event in client.events():
            print(json.dumps(event), flush=True)
