"""Reads a model's `quantization_config`: which format its weights have, and which linear layers it applies to."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shoal.errors import ConfigError
from shoal.worker.layers.quant.fp8 import Fp8Method
from shoal.worker.layers.quant.method import QuantMethod, unsupported


@dataclass(frozen=True)
class QuantConfig:
    """A quantisation method, and the config's own patterns for the layers that use it.

    The patterns serve the memory plan and dummy weights. For a real checkpoint the tensors decide, because a config's
    list of exceptions is often incomplete.
    """

    method: QuantMethod[Any]
    targets: tuple[re.Pattern[str], ...]
    ignored: tuple[re.Pattern[str], ...]

    @classmethod
    def read(cls, settings: dict[str, Any]) -> "QuantConfig":
        try:
            if (name := settings.get("quant_method")) not in _READERS:
                raise unsupported(f"the method {name}" if name else "a method that their config does not name")
            method, targets, ignored = _READERS[name](settings)
            return cls(method, tuple(map(re.compile, targets)), tuple(map(re.compile, ignored)))
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise ConfigError(f"the quantization_config is not valid: {error!r}") from None

    def applies_to(self, layer: str) -> bool:
        """Whether the config says that this linear layer is quantised, under any prefix of a multimodal model."""
        names = (layer, f"language_model.{layer}", layer.replace("model.", "model.language_model.", 1))
        targeted, ignored = (any(p.match(x) for p in ps for x in names) for ps in (self.targets, self.ignored))
        return targeted and not ignored


_Parsed = tuple[QuantMethod[Any], list[str], list[str]]  # the method, and the patterns of targets and of exceptions


def _read_fp8(settings: dict[str, Any]) -> _Parsed:
    if (form := settings.get("fmt") or "e4m3") != "e4m3":
        raise unsupported(f"the format {form}")
    ignored = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ()), "lm_head"]
    size = settings.get("weight_block_size")
    return Fp8Method(tuple(size) if size else None), [""], [rf"(.*\.)?({'|'.join(ignored)})(\.|$)"]


def _read_compressed_tensors(settings: dict[str, Any]) -> _Parsed:
    if (form := settings.get("format") or "dense") not in ("float-quantized", "naive-quantized", "dense"):
        raise unsupported(f"compressed-tensors' format {form}")
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported("compressed-tensors' transforms or sparse storage")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    block_sizes = set()
    for weights in (group["weights"] for group in groups):
        if (weights["type"], weights["num_bits"]) != ("float", 8):
            raise unsupported(f"compressed-tensors' {weights['type']}{weights['num_bits']} weights")
        if not weights.get("symmetric", True):
            raise unsupported("compressed-tensors' zero points")
        if weights["strategy"] == "block":
            block_sizes.add(tuple(weights["block_structure"]))
        elif weights["strategy"] not in ("tensor", "channel"):
            raise unsupported(f"compressed-tensors' strategy {weights['strategy']}")
    if len(block_sizes) > 1:
        raise unsupported("blocks of several sizes")

    def pattern(target: str) -> str:
        return "" if target == "Linear" else target[3:] if target.startswith("re:") else re.escape(target) + "$"

    targets = [pattern(target) for group in groups for target in group["targets"]]
    ignored = [pattern(target) for target in settings.get("ignore") or ()]
    return Fp8Method(min(block_sizes, default=None)), targets, ignored


_READERS: dict[str | None, Callable[[dict[str, Any]], _Parsed]] = {  # by the config's `quant_method`
    "fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
}
