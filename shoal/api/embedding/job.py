"""A running embedding request: its inputs go to the cluster, and their means come back as one matrix."""

import asyncio
import uuid
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt

from shoal.api.embedding.pooling_config import PoolingConfig
from shoal.api.monitoring.metrics import Metrics, RequestMetrics
from shoal.api.results import Embeddings, Usage, version_runs
from shoal.cluster.supervision.tracker_protocols import Tracker
from shoal.errors import ShoalError
from shoal.request import Output, PoolingParams, Request

if TYPE_CHECKING:
    from shoal.tracing.spans import RequestSpan

_MIN_NORM = 1e-12  # keeps a vector of zeros as it is


class EmbeddingJob:
    """The inputs of one embedding request. Awaiting `run` submits them, and cancelling that aborts them."""

    def __init__(
        self,
        tracker: Tracker,
        metrics: Metrics,
        requests: Sequence[Request],
        config: PoolingConfig,
        params: PoolingParams,
        span: "RequestSpan | None" = None,
    ) -> None:
        self.requests = requests
        self._tracker = tracker
        self._metrics = metrics
        self._config = config
        self._params = params
        self._span = span
        self._unfinished: dict[int, tuple[object, RequestMetrics]] = {}  # by input index
        self._outputs: dict[int, Output] = {}
        self._weight_versions = [""] * len(requests)

    async def run(self) -> Embeddings:
        ended: asyncio.Future[ShoalError | None] = asyncio.get_running_loop().create_future()
        try:
            parent_id = uuid.uuid4().hex
            for index, request in enumerate(self.requests):
                request.parent_id = parent_id
                tracked = self._tracker.submit(request, partial(self._on_output, ended, index))
                self._unfinished[index] = tracked, RequestMetrics(self._metrics, request)
            if error := await ended:
                raise error
        finally:
            while self._unfinished:
                tracked, request_metrics = self._unfinished.popitem()[1]
                self._tracker.abort(tracked)
                request_metrics.record_finish("abort")
            if self._span:
                self._span.end()
        outputs = [self._outputs[index] for index in range(len(self.requests))]
        num_tokens = sum(len(request.prompt) for request in self.requests)
        usage = Usage(num_tokens, 0, sum(each.cached_tokens for each in outputs))
        return Embeddings(self._vectors(outputs), usage, version_runs(enumerate(self._weight_versions)))

    def _on_output(self, ended: asyncio.Future[ShoalError | None], index: int, output: Output | ShoalError) -> None:
        _, request_metrics = self._unfinished.pop(index)
        if isinstance(output, Output):
            self._outputs[index], self._weight_versions[index] = output, output.weight_version
            request_metrics.record_output(output, 0)
            if self._span:
                self._span.record_output(output, 0, None)
        elif self._span:
            self._span.record_error(output)
        error = output if isinstance(output, ShoalError) else None
        request_metrics.record_finish("error" if error else "stop")
        if (error or not self._unfinished) and not ended.done():
            ended.set_result(error)

    def _vectors(self, outputs: Sequence[Output]) -> npt.NDArray[np.float32]:
        """The embeddings: the workers' means, cut to `dimensions` and then normalised."""
        means = np.frombuffer(b"".join(each.embedding for each in outputs), "<f4").reshape(len(outputs), -1)
        vectors = means[:, : self._params.dimensions].astype(np.float64)
        if self._config.mode == "mean_sqrt_len_tokens":
            vectors *= np.sqrt([[len(range(*request.pooled))] for request in self.requests if request.pooled])
        if self._config.normalize if self._params.normalize is None else self._params.normalize:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), _MIN_NORM)
        return vectors.astype(np.float32)
