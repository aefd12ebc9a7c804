"""Prints a server's status as a table, with one line for each worker."""

from typing import Any

from rich.console import Console
from rich.table import Table

_COLUMNS = ("rank", "state", "node", "kernels", "running", "waiting", "served", "device blocks", "host blocks")


def print_status(status: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False)
    controller = status["controller"]
    console.print(f"{status['model']}: up to {status['max_model_len']:,} tokens, {status['routing']} routing")
    console.print(f"controller: pid {controller['pid']} on {controller['node']}")
    if frontends := status.get("front_ends"):  # a server of an earlier release lists none
        console.print("front ends: " + ", ".join(f"pid {each['pid']} on {each['node']}" for each in frontends))
    if roll := status.get("roll"):
        console.print(f"{roll['state']}: {roll['done']} of {roll['total']} workers")
    table = Table(*_COLUMNS, "hit tokens (predicted)", box=None, pad_edge=False)
    for worker in status["workers"]:
        cache = worker["cache"]
        table.add_row(
            str(worker["rank"]),
            worker["state"] + "".join(f", {flag}" for flag in ("prefills", "stale") if worker[flag]),
            worker["node"],
            worker["kernels"] + (", exact" if worker["exact"] else ""),
            *(str(worker[key]) for key in ("running", "waiting", "requests_served")),
            f"{cache['used_num_blocks']}/{cache['max_num_blocks']}",
            f"{cache['host_used_num_blocks']}/{cache['host_max_num_blocks']}",
            f"{worker['actual_cached_tokens']} ({worker['predicted_cached_tokens']})",
        )
    console.width = max(console.width, console.measure(table, options=console.options.update(width=400)).maximum)
    console.print(table)
    if any(worker.get("model_impl") == "transformers" for worker in status["workers"]):
        console.print("the model runs on transformers' code")
    for worker in status["workers"]:
        if worker["last_failure"]:
            console.print(f"rank {worker['rank']} last failed: {worker['last_failure']}")
