"""Workers that share a model, without Ray: each process is a thread here, and they talk through Gloo on loopback."""

import queue
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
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

CPU = torch.device("cpu")


class _DoneError(Exception):
    pass


def _stop(_):
    raise _DoneError


class Sharded:
    def __init__(self, model, shards=1, ranks=1, **settings):
        self._config = EngineConfig.from_dict({"model": str(model), "kv_max_tokens": 4096} | settings)
        self._shares = [
            ParallelConfig(shard, shards, rank, ranks) for rank, shard in product(range(ranks), range(shards))
        ]
        self._board, self._inboxes = dist.HashStore(), [queue.SimpleQueue() for _ in range(ranks)]
        self._threads = ThreadPoolExecutor(len(self._shares))
        self._groups, self.processes = zip(*self._threads.map(self._build, self._shares), strict=True)
        self.workers = self.processes[::shards]

    def _build(self, parallel):
        def wake(vote):
            for rank, inbox in enumerate(self._inboxes):
                inbox.put(vote if rank != parallel.ep_rank else -1)

        groups = ProcessGroups(parallel, *init_groups(parallel, self._board, "127.0.0.1", CPU, b"secret"), wake)
        return groups, build_worker(self._config, Checkpoint.pin(self._config.model, None), CPU, groups=groups)

    def run(self, *loads):
        """Each load is a list of requests for one rank. Returns all of their answers, in order."""
        answers = {each.id: Answer() for load in loads for each in load}
        for worker, load in zip(self.workers, loads, strict=False):
            for each in load:
                worker.core.scheduler.add(each)
        running = [
            self._threads.submit(self._live, *each, answers) for each in zip(self._groups, self.processes, strict=True)
        ]
        for ended in wait(running, return_when="FIRST_EXCEPTION").done:
            ended.result()
        assert not any(worker.core.scheduler.cache.stats()["used_num_blocks"] for worker in self.workers)
        return list(answers.values())

    def _live(self, groups, worker, answers):
        if groups.parallel.tp_rank:
            with suppress(_DoneError):
                follow(worker.runner, groups.tp, _stop)
            return
        while True:
            for output in worker.core.step():
                answers[output.request_id].add(output)
            if worker.core.stalled:
                if worker.core.idle and all(answer.finish_reason for answer in answers.values()):
                    break
                with suppress(queue.Empty):
                    vote = self._inboxes[groups.parallel.ep_rank].get(timeout=0.001)
                    worker.lockstep.call(vote)
        for shard in range(1, groups.parallel.tp_size):
            groups.tp.send(Step(isolated="stop"), shard)
