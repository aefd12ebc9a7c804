"""Rotary position embeddings: how fast each pair of a head's elements turns."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shoal.errors import ConfigError

_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


@dataclass(frozen=True)
class Rope:
    """LongRoPE has one set of frequencies for short texts and one for long. A cached key cannot change as its text
    grows, so `max_len` chooses for every request."""

    config: PreTrainedConfig = field(compare=False, repr=False)  # so that a model's layers can share a table
    head_dim: int
    layer_type: str | None = None  # where each has parameters of its own

    def __post_init__(self) -> None:
        if (kind := self.parameters["rope_type"]) not in _TYPES:
            raise ConfigError(f"RoPE type {kind} is not supported; {', '.join(_TYPES)} are")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ConfigError(
                f"RoPE turns pairs of a head's {self.head_dim} elements, and cannot turn {self.rotary_dim}"
            )

    @property
    def parameters(self) -> dict[str, Any]:
        parameters = self.config.rope_parameters
        return dict(parameters if self.layer_type is None else parameters[self.layer_type])

    @property
    def rotary_dim(self) -> int:
        """How many of a head's elements turn."""
        return int(self.head_dim * self.parameters.get("partial_rotary_factor", 1))

    @property
    def longest_context(self) -> int:
        rope, longest = self.parameters, int(self.config.max_position_embeddings)
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            return max(longest, int(rope["original_max_position_embeddings"] * rope["factor"]))
        return longest

    @property
    def score_gain(self) -> float:
        """What DeepSeek's YaRN multiplies whole scores by, beside the gain in its table."""
        rope = self.parameters
        if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
            return 1.0
        factor = rope.get("factor") or self.config.max_position_embeddings / rope["original_max_position_embeddings"]
        return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(factor, 1))) ** 2

    def table(self, max_len: int) -> Tensor:
        """[max_len, turning]: cosines, then sines."""
        frequencies, gain = self._frequencies(max_len)
        return _cosines_and_sines(torch.outer(torch.arange(max_len).float(), frequencies)) * gain

    def turn(self, max_len: int, distance: int) -> Tensor:
        """[turning]: a pure rotation, since a stored key has had its gain."""
        return _cosines_and_sines(distance * self._frequencies(max_len)[0].double())

    def _frequencies(self, max_len: int) -> tuple[Tensor, float]:
        rope = self.parameters
        if rope["rope_type"] == "default":
            return 1.0 / rope["rope_theta"] ** (torch.arange(0, self.rotary_dim, 2).float() / self.rotary_dim), 1.0
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config, seq_len=max_len, layer_type=self.layer_type)


def _cosines_and_sines(angles: Tensor) -> Tensor:
    # Not torch's cosine: with MKL, its first threaded call now and then gives other last bits.
    exact = angles.double().numpy()
    return torch.from_numpy(np.hstack((np.cos(exact), np.sin(exact)))).float()
