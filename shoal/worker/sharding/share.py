"""Where a process stands among those that hold one model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Share:
    shard: int = 0  # of its rank, whose processes divide every large tensor. The first one plans for them all
    shards: int = 1
    rank: int = 0  # among those that divide the experts
    ranks: int = 1


WHOLE = Share()
