import json
import random
from itertools import groupby

import pytest

from shoal import ConfigError
from shoal.cli.simulation_report import describe
from shoal.cluster.simulation.autoscaled import AutoscaledSimulation
from shoal.cluster.simulation.simulator import Simulation
from shoal.cluster.simulation.trace import read_trace
from shoal.config import EngineConfig, SimulationConfig
from tests.processes import shoal


def line(timestamp, ids, output_length=1, **changes):
    row = {"timestamp": timestamp, "input_length": 512 * len(ids), "output_length": output_length, "hash_ids": ids}
    return json.dumps(row | changes)


@pytest.fixture
def write(tmp_path):
    def write(*lines):
        (tmp_path / "trace.jsonl").write_text("\n".join(lines))
        return tmp_path / "trace.jsonl"

    return write


def simulate(path, timing=None, **settings):
    config = EngineConfig.from_dict({"model": "none", "kv_max_tokens": 100_000} | settings)
    simulation = (AutoscaledSimulation if config.max_workers else Simulation)(config, SimulationConfig(**timing or {}))
    simulation.run(read_trace(path))
    return simulation


def conversations(count, turns):
    return [
        line(1000 * (turn * count + i), [1000 * i + block for block in range(2 * turn + 2)])
        for turn in range(turns)
        for i in range(count)
    ]


def test_routing_finds_every_turns_history(write):
    path = write(*conversations(9, 3))
    summary = simulate(path, workers=4).summary()
    assert summary["hit_rate"] == (2 + 4) / (2 + 4 + 6)
    assert summary["imbalance"] == pytest.approx(3 / (9 / 4))
    assert simulate(path, workers=4, routing="round-robin").summary()["hit_rate"] == 0


def test_the_host_tier_keeps_what_the_device_cannot(write):
    path = write(*conversations(8, 2))
    assert simulate(path, kv_max_tokens=2080).summary()["hit_rate"] == 0
    tiered = simulate(path, kv_max_tokens=2080, host_cache_size="4GiB")
    assert tiered.summary()["hit_rate"] == tiered.summary()["host_hit_rate"] == 2 / 6
    last = tiered.served[-1]
    assert last.first_token - last.arrival == pytest.approx(1024 / 20_000 + 1024 * 2**17 / 25e9)


def test_a_prefix_is_pulled_when_the_link_is_faster_than_computing(write):
    path = write(line(0, [1, 2, 3, 4]), *(line(1000, [1, 2, 3, 4, 10 + i], 100) for i in range(12)))
    slow, fast = (simulate(path, workers=2, peer_bytes_per_second=speed) for speed in ("2GB", "25GB"))
    assert (slow.summary()["cached_tokens"], slow.summary()["peer_hit_rate"]) == (11 * 2048, 0)
    [pulled] = [request for request in fast.served if request.pulled_tokens]
    assert (fast.summary()["cached_tokens"], pulled.rank, pulled.pulled_tokens) == (12 * 2048, 1, 2048)
    assert pulled.first_token - pulled.arrival == pytest.approx(512 / 20_000 + 2048 * 2**17 / 25e9)


def test_the_timing_model(write):
    path = write(line(500, [1, 2], 11), line(500, [3], 21))
    timing = {"prefill_tokens_per_second": 1024, "decode_step_ms": 100}
    together = simulate(path, timing)
    assert [request.first_token for request in together.served] == [1, 1.5]
    assert together.summary()["duration_s"] == pytest.approx(3.5, abs=0.01)
    for crowded in ({"max_num_seqs": 1}, {"kv_max_tokens": 1280}):
        assert [request.first_token for request in simulate(path, timing, **crowded).served] == [1, 2.5]


def test_autoscaling_follows_a_peak_after_the_start_up_delay(write, tmp_path):
    """A worker serves two requests a second. Five arrive each second for two minutes, and then one every other."""
    path = write(*(line(at, [at], 100) for at in [*range(0, 120_000, 200), *range(120_000, 600_000, 2000)]))
    flags = ["--kv-max-tokens", 100_000, "--tokens-per-block", 512, "--max-num-seqs", 4, "--decode-step-ms", 20]
    flags += ["--max-workers", 4, "--downscale-delay", 60, "--startup-seconds", 30]
    summary = json.loads(shoal("simulate", path, *flags, "--json", "--plot", tmp_path / "plot.svg").stdout)
    first, added, ready, *_ = timeline = summary["autoscaling"]["timeline"]
    assert [(size["workers"], size["ready"]) for size in (first, added, ready)] == [(1, 1), (2, 1), (2, 2)]
    assert ready["time_s"] == pytest.approx(added["time_s"] + 30)
    assert [number for number, _ in groupby(size["workers"] for size in timeline)] == [1, 2, 4, 3, 2, 1]
    fixed = simulate(path, {"decode_step_ms": 20}, max_num_seqs=4, tokens_per_block=512).summary()
    assert summary["requests"] == fixed["requests"] and summary["ttft_ms"]["p90"] < fixed["ttft_ms"]["p90"] / 2
    assert "4 at most, with 2 scale-up(s) and 3 scale-down(s)" in describe(summary)
    assert "Workers: " in (tmp_path / "plot.svg").read_text()


def test_a_new_worker_takes_its_share_of_a_backlog(write):
    path = write(*(line(0, [i], 101) for i in range(200)))
    timing = {"decode_step_ms": 10, "startup_seconds": 9, "prefill_tokens_per_second": 1e9}
    summary = simulate(path, timing, max_num_seqs=1, max_workers=2).summary()
    assert summary["duration_s"] == pytest.approx(20 + 180 / 2, abs=1)  # it is ready after 1 + 10 + 9 s
    assert summary["autoscaling"]["mean_workers"] == pytest.approx(2 - 11 / summary["duration_s"])


@pytest.mark.parametrize(("bandwidth", "cached_tokens"), [("1GB", 1024), (0, 0)])
def test_a_retired_worker_hands_over_its_hot_blocks(write, bandwidth, cached_tokens):
    path = write(line(0, [1, 2]), line(0, [3, 4]), line(10**12, [3, 4, 5]))
    _, before, after = simulate(path, workers=2, max_workers=2, peer_bytes_per_second=bandwidth).served
    assert (before.rank, after.rank, after.cached_tokens) == (1, 0, cached_tokens)


@pytest.mark.parametrize("startup_seconds", [0, 4, 40])
def test_every_request_is_served_however_often_the_workers_change(write, startup_seconds):
    """Bursts on shared prefixes, with a host tier and pulls. Workers retire while they start, or run a request."""
    generator = random.Random(0)
    arrivals = [30_000 * burst + 50 * i for burst in range(8) for i in range(60)]
    path = write(*(line(at, [generator.randrange(8), at], generator.choice([20] * 19 + [2000])) for at in arrivals))
    settings = {"kv_max_tokens": 16_384, "host_cache_size": "1GiB", "peer_bytes_per_second": "100GB", "max_num_seqs": 6}
    timing = {"startup_seconds": startup_seconds, "prefill_tokens_per_second": 2000}
    scaling = {"max_workers": 8, "upscale_delay": 1, "downscale_delay": 2, "tokens_per_block": 256}
    simulation = simulate(path, timing, **settings, **scaling)
    assert all(request.first_token > request.arrival for request in simulation.served)
    assert simulation.summary()["autoscaling"]["scale_downs"] > 2


def test_a_request_too_long_for_a_pool_is_counted_apart(write):
    path = write(line(0, [1]), line(0, [1, 2, 3]))
    assert simulate(path, kv_max_tokens=1024).summary()["too_long"] == 1
    with pytest.raises(ConfigError, match="the shortest needs --kv-max-tokens 513"):
        simulate(path, kv_max_tokens=512)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ("{", "it is not JSON"),
        ("[1]", "it must be an object"),
        ('{"timestamp": 0}', "it has no input_length"),
        (line(0, [1], input_length=-3), "input_length must be an integer from 1"),
        (line(0, [1], input_length=513), "513 tokens need 2 hash_ids"),
        (line(0, [None]), "hash_ids must be a list of integers"),
        (line(float("nan"), [1]), "timestamp must be a number"),
    ],
)
def test_a_malformed_line_is_named(write, bad, message):
    with pytest.raises(ConfigError, match=f"line 3: {message}"):
        read_trace(write(line(0, [1]), "", bad))


def test_a_trace_as_people_save_it(write):
    clean = read_trace(path := write(line(0, [1]), line(5, [1, 2])))
    path.write_bytes(f"\ufeff{line(5, [1, 2]).upper()}\r\n\r\n{line(0, [1])}\r\n".encode())
    assert read_trace(path) == clean


@pytest.mark.slow
def test_the_command(write, tmp_path):
    flags = ["--workers", 4, "--kv-max-tokens", 100_000]
    path = write(*conversations(9, 3))
    summary = json.loads(shoal("simulate", path, *flags, "--json", "--plot", tmp_path / "plot.png").stdout)
    assert summary == simulate(path, workers=4).summary()
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "50.0% of prompt tokens" in shoal("simulate", path, *flags).stdout
    assert "set --kv-max-tokens" in shoal("simulate", path).stderr
