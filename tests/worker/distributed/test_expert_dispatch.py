"""The expert dispatchers by themselves, over Gloo, with experts that multiply a token by a number."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.distributed as dist

from shoal.worker.distributed.expert_dispatch import AllGatherDispatcher, AllToAllDispatcher
from shoal.worker.distributed.groups import init_groups
from shoal.worker.distributed.parallel_config import ParallelConfig

NUM_LOCAL, TOP_K = 2, 3


def run_worker(store, dispatcher_of, rows_by_worker, rank):
    """Check one worker's output. Its last row is padding. Returns how many pairs its experts computed."""
    parallel, rows = ParallelConfig(ep_rank=rank, ep_size=len(rows_by_worker)), rows_by_worker[rank]
    group, computed = init_groups(parallel, store, "127.0.0.1", torch.device("cpu"), b"secret")[1], []

    def experts(x, ids, weights, out, add):
        computed.append(int((ids >= 0).sum()))
        out.copy_(x * ((rank * NUM_LOCAL + ids + 1) * weights * (ids >= 0)).sum(1, keepdim=True))

    random = partial(torch.rand, generator=torch.Generator().manual_seed(rank))
    x, before, weights = random(rows, 4), random(rows, 4), random(rows, TOP_K)
    ids = random(rows, group.size * NUM_LOCAL).topk(TOP_K).indices.sort().values.int()
    dispatcher = dispatcher_of(group)
    dispatcher.plan(torch.tensor([0] * (rows - 1) + [-1]), rows_by_worker)
    dispatcher(experts, NUM_LOCAL, x, ids, weights, out := before.clone(), True)
    torch.testing.assert_close(out[:-1], (before + x * ((ids + 1) * weights).sum(1, keepdim=True))[:-1])
    return sum(computed), group  # whose connections stay open until all have ended


@pytest.mark.parametrize("rows_by_worker", [[4, 4, 4], [7, 1, 3]], ids=["equal", "unequal"])
@pytest.mark.parametrize(
    ("dispatcher_of", "skipped_rows"),
    [
        (AllToAllDispatcher, 0),
        (partial(AllGatherDispatcher, exact=True), 3),
        (partial(AllGatherDispatcher, exact=False), 3),
    ],
    ids=["all-to-all", "all-gather-exact", "all-gather"],
)
def test_each_pair_is_computed_once_and_returned_to_its_row(dispatcher_of, skipped_rows, rows_by_worker):
    with ThreadPoolExecutor(3) as threads:
        results = list(threads.map(partial(run_worker, dist.HashStore(), dispatcher_of, rows_by_worker), range(3)))
    assert sum(pairs for pairs, _ in results) == TOP_K * (sum(rows_by_worker) - skipped_rows)
