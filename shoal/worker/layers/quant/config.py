"""Reads a model's quantisation config: which formats its weights have, and which linear layers each applies to."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shoal.errors import ConfigError
from shoal.kernels.ops import NVFP4_GROUP
from shoal.worker.layers.quant.fp4 import MXFP4_GROUP, Mxfp4Method, Nvfp4Method
from shoal.worker.layers.quant.fp8 import Fp8Method
from shoal.worker.layers.quant.integer import AwqMethod, GptqMethod, PackQuantizedMethod
from shoal.worker.layers.quant.method import UNQUANTIZED, QuantMethod, unsupported
from shoal.worker.loading.checkpoint import read_json
from shoal.worker.loading.weights import WeightSource

_Settings = dict[str, Any]
_Parsed = tuple[QuantMethod[Any], list[str], list[str]]  # a method, and the patterns of its targets and its exceptions

# The files in which quantisers keep their settings, if config.json does not have them, and the method of each.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}


def _any_of(patterns: list[str]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns) or "(?!)")


@dataclass(frozen=True)
class _Scheme:
    """A quantisation method, and the config's own patterns for the layers that use it."""

    method: QuantMethod[Any]
    targets: re.Pattern[str]
    ignored: re.Pattern[str]

    def applies_to(self, layer: str) -> bool:
        """Whether it is this linear layer's, under any prefix of a multimodal model."""
        names = (layer, f"language_model.{layer}", layer.replace("model.", "model.language_model.", 1))
        return any(map(self.targets.match, names)) and not any(map(self.ignored.match, names))


@dataclass(frozen=True)
class QuantConfig:
    """A model's quantisation schemes. A layer has the first that applies to it.

    The patterns serve the memory plan and dummy weights. For a real checkpoint the tensors decide, because a config's
    list of exceptions is often incomplete.
    """

    schemes: tuple[_Scheme, ...]

    @classmethod
    def find(cls, folder: Path, settings: _Settings | None) -> "QuantConfig | None":
        """Read config.json's `quantization_config`, which is `settings`; or else a quantiser's own file."""
        if not settings or (isinstance(settings, dict) and not settings.get("quant_method")):
            for name, method in _SIDE_FILES.items():
                if own := read_json(folder / name):
                    return cls.read({"quant_method": method} | own)
        return cls.read(settings) if settings else None

    @classmethod
    def read(cls, settings: _Settings) -> "QuantConfig":
        try:
            if (name := (settings.get("quant_method") or "").lower()) not in _READERS:
                raise unsupported(f"the method {name}" if name else "a method that their config does not name")
            parsed = _READERS[name](settings)
            schemes = parsed if isinstance(parsed, list) else [parsed]
            return cls(tuple(_Scheme(method, _any_of(yes), _any_of(no)) for method, yes, no in schemes))
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise ConfigError(f"the quantization_config is not valid: {error!r}") from None

    def configured_method(self, layer: str) -> QuantMethod[Any]:
        """The method that the config gives this linear layer."""
        return next((scheme.method for scheme in self.schemes if scheme.applies_to(layer)), UNQUANTIZED)

    def stored_method(self, source: WeightSource, name: str) -> QuantMethod[Any]:
        """The method by which the checkpoint stores the weight `name`. Of several that could, the config's is first."""
        methods = [scheme.method for scheme in self.schemes]
        if len(methods) > 1:
            methods.insert(0, self.configured_method(name.removesuffix(".weight")))
        return next((x for x in methods if x is not UNQUANTIZED and x.is_stored(source, name)), UNQUANTIZED)


def _within(patterns: list[str]) -> list[str]:
    """One pattern, if any, for the modules whose names end in one of these, and for all within them."""
    return [rf"(.*\.)?({'|'.join(patterns)})(\.|$)"] if patterns else []


def _modules(names: Iterable[str] | None) -> list[str]:
    """The patterns of modules' names, in which `*` is a wildcard."""
    return _within([re.escape(name.strip(".")).replace(re.escape("*"), ".*") for name in names or ()])


def _not_converted(settings: _Settings) -> list[str]:
    """The patterns of `modules_to_not_convert`, whose entries are regular expressions, or names with wildcards."""
    names = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ())]
    return _within([name.lstrip("*").rstrip(".") for name in names])


def _group_size(size: int | None) -> int | None:
    return None if size == -1 else size


def _read_fp8(settings: _Settings) -> _Parsed:
    if (form := settings.get("fmt") or "e4m3") not in ("e4m3", "float8_e4m3fn"):
        raise unsupported(f"the format {form}")
    size = settings.get("weight_block_size")
    return Fp8Method(tuple(size) if size else None), [""], [*_not_converted(settings), "lm_head"]


def _read_mxfp4(settings: _Settings) -> _Parsed:
    return Mxfp4Method(), _modules(["experts"]), _not_converted(settings)


def _read_awq(settings: _Settings) -> _Parsed:
    if (layout := (settings.get("version") or settings.get("format") or "gemm").lower()) != "gemm":
        raise unsupported(f"AWQ's {layout} layout")
    if settings.get("backend") == "llm-awq":
        raise unsupported("AWQ's llm-awq layout")
    if (bits := settings.get("bits", settings.get("w_bit", 4))) != 4:
        raise unsupported(f"{bits}-bit AWQ")
    size = settings.get("group_size", settings.get("q_group_size", 128))
    return AwqMethod(bits, _group_size(size)), [""], [*_not_converted(settings), "lm_head"]


def _gptq_method(settings: _Settings) -> GptqMethod:
    form = settings.get("checkpoint_format") or settings.get("format") or "gptq"
    if (form := "marlin" if settings.get("is_marlin_format") else form.lower()) not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ's {form} layout")
    if (words := settings.get("pack_dtype") or "int32").removeprefix("torch.") != "int32":
        raise unsupported(f"GPTQ packed into {words}")
    for key in ("adapter", "rotation"):  # GPTQModel's additions to the arithmetic
        if settings.get(key):
            raise unsupported(f"GPTQ's {key}")
    act_order = bool(settings.get("desc_act")) and not settings.get("static_groups")
    size = _group_size(settings.get("group_size", 128))
    return GptqMethod(settings["bits"], size, settings.get("sym", True), act_order, form == "gptq")


def _read_gptq(settings: _Settings) -> list[_Parsed]:
    """GPTQModel's `dynamic` maps patterns to other settings, or with the prefix "-:" to no quantisation."""
    ignored = _not_converted(settings) + ([] if settings.get("lm_head") else ["lm_head"])
    overrides: list[_Parsed] = [
        (UNQUANTIZED, [key[2:]], [])
        if key.startswith("-:")
        else (_gptq_method(settings | changes), [key.removeprefix("+:")], ignored)
        for key, changes in (settings.get("dynamic") or {}).items()
    ]
    listed = settings.get("modules_in_block_to_quantize") or ()
    targets = _modules(name for each in listed for name in ([each] if isinstance(each, str) else each))
    return [*overrides, (_gptq_method(settings), [*targets, "lm_head"] if targets else [""], ignored)]


def _modelopt_method(settings: _Settings) -> QuantMethod[Any]:
    algorithm = settings["quant_algo"].upper()
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return Fp8Method(None)
    if algorithm not in ("NVFP4", "W4A16_NVFP4"):
        raise unsupported(f"ModelOpt's {algorithm}")
    if (size := settings.get("group_size") or NVFP4_GROUP) != NVFP4_GROUP:
        raise unsupported(f"NVFP4 in groups of {size}")
    return Nvfp4Method()


def _read_modelopt(settings: _Settings) -> list[_Parsed]:
    """hf_quant_config.json has the settings under "quantization". config.json has them at the top, if at all."""
    settings = settings.get("quantization", settings)
    if (algorithm := settings["quant_algo"]) is None:  # only the KV cache was calibrated
        return []
    ignored = _modules(settings.get("exclude_modules", settings.get("ignore", ["lm_head"])))
    if algorithm.upper() != "MIXED_PRECISION":
        return [(_modelopt_method(settings), [""], ignored)]
    layers: dict[QuantMethod[Any], list[str]] = {}
    for name, own in settings["quantized_layers"].items():
        layers.setdefault(_modelopt_method(own), []).append(rf"{re.escape(name)}(\.|$)")
    return [(method, targets, ignored) for method, targets in layers.items()]


def _compressed_tensors_method(weights: _Settings, form: str | None) -> QuantMethod[Any]:
    """The method of one of `config_groups`. Its format is None if it follows from the weights' type."""
    kind, strategy, size = f"{weights['type']}{weights['num_bits']}", weights["strategy"], weights.get("group_size")
    formats: dict[str, tuple[str, ...]] = {
        "float8": ("float-quantized", "naive-quantized", "dense"),
        "float4": ("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
        "int4": ("pack-quantized",),
        "int8": ("pack-quantized",),
    }
    if kind not in formats or form not in (None, *formats[kind]):
        raise unsupported(f"compressed-tensors' {kind} weights" + (f" in the format {form}" if form else ""))
    symmetric = weights.get("symmetric", True)
    if weights["type"] == "int" and strategy in ("group", "channel"):
        act_order = weights.get("actorder") in (True, "group", "dynamic")
        return PackQuantizedMethod(weights["num_bits"], size if strategy == "group" else None, symmetric, act_order)
    if weights["type"] == "float" and not symmetric:
        raise unsupported("compressed-tensors' zero points for float weights")
    if kind == "float8" and strategy in ("tensor", "channel", "block"):
        return Fp8Method(tuple(weights["block_structure"]) if strategy == "block" else None)
    if kind == "float4" and (strategy, size) in (("tensor_group", NVFP4_GROUP), ("group", MXFP4_GROUP)):
        return Nvfp4Method() if size == NVFP4_GROUP else Mxfp4Method()
    raise unsupported(f"compressed-tensors' strategy {strategy} for {kind} weights")


def _read_compressed_tensors(settings: _Settings) -> list[_Parsed]:
    """A target is a layer's name, "re:" and a pattern, or the class Linear. They take precedence in that order."""
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise unsupported("compressed-tensors' transforms or sparse storage")

    def pattern(target: str) -> str:
        return "" if target == "Linear" else target[3:] if target.startswith("re:") else re.escape(target) + "$"

    ignored = [pattern(target) for target in settings.get("ignore") or ()]
    by_precedence: list[dict[QuantMethod[Any], list[str]]] = [{}, {}, {}]
    for group in (settings.get("config_groups") or {}).values():
        if group.get("weights"):
            form = group.get("format") or settings.get("format") or "dense"
            method = _compressed_tensors_method(group["weights"], None if form == "mixed-precision" else form)
            for target in group["targets"]:
                targets = by_precedence[2 if target == "Linear" else target.startswith("re:")]
                targets.setdefault(method, []).append(pattern(target))
    return [(method, patterns, ignored) for targets in by_precedence for method, patterns in targets.items()]


_READERS: dict[str, Callable[[_Settings], _Parsed | list[_Parsed]]] = {  # by the config's `quant_method`
    "awq": _read_awq,
    "compressed-tensors": _read_compressed_tensors,
    "fp8": _read_fp8,
    "gptq": _read_gptq,
    "modelopt": _read_modelopt,
    "modelopt_fp4": _read_modelopt,
    "mxfp4": _read_mxfp4,
}
