"""The public MLA decode, in Triton and in PyTorch."""

import gc
import math
import subprocess
import sys

import pytest
import torch

from benchmarks.kernel_checks import Latents, integers
from shoal.kernels import mla_decode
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
    case = Latents(ReferenceOps(DEVICE, torch.float16), 16, [150, 2, 0, 65], page=3)
    indptr = integers(OPS, [0, 3, 8, 9, 10])
    case.assert_dense("uneven", case.decode(num_kv_splits=5, num_kv_splits_indptr=indptr, kernels=kernels))


@pytest.mark.parametrize(("heads", "splits"), [(16, 17), (40, None), (128, 2)])
def test_head_counts(kernels, heads, splits):
    case = Latents(ReferenceOps(DEVICE, torch.float16), heads, [70])
    case.assert_dense("even", case.decode(num_kv_splits=splits, kernels=kernels))


def test_exact_bits_depend_on_neither_the_batch_nor_the_page_size(kernels):
    alone, in_company = Latents(OPS, 2, [SEGMENT + 3], page=64), Latents(OPS, 2, [SEGMENT + 3, 0, 5], page=2)
    in_company.queries[0] = alone.queries[0]
    out = in_company.decode(exact=True, kernels=kernels)
    in_company.assert_dense("exact", out)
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


def splits(*totals, most=4):
    return {"num_kv_splits": most, "num_kv_splits_indptr": integers(OPS, totals)}


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"num_kv_splits": 0}, "at least 1, not 0"),
        ({"num_kv_splits": 2.0}, "an int of at least 1, not 2.0"),
        ({"num_kv_splits": 2**30}, "too many"),
        (splits(0, 1, 2, most=None), "needs num_kv_splits"),
        (splits(0, 1), r"must be \[3\] int32 on \S+ not \[2\]"),
        (splits(1, 2, 3), "start at 0, not 1"),
        (splits(0, 2, 2), "gives sequence 1 0 splits"),
        (splits(0, 2, 1), "gives sequence 1 -1 splits"),
        (splits(0, 5, 6), "gives sequence 0 5 splits"),
        ({"num_kv_splits": 1, "num_kv_splits_indptr": torch.arange(3)}, "int64"),
        ({"num_kv_splits": 1, "num_kv_splits_indptr": [0, 1, 2]}, "not a list"),
        ({"num_kv_splits": 2, "exact": True}, "exact=True cuts at fixed positions"),
        ({"lengths": integers(OPS, [9, 1])}, "the 8 tokens that the page table holds, but run from 1 to 9"),
        ({"lengths": integers(OPS, [-1, 1])}, "run from -1 to 1"),
        ({"lengths": integers(OPS, [5, 5])}, "1 of the page table's entries in use"),
        ({"page_table": integers(OPS, [0, 1])}, r"page_table must be \[2, pages\] int32"),
        ({"queries": torch.zeros(2, 576)}, r"queries must be \[batch, heads, width\]"),
        ({"latents": torch.zeros(3, 4, 512)}, r"latents must be \[pages, tokens_per_block, 576\]"),
        ({"latents": torch.zeros(3, 4, 576).half()}, "the queries' type"),
        ({"latents": torch.zeros(3, 8, 576, device=DEVICE)[:, ::2]}, "contiguous"),
        ({"scale": math.nan}, "scale must be positive"),
        ({"rank": 600}, "width of 576, not 600"),
        ({"kernels": "cuda"}, "not 'cuda'"),
    ],
)
def test_bad_arguments_are_refused_by_name(changes, complaint):
    arguments = {
        "queries": torch.zeros(2, 16, 576, device=DEVICE),
        "latents": torch.zeros(3, 4, 576, device=DEVICE),
        "page_table": integers(OPS, [0, 1, 2, -1]).view(2, 2),
        "lengths": integers(OPS, [5, 4]),
        "scale": 0.1,
    }
    assert mla_decode(**arguments).shape == (2, 16, 512)
    with pytest.raises(ValueError, match=complaint):
        mla_decode(**arguments | changes)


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
