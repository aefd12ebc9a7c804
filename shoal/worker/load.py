"""Builds a model or a share of one, or says what building it would take."""

from dataclasses import dataclass
from typing import cast

import torch

from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps
from shoal.worker.models.loader import CountingLoader, Loader, PackingLoader
from shoal.worker.models.needs import Model
from shoal.worker.models.spec import ModelSpec
from shoal.worker.sharding.ops import ShardedLoader
from shoal.worker.sharding.shapes import shard_of
from shoal.worker.sharding.share import WHOLE, Share
from shoal.worker.sharding.weights import ShardedWeights
from shoal.worker.weights import Weights


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int  # rotary tables included
    row_bytes: int  # of activations, for each row of a step


def _build(spec: ModelSpec, share: Share, loader: Loader, ops: Ops) -> Model:
    loader = loader if share == WHOLE else cast(Loader, ShardedLoader(loader, share))
    return shard_of(spec, share).shape.build(loader, ops)


def load_model(spec: ModelSpec, weights: Weights, ops: Ops, max_len: int, max_rows: int, share: Share = WHOLE) -> Model:
    weights = weights if share == WHOLE else ShardedWeights(weights, spec, share)
    return _build(spec, share, PackingLoader(weights, spec.fp8, ops, max_len, max_rows), ops)


def footprint(spec: ModelSpec, dtype: torch.dtype, *, keeps_fp8: bool, max_len: int, share: Share = WHOLE) -> Footprint:
    """From the config alone, and without a backend's padding."""
    loader = CountingLoader(spec.fp8 if keeps_fp8 else None, dtype, max_len)
    _build(spec, share, loader, ReferenceOps(torch.device("meta"), dtype))
    return Footprint(loader.weight_bytes, loader.row_bytes)
