"""Checks that a folder of new weights is for the model that is being served. It does not import transformers."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shoal.errors import ConfigError
from shoal.worker.loading.checkpoint import read_json

# Keys that training and saving change, and that leave the arithmetic of inference as it is.
_IRRELEVANT = re.compile(r"^_|dtype|version|use_cache|token_id|drop|^output_|loss|initializer|checkpointing|\.js")


def _scalars(config: Mapping[str, Any], found: defaultdict[str, set[Any]]) -> defaultdict[str, set[Any]]:
    """The values of each key at any depth, since releases of transformers nest the same key differently."""
    for key, value in config.items():
        if isinstance(value, Mapping) and not _IRRELEVANT.search(key):
            _scalars(value, found)
        elif isinstance(value, str | int | float) and not _IRRELEVANT.search(key):
            found[key].add(value)
    return found


def require_same_config(served: Mapping[str, Any], folder: Path) -> None:
    """Raise ConfigError if the folder has a config.json that contradicts the one being served."""
    ours, theirs = (_scalars(each, defaultdict(set)) for each in (served, read_json(folder / "config.json")))
    for key in sorted(ours.keys() & theirs.keys()):
        if ours[key].isdisjoint(theirs[key]):
            raise ConfigError(
                f"{key} is {theirs[key].pop()!r:.80} in {folder / 'config.json'}, but {ours[key].pop()!r} in the "
                "model being served: only weights can change without a restart"
            )
