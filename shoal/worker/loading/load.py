"""Constructs one process's shard of a model, or works out how much memory it would take."""

from dataclasses import dataclass

import torch

from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps
from shoal.worker.distributed.groups import NO_GROUPS, ProcessGroups
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.distributed.sharding import validate_parallel
from shoal.worker.layers.context import LayerContext
from shoal.worker.lora.store import lora_footprint
from shoal.worker.memory.limits import StepLimits
from shoal.worker.models.interface import Model
from shoal.worker.models.spec import ModelSpec


@dataclass(frozen=True)
class Footprint:
    """The device memory that one shard of a model needs, apart from its KV cache."""

    weight_bytes: int  # RoPE tables and LoRA slots included
    activation_bytes_per_token: int  # of activations, for each token of a step
    dense_matrix_bytes: int  # the part of `weight_bytes` that is unquantised matrices, without stacks such as experts


def build_model(
    spec: ModelSpec, ops: Ops, max_model_len: int, max_num_tokens: int, groups: ProcessGroups = NO_GROUPS
) -> Model:
    """Construct this process's shard, for steps of up to `max_num_tokens`. It can run after `load_weights`."""
    validate_parallel(spec, groups.parallel)
    return spec.config.build(LayerContext(ops, groups, spec.quant, max_model_len, max_num_tokens))


def footprint(
    spec: ModelSpec,
    dtype: torch.dtype,
    *,
    keeps_fp8: bool,
    max_model_len: int,
    parallel: ParallelConfig = SINGLE_PROCESS,
    limits: StepLimits | None = None,
) -> Footprint:
    """Count a shard's memory from the config alone, without a backend's padding.

    `keeps_fp8` says whether the backend keeps quantised weights as they are, or dequantises them when it packs them.
    `limits` give the LoRA slots.
    """
    validate_parallel(spec, parallel)
    ops = ReferenceOps(torch.device("meta"), dtype)  # which allocates nothing
    context = LayerContext(ops, ProcessGroups(parallel), spec.quant if keeps_fp8 else None, max_model_len, 1)
    spec.config.build(context)
    slots, shrunk = lora_footprint(context.weights, dtype, limits) if limits and limits.max_loras else (0, 0)
    weight_bytes = sum(weight.nbytes for weight in context.weights)
    dense_matrix_bytes = sum(weight.dense_matrix_bytes for weight in context.weights)
    return Footprint(weight_bytes + slots, context.workspace.bytes_per_token + shrunk, dense_matrix_bytes)
