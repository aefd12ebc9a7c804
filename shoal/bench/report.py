"""A run's outcome, as figures and in words."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from shoal.bench.endpoint import Reply
from shoal.bench.run import Record
from shoal.bench.workload import shared_tokens

_PERCENTS = (10, 50, 90, 99)
_COLUMNS = ("mean", *(f"p{percent}" for percent in _PERCENTS), "max")
_ROWS = {
    "ttft_ms": "first token (ms)",
    "itl_ms": "between tokens (ms)",
    "tpot_ms": "mean for a token (ms)",
    "e2e_ms": "whole request (ms)",
    "send_delay_ms": "sent late by (ms)",
    "request_output_rate": "tokens/s, each request",
    "total_output_rate": "tokens/s, each second",
}
_ERRORS_SHOWN = 5


def _distribution(values: Any, scale: float = 1) -> dict[str, float] | None:
    scaled = np.asarray(values, float) * scale
    if not scaled.size:
        return None
    figures = (scaled.mean(), *np.percentile(scaled, _PERCENTS), scaled.max())
    return {name: round(float(figure), 3) for name, figure in zip(_COLUMNS, figures, strict=True)}


def _tokens_each_second(replies: Sequence[Reply], began: float, duration: float) -> Any:
    """Whole seconds only. A chunk does not say how many tokens it has, so a reply's are spread over its chunks."""
    seconds = np.zeros(int(duration) + 1)
    for reply in replies:
        np.add.at(seconds, (np.asarray(reply.arrivals) - began).astype(int), reply.output_tokens / len(reply.arrivals))
    return seconds[:-1]


def summarise(records: Sequence[Record]) -> dict[str, Any]:
    """A failed request counts in the duration and in the errors, and nowhere else."""
    began = min(record.reply.sent for record in records)
    duration = max(record.reply.ended for record in records) - began
    good = [record for record in records if not record.reply.error]
    replies = [record.reply for record in good]
    prompt_tokens = sum(record.job.prompt_len for record in good)
    output_tokens = sum(reply.output_tokens for reply in replies)
    reported = [reply.cached_tokens for reply in replies if reply.cached_tokens is not None]
    per_token = [(r.arrivals[-1] - r.arrivals[0]) / (r.output_tokens - 1) for r in replies if r.output_tokens > 1]
    return {
        "completed": len(good),
        "failed": len(records) - len(good),
        "errors": dict(Counter(record.reply.error for record in records if record.reply.error).most_common()),
        "cut_short": sum(record.reply.output_tokens < record.job.output_len for record in good),
        "duration_s": duration,
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(reported) if reported else None,
        "output_tokens": output_tokens,
        "hit_rate": sum(reported) / prompt_tokens if reported else None,
        "ideal_hit_rate": shared_tokens(record.job for record in good) / prompt_tokens if good else None,
        "requests_per_second": len(good) / duration,
        "prompt_tokens_per_second": prompt_tokens / duration,
        "output_tokens_per_second": output_tokens / duration,
        "ttft_ms": _distribution([reply.arrivals[0] - reply.sent for reply in replies], 1000),
        "itl_ms": _distribution(np.concatenate([[], *(np.diff(reply.arrivals) for reply in replies)]), 1000),
        "tpot_ms": _distribution(per_token, 1000),
        "e2e_ms": _distribution([reply.ended - reply.sent for reply in replies], 1000),
        "send_delay_ms": _distribution([each.reply.sent - each.due for each in good if each.due is not None], 1000),
        "request_output_rate": _distribution([reply.output_tokens / (reply.ended - reply.sent) for reply in replies]),
        "total_output_rate": _distribution(_tokens_each_second(replies, began, duration) if replies else []),
    }


def describe(summary: dict[str, Any]) -> str:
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
        lines.append(f"failure     and {len(errors) - _ERRORS_SHOWN:,} other kinds, which --json lists")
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
    for key, title in _ROWS.items():
        if summary[key]:
            lines.append(f"{title:22}" + "".join(f" {summary[key][name]:9,.1f}" for name in _COLUMNS))
    return "\n".join(lines)
