"""Builds a model, or says what building it would take."""

from dataclasses import dataclass

import torch

from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps
from shoal.worker.models.loader import CountingLoader, PackingLoader
from shoal.worker.models.needs import Model
from shoal.worker.models.spec import ModelSpec
from shoal.worker.weights import Weights


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int  # rotary tables included
    row_bytes: int  # of activations, for each row of a step


def load_model(spec: ModelSpec, weights: Weights, ops: Ops, max_len: int, max_rows: int) -> Model:
    return spec.shape.build(PackingLoader(weights, spec.fp8, ops, max_len, max_rows), ops)


def footprint(spec: ModelSpec, dtype: torch.dtype, *, keeps_fp8: bool, max_len: int) -> Footprint:
    """From the config alone, and without a backend's padding."""
    loader = CountingLoader(spec.fp8 if keeps_fp8 else None, dtype, max_len)
    spec.shape.build(loader, ReferenceOps(torch.device("meta"), dtype))
    return Footprint(loader.weight_bytes, loader.row_bytes)
