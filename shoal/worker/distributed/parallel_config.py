"""A process's coordinates under tensor parallelism (TP) and expert parallelism (EP)."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelConfig:
    """Which part of the model a process holds. A worker is `tp_size` processes, called shards."""

    tp_rank: int = 0  # the shard's index in its worker. Shard 0 schedules the steps for all of them
    tp_size: int = 1
    ep_rank: int = 0  # the worker's index among those that divide the experts
    ep_size: int = 1


SINGLE_PROCESS = ParallelConfig()
