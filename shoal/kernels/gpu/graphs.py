"""CUDA graphs, which repeat a step's launches without Python."""

import gc
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Replay:
    """A captured CUDA graph, which is replayed by calling it."""

    graph: torch.cuda.CUDAGraph
    owners: object  # a graph holds bare addresses, so this keeps the memory behind them alive

    def __call__(self) -> None:
        self.graph.replay()


class GraphCapturer:
    """Captures graphs that share one memory pool, on the current device."""

    def __init__(self) -> None:
        self._stream: torch.cuda.Stream | None = None  # a pool's memory is reused only within one stream
        self._pool_owner: torch.cuda.CUDAGraph | None = None  # a pool cannot outlive its last graph

    def capture(self, run: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Execute `run` once as a warm-up, then capture it."""
        if self._stream is None:
            self._stream = torch.cuda.Stream()
        # Compiling a kernel, loading it and making this stream's BLAS workspace cannot be captured.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()
        self._stream.synchronize()

        graph = torch.cuda.CUDAGraph()
        pool = None if self._pool_owner is None else self._pool_owner.pool()
        collecting = gc.isenabled()
        gc.disable()  # collecting an old graph would spoil the capture
        try:
            # So would a CUDA call from any other thread, in the default mode.
            with torch.cuda.graph(graph, pool=pool, stream=self._stream, capture_error_mode="thread_local"):
                run()
        finally:
            if collecting:
                gc.enable()
        if self._pool_owner is None:
            self._pool_owner = graph
        return graph
