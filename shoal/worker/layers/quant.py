"""What a config's `quantization_config` says: which matrices are FP8, and how their scales are laid out."""

import re
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shoal.errors import ConfigError
from shoal.kernels.ops import Fp8Weight

# Embeddings and routers, which quantisers leave alone whether or not they say so.
_NEVER = r"(shared|.*\.(embed_tokens|gate|shared_expert_gate))$"


@dataclass(frozen=True)
class Fp8Scheme:
    block: tuple[int, int] | None  # the outputs and inputs that share a scale; None where whole rows do
    targets: tuple[re.Pattern[str], ...]
    ignored: tuple[re.Pattern[str], ...]

    @classmethod
    def read(cls, settings: dict[str, Any]) -> "Fp8Scheme":
        readers = {"fp8": _read_fp8, "compressed-tensors": _read_compressed_tensors}
        try:
            if (method := settings.get("quant_method")) not in readers:
                raise _unsupported(f"the method {method}" if method else "a method that their config does not name")
            block, targets, ignored = readers[method](settings)
            if block is not None and (len(block) != 2 or min(block) < 1 or block[1] % 16):
                raise _unsupported(f"blocks of {list(block)}, whose width is no multiple of 16,")
            return cls(block, tuple(map(re.compile, targets)), tuple(map(re.compile, [_NEVER, *ignored])))
        except (AttributeError, KeyError, TypeError, re.error) as error:
            raise ConfigError(f"the quantization_config is not valid: {error!r}") from None

    def covers(self, name: str) -> bool:
        module = name.removesuffix(".weight")
        spellings = (module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1))
        targeted, ignored = (any(p.match(x) for p in ps for x in spellings) for ps in (self.targets, self.ignored))
        return targeted and not ignored

    def run(self, inputs: int) -> int:
        """How many of a row's inputs share a scale."""
        return inputs if self.block is None else min(self.block[1], inputs)

    def scaled(self, name: str, values: Tensor, scales: Tensor) -> Fp8Weight:
        """Give each row its own scales, so that rows can be joined and reordered freely."""
        *stack, rows, inputs = values.shape
        if not scales.is_floating_point():
            raise _unsupported(f"scales of type {scales.dtype}")
        scales = scales.float()
        if self.block is not None and scales.shape == (*stack, -(-rows // self.block[0]), -(-inputs // self.block[1])):
            return Fp8Weight(values, scales.repeat_interleave(self.block[0], -2)[..., :rows, :], self.run(inputs))
        if scales.shape in [(*stack, *own) for own in ((), (1,), (1, 1), (rows,), (rows, 1))]:
            return Fp8Weight(values, scales.reshape(*stack, -1, 1).expand(*stack, rows, 1), inputs)
        raise ConfigError(f"the scales of {name} have shape {tuple(scales.shape)}, which its config does not explain")


_Settings = tuple[tuple[int, int] | None, list[str], list[str]]  # block, and the patterns of targets and exceptions


def _read_fp8(settings: dict[str, Any]) -> _Settings:
    if (form := settings.get("fmt") or "e4m3") != "e4m3":
        raise _unsupported(f"the format {form}")
    listed = [*(settings.get("modules_to_not_convert") or ()), *(settings.get("ignored_layers") or ()), "lm_head"]
    block = settings.get("weight_block_size")
    return tuple(block) if block else None, [""], [rf"(.*\.)?({'|'.join(listed)})(\.|$)"]


def _read_compressed_tensors(settings: dict[str, Any]) -> _Settings:
    if (form := settings.get("format") or "dense") not in ("float-quantized", "naive-quantized", "dense"):
        raise _unsupported(f"compressed-tensors' format {form}")
    if settings.get("transform_config") or (settings.get("sparsity_config") or {}).get("format", "dense") != "dense":
        raise _unsupported("compressed-tensors' transforms or sparse storage")
    groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
    blocks = set()
    for weights in (group["weights"] for group in groups):
        if (weights["type"], weights["num_bits"]) != ("float", 8):
            raise _unsupported(f"compressed-tensors' {weights['type']}{weights['num_bits']} weights")
        if not weights.get("symmetric", True):
            raise _unsupported("compressed-tensors' zero points")
        if weights["strategy"] == "block":
            blocks.add(tuple(weights["block_structure"]))
        elif weights["strategy"] not in ("tensor", "channel"):
            raise _unsupported(f"compressed-tensors' strategy {weights['strategy']}")
    if len(blocks) > 1:
        raise _unsupported("blocks of several sizes")

    def pattern(target: str) -> str:
        return "" if target == "Linear" else target[3:] if target.startswith("re:") else re.escape(target) + "$"

    targets = [pattern(target) for group in groups for target in group["targets"]]
    return min(blocks, default=None), targets, [pattern(target) for target in settings.get("ignore") or ()]


def _unsupported(what: str) -> ConfigError:
    return ConfigError(
        f"checkpoints quantised with {what} are not supported: use this model's 16-bit original, or an FP8 one "
        "(fp8, or compressed-tensors' float-quantized)"
    )
