"""`shoal check`: checks a GPU's kernels, graphs and speed, and writes a report."""

import sys
from pathlib import Path
from typing import Any

import click

from shoal.check import SECTION_NAMES
from shoal.cli.flags import drop_unset, flags_for
from shoal.config import EngineConfig, KvCacheConfig
from shoal.errors import ConfigError

# Only the settings that choose kernels, or that make a model fit, are flags.
_MODEL_FIELDS = (
    *("revision", "load_format", "dtype", "exact", "enforce_eager"),
    *("max_model_len", "max_num_seqs", "max_num_batched_tokens"),
)
_MODEL_CACHE_FIELDS = (
    *("dtype", "tokens_per_block", "max_attention_window", "sink_token_length", "cache_reuse"),
    *("max_tokens", "free_gpu_memory_fraction"),
)


def _section_names(only: tuple[str, ...], model: str | None) -> list[str]:
    names = [name.strip() for value in only for name in value.split(",")]
    if unknown := [name for name in names if name not in SECTION_NAMES]:
        raise ConfigError(f"--only takes {', '.join(SECTION_NAMES)}; not {unknown[0]!r}")
    if model is None and "model" in names:
        raise ConfigError("--only model needs a MODEL")
    if names and model in SECTION_NAMES and not Path(model).is_dir():
        raise ConfigError(f"separate the sections with commas: --only {','.join([*names, str(model)])}")
    if names and model is not None and "model" not in names:
        raise ConfigError(f"--only leaves MODEL unchecked: give --only {','.join(names)},model")
    return names or list(SECTION_NAMES)


@click.command()
@click.argument("model", required=False, metavar="[MODEL]")
@click.option(
    "--device",
    type=click.Choice(["cuda", "cpu"]),
    default="cuda",
    show_default=True,
    help="cuda checks the first visible GPU. cpu runs the same code at toy sizes, on the CPU kernels.",
)
@click.option(
    "--only", multiple=True, metavar="NAMES", help=f"The sections to run, with commas: {', '.join(SECTION_NAMES)}."
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    default="shoal-check.md",
    show_default=True,
    help="The file to write the report to.",
)
@click.option(
    "--jobs", type=click.IntRange(1), help="The most sections at once. Default: as many as cores and memory allow."
)
@click.option(
    "--timeout", type=click.IntRange(1, 86_400), default=900, show_default=True, help="Seconds for each section."
)
@flags_for(EngineConfig, only=_MODEL_FIELDS)
@flags_for(KvCacheConfig, only=_MODEL_CACHE_FIELDS)
def check(
    model: str | None, device: str, only: tuple[str, ...], report: Path, jobs: int | None, timeout: int, **options: Any
) -> None:
    """Check a GPU's kernels against the reference, time them, and write a report.

    With MODEL, also run that model's start-up check on one GPU. The engine's flags apply only to that. The exit status
    is 1 if a section fails.
    """
    names, settings = _section_names(only, model), drop_unset(options)
    if model is None and settings:
        raise ConfigError(f"--{next(iter(settings)).replace('_', '-')} is for a model's start-up check: name a MODEL")
    config = None if model is None else EngineConfig.from_dict({"model": model, **settings})
    from shoal.check.run import choose_sections, open_gpu_or_cpu, run_check

    opened = open_gpu_or_cpu(device)
    sections = choose_sections(opened, names, config)
    if not run_check(opened, sections, report, jobs=jobs, timeout=timeout, settings=settings):
        sys.exit(1)
