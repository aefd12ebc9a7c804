import json
import re
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from shoal import SamplingParams
from shoal.api.monitoring.cluster_metrics import ClusterMetrics
from shoal.api.monitoring.metrics import Metrics, RequestMetrics
from shoal.request import Output, Request
from tests.processes import wait_for, wait_until_idle
from tests.worker.driver import random_tokens

ROOT = Path(__file__).parents[3]


class Scrape:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text.decode()))
        self.samples = [sample for family in self.families for sample in family.samples]

    def each(self, name, **labels):
        return [each.value for each in self.samples if each.name == name and labels.items() <= each.labels.items()]

    def __call__(self, name, **labels):
        [value] = self.each(name, **labels)
        return value


def scrape(server):
    response = httpx.get(f"{server.url}/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    return Scrape(response.content)


@pytest.fixture
def rig():
    """Metrics on a clock that the test sets."""
    rig = SimpleNamespace(now=1000.0)
    rig.metrics = Metrics("m", lambda: rig.now)
    rig.start_request = lambda: RequestMetrics(rig.metrics, Request("r", [7] * 100, SamplingParams(n=2), 50, [], 0))
    rig.scrape = lambda: Scrape(generate_latest(rig.metrics.registry))
    return rig


def test_each_phase_of_a_request_is_measured(rig):
    request = rig.start_request()
    rig.now += 3
    request.record_output(Output("r", 0, [1], 64, queue_seconds=1.0), 1)
    rig.now += 0.5
    request.record_output(Output("r", 1, [1], 96), 1)  # from another worker, which found more
    rig.now += 1
    request.record_output(Output("r", 2, [1, 1, 1], 96), 2)  # a stop string cut it short
    request.record_finish("stop")
    rig.metrics.record_refusal()
    read = rig.scrape()
    histograms = {
        "time_to_first_token_seconds": (1, 3),
        "inter_token_latency_seconds": (2, 1.5),
        "request_time_per_output_token_seconds": (1, 0.5),
        "e2e_request_latency_seconds": (1, 4.5),
        "request_queue_time_seconds": (1, 1),
        "request_prefill_time_seconds": (1, 2),
        "request_decode_time_seconds": (1, 1.5),
        "request_inference_time_seconds": (1, 3.5),
        "request_prompt_tokens": (1, 100),
        "request_prefill_kv_computed_tokens": (1, 36),
        "request_generation_tokens": (1, 4),
        "request_max_num_generation_tokens": (1, 4),
        "request_params_max_tokens": (1, 50),
        "request_params_n": (1, 2),
    }
    assert {name: (read(f"vllm:{name}_count"), read(f"vllm:{name}_sum")) for name in histograms} == histograms
    counters = {"prompt_tokens": 100, "prompt_tokens_cached": 64, "generation_tokens": 4}
    counters |= {"prefix_cache_queries": 100, "prefix_cache_hits": 64}
    assert {name: read(f"vllm:{name}_total") for name in counters} == counters
    assert read("vllm:request_success_total", finished_reason="stop") == read("shoal:requests_refused_total") == 1
    assert Scrape(generate_latest(Metrics("m").registry))("vllm:generation_tokens_total") == 0  # another engine's


@pytest.mark.parametrize(("reason", "prompt_tokens"), [("abort", 0), ("error", 0), ("length", 100)])
def test_a_request_without_tokens_has_no_token_latencies(rig, reason, prompt_tokens):
    request = rig.start_request()
    if reason != "error":
        request.record_output(Output("r", 0, [], 0, finish_reason=reason), 0)
    request.record_finish(reason)
    read = rig.scrape()
    assert read("vllm:request_success_total", finished_reason=reason) == 1
    assert read("vllm:prefix_cache_queries_total") == prompt_tokens
    assert read("vllm:time_to_first_token_seconds_count") == 0
    assert read("vllm:request_time_per_output_token_seconds_count") == 0
    assert rig.metrics.summary()["finished"][0]["first_token_ms"] is None


def test_the_page_has_fine_percentiles_and_forgets(rig):
    request = rig.start_request()
    for gap in [0.3, *(ms / 1000 for ms in range(1, 101))]:
        rig.now += gap
        request.record_output(Output("r", 0, [1], 25), 1)
    rig.now += 1
    recent = rig.metrics.summary()
    assert [recent["inter_token_ms"][key] for key in ("p50", "p99")] == pytest.approx([50, 99], rel=0.011)
    assert recent["first_token_ms"]["p50"] == pytest.approx(300, rel=0.011)
    assert (sum(recent["generated_tokens"]), recent["hit_rate"]["mean"]) == (101, 0.25)
    rig.now += 70
    recent = rig.metrics.summary()
    assert recent["inter_token_ms"]["p50"] is recent["hit_rate"]["mean"] is None
    assert sum(recent["generated_tokens"]) == 101
    rig.now += 60
    assert rig.metrics.summary()["generated_tokens"] == [0] * 120


def test_only_serving_workers_have_a_load(server):
    status = httpx.get(f"{server.url}/status").json()
    [real] = status["workers"]
    cache = real["cache"] | {"used_num_blocks": 128, "host_used_num_blocks": 9}
    status["model"] = name = 'a "quoted"\nname\\'
    status["workers"] = [
        real | {"cache": cache, "running": 3, "waiting": 2, "event_lag_ms": 4.0, "state": "draining"},
        real | {"rank": 1, "cache": cache, "state": "dead", "epoch": 2, "restarts": 2},
        real | {"rank": 3, "cache": dict.fromkeys(cache, 0), "state": "starting", "epoch": 1},  # added again
    ]
    read = Scrape(generate_latest(ClusterMetrics(status)))
    gauges = {"vllm:num_requests_running": 3, "vllm:num_requests_waiting": 2, "vllm:kv_cache_usage_perc": 0.25}
    gauges["shoal:kv_event_lag_seconds"] = 0.004
    assert {gauge: read(gauge, model_name=name) for gauge in gauges} == gauges
    assert [read("shoal:kv_cache_used_blocks", tier=tier) for tier in ("device", "host")] == [128, 9]
    assert read.each("shoal:worker_state", state="dead") == [0, 1, 0]
    assert read.each("shoal:worker_restarts_total") == [0, 2, 0]


def test_a_server_counts_http_and_grpc_requests(server, client):
    before, prompt = scrape(server), random_tokens(100, seed=7001)
    cold = client.generate(prompt, SamplingParams(max_tokens=5, ignore_eos=True, cache_salt="metrics"))
    body = {"prompt": prompt, "max_tokens": 7, "ignore_eos": True, "cache_salt": "metrics"}
    warm = httpx.post(f"{server.url}/v1/completions", json=body).json()
    assert (cold.usage.cached_tokens, warm["usage"]["prompt_tokens_details"]["cached_tokens"]) == (0, 99)
    wait_until_idle(client)
    after = scrape(server)

    def grew(name, **labels):
        return after(name, model_name="tiny", **labels) - before(name, **labels)

    assert (grew("vllm:prompt_tokens_total"), grew("vllm:generation_tokens_total")) == (200, 12)
    assert grew("vllm:prefix_cache_hits_total") == 99
    assert grew("vllm:request_success_total", finished_reason="length") == 2
    assert grew("vllm:time_to_first_token_seconds_count") == grew("shoal:requests_served_total", engine="0") == 2
    assert 0 < grew("vllm:request_queue_time_seconds_sum") < grew("vllm:time_to_first_token_seconds_sum")
    assert after("vllm:cache_config_info", block_size="32", num_gpu_blocks="512") == 1
    wait_for(lambda: scrape(server)("shoal:kv_event_lag_seconds") > 0)


def test_a_busy_server_shows_its_load_and_a_disconnect(server, client):
    def ended(now, reason):
        name = "vllm:request_success_total"
        return now(name, finished_reason=reason) - before(name, finished_reason=reason)

    before = scrape(server)
    body = {"prompt": "busy", "ignore_eos": True, "n": 100, "max_tokens": 2000, "stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=None):
        gauges = ("vllm:num_requests_running", "vllm:num_requests_waiting", "vllm:kv_cache_usage_perc")
        busy = wait_for(lambda: all(map(now := scrape(server), gauges)) and now)
        assert busy("shoal:open_requests") + ended(busy, "length") == 100
    after = wait_for(lambda: not (now := scrape(server))("shoal:open_requests") and now)
    assert 0 < ended(after, "abort") == 100 - ended(after, "length")


def test_the_grafana_dashboard_asks_only_for_what_is_served(server):
    served = scrape(server)
    dashboard = json.loads((ROOT / "deploy/grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    assert len(queries) > 30
    for query in queries:
        selectors = re.findall(r"([\w:]+)\{(.*?)\}", query)
        assert len(selectors) == len(re.findall(r"vllm:|shoal:", query)) > 0, query
        for name, matchers in selectors:
            labels = dict(re.findall(r'(\w+)="(.*?)"', matchers.replace("$model_name", "tiny")))
            assert "model_name" in labels and served.each(name, **labels), query
            present = {label for sample in served.samples if sample.name == name for label in sample.labels}
            assert set(re.findall(r"by \((\w+)\)", query)) <= present, query
    variable = dashboard["templating"]["list"][-1]["query"]
    assert served.each(re.fullmatch(r"label_values\((.+), model_name\)", variable)[1], model_name="tiny")


def test_the_docs_list_what_is_served(server):
    families = [family for family in scrape(server).families if not family.name.endswith("_created")]
    served = {family.name + "_total" * (family.type == "counter") for family in families}
    assert set(re.findall(r"`((?:vllm|shoal):\w+)`", (ROOT / "docs/monitoring.md").read_text())) == served
