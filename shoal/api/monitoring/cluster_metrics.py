"""The cluster's status as Prometheus metrics. A worker's rank is the label `engine`, as a DP rank is in vLLM."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from prometheus_client.metrics_core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

_STATES = ("starting", "ready", "draining", "dead")
_SERVING = ("ready", "draining")

# (metric name, key in the worker's status or in its cache's, help text)
_COUNTERS = (
    ("vllm:num_preemptions", "preemptions", "Times that a running request was preempted."),
    ("vllm:spec_decode_num_draft_tokens", "drafted_tokens", "Draft tokens proposed."),
    ("vllm:spec_decode_num_accepted_tokens", "accepted_tokens", "Draft tokens accepted."),
    ("shoal:worker_restarts", "restarts", "Times that the worker was replaced after a failure."),
    ("shoal:requests_served", "requests_served", "Requests that the worker ran to their end."),
    ("shoal:steps", "steps", "Steps of the model."),
    ("shoal:kv_cache_reused_blocks", "reused_blocks", "Blocks of prompts that were found in the cache."),
    ("shoal:kv_cache_missed_blocks", "missed_blocks", "Blocks of prompts that had to be computed."),
    ("shoal:kv_cache_offloaded_blocks", "offloaded_blocks", "Blocks copied from the device to the host."),
    ("shoal:kv_cache_onboarded_blocks", "onboarded_blocks", "Blocks copied back to the device."),
    ("shoal:kv_cache_failed_transfers", "failed_transfers", "Copies between tiers that failed."),
    ("shoal:kv_cache_pulled_blocks", "pulled_blocks", "Blocks pulled from other workers."),
    ("shoal:kv_cache_restored_blocks", "restored_blocks", "Blocks loaded from the disk or a connector."),
    ("shoal:kv_cache_saved_blocks", "saved_blocks", "Blocks written to the disk or a connector."),
    ("shoal:kv_cache_failed_loads", "failed_loads", "KV transfers that found damaged or no blocks, or were late."),
    ("shoal:kv_cache_failed_saves", "failed_saves", "Batches of blocks that could not be written."),
    ("shoal:kv_cache_snapshot_missed_tokens", "snapshot_missed_tokens", "Cached tokens that had no state snapshot."),
    ("shoal:kv_cache_moved_tokens", "moved_tokens", "Tokens reused approximately, at other positions."),
    ("shoal:router_predicted_cached_tokens", "predicted_cached_tokens", "Tokens that the router expected to hit."),
    ("shoal:router_actual_cached_tokens", "actual_cached_tokens", "Tokens of routed requests that did hit."),
)
_GAUGES = (
    ("vllm:num_requests_running", "running", "Requests in the worker's batch."),
    ("vllm:num_requests_waiting", "waiting", "Requests in the worker's queue."),
    ("vllm:kv_cache_usage_perc", "usage", "The fraction of device blocks that requests hold, from 0 to 1."),
    ("shoal:kv_cache_cached_blocks", "cached_num_blocks", "Blocks that a later prompt could reuse, in any tier."),
    ("shoal:kv_event_lag_seconds", "event_lag", "Age of the latest report's oldest event, as the router applied it."),
    ("shoal:prefill_tokens_per_second", "prefill_tokens_per_second", "The measured rate of prefill, or 0."),
    ("shoal:kv_cache_pull_bytes_per_second", "pull_bytes_per_second", "The measured rate of pulls from peers, or 0."),
    ("shoal:kv_cache_restore_bytes_per_second", "restore_bytes_per_second", "The measured rate of the store, or 0."),
    ("shoal:router_indexed_store_blocks", "indexed_store_blocks", "Blocks of its store that the router knows of."),
)
# (metric name, status key for the device tier, status key for the host tier, help text)
_TIER_GAUGES = (
    ("shoal:kv_cache_capacity_blocks", "max_num_blocks", "host_max_num_blocks", "Blocks that the tier has room for."),
    ("shoal:kv_cache_used_blocks", "used_num_blocks", "host_used_num_blocks", "Blocks held by requests, or stored."),
    ("shoal:kv_cache_bytes", "allocated_bytes", "host_allocated_bytes", "The size of the tier."),
)

_Series = Iterable[tuple[Mapping[str, object], float]]


def _flatten(worker: Mapping[str, Any]) -> dict[str, Any]:
    """A worker's status, its cache's and the values derived from them, in one dict."""
    cache = worker["cache"]
    usage = cache["used_num_blocks"] / max(cache["max_num_blocks"], 1)
    return {**worker, **cache, "usage": usage, "event_lag": worker["event_lag_ms"] / 1000}


class ClusterMetrics(Collector):
    """A Prometheus collector for one snapshot of the status."""

    def __init__(self, status: Mapping[str, Any]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status, controller = self._status, self._status["controller"]
        yield self._gauge("shoal:open_requests", "Requests that have not ended.", [({}, status["open_requests"])])
        yield self._counter("shoal:controller_restarts", "Restarts of the controller.", [({}, controller["epoch"])])
        yield self._counter("shoal:failovers", "Requests moved to another worker.", [({}, status["failovers"])])
        yield self._gauge("shoal:router_info", "The routing policy.", [({"policy": status["routing"]}, 1)])
        indexed = controller["indexed_blocks"]
        yield self._gauge("shoal:router_indexed_blocks", "Blocks that the router knows of.", [({}, indexed)])

        workers = {worker["rank"]: _flatten(worker) for worker in status["workers"]}
        states = [({"engine": r, "state": s}, w["state"] == s) for r, w in workers.items() for s in _STATES]
        yield self._gauge("shoal:worker_state", "1 for the state that the worker is in.", states)
        for name, key, doc in _COUNTERS:
            yield self._counter(name, doc, [({"engine": rank}, worker[key]) for rank, worker in workers.items()])
        # A dead worker's last values would be stale, and zeros would pull averages down.
        yield from self._collect_gauges(
            {rank: worker for rank, worker in workers.items() if worker["state"] in _SERVING}
        )

    def _collect_gauges(self, workers: Mapping[int, Mapping[str, Any]]) -> Iterator[Metric]:
        for name, key, doc in _GAUGES:
            yield self._gauge(name, doc, [({"engine": rank}, worker[key]) for rank, worker in workers.items()])
        for name, device, host, doc in _TIER_GAUGES:
            tiers = (("device", device), ("host", host))
            series = [({"engine": r, "tier": tier}, w[key]) for r, w in workers.items() for tier, key in tiers]
            yield self._gauge(name, doc, series)
        keys = {
            "engine": "rank",
            "block_size": "tokens_per_block",
            "num_gpu_blocks": "max_num_blocks",
            "num_cpu_blocks": "host_max_num_blocks",
        }
        shapes = [({label: worker[key] for label, key in keys.items()}, 1) for worker in workers.values()]
        yield self._gauge("vllm:cache_config_info", "The cache's shape, in the labels.", shapes)

    def _gauge(self, name: str, doc: str, series: _Series) -> Metric:
        return self._add_samples(GaugeMetricFamily(name, doc), name, series)

    def _counter(self, name: str, doc: str, series: _Series) -> Metric:
        return self._add_samples(CounterMetricFamily(name, doc), f"{name}_total", series)

    def _add_samples(self, family: Metric, name: str, series: _Series) -> Metric:
        for labels, value in series:
            label_texts = {label: str(each) for label, each in labels.items()}
            family.add_sample(name, {"model_name": self._status["model"]} | label_texts, float(value))
        return family
