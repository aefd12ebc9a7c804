"""The report of `shoal bench`: throughput, hit rate and latency percentiles, as JSON and as text."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.bench.endpoint import Reply
from shoal.bench.run import Measurement
from shoal.bench.workload import shared_tokens

_PERCENTS = (10, 50, 90, 99)
_COLUMNS = ("mean", *(f"p{percent}" for percent in _PERCENTS), "max")
_METRIC_TITLES = {
    "ttft_ms": "TTFT (ms)",
    "itl_ms": "ITL (ms)",
    "tpot_ms": "TPOT (ms)",
    "e2e_ms": "end to end (ms)",
    "send_delay_ms": "send delay (ms)",
    "request_output_rate": "tokens/s, each request",
    "total_output_rate": "tokens/s, each second",
}
_ERRORS_SHOWN = 5


def _distribution(values: Any, scale: float = 1) -> dict[str, float] | None:
    """The mean, percentiles and maximum of the values times `scale`, or None if there are none."""
    scaled = np.asarray(values, float) * scale
    if not scaled.size:
        return None
    figures = (scaled.mean(), *np.percentile(scaled, _PERCENTS), scaled.max())
    return {name: round(float(figure), 3) for name, figure in zip(_COLUMNS, figures, strict=True)}


def _tokens_each_second(replies: Sequence[Reply], began: float, duration: float) -> Any:
    """The output tokens that arrived in each whole second of the run.

    A chunk does not say how many tokens it has, so a reply's tokens are spread evenly over its chunks.
    """
    seconds = np.zeros(int(duration) + 1)
    for reply in replies:
        np.add.at(
            seconds, (np.asarray(reply.chunk_times) - began).astype(int), reply.output_tokens / len(reply.chunk_times)
        )
    return seconds[:-1]


def summarise(measurements: Sequence[Measurement]) -> dict[str, Any]:
    """The figures that `--json` prints. A failed request counts in the duration and the errors, and nowhere else."""
    began = min(measurement.reply.sent for measurement in measurements)
    duration = max(measurement.reply.ended for measurement in measurements) - began
    succeeded = [measurement for measurement in measurements if not measurement.reply.error]
    replies = [measurement.reply for measurement in succeeded]
    prompt_tokens = sum(measurement.request.prompt_len for measurement in succeeded)
    output_tokens = sum(reply.output_tokens for reply in replies)
    reported = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    per_token = [(r.chunk_times[-1] - r.chunk_times[0]) / (r.output_tokens - 1) for r in replies if r.output_tokens > 1]
    return {
        "completed": len(succeeded),
        "failed": len(measurements) - len(succeeded),
        "errors": dict(
            Counter(measurement.reply.error for measurement in measurements if measurement.reply.error).most_common()
        ),
        "cut_short": sum(measurement.reply.output_tokens < measurement.request.output_len for measurement in succeeded),
        "duration_s": duration,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(reported) if reported else None,
        "output_tokens": output_tokens,
        "hit_rate": sum(reported) / prompt_tokens if reported else None,
        "ideal_hit_rate": shared_tokens(measurement.request for measurement in succeeded) / prompt_tokens
        if succeeded
        else None,
        "requests_per_second": len(succeeded) / duration,
        "prompt_tokens_per_second": prompt_tokens / duration,
        "output_tokens_per_second": output_tokens / duration,
        "ttft_ms": _distribution([reply.chunk_times[0] - reply.sent for reply in replies], 1000),
        "itl_ms": _distribution(np.concatenate([[], *(np.diff(reply.chunk_times) for reply in replies)]), 1000),
        "tpot_ms": _distribution(per_token, 1000),
        "e2e_ms": _distribution([reply.ended - reply.sent for reply in replies], 1000),
        "send_delay_ms": _distribution(
            [each.reply.sent - each.due for each in succeeded if each.due is not None], 1000
        ),
        "request_output_rate": _distribution([reply.output_tokens / (reply.ended - reply.sent) for reply in replies]),
        "total_output_rate": _distribution(_tokens_each_second(replies, began, duration) if replies else []),
    }


def describe(summary: dict[str, Any]) -> str:
    """The summary as text for a terminal."""
    notes = {
        "failed": "failed",
        "cut_short": "ended early (does the server know ignore_eos?)",
        "too_long": "too long for the model and left out",
    }
    counts = [f"{summary['completed']:,} in {summary['duration_s']:,.1f} s"]
    counts += [f"{summary[key]:,} {note}" for key, note in notes.items() if summary[key]]
    counts += ["interrupted"] if summary["interrupted"] else []
    lines = [f"model       {summary['model']} (seed {summary['seed']})", f"requests    {'; '.join(counts)}"]
    errors = list(summary["errors"].items())
    lines += [f"failure     {count:,} x {error}" for error, count in errors[:_ERRORS_SHOWN]]
    if len(errors) > _ERRORS_SHOWN:
        lines.append(f"failure     and {len(errors) - _ERRORS_SHOWN:,} other errors, which --json lists")
    if not summary["completed"]:
        return "\n".join(lines)

    hits = "not reported" if summary["hit_rate"] is None else f"{summary['hit_rate']:.1%} of prompt tokens"
    lines += [
        f"throughput  {summary['output_tokens_per_second']:,.1f} output tokens/s, "
        f"{summary['prompt_tokens_per_second']:,.1f} prompt tokens/s, {summary['requests_per_second']:,.2f} requests/s",
        f"hit rate    {hits}; the workload allows {summary['ideal_hit_rate']:.1%}",
        "",
        " " * 22 + "".join(f"{name:>10}" for name in _COLUMNS),
    ]
    for key, title in _METRIC_TITLES.items():
        if summary[key]:
            lines.append(f"{title:22}" + "".join(f" {summary[key][name]:9,.1f}" for name in _COLUMNS))
    return "\n".join(lines)
