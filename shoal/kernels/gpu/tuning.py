"""Tunes the Triton matmuls' tiles as a worker starts, on the model's own matrices.

For each shape and each bucket of row counts, the candidate tiles are timed and the fastest is saved in Triton's cache.
A tile is used only if it gives the bits of the shape's smallest default tile on this GPU. That is tested at every
start, for saved tiles too, so workers agree on every bit whatever each of them has measured, loaded or had time for.
Outside exact mode torch's matmul is a candidate too, and its bits are its own.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from time import monotonic, perf_counter

import torch
import triton
from torch import Tensor

from shoal.errors import ConfigError
from shoal.kernels.gpu.kernel_cache import load_tiles, save_tiles
from shoal.kernels.gpu.matmul_tiles import VENDOR, MatmulShape, MatmulUse, TileTable
from shoal.kernels.gpu.tiles import Tile
from shoal.kernels.ops import Matrix, Ops

_log = logging.getLogger(__name__)

TUNING_SECONDS = 60.0  # for one start, compiling included. The next start goes on where this one stopped
_MIN_GAIN = 1.03  # that a tile must have over the default, which is more than the noise of a timing
_CALLS = 8  # in one timed graph, each on another layer's weights, so that they come from memory and not from L2
_MEMORY_BOUND_ROWS = 1024  # with more, one call is enough
_TIMED_SECONDS = 0.004  # the replays of one round take about this long, which hides the wait for the event
_ROUNDS = 3


class _Trial:
    """Runs the op of one shape on random inputs, with any tile."""

    def __init__(self, ops: Ops, table: TileTable, shape: MatmulShape, use: MatmulUse) -> None:
        self._ops, self._table, self._shape = ops, table, shape
        self._layers = list(use.layers.values())
        self.smallest, last = table.smallest(shape), self._layers[0][-1]
        self._x = ops.empty((use.max_rows, shape.width), shape.dtype).normal_()
        if shape.top_k:
            # Under expert parallelism a row may choose more experts than are here. The others have the id -1.
            scores = ops.empty((use.max_rows, max(shape.count, shape.top_k)), torch.float32).uniform_()
            self._topk_weights, topk_ids = scores.topk(shape.top_k)
            self._topk_ids, width = topk_ids.where(topk_ids < shape.count, -1).int(), last.outputs
        else:
            width = shape.width + shape.count * (last.outputs - last.inputs)
        self._out = ops.empty((use.max_rows, width), shape.out_dtype)
        self._expected = self.run(self.smallest, use.max_rows).clone()
        self._verdicts = {self.smallest: True, VENDOR: True}

    def _call(self, matrices: tuple[Matrix, ...], rows: int) -> None:
        ops, x, out, matrix = self._ops, self._x[:rows], self._out[:rows], matrices[0]
        if self._shape.top_k:
            ops.experts(x, self._topk_ids[:rows], self._topk_weights[:rows], matrix, matrices[1], out, add=False)
        else:
            (ops.head_linear if matrix.count else ops.gated_linear if matrix.gated else ops.linear)(x, matrix, out)

    def run(self, tile: Tile, rows: int) -> Tensor:
        """Run the op once, which compiles its kernels, and return its output's bytes."""
        self._table.tuned[self._shape] = [tile]
        self._out[:rows].zero_()
        self._call(self._layers[0], rows)
        return self._out[:rows].view(torch.uint8)

    def accepts(self, tile: Tile) -> bool:
        """Whether a tile compiles, fits this GPU's shared memory, and gives the expected bits in the largest batch."""
        if tile not in self._verdicts:
            try:
                differs = self._ops.runtime.download((self.run(tile, len(self._x)) != self._expected).any())
            except (triton.TritonError, ConfigError) as error:  # the second is the start-up check's form of the first
                _log.info("%s is dropped for %s: %s", tile, self._shape, error)
                self._verdicts[tile] = False
            else:
                self._ops.runtime.record_event().synchronize()
                if differs:
                    _log.warning("%s is dropped for %s: it gives other bits on this GPU", tile, self._shape)
                self._verdicts[tile] = not differs
        return self._verdicts[tile]

    def seconds(self, tile: Tile, rows: int) -> float:
        """The time of some calls. They are replayed, because launching a small matmul takes longer than it runs."""

        def calls() -> None:
            for matrices in islice(cycle(self._layers), _CALLS if rows <= _MEMORY_BOUND_ROWS else 1):
                self._call(matrices, rows)

        self._table.tuned[self._shape] = [tile]
        replay = self._ops.capture(calls)
        self._time(replay, 1)  # the first replay also uploads the graph
        replays = int(_TIMED_SECONDS / self._time(replay, 2)) + 1
        return min(self._time(replay, replays) for _ in range(_ROUNDS))

    def _time(self, replay: Callable[[], None], replays: int) -> float:
        start = perf_counter()
        for _ in range(replays):
            replay()
        self._ops.runtime.record_event().synchronize()
        return (perf_counter() - start) / replays


def _fastest(trial: _Trial, candidates: list[Tile], rows: int, deadline: float) -> Tile | None:
    """The fastest candidate that is accepted, or None if the time ran out. The first wins a near tie."""
    accepted = []
    for tile in candidates:
        if monotonic() >= deadline:
            return None
        accepted += [tile] * trial.accepts(tile)
    if len(accepted) < 2:
        return next(iter(accepted), trial.smallest)
    return min(accepted, key=lambda tile: trial.seconds(tile, rows) * (1 if tile is accepted[0] else _MIN_GAIN))


def _tune_shape(ops: Ops, table: TileTable, shape: MatmulShape, use: MatmulUse, deadline: float) -> None:
    trial, key = _Trial(ops, table, shape, use), f"{ops.build} {ops.exact} {table.gpu} {shape}"
    saved = load_tiles(key)
    measured, chosen = list(saved), []
    for bucket, rows in enumerate(shape.bucket_sizes(use.max_rows)):
        candidates = table.candidates(shape, rows)
        tile = saved[bucket] if bucket < len(saved) else None
        if tile is None or tile not in (*candidates, trial.smallest) or not trial.accepts(tile):
            if tile := _fastest(trial, candidates, rows, deadline):
                measured[bucket : bucket + 1] = [tile]
            else:
                tile = candidates[0] if trial.accepts(candidates[0]) else trial.smallest
        trial.run(tile, rows)  # so that no matmul is compiled while serving
        chosen.append(tile)
    table.tuned[shape] = chosen
    if measured != saved:
        save_tiles(key, measured)


@contextmanager
def tuning(ops: Ops, table: TileTable, seconds: float) -> Iterator[None]:
    """Note the Triton matmuls that run within the block, and then fill the table for them.

    No timing starts after `seconds`. A bucket that has none by then, and none saved, keeps its default tile.
    """
    uses: dict[MatmulShape, MatmulUse] = {}
    table.uses = uses
    try:
        yield
    finally:
        table.uses = None
    deadline = monotonic() + seconds
    for shape in sorted(uses, key=lambda shape: shape.may_use_vendor):  # those have a good default, and come last
        _tune_shape(ops, table, shape, uses[shape], deadline)
