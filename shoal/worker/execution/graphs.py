"""Chooses between running a step eagerly and replaying it from graphs.

A graph is what `Ops.capture` returns: a CUDA graph on a GPU, and a recorded list of ops for the C kernels on a CPU. A
step has three parts, and a GPU has graphs for each:

    forward pass    by the number of tokens, for decode steps and for short steps with prefills
    logits          by the number of sampled rows, which is far below that of the tokens in a step with prefills
    sampling        the same. Grammar masks and penalties are applied before it, outside any graph

A CPU captures only the forward pass. If it skips the last layer for some rows, that layer runs eagerly on the others.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from shoal.kernels.device import DeviceRuntime, GpuRuntime
from shoal.kernels.ops import ForwardBatch, Ops
from shoal.worker.distributed.groups import ProcessGroup
from shoal.worker.distributed.parallel_config import SINGLE_PROCESS, ParallelConfig
from shoal.worker.execution.forward_batch import BatchLayout, BatchShape, InputBuffers
from shoal.worker.execution.forward_pass import ForwardPass
from shoal.worker.execution.sampler import Sampler
from shoal.worker.memory.limits import StepLimits

_MAX_MIXED_ROWS = 512  # a longer step keeps a GPU busy for as long as Python takes to launch the next
_MAX_EXACT_SHAPES = 4  # that a CPU keeps: the chunks of a long prompt repeat one shape

Graph = Callable[[], None]


def can_capture(runtime: DeviceRuntime, parallel: ParallelConfig) -> bool:
    """Whether a step's collectives allow it to be captured. A CUDA graph can hold NCCL's, and a list of ops none."""
    return parallel == SINGLE_PROCESS or isinstance(runtime, GpuRuntime)


def _padded(sizes: Sequence[int], num_rows: int) -> int | None:
    """The smallest of the ascending sizes that holds so many rows."""
    return sizes[bisect_left(sizes, num_rows)] if sizes and num_rows <= sizes[-1] else None


class GraphDispatcher:
    """Runs each part of a step from a graph if there is one for its shape, and otherwise eagerly.

    A GPU captures all of its graphs here, and pads a step to the next size that has one. A CPU captures a step when it
    first has that exact shape. `capture_sizes` are the sizes of decode steps; with none, every step runs eagerly.
    """

    def __init__(
        self,
        ops: Ops,
        forward: ForwardPass,
        inputs: InputBuffers,
        sampler: Sampler,
        limits: StepLimits,
        ep_group: ProcessGroup,
        *,
        use_graphs: bool,
    ) -> None:
        max_tokens = limits.max_num_batched_tokens
        self.capture_sizes = ops.capture_sizes(min(limits.max_num_logits, max_tokens)) if use_graphs else ()
        self._ops = ops
        self._forward = forward
        self._inputs = inputs
        self._sampler = sampler
        self._max_num_seqs = limits.max_num_seqs
        self._ep_group = ep_group if ep_group.size > 1 and isinstance(ops.runtime, GpuRuntime) else None
        self._mixed_sizes: Sequence[int] = ()
        self._forward_graphs: dict[BatchShape, Graph] = {}
        self._logits_graphs: dict[int, Graph] = {}
        self._sampling_graphs: dict[int, Graph] = {}
        self._exact_shape_graph = lru_cache(_MAX_EXACT_SHAPES)(self._capture)
        if self.capture_sizes and not ops.captures_cheaply:  # a CUDA graph is too slow to capture while serving
            self._mixed_sizes = [size for size in ops.capture_sizes(min(max_tokens, _MAX_MIXED_ROWS)) if size > 1]
            self._capture_all()

    def _capture_all(self) -> None:
        """Capture the largest shapes first, so that the others reuse their memory."""
        self._sampler.stage_padding()  # capturing runs the step, which must write neither tokens nor KV
        self._inputs.upload_padding()
        shapes = [*map(self._mixed_shape, self._mixed_sizes), *map(BatchShape.of_decode, self.capture_sizes)]
        for shape in sorted(shapes, reverse=True):
            self._forward_graph(shape)
        for size in reversed(self.capture_sizes if self._sampler.has_logits else ()):
            self._logits_graphs[size] = self._ops.capture(partial(self._sampler.compute_logits, size))
            self._sampling_graphs[size] = self._ops.capture(partial(self._sampler.draw_tokens, size))

    def release(self) -> None:
        """Free the graphs, and run all later steps eagerly."""
        self.capture_sizes = ()
        for graphs in (self._forward_graphs, self._logits_graphs, self._sampling_graphs):
            graphs.clear()

    def decode_graph(self, num_rows: int) -> Graph:
        """The graph of a decode step's forward pass with that many rows."""
        return self._forward_graph(BatchShape.of_decode(num_rows))

    def _forward_graph(self, shape: BatchShape) -> Graph:
        if shape not in self._forward_graphs:
            self._forward_graphs[shape] = self._capture(self._forward, shape)
        return self._forward_graphs[shape]

    def _capture(self, forward: Callable[[Tensor, ForwardBatch], None], shape: BatchShape) -> Graph:
        return self._ops.capture(partial(forward, *self._inputs.batch(shape)))

    def _mixed_shape(self, num_rows: int) -> BatchShape:
        """The shape that holds any step of up to so many tokens."""
        return BatchShape(num_rows, min(num_rows, self._max_num_seqs), max_query_len=num_rows)

    def choose_forward(
        self, layout: BatchLayout, is_decode: bool, output_rows: Sequence[int] | None = None
    ) -> tuple[BatchShape, Callable[[], None]]:
        """Return the shape in which to stage a step's inputs, and a function that then runs its forward pass.

        `is_decode` says that each row can be treated as a sequence of its own. Expert-parallel workers on GPUs must
        all call this for each step. They choose together, since NCCL needs them all to replay the same graph or none.
        Only a CPU may give `output_rows`, which makes the other rows skip the last layer.
        """
        shape, rows_by_worker = layout.shape, None
        if output_rows is not None:
            return shape, partial(self._forward_for_rows, shape, output_rows)
        num_rows = shape.num_rows
        if self._ep_group:
            rows_by_worker, decodes = self._ep_group.all_gather(torch.tensor([num_rows, is_decode])).T.tolist()
            num_rows, is_decode = max(rows_by_worker), all(decodes)
        if self.capture_sizes:
            if is_decode and (size := _padded(self.capture_sizes, num_rows)):
                return BatchShape.of_decode(size), self.decode_graph(size)
            if size := _padded(self._mixed_sizes, num_rows):
                return self._mixed_shape(size), self._forward_graph(self._mixed_shape(size))
            if self._ops.captures_cheaply:
                return shape, self._exact_shape_graph(self._forward, shape)
        return shape, partial(self._forward, *self._inputs.batch(shape, layout), rows_by_worker)

    def _forward_for_rows(self, shape: BatchShape, rows: Sequence[int]) -> None:
        input_ids, batch = self._inputs.batch(shape)
        if self.capture_sizes:
            self._exact_shape_graph(self._forward.fill_cache, shape)()
        else:
            self._forward.fill_cache(input_ids, batch)
        self._forward.finish_rows(batch, rows)

    def compute_logits(self, num_rows: int) -> None:
        self._run_padded(self._logits_graphs, self._sampler.compute_logits, num_rows)

    def draw_tokens(self, num_rows: int) -> None:
        self._run_padded(self._sampling_graphs, self._sampler.draw_tokens, num_rows)

    def _run_padded(self, graphs: dict[int, Graph], eager: Callable[[int], None], num_rows: int) -> None:
        if graphs and (size := _padded(self.capture_sizes, num_rows)):
            graphs[size]()
        else:
            eager(num_rows)
