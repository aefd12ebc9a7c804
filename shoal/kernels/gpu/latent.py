"""`mla_decode` on the engine's own decode kernels, with memory that belongs to the one call."""

import torch
from torch import Tensor

from shoal.kernels.gpu.backend import SCRATCH_BYTES
from shoal.kernels.gpu.decode import DecodeAttention, split_floats
from shoal.kernels.gpu.softmax import AttentionCall, AttentionShape
from shoal.kernels.gpu.tiles import Chip, ceil_div
from shoal.kernels.ops import SEGMENT, ForwardBatch, PagedKvCache


def decode_latents(
    queries: Tensor,
    latents: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    scale: float,
    splits: tuple[int, Tensor] | None,  # the most for one sequence, and the running total. None is exact mode
    out: Tensor,
    chip: Chip | None = None,
) -> None:
    rows, chip = queries.shape[0], chip or Chip.of(queries.device)
    blocks = PagedKvCache(latents[:, None, None], block_table.contiguous())
    shape = AttentionShape.of(blocks, queries.dtype, *out.shape[1:])
    call = AttentionCall(shape, queries.contiguous().flatten(1), scale, blocks, out.flatten(1))
    starts = torch.arange(rows + 1, dtype=torch.int32, device=queries.device)
    batch = ForwardBatch(lengths - 1, starts[:-1], starts, max_query_len=1)
    if splits is None:
        segments = rows * ceil_div(block_table.shape[1] * latents.shape[1], SEGMENT)
        most = max(min(segments, SCRATCH_BYTES // 4 // split_floats(shape)), 1)
    else:
        most = rows * splits[0]
    partials = queries.new_empty(most * split_floats(shape), dtype=torch.float32)
    decode = DecodeAttention(chip, partials, exact=splits is None, most_splits=most)
    with torch.cuda.device(queries.get_device()):
        if splits is None:
            tables = decode.plan(shape, batch, blocks)
        else:
            tables = (decode.plan_evenly(batch, splits[1].contiguous()),)
        for table in tables:
            decode.run(call, batch.positions, table)
