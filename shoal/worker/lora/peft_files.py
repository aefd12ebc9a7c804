"""Reads the files of a PEFT adapter into memory, and refuses the options that Shoal does not compute.

It imports no torch, so that the supervisor can keep adapters. Only a worker looks at the tensors: see `peft_tensors`.
"""

import json
import math
import re
from dataclasses import astuple, dataclass, field
from pathlib import Path
from typing import Any

from shoal.cache.hashing import digest
from shoal.errors import ConfigError, RequestError
from shoal.worker.loading.checkpoint import Checkpoint, read_json

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Any other option must be unset, so one that a later PEFT adds is refused, and not ignored.
_ACCEPTED_OPTIONS = {
    *("peft_type", "init_lora_weights", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"),
    # These choose the modules, and the tensors' names say the same.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "ensure_weight_tying"),
    # These describe the adapter.
    *("task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    # These act only in training or merging, or beside an option that is refused.
    *("lora_dropout", "fan_in_fan_out", "runtime_config", "megatron_core", "qalora_group_size"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")  # PiSSA and others change the base weights


@dataclass(frozen=True)
class LoraOptions:
    """The options that decide each module's rank, and the factor on its product, under PEFT's names."""

    r: int
    lora_alpha: float
    use_rslora: bool
    rank_pattern: dict[str, int]  # by a regular expression for the end of a module's name. The first match wins
    alpha_pattern: dict[str, float]

    def rank(self, module: str) -> int:
        return int(_first_match(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        rank, alpha = self.rank(module), _first_match(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _name_pattern(ending: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({ending})$")


def _first_match(patterns: dict[str, Any], module: str, default: float) -> float:
    return next((value for ending, value in patterns.items() if _name_pattern(ending).match(module)), default)


@dataclass(frozen=True)
class PeftAdapter:
    """An adapter's content, which no longer depends on its files."""

    key: bytes  # a hash of the other fields
    options: LoraOptions
    tensors: bytes = field(repr=False)  # in the safetensors format


def read_adapter(path: str, max_rank: int) -> PeftAdapter:
    """Read an adapter from a folder or a Hugging Face Hub id. Raises RequestError if it cannot be served."""
    try:
        checkpoint = Checkpoint.pin(path, None)
        if not (config := checkpoint.folder() / _CONFIG).is_file():
            raise RequestError(f"{path} has no {_CONFIG}: an adapter is a folder that PEFT's save_pretrained wrote")
        options = _read_options(read_json(config), max_rank)
        tensors = _read_tensors(checkpoint.folder([_WEIGHTS]))
    except ConfigError as error:
        is_missing = not Path(path).expanduser().is_dir()
        raise RequestError(
            f"{path!r} is no folder here, and the hub did not give it" if is_missing else error
        ) from None
    except (OSError, RuntimeError) as error:  # the second is for the home folder of an unknown user
        raise RequestError(f"it cannot be read: {error}") from None
    return PeftAdapter(digest(json.dumps(astuple(options)).encode(), tensors), options, tensors)


def _read_tensors(folder: Path) -> bytes:
    if not (folder / _WEIGHTS).is_file():
        raise RequestError(f"{folder} has no {_WEIGHTS}: save the adapter with safe_serialization=True")
    return (folder / _WEIGHTS).read_bytes()


def _read_options(config: dict[str, Any], max_rank: int) -> LoraOptions:
    if (kind := config.get("peft_type")) != "LORA":
        raise RequestError(f"its peft_type is {kind!r:.80}, and only LORA is supported")
    for name, value in config.items():
        if value and name not in _ACCEPTED_OPTIONS and (name, value) != ("bias", "none"):
            raise RequestError(
                f"it sets {name:.80} to {value!r:.80}, which is not supported: merge the adapter into its base model"
            )
    if (initialisation := config.get("init_lora_weights", True)) not in _PLAIN_INITIALISATIONS:
        raise RequestError(
            f"its init_lora_weights is {initialisation!r:.80}, with which PEFT may change the base weights: convert "
            "it to a plain LoRA, with save_pretrained's path_initial_model_for_weight_conversion"
        )
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)  # PEFT's defaults
    ranks, alphas = _read_patterns(config, "rank_pattern"), _read_patterns(config, "alpha_pattern")
    for name, value in (("lora_alpha", alpha), *(("alpha_pattern", each) for each in alphas.values())):
        if type(value) not in (int, float) or not abs(value) < 1e30:
            raise RequestError(f"its {name} has {value!r:.80} in place of a number")
    for name, value in (("r", rank), *(("rank_pattern", each) for each in ranks.values())):
        if type(value) is not int or value < 1:
            raise RequestError(f"its {name} has {value!r:.80} in place of a rank")
    if (highest := max([rank, *ranks.values()])) > max_rank:
        raise RequestError(f"its rank is {highest}, but max_lora_rank is {max_rank}")
    return LoraOptions(rank, float(alpha), bool(config.get("use_rslora")), ranks, alphas)


def _read_patterns(config: dict[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(patterns := config.get(name) or {}, dict):
        raise RequestError(f"its {name} must be a JSON object")
    for ending in patterns:
        try:
            _name_pattern(ending)
        except re.error as error:
            raise RequestError(f"its {name} has {ending!r:.80}, which is no regular expression: {error}") from None
    return patterns
