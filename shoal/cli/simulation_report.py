"""The report of `shoal simulate`, as text and as a plot."""

from collections.abc import Sequence
from typing import Any

from shoal.cluster.simulation.simulator import SimulatedRequest

_TIME_BINS = 40


def describe(summary: dict[str, Any]) -> str:
    """The summary as text for a terminal."""
    waits = ", ".join(f"{name} {value:,.0f} ms" for name, value in summary["ttft_ms"].items())
    refused = f"; {summary['too_long']:,} more were too long for a pool" if summary["too_long"] else ""
    lines = [
        f"requests     {summary['requests']:,} in {summary['duration_s']:,.0f} s{refused}",
        f"hit rate     {summary['hit_rate']:.1%} of prompt tokens, {summary['host_hit_rate']:.1%} from the host, "
        f"{summary['peer_hit_rate']:.1%} from a peer",
        f"imbalance    {summary['imbalance']:.3f} (the busiest rank's computed tokens over the mean)",
        f"first token  {waits}",
        *_describe_autoscaling(summary),
        "",
        f"{'rank':>4}{'requests':>12}{'reused tokens':>18}{'computed tokens':>18}",
    ]
    for number, rank in enumerate(summary["ranks"]):
        lines.append(f"{number:4}{rank['requests']:12,}{rank['cached_tokens']:18,}{rank['computed_tokens']:18,}")
    return "\n".join(lines)


def _describe_autoscaling(summary: dict[str, Any]) -> list[str]:
    if not (scaling := summary.get("autoscaling")):
        return []
    return [
        f"workers      {scaling['mean_workers']:.2f} on average and {scaling['peak_workers']} at most, with "
        f"{scaling['scale_ups']} scale-up(s) and {scaling['scale_downs']} scale-down(s)"
    ]


def plot(summary: dict[str, Any], served: Sequence[SimulatedRequest], path: str) -> None:
    """Save charts of the hit rate over time, the distribution of TTFT, each worker's tokens, and any autoscaling."""
    import numpy as np
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

    num_charts = 4 if "autoscaling" in summary else 3
    figure = Figure(figsize=(14 / 3 * num_charts, 4), layout="constrained")
    hits, waits, work, *others = figure.subplots(1, num_charts)
    if others:
        _plot_workers(others[0], summary)
    arrivals = [request.arrival for request in served]

    def binned(name: str) -> Any:
        return np.histogram(arrivals, _TIME_BINS, weights=[getattr(request, name) for request in served])

    prompt, edges = binned("prompt_tokens")
    hits.stairs(binned("cached_tokens")[0] / prompt.clip(1), edges, fill=True, label="from any tier")
    if summary["host_hit_rate"]:
        hits.stairs(binned("host_tokens")[0] / prompt.clip(1), edges, fill=True, label="from the host")
        hits.legend()
    hits.set(title=f"Prompt tokens reused: {summary['hit_rate']:.1%}", xlabel="arrival (s)")
    hits.yaxis.set_major_formatter(PercentFormatter(1))

    waits.ecdf([1000 * (request.first_token - request.arrival) for request in served])
    waits.set(title=f"First token: median {summary['ttft_ms']['p50']:,.0f} ms", xlabel="ms", xscale="log")
    waits.set_ylabel("share of requests")

    computed, reused = ([rank[key] for rank in summary["ranks"]] for key in ("computed_tokens", "cached_tokens"))
    work.bar(range(len(computed)), computed, label="computed")
    work.bar(range(len(computed)), reused, bottom=computed, label="reused", color="lightgrey")
    work.set(title=f"Tokens on each rank: imbalance {summary['imbalance']:.2f}", xlabel="rank")
    work.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    work.yaxis.set_major_formatter(EngFormatter())
    work.legend(loc="lower right")
    figure.savefig(path)


def _plot_workers(chart: Any, summary: dict[str, Any]) -> None:
    scaling = summary["autoscaling"]
    edges = [*(size["time_s"] for size in scaling["timeline"]), summary["duration_s"]]
    chart.stairs([size["workers"] for size in scaling["timeline"]], edges, fill=True, color="0.8", label="starting")
    chart.stairs([size["ready"] for size in scaling["timeline"]], edges, fill=True, color="C0", label="ready")
    chart.set(title=f"Workers: {scaling['mean_workers']:.2f} on average", xlabel="time (s)")
    chart.yaxis.get_major_locator().set_params(integer=True)
    chart.legend()
