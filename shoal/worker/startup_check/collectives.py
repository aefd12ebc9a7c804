"""The check of NCCL's collectives. Where GPUs cannot reach each other as they claim to, those hang or give garbage."""

import threading
from concurrent.futures import Future

import torch
from torch import Tensor

from shoal.kernels.ops import Ops
from shoal.worker.distributed.groups import ProcessGroup, ProcessGroups
from shoal.worker.startup_check.compare import MismatchError, describe_difference

_TIMEOUT_SECONDS = 180.0  # the first collective also connects the GPUs, which can take a minute across nodes
_VALUES = 1 << 18  # in one message, which is enough for NCCL to use several channels


def _require_equal(name: str, actual: Tensor, expected: Tensor) -> None:
    if difference := describe_difference(actual.cpu(), expected):
        raise MismatchError(f"{name} of {_VALUES} float32 values gave a wrong result ({difference})")


def _check_group(ops: Ops, group: ProcessGroup, *, all_to_all: bool) -> None:
    """Run all of the collectives before comparing any, so that no process is left waiting in one."""
    values = torch.arange(_VALUES) % 251 + 256.0 * torch.arange(group.size)[:, None]  # whose sums are exact
    own = ops.empty((_VALUES,), torch.float32).copy_(values[group.rank])
    results = [("an all-gather", group.all_gather(own), values)]
    if all_to_all:
        sent, sizes = ops.empty(values.shape, torch.float32).copy_(own), [1] * group.size
        results.append(("an all-to-all", group.all_to_all(sent, sizes, sizes), values))
    group.all_reduce(own, in_rank_order=False)
    for result in (*results, ("an all-reduce", own, values.sum(0))):
        _require_equal(*result)


def check_collectives(ops: Ops, groups: ProcessGroups) -> None:
    """Raise MismatchError if a collective on the device is wrong or hangs. All processes of the groups must call it.

    A hung collective cannot be interrupted, so they run on a thread that is then left behind.
    """
    errors: Future[list[Exception]] = Future()

    def check() -> None:
        found = []
        for group in (groups.tp, groups.ep):
            try:
                if group.size > 1:
                    _check_group(ops, group, all_to_all=group is groups.ep)
            except Exception as error:
                found.append(error)
        errors.set_result(found)

    threading.Thread(target=check, name="shoal-collectives-check", daemon=True).start()
    try:
        found = errors.result(_TIMEOUT_SECONDS)
    except TimeoutError:
        raise MismatchError(f"they did not end in {_TIMEOUT_SECONDS:g} s") from None
    if found:
        raise found[0]
