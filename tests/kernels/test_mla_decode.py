"""The public MLA decode, in Triton and in PyTorch."""

import gc
import math
import subprocess
import sys

import pytest
import torch

from shoal.kernels import mla_decode
from shoal.kernels.checks import MlaDecodeInputs, integers
from shoal.kernels.mla import plan_splits
from shoal.kernels.ops import SEGMENT
from shoal.kernels.reference import ReferenceOps
from tests.kernels.gpu_backend import DEVICE, triton_ops

OPS = ReferenceOps(DEVICE, torch.float32)


@pytest.fixture(params=["torch", "triton"])
def kernels(request):
    if request.param == "triton":
        triton_ops()
    return request.param


def test_uneven_splits_and_more_splits_than_tokens(kernels):
    case = MlaDecodeInputs(ReferenceOps(DEVICE, torch.float16), 16, [150, 2, 0, 65], tokens_per_block=3)
    indptr = integers(OPS, [0, 3, 8, 9, 10])
    case.assert_dense("uneven", case.decode(num_kv_splits=5, num_kv_splits_indptr=indptr, kernels=kernels))


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "splits"), [(16, 17), (40, None), (128, 2)])
def test_head_counts(kernels, heads, splits):
    case = MlaDecodeInputs(ReferenceOps(DEVICE, torch.float16), heads, [70])
    case.assert_dense("even", case.decode(num_kv_splits=splits, kernels=kernels))


def test_exact_bits_depend_on_neither_the_batch_nor_the_block_size(kernels):
    """In Triton's interpreter, the matrix products are float64: see gpu_backend.py."""
    alone, in_batch = (
        MlaDecodeInputs(OPS, 2, [SEGMENT + 3], tokens_per_block=64),
        MlaDecodeInputs(OPS, 2, [SEGMENT + 3, 0, 5], tokens_per_block=2),
    )
    in_batch.queries[0] = alone.queries[0]
    out = in_batch.decode(exact=True, kernels=kernels)
    in_batch.assert_dense("exact", out)
    assert torch.equal(alone.decode(exact=True, kernels=kernels), out[:1])


def test_the_planner_fills_whole_waves():
    plans = [plan_splits(batch, 4096, 132, DEVICE) for batch in (16, 32, 64, 128)]
    assert [plan.num_kv_splits for plan in plans] == [8, 4, 2, 1]
    assert plans[0].num_kv_splits_indptr.tolist() == list(range(0, 129, 8))
    assert [plan_splits(1, length, 132, DEVICE).num_kv_splits for length in (0, 10**6)] == [1, 16]
    assert plan_splits(16, 4096, 132, DEVICE) is plans[0]


def test_a_plan_in_use_survives_a_thousand_other_shapes():
    table = plan_splits(16, 4096, 132, DEVICE).num_kv_splits_indptr
    address, expected = table.data_ptr(), table.tolist()  # a graph keeps no more than the address
    memory = torch.multiprocessing.reductions.StorageWeakRef(table.untyped_storage())
    del table
    others = [plan_splits(batch, 3 * batch, 132, DEVICE).num_kv_splits_indptr for batch in range(1, 1001)]
    assert len({other.untyped_storage().data_ptr() for other in others}) == 1
    assert plan_splits.cache_info().currsize < 1000
    del others
    plan_splits.cache_clear()
    gc.collect()

    assert not memory.expired()
    again = plan_splits(16, 4096, 132, DEVICE).num_kv_splits_indptr
    assert (again.data_ptr(), again.tolist()) == (address, expected)


def splits(*totals, max_splits=4):
    return {"num_kv_splits": max_splits, "num_kv_splits_indptr": integers(OPS, totals)}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_kv_splits": 0}, "at least 1, not 0"),
        ({"num_kv_splits": 2.0}, "an int of at least 1, not 2.0"),
        ({"num_kv_splits": 2**30}, "too many"),
        (splits(0, 1, 2, max_splits=None), "needs num_kv_splits"),
        (splits(0, 1), r"must be \[3\] int32 on \S+ not \[2\]"),
        (splits(1, 2, 3), "start at 0, not 1"),
        (splits(0, 2, 2), "gives sequence 1 0 splits"),
        (splits(0, 2, 1), "gives sequence 1 -1 splits"),
        (splits(0, 5, 6), "gives sequence 0 5 splits"),
        ({"num_kv_splits": 1, "num_kv_splits_indptr": torch.arange(3)}, "int64"),
        ({"num_kv_splits": 1, "num_kv_splits_indptr": [0, 1, 2]}, "not a list"),
        ({"num_kv_splits": 2, "exact": True}, "exact=True cuts at fixed positions"),
        ({"lengths": integers(OPS, [9, 1])}, "the 8 tokens that page_table holds, but run from 1 to 9"),
        ({"lengths": integers(OPS, [-1, 1])}, "run from -1 to 1"),
        ({"lengths": integers(OPS, [5, 5])}, "1 of page_table's entries in use"),
        ({"page_table": integers(OPS, [0, 1])}, r"page_table must be \[2, blocks\] int32"),
        ({"queries": torch.zeros(2, 576)}, r"queries must be \[batch, heads, width\]"),
        ({"latents": torch.zeros(3, 4, 512)}, r"latents must be \[blocks, tokens_per_block, 576\]"),
        ({"latents": torch.zeros(3, 4, 576).half()}, "the queries' type"),
        ({"latents": torch.zeros(3, 8, 576, device=DEVICE)[:, ::2]}, "contiguous"),
        ({"scale": math.nan}, "scale must be positive"),
        ({"rank": 600}, "width of 576, not 600"),
        ({"kernels": "cuda"}, "not 'cuda'"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, message):
    arguments = {
        "queries": torch.zeros(2, 16, 576, device=DEVICE),
        "latents": torch.zeros(3, 4, 576, device=DEVICE),
        "page_table": integers(OPS, [0, 1, 2, -1]).view(2, 2),
        "lengths": integers(OPS, [5, 4]),
        "scale": 0.1,
    }
    assert mla_decode(**arguments).shape == (2, 16, 512)
    with pytest.raises(ValueError, match=message):
        mla_decode(**arguments | changes)


@pytest.mark.slow
def test_it_loads_on_first_use_and_runs_without_triton():
    script = """
import sys, shoal.kernels
assert "torch" not in sys.modules
sys.modules["triton"] = None  # importing it fails
import torch
ones, one = torch.ones(1, 2, 576), torch.ones(1, dtype=torch.int32)
assert (shoal.kernels.mla_decode(ones, ones, 0 * one[None], one, 0.1, num_kv_splits=3) == 1).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
