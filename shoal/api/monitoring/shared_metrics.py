"""Request metrics across front ends. Each reports its increases to the supervisor, and any can serve the totals."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from shoal.api.monitoring.metrics import Metrics
from shoal.api.monitoring.recent import RecentStats
from shoal.cluster.remote.client import SupervisorClient

_Series = tuple[str, ...]  # a sample's name, and the values of its labels


def _series(sample: Sample) -> _Series:
    return sample.name, *sample.labels.values()


def _counts(family: Metric) -> list[Sample]:
    """The samples of a counter or a histogram that add up across processes."""
    return [sample for sample in family.samples if not sample.name.endswith("_created")]


class _Totals(Collector):
    """The series of one front end's metrics, with the values of all front ends."""

    def __init__(self, metrics: Metrics, totals: Mapping[_Series, float]) -> None:
        self._metrics = metrics
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        for family in self._metrics.registry.collect():
            family.samples = [each._replace(value=self._totals.get(_series(each), 0.0)) for each in _counts(family)]
            yield family


class SharedMetrics:
    """One front end's access to the metrics of all. It is that front end's `MetricsSource` too."""

    def __init__(self, metrics: Metrics, client: SupervisorClient) -> None:
        self._metrics = metrics
        self._client = client
        self._reported: dict[_Series, float] = {}
        client.metrics = self

    def take_increases(self) -> dict[_Series, float]:
        families, reported = self._metrics.registry.collect(), self._reported
        self._reported = {_series(sample): sample.value for family in families for sample in _counts(family)}
        return {key: more for key, value in self._reported.items() if (more := value - reported.get(key, 0.0))}

    def export_recent(self) -> bytes:
        return pickle.dumps((self._metrics.recent, self._metrics.clock()))

    async def collector(self) -> Collector:
        totals, _ = await self._client.gather_metrics(with_recent=False)
        return _Totals(self._metrics, totals)

    async def summary(self) -> dict[str, Any]:
        """As `Metrics.summary`, for the front ends that are alive."""
        _, exports = await self._client.gather_metrics(with_recent=True)
        now = self._metrics.clock()
        return RecentStats.merged(map(pickle.loads, filter(None, exports)), now).summary(now)
