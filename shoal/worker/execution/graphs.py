"""Chooses between running a forward pass eagerly and replaying a captured one.

A graph is what `Ops.capture` returns: a CUDA graph on a GPU, and a recorded list of ops for the C kernels on a CPU.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

from shoal.kernels.device import DeviceRuntime, GpuRuntime
from shoal.kernels.ops import Ops
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.execution.forward_batch import BatchLayout, InputBuffers
from shoal.worker.execution.forward_pass import ForwardPass

_MAX_MIXED_GRAPHS = 4  # the chunks of a long prompt repeat one shape

Graph = Callable[[], None]


def can_capture(runtime: DeviceRuntime, parallel: ParallelConfig) -> bool:
    """Whether the collectives in a forward pass allow it to be captured.

    A CUDA graph can hold NCCL's all-reduce, but a CPU's list of ops holds no collective. Expert parallelism reads the
    sizes of its all-to-all on the host, which no graph can do.
    """
    return parallel.ep_size == 1 and (parallel.tp_size == 1 or isinstance(runtime, GpuRuntime))


class GraphDispatcher:
    """Stages a step's inputs and runs its forward pass, from a graph if there is one for its shape.

    A decode step is padded to the next of `capture_sizes`; with none, every step runs eagerly. Other steps are captured
    by their exact shape, and only on a backend that captures cheaply.
    """

    def __init__(self, ops: Ops, forward: ForwardPass, inputs: InputBuffers, capture_sizes: Sequence[int]) -> None:
        self.capture_sizes = capture_sizes
        self._ops = ops
        self._forward = forward
        self._inputs = inputs
        self._decode_graphs: dict[int, Graph] = {}
        self._mixed_graph = lru_cache(_MAX_MIXED_GRAPHS)(self._capture_mixed)
        if capture_sizes and not ops.captures_cheaply:  # a CUDA graph is too slow to capture while serving
            inputs.stage_padding(capture_sizes[-1])  # capturing runs the step, which must not write to the cache
            for num_rows in reversed(capture_sizes):
                self.decode_graph(num_rows)

    def release(self) -> None:
        """Free the decode graphs, and run all later steps eagerly."""
        self.capture_sizes = ()
        self._decode_graphs.clear()

    def decode_graph(self, num_rows: int) -> Graph:
        """The graph of a decode step with that many rows, captured on first use."""
        if num_rows not in self._decode_graphs:
            run = partial(self._forward, *self._inputs.decode_batch(num_rows))
            self._decode_graphs[num_rows] = self._ops.capture(run)
        return self._decode_graphs[num_rows]

    def _capture_mixed(self, num_rows: int, num_reqs: int, max_query_len: int) -> Graph:
        return self._ops.capture(partial(self._forward, *self._inputs.mixed_batch(num_rows, num_reqs, max_query_len)))

    def run(self, layout: BatchLayout, is_decode: bool) -> None:
        """Run a step's forward pass. `is_decode` says that each row can be treated as a sequence of its own."""
        inputs, num_tokens = self._inputs, layout.num_tokens
        if is_decode and (padded := next((size for size in self.capture_sizes if size >= num_tokens), 0)):
            inputs.stage_tokens(layout, padded)
            return self.decode_graph(padded)()
        inputs.stage_tokens(layout, num_tokens)
        inputs.stage_query_start_loc(layout)
        shape = num_tokens, len(layout.query_lens), int(layout.query_lens.max())
        if self.capture_sizes and self._ops.captures_cheaply:
            return self._mixed_graph(*shape)()
        self._forward(*inputs.mixed_batch(*shape))

    def run_dummy_batch(self) -> None:
        """Run a forward pass on one row of padding, in order to take part in the other workers' collectives."""
        self._inputs.stage_padding(1)
        self._forward(*self._inputs.decode_batch(1))
