"""CUDA graphs, which repeat a step's launches without Python."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from weakref import WeakSet

from shoal.kernels.device import GpuRuntime, Graph


def graph_sizes(max_rows: int) -> Sequence[int]:
    """The row counts for which a GPU captures decode steps, ascending to `max_rows`."""
    sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, max_rows, 64))
    return (*(size for size in sizes if size < max_rows), max_rows)


@dataclass(frozen=True, eq=False)
class Replay:
    """A captured graph, which is replayed by calling it."""

    graph: Graph
    owners: object  # a graph holds bare addresses, so this keeps the memory behind them alive

    def __call__(self) -> None:
        self.graph.replay()


class GraphCapturer:
    """Captures graphs that share one memory pool.

    They share their stream's BLAS workspace too, which torch frees with any one of them. So once a graph has been
    dropped, none that was captured before may be replayed.
    """

    def __init__(self, runtime: GpuRuntime) -> None:
        self._runtime = runtime
        self._stream = runtime.new_stream()  # a pool's memory is reused only within one stream
        self._replays: WeakSet[Replay] = WeakSet()  # a pool ends with its last graph, and the next graph starts one

    def capture(self, run: Callable[[], None], owner: object) -> Replay:
        """Execute `run` once as a warm-up, then capture it. `owner` holds any memory that `run` uses and does not."""
        runtime = self._runtime
        # Compiling a kernel, loading it and making this stream's BLAS workspace cannot be captured.
        inputs_ready = runtime.record_event()
        with runtime.use_stream(self._stream):
            runtime.wait_event(inputs_ready)
            run()
            runtime.record_event().synchronize()

        collecting = gc.isenabled()
        gc.disable()  # collecting an old graph would spoil the capture
        try:
            graph = runtime.capture(run, self._stream, next((replay.graph for replay in self._replays), None))
        finally:
            if collecting:
                gc.enable()
        self._replays.add(replay := Replay(graph, owners=(owner, run)))
        return replay
