"""The memory plan where a model has several cache groups, and `shoal plan`."""

import json
import re

import pytest
import torch
from click.testing import CliRunner

from shoal import ConfigError
from shoal.cli import main as cli
from shoal.config import EngineConfig
from shoal.worker.build import build_worker, plan_worker
from shoal.worker.loading.checkpoint import Checkpoint
from tests.models import save_model
from tests.worker.driver import Driver, random_tokens

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}


def printed_plan(*arguments):
    result = CliRunner().invoke(cli.shoal, ["plan", *map(str, arguments)], catch_exceptions=False)
    return result.output


def advised_max_num_seqs(start, max_num_seqs):
    with pytest.raises(ConfigError) as refusal:
        start(max_num_seqs=max_num_seqs)
    found = re.search(r"need ([\d,]+) bytes, but \w+ allows ([\d,]+)\. Set --max-num-seqs (\d+)", str(refusal.value))
    needed, available, largest = (int(number.replace(",", "")) for number in found.groups())
    assert needed > available
    return largest


@pytest.mark.parametrize("cap", [400_000, 777_777])
def test_recurrent_states_that_do_not_fit_name_the_largest_max_num_seqs(hybrid, cap):
    def start(**settings):
        return Driver(hybrid, kv_max_tokens=None, max_gpu_total_bytes=cap, **settings)

    largest = advised_max_num_seqs(start, 64)
    assert advised_max_num_seqs(start, largest + 1) == largest
    fitting = start(max_num_seqs=largest)
    assert fitting.worker.plan.device_bytes <= cap
    assert len(fitting.ask(random_tokens(500), 12).tokens) == 12


def test_the_advice_counts_the_memory_that_fewer_requests_leave_free(hybrid):
    def start(**settings):
        config = EngineConfig(model=str(hybrid), max_num_batched_tokens=64, **settings)
        return build_worker(config, Checkpoint.pin(config.model, None), torch.device("cpu"), host_memory=6 << 20)

    largest = advised_max_num_seqs(start, 200)
    assert advised_max_num_seqs(start, largest + 1) == largest
    assert start(max_num_seqs=largest).plan.max_model_len == 512


def test_where_even_one_request_does_not_fit_a_length_is_named(hybrid):
    with pytest.raises(ConfigError, match=r"--max-num-seqs 1 and --max-model-len (\d+)") as refusal:
        Driver(hybrid, kv_max_tokens=None, max_gpu_total_bytes=150_000, max_num_seqs=64)
    length = int(re.search(r"--max-model-len (\d+)", str(refusal.value))[1])
    fitting = Driver(hybrid, kv_max_tokens=None, max_gpu_total_bytes=150_000, max_num_seqs=1, max_model_len=length)
    assert len(fitting.ask(random_tokens(length - 2), 2).tokens) == 2


def test_the_command_prints_a_workers_own_plan(hybrid):
    config = EngineConfig(model=str(hybrid), max_num_seqs=8)
    worker = build_worker(config, Checkpoint.pin(config.model, None), torch.device("cpu"), host_memory=64 << 20)
    printed = printed_plan(hybrid, "--device", "cpu", "--device-memory", "64MiB", "--max-num-seqs", 8)
    assert printed == f"On a CPU: {worker.plan}\n"
    assert " states" in printed


def test_a_plan_needs_only_the_models_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    assert printed_plan(tmp_path, "--device-memory", "80GiB").startswith("On a GPU: weights 14.9GiB; ")
    _, plan = plan_worker(EngineConfig(model=str(tmp_path)), Checkpoint.pin(str(tmp_path), None), 80 << 30)
    assert plan.weight_bytes == pytest.approx(2 * 8_030_261_248, rel=1e-3)
    assert plan.block_bytes == [32 * (128 << 10)]
    with pytest.raises(ConfigError, match=r"the weights take 14.9GiB, but a worker has 8"):
        printed_plan(tmp_path, "--device-memory", "8GiB")


@pytest.mark.parametrize(("fraction", "num_blocks"), [(0.5, [32, 32]), (0.75, [16, 48])])
def test_the_cross_fraction_divides_the_pool(tmp_path, fraction, num_blocks):
    save_model(tmp_path, "t5")
    plan = Driver(tmp_path, kv_max_tokens=2048, cross_kv_cache_fraction=fraction).worker.plan
    assert [group.num_device_blocks for group in plan.groups] == num_blocks


def test_sliding_windows_leave_their_memory_to_full_attention(tmp_path):
    save_model(tmp_path, "gemma3_text")
    settings = {"kv_max_tokens": None, "max_gpu_total_bytes": "8MiB", "max_num_seqs": 4}
    full, window = Driver(tmp_path, **settings).worker.plan.groups
    assert full.num_device_blocks > 10 * window.num_device_blocks
