"""Rotary position embeddings (RoPE): the tables of cosines and sines by which queries and keys are rotated."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shoal.errors import ConfigError

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")


@dataclass(frozen=True)
class Rope:
    """A layer's RoPE settings, read from a transformers config. Layers whose `Rope`s are equal share a table.

    LongRoPE has one set of frequencies for short sequences and one for long. A cached key cannot change as its
    sequence grows, so `max_model_len` chooses the set for every request.
    """

    config: PreTrainedConfig = field(compare=False, repr=False)
    head_dim: int
    layer_type: str | None = None  # the key into `config.rope_parameters`, if each layer type has its own
    interleaved: bool = False  # the checkpoint's rotary pairs are neighbours: elements 2i and 2i + 1

    def __post_init__(self) -> None:
        if (rope_type := self.parameters["rope_type"]) not in _ROPE_TYPES:
            raise ConfigError(f"RoPE type {rope_type} is not supported; {', '.join(_ROPE_TYPES)} are")
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_dim:
            raise ConfigError(
                f"RoPE rotates pairs of a head's {self.head_dim} elements, and cannot rotate {self.rotary_dim}"
            )

    @property
    def parameters(self) -> dict[str, Any]:
        parameters = self.config.rope_parameters
        return dict(parameters if self.layer_type is None else parameters[self.layer_type])

    @property
    def rotary_dim(self) -> int:
        """How many of a head's elements are rotated."""
        rotary_dim = int(self.head_dim * self.parameters.get("partial_rotary_factor", 1))
        return rotary_dim // 2 * 2 if self.parameters["rope_type"] == "proportional" else rotary_dim

    @property
    def head_order(self) -> Tensor | None:
        """The order in which a head's elements must be loaded; or None for the checkpoint's own.

        The kernels rotate a head's first `rotary_dim` elements, i with i + rotary_dim / 2. Proportional RoPE instead
        pairs i with i + head_dim / 2. Attention scores do not change if queries and keys are reordered alike.
        """
        elements, pairs = torch.arange(self.head_dim), self.rotary_dim // 2
        if self.parameters["rope_type"] == "proportional":
            halves = elements.view(2, -1)
            return torch.cat((halves[:, :pairs].flatten(), halves[:, pairs:].flatten()))
        if self.interleaved:
            return torch.cat((elements[: 2 * pairs].view(-1, 2).T.flatten(), elements[2 * pairs :]))
        return None

    @property
    def max_positions(self) -> int:
        """The longest sequence that the model supports, including what YaRN adds."""
        rope, longest = self.parameters, int(self.config.max_position_embeddings)
        if rope["rope_type"] == "yarn" and rope.get("factor"):
            return max(longest, int(rope["original_max_position_embeddings"] * rope["factor"]))
        return longest

    @property
    def softmax_scale_factor(self) -> float:
        """The factor that DeepSeek's YaRN applies to attention scores (mscale squared), beside the one in the table."""
        rope = self.parameters
        if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
            return 1.0
        factor = rope.get("factor") or self.config.max_position_embeddings / rope["original_max_position_embeddings"]
        return float(1 + 0.1 * rope["mscale_all_dim"] * math.log(max(factor, 1))) ** 2

    def table(self, max_model_len: int) -> Tensor:
        """[max_model_len, rotary_dim]: each position's cosines, then its sines, times the attention factor."""
        frequencies, attention_factor = self._frequencies(max_model_len)
        return _cos_sin(torch.outer(torch.arange(max_model_len).float(), frequencies)) * attention_factor

    def shift(self, max_model_len: int, distance: int) -> Tensor:
        """[rotary_dim]: the cosines and sines that move a cached key by `distance` positions.

        The attention factor is left out, because a cached key already has it.
        """
        return _cos_sin(distance * self._frequencies(max_model_len)[0].double())

    def _frequencies(self, max_model_len: int) -> tuple[Tensor, float]:
        """The inverse frequencies, and the attention factor by which the cosines and sines are multiplied."""
        rope = self.parameters
        if rope["rope_type"] == "default":
            return 1.0 / rope["rope_theta"] ** (torch.arange(0, self.rotary_dim, 2).float() / self.rotary_dim), 1.0
        if rope["rope_type"] == "proportional":  # the first of the frequencies that a whole head would have
            frequencies = 1.0 / rope["rope_theta"] ** (torch.arange(0, self.rotary_dim, 2).float() / self.head_dim)
            return frequencies / rope.get("factor", 1.0), 1.0
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config, seq_len=max_model_len, layer_type=self.layer_type)


@dataclass(frozen=True)
class QueryScaling:
    """Llama 4's attention temperature: the query at position p is multiplied by 1 + beta * log(1 + p // period)."""

    beta: float
    period: int
    first_position: int = 0  # the p of a sequence's first token

    def table(self, max_model_len: int) -> Tensor:
        """[max_model_len]: each position's factor."""
        periods = (np.arange(max_model_len) + self.first_position) // self.period
        return torch.from_numpy(1 + self.beta * np.log1p(periods)).float()


def _cos_sin(angles: Tensor) -> Tensor:
    # NumPy's, because with MKL the first threaded call of torch's cosine sometimes gives different last bits.
    exact = angles.double().numpy()
    return torch.from_numpy(np.hstack((np.cos(exact), np.sin(exact)))).float()
