"""MLA decode attention as a standalone function, for callers who keep their own KV cache.

It is split-KV attention, in two stages. The first cuts each sequence into *splits*, and gives each a float32 partial
result and the weight of its keys. The second merges a sequence's partials from left to right.
"""

import math
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Literal

import torch
from torch import Tensor

from shoal.kernels.ops import SEGMENT

MAX_SEQUENCES = 65535  # the length of a launch grid's second axis
MAX_PLANNED_SPLITS = 16
_SPLIT_COST = 84.1  # the fixed cost of a split, in tokens. It is AITER's figure, fitted to AMD's cards
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True)
class SplitPlan:
    """How many splits each sequence has, in the form of the `mla_decode` arguments with the same names."""

    num_kv_splits: int
    num_kv_splits_indptr: Tensor  # [batch + 1] int32, shared with other plans: never write to it


@cache
def _running_totals(device: torch.device) -> Tensor:
    """Every `num_kv_splits_indptr` that `plan_splits` can return: row s - 1 counts in steps of s.

    These 4 MiB are never freed. A graph keeps only its plan's address, and may be replayed long after `plan_splits`
    has dropped that plan from its cache.
    """
    counts = torch.arange(1, MAX_PLANNED_SPLITS + 1, dtype=torch.int32, device="cpu")
    # Copied and not computed there: the copy has ended when it returns, and so every stream may read it.
    return torch.outer(counts, torch.arange(MAX_SEQUENCES + 1, dtype=torch.int32, device="cpu")).to(device)


@lru_cache(maxsize=256)
def plan_splits(batch: int, mean_length: int, compute_units: int, device: torch.device) -> SplitPlan:
    """Choose one number of splits for all the sequences of a batch.

    More splits fill the last wave of GPU programs better, but each has a fixed cost. Of equal choices, the fewest win.
    """
    if not 1 <= batch <= MAX_SEQUENCES:
        raise ValueError(f"a batch has 1 to {MAX_SEQUENCES} sequences, not {batch}")

    def efficiency(splits: int) -> float:
        occupancy = batch * splits / (math.ceil(batch * splits / compute_units) * compute_units)
        return occupancy * mean_length / (mean_length + _SPLIT_COST * splits)

    splits = max(range(1, MAX_PLANNED_SPLITS + 1), key=efficiency)
    return SplitPlan(splits, _running_totals(device)[splits - 1, : batch + 1])


def mla_decode(
    queries: Tensor,
    latents: Tensor,
    page_table: Tensor,
    lengths: Tensor,
    scale: float,
    *,
    rank: int = 512,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    exact: bool = False,
    kernels: Literal["auto", "triton", "torch"] = "auto",
) -> Tensor:
    """Attention by one token of each sequence over its latents. Returns [batch, heads, rank].

    queries: [batch, heads, width], in absorbed form. The width is the rank plus the rotary part: 576 in DeepSeek.
    latents: [blocks, tokens_per_block, width]. Each is a key, and its first `rank` values are the value.
    page_table: the block table, [batch, any] int32. Entries, and latents, past a sequence's end may hold anything.
    lengths: [batch] int32. A sequence of length 0 gives zeros.
    num_kv_splits: how many splits each sequence has; with `num_kv_splits_indptr`, the most that any has.
    num_kv_splits_indptr: [batch + 1] int32, the running total of the sequences' splits. Without either, both are
        planned from the batch, its mean length and the GPU's size.
    exact: cut at fixed positions, so that a sequence's bits do not depend on the batch or the block size.
    kernels: "auto" is Triton on a GPU, and PyTorch elsewhere.

    Bad arguments raise ValueError. Checking the tensors' values waits for the GPU, so while a CUDA graph is being
    captured they are trusted, and the plan is for sequences that fill the block table. Call once before capturing.
    """
    _check_tensors(queries, latents, page_table, lengths, rank)
    _require(0 < scale < math.inf, f"scale must be positive and finite, not {scale}")
    _require(kernels in ("auto", "triton", "torch"), f"kernels must be 'auto', 'triton' or 'torch', not {kernels!r}")
    batch, device, on_gpu = len(queries), queries.device, queries.device.type == "cuda"
    capturing = on_gpu and torch.cuda.is_current_stream_capturing()
    mean_length = (
        page_table.shape[1] * latents.shape[1] if capturing else _check_page_table(latents, page_table, lengths)
    )

    plan = None
    if num_kv_splits is not None or num_kv_splits_indptr is not None:
        _require(not exact, "exact=True cuts at fixed positions: leave out num_kv_splits and num_kv_splits_indptr")
        plan = _callers_plan(num_kv_splits, num_kv_splits_indptr, batch, device, read_values=not capturing)
    elif not exact:
        units = torch.cuda.get_device_properties(device).multi_processor_count if on_gpu else 1
        plan = plan_splits(batch, mean_length, units, device)

    out = queries.new_zeros((batch, queries.shape[1], rank))
    if kernels == "triton" or (kernels == "auto" and on_gpu):
        from shoal.kernels.gpu.latent import decode_latents

        splits = None if plan is None else (plan.num_kv_splits, plan.num_kv_splits_indptr)
        decode_latents(queries, latents, page_table, lengths, scale, splits, out)
    else:
        counts = [None] * batch if plan is None else plan.num_kv_splits_indptr.diff().tolist()
        for row, (length, count) in enumerate(zip(lengths.tolist(), counts, strict=True)):
            if length:
                span = SEGMENT if count is None else math.ceil(length / count)
                out[row] = _decode_one(queries[row], latents, page_table[row], length, scale, rank, span)
    return out


def _decode_one(
    query: Tensor, latents: Tensor, block_ids: Tensor, length: int, scale: float, rank: int, span: int
) -> Tensor:
    """One sequence's attention in PyTorch, in splits of `span` tokens."""
    query, tokens_per_block = query.float() * scale, latents.shape[1]
    partials, weights = [], []
    for tokens in torch.arange(length, device=query.device).split(span):
        keys = latents[block_ids[tokens // tokens_per_block], tokens % tokens_per_block].float()
        scores = query @ keys.T
        partials.append(scores.softmax(-1) @ keys[:, :rank])
        weights.append(scores.logsumexp(-1, keepdim=True))
    return (torch.stack(partials) * torch.stack(weights).softmax(0)).sum(0)


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _describe(tensor: Tensor) -> str:
    return f"{list(tensor.shape)} {str(tensor.dtype).removeprefix('torch.')} on {tensor.device}"


def _check_integers(name: str, tensor: Tensor, ndim: int, rows: int, device: torch.device) -> None:
    wanted = f"{name} must be [{rows}{', blocks' * (ndim - 1)}] int32 on {device}"
    _require(isinstance(tensor, Tensor), f"{wanted}, not a {type(tensor).__name__}")
    fits = tensor.ndim == ndim and len(tensor) == rows and tensor.dtype == torch.int32 and tensor.device == device
    _require(fits, f"{wanted}, not {_describe(tensor)}")


def _check_tensors(queries: Tensor, latents: Tensor, page_table: Tensor, lengths: Tensor, rank: int) -> None:
    _require(
        queries.ndim == 3 and queries.numel() and queries.dtype in _FLOATS,
        f"queries must be [batch, heads, width] float16, bfloat16 or float32, not {_describe(queries)}",
    )
    batch, _, width = queries.shape
    _require(batch <= MAX_SEQUENCES, f"a batch has 1 to {MAX_SEQUENCES} sequences, not {batch}")
    _require(0 < rank <= width, f"rank must be from 1 to the queries' width of {width}, not {rank}")
    alike = (latents.dtype, latents.device) == (queries.dtype, queries.device)
    _require(
        latents.ndim == 3 and latents.numel() and latents.shape[2] == width and alike,
        f"latents must be [blocks, tokens_per_block, {width}] with the queries' type and device, "
        f"but they are {_describe(latents)} and the queries {_describe(queries)}",
    )
    _require(latents[0].is_contiguous(), "each block of latents must be contiguous")
    _check_integers("page_table", page_table, 2, batch, queries.device)
    _check_integers("lengths", lengths, 1, batch, queries.device)


def _check_page_table(latents: Tensor, page_table: Tensor, lengths: Tensor) -> int:
    """Check the values in the block table and the lengths, and return the mean length."""
    num_blocks, tokens_per_block, _ = latents.shape
    capacity = page_table.shape[1] * tokens_per_block
    used = torch.arange(0, capacity, tokens_per_block, device=lengths.device) < lengths[:, None]
    invalid = (used & ((page_table < 0) | (page_table >= num_blocks))).sum()
    shortest, longest, total, num_invalid = torch.stack((lengths.min(), lengths.max(), lengths.sum(), invalid)).tolist()
    _require(
        shortest >= 0 and longest <= capacity,
        f"lengths must be from 0 to the {capacity} tokens that page_table holds, but run from {shortest} to {longest}",
    )
    _require(
        not num_invalid, f"{num_invalid} of page_table's entries in use are outside the {num_blocks} blocks of latents"
    )
    return int(total) // len(lengths)


def _callers_plan(
    splits: int | None, indptr: Tensor | None, batch: int, device: torch.device, *, read_values: bool
) -> SplitPlan:
    """Check the splits that the caller of `mla_decode` chose. Their values are checked only if `read_values`."""
    if splits is None:
        raise ValueError("num_kv_splits_indptr needs num_kv_splits, the most splits that any sequence has")
    _require(type(splits) is int and splits >= 1, f"num_kv_splits must be an int of at least 1, not {splits!r}")
    _require(batch * splits < 2**24, f"{batch} sequences of {splits} splits are too many: the limit is 2^24 in all")
    if indptr is None:
        return SplitPlan(splits, torch.arange(0, (batch + 1) * splits, splits, dtype=torch.int32, device=device))
    _check_integers("num_kv_splits_indptr", indptr, 1, batch + 1, device)
    if read_values:
        totals = indptr.tolist()
        _require(totals[0] == 0, f"num_kv_splits_indptr must start at 0, not {totals[0]}")
        for sequence in range(batch):
            count = totals[sequence + 1] - totals[sequence]
            if not 1 <= count <= splits:
                raise ValueError(
                    f"num_kv_splits_indptr gives sequence {sequence} {count} splits, "
                    f"but each needs from 1 to num_kv_splits, which is {splits}"
                )
    return SplitPlan(splits, indptr)
