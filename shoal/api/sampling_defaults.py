"""A checkpoint's own sampling defaults, which `--generation-config auto` gives to the fields that a request omits."""

from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from shoal._fields import Default
from shoal.errors import ConfigError, RequestError
from shoal.request import SamplingParams
from shoal.worker.loading.checkpoint import read_json

_FIELDS = [field.name for field in fields(SamplingParams) if isinstance(field.default, Default)]


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """The validated sampling parameters in the folder's generation_config.json."""
    settings = read_json(folder / "generation_config.json")
    defaults = {name: settings[name] for name in _FIELDS if settings.get(name) is not None}
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"in generation_config.json, {error}") from None
    return defaults


def resolve_sampling(params: SamplingParams, defaults: Mapping[str, Any]) -> SamplingParams:
    """The parameters as workers take them: unset fields have the `defaults`, and a top_p of 0 is a top_k of 1."""
    changes = {name: value for name, value in defaults.items() if isinstance(getattr(params, name), Default)}
    if not changes.get("top_p", params.top_p):
        changes |= {"top_p": 1.0, "top_k": 1}
    return replace(params, **changes) if changes else params
