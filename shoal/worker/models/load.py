"""Builds a model, or says what building it would take."""

from dataclasses import dataclass
from typing import cast

import torch

from shoal.kernels.ops import Ops
from shoal.worker.models.llama import Llama
from shoal.worker.models.needs import Model
from shoal.worker.models.spec import ModelSpec
from shoal.worker.weights import Weights


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int
    row_bytes: int  # of activations, for each row of a step


def load_model(spec: ModelSpec, weights: Weights, ops: Ops, max_len: int, max_rows: int) -> Model:
    return cast(Model, Llama(spec, weights, ops, max_len, max_rows))


def footprint(spec: ModelSpec, dtype: torch.dtype, *, keeps_fp8: bool, max_len: int) -> Footprint:
    row = 3 * spec.hidden + 2 * (spec.heads + spec.kv_heads) * spec.head_dim + spec.intermediate
    return Footprint(spec.parameters * dtype.itemsize + 4 * max_len * spec.head_dim, 4 * row)
