"""`mla_decode` on the engine's own decode kernels, with scratch memory that belongs to the one call."""

import torch
from torch import Tensor

from shoal.kernels.gpu.backend import SCRATCH_BYTES
from shoal.kernels.gpu.decode import DecodeAttention, split_floats
from shoal.kernels.gpu.softmax import AttentionCall, AttentionShape
from shoal.kernels.gpu.tiles import GpuInfo, ceil_div
from shoal.kernels.ops import SEGMENT, ForwardBatch, PagedKvCache


def decode_latents(
    queries: Tensor,
    latents: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: float,
    splits: tuple[int, Tensor] | None,  # the most for one sequence, and the running total. None is exact mode
    out: Tensor,
    gpu: GpuInfo | None = None,
) -> None:
    """Launch the kernels for arguments that `mla_decode` has checked."""
    rows, gpu = queries.shape[0], gpu or GpuInfo.of(queries.device)
    kv_cache = PagedKvCache(latents[:, None, None], block_table.contiguous())
    shape = AttentionShape.of(kv_cache, queries.dtype, *out.shape[1:])
    call = AttentionCall(shape, queries.contiguous().flatten(1), scale, kv_cache, out.flatten(1))
    starts = torch.arange(rows + 1, dtype=torch.int32, device=queries.device)
    batch = ForwardBatch(lengths - 1, starts[:-1], starts, max_query_len=1)
    if splits is None:
        segments = rows * ceil_div(block_table.shape[1] * latents.shape[1], SEGMENT)
        max_splits = max(min(segments, SCRATCH_BYTES // 4 // split_floats(shape)), 1)
    else:
        max_splits = rows * splits[0]
    partials = queries.new_empty(max_splits * split_floats(shape), dtype=torch.float32)
    decode = DecodeAttention(gpu, partials, exact=splits is None, max_splits=max_splits)
    with torch.cuda.device(queries.get_device()):
        if splits is None:
            plans = decode.plan(shape, batch, kv_cache)
        else:
            plans = (decode.plan_evenly(batch, splits[1].contiguous()),)
        for plan in plans:
            decode.run(call, batch.positions, plan)
