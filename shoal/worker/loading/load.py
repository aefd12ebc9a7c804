"""Builds a model or a share of one, or says what building it would take."""

from dataclasses import dataclass
from typing import cast

import torch

from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps
from shoal.worker.distributed.ops import ShardedLoader
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.distributed.shapes import shard_of
from shoal.worker.loading.loader import CountingLoader, Loader, PackingLoader
from shoal.worker.loading.sharded_weights import ShardedWeights
from shoal.worker.loading.weights import Weights
from shoal.worker.models.interface import Model
from shoal.worker.models.spec import ModelSpec


@dataclass(frozen=True)
class Footprint:
    weight_bytes: int  # rotary tables included
    row_bytes: int  # of activations, for each row of a step


def _build(spec: ModelSpec, parallel: ParallelConfig, loader: Loader, ops: Ops) -> Model:
    loader = loader if parallel == SINGLE_PROCESS else cast(Loader, ShardedLoader(loader, parallel))
    return shard_of(spec, parallel).shape.build(loader, ops)


def load_model(
    spec: ModelSpec, weights: Weights, ops: Ops, max_len: int, max_rows: int, parallel: ParallelConfig = SINGLE_PROCESS
) -> Model:
    weights = weights if parallel == SINGLE_PROCESS else ShardedWeights(weights, spec, parallel)
    return _build(spec, parallel, PackingLoader(weights, spec.fp8, ops, max_len, max_rows), ops)


def footprint(
    spec: ModelSpec, dtype: torch.dtype, *, keeps_fp8: bool, max_len: int, parallel: ParallelConfig = SINGLE_PROCESS
) -> Footprint:
    """From the config alone, and without a backend's padding."""
    loader = CountingLoader(spec.fp8 if keeps_fp8 else None, dtype, max_len)
    _build(spec, parallel, loader, ReferenceOps(torch.device("meta"), dtype))
    return Footprint(loader.weight_bytes, loader.row_bytes)
