"""Tensor- and expert-parallel workers without Ray: each process is a thread, and they use Gloo on loopback."""

import queue
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext, suppress
from itertools import product

import torch
import torch.distributed as dist

from shoal.config import EngineConfig
from shoal.worker.build import build_worker
from shoal.worker.distributed.groups import ProcessGroups, init_groups
from shoal.worker.distributed.leader import follow
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.step import Step
from tests.worker.driver import Answer
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedGroup, SimulatedOps

CPU = torch.device("cpu")


class _DoneError(Exception):
    pass


def _stop(_):
    raise _DoneError


class Sharded:
    """`ep_size` workers of `tp_size` shards each. `workers` are their first shards, and `processes` are all.

    With `on_gpus`, each process has a simulated GPU.
    """

    def __init__(self, model, tp_size=1, ep_size=1, *, on_gpus=False, **settings):
        self._on_gpus = on_gpus
        self._config = EngineConfig.from_dict({"model": str(model), "kv_max_tokens": 4096} | settings)
        self._parallel_configs = [
            ParallelConfig(tp_rank, tp_size, ep_rank, ep_size)
            for ep_rank, tp_rank in product(range(ep_size), range(tp_size))
        ]
        self._store, self._inboxes = dist.HashStore(), [queue.SimpleQueue() for _ in range(ep_size)]
        self._threads = ThreadPoolExecutor(len(self._parallel_configs))
        self._groups, self.processes = zip(*self._threads.map(self._build, self._parallel_configs), strict=True)
        self.workers = self.processes[::tp_size]

    def _build(self, parallel):
        def wake(vote):
            for rank, inbox in enumerate(self._inboxes):
                inbox.put(vote if rank != parallel.ep_rank else -1)

        tp, ep = init_groups(parallel, self._store, "127.0.0.1", CPU, b"secret")
        checkpoint = Checkpoint.pin(self._config.model, None)
        if not self._on_gpus:
            groups = ProcessGroups(parallel, tp, ep, wake)
            return groups, build_worker(self._config, checkpoint, CPU, groups=groups)
        with SimulatedGpu(blocking=bool(self._config.startup_check)) as gpu:
            groups = ProcessGroups(parallel, *(SimulatedGroup(**vars(each), gpu=gpu) for each in (tp, ep)), wake)
            ops = SimulatedOps(gpu)
            return groups, build_worker(self._config, checkpoint, torch.device("cuda"), ops=ops, groups=groups)

    def run(self, *loads):
        """Each load is a list of requests for one worker. Returns all of their answers, in order."""
        answers = {each.id: Answer() for load in loads for each in load}
        for worker, load in zip(self.workers, loads, strict=False):
            for each in load:
                worker.core.add(each)
        running = [
            self._threads.submit(self._run_on_device, *each, answers)
            for each in zip(self._groups, self.processes, strict=True)
        ]
        for ended in wait(running, return_when="FIRST_EXCEPTION").done:
            ended.result()
        assert not any(worker.core.scheduler.cache.stats()["used_num_blocks"] for worker in self.workers)
        return list(answers.values())

    def _run_on_device(self, groups, worker, answers):
        with worker.ops.runtime if self._on_gpus else nullcontext():
            self._run_process(groups, worker, answers)

    def _run_process(self, groups, worker, answers):
        if groups.parallel.tp_rank:
            with suppress(_DoneError):
                follow(worker.runner, groups.tp, _stop)
            return
        while True:
            for output in worker.core.step():
                answers[output.request_id].add(output)
            if worker.core.is_stalled:
                if worker.core.is_idle and all(answer.finish_reason for answer in answers.values()):
                    break
                with suppress(queue.Empty):
                    vote = self._inboxes[groups.parallel.ep_rank].get(timeout=0.001)
                    worker.core.wake(vote)
        for shard in range(1, groups.parallel.tp_size):
            groups.tp.send(Step(isolated="stop"), shard)
