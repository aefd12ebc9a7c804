"""Reads how a checkpoint pools its hidden states, from the files that sentence-transformers saves."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from shoal.errors import ConfigError
from shoal.worker.loading.checkpoint import read_json

_MODES = ("cls", "mean", "mean_sqrt_len_tokens", "lasttoken")
# Older files have a flag for each mode, named pooling_mode_FLAG.
_MODE_OF_FLAG = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max", "weightedmean_tokens": "weightedmean"}


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """The steps from a text to its embedding, apart from the model itself."""

    mode: str  # one of _MODES
    normalize: bool
    max_tokens: int | None = None  # the longest input that the model was trained to embed
    lower_case: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # texts to put before an input, by name
    default_prompt_name: str | None = None
    pools_prompt: bool = True  # whether such a text's tokens count towards the mean

    @classmethod
    def default(cls, *, is_encoder_only: bool) -> Self:
        """The pooling of a checkpoint that names none: an encoder's mean, or a decoder's last token, normalised."""
        return cls(mode="mean" if is_encoder_only else "lasttoken", normalize=not is_encoder_only)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read the folder's files. None if it has no modules.json."""
        if not (folder / "modules.json").exists():
            return None
        paths = _read_modules(folder / "modules.json")
        pooling = read_json(folder / paths["Pooling"] / "config.json")
        transformer = read_json(folder / "sentence_bert_config.json")
        model = read_json(folder / "config_sentence_transformers.json")
        return cls(
            mode=_read_mode(pooling, f"{paths['Pooling']}/config.json"),
            normalize="Normalize" in paths,
            # Newer releases keep the limit with the tokenizer.
            max_tokens=transformer.get("max_seq_length")
            or read_json(folder / "tokenizer_config.json").get("model_max_length"),
            lower_case=bool(transformer.get("do_lower_case")),
            prompts=model.get("prompts") or {},
            default_prompt_name=model.get("default_prompt_name"),
            pools_prompt=pooling.get("include_prompt", True),
        )

    def pooled_positions(self, num_tokens: int, num_prompt_tokens: int) -> tuple[int, int]:
        """The start and the end of the positions whose hidden states are averaged."""
        start = 0 if self.pools_prompt else min(num_prompt_tokens, num_tokens - 1)
        if self.mode == "lasttoken":
            return num_tokens - 1, num_tokens
        return start, start + 1 if self.mode == "cls" else num_tokens


def _read_modules(path: Path) -> dict[str, str]:
    """The folder of each module in modules.json, by the name of its class."""
    try:
        modules = [(each["type"].rpartition(".")[2], each["path"]) for each in json.loads(path.read_bytes())]
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ConfigError(f"{path} must be a JSON list of modules, each with a type and a path") from None
    names = [name for name, _ in modules]
    if names not in (["Transformer", "Pooling"], ["Transformer", "Pooling", "Normalize"]):
        raise ConfigError(
            f"modules.json lists {', '.join(names)}, but only Transformer, Pooling and then Normalize are supported"
        )
    return dict(modules)


def _read_mode(pooling: Mapping[str, Any], file_name: str) -> str:
    flags = [key.removeprefix("pooling_mode_") for key, on in pooling.items() if key.startswith("pooling_mode_") and on]
    named = pooling.get("pooling_mode") or [_MODE_OF_FLAG.get(flag, flag) for flag in flags]
    modes = [named] if isinstance(named, str) else list(named)
    if len(modes) != 1 or modes[0] not in _MODES:
        found = " with ".join(map(str, modes)) or "none"
        raise ConfigError(f"the pooling mode in {file_name} is {found}, but it must be one of {', '.join(_MODES)}")
    return str(modes[0])
