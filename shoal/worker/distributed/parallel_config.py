"""Where a process stands among those that hold one model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ParallelConfig:
    tp_rank: int = 0  # of its rank, whose processes divide every large tensor. The first one plans for them all
    tp_size: int = 1
    ep_rank: int = 0  # among those that divide the experts
    ep_size: int = 1


SINGLE_PROCESS = ParallelConfig()
