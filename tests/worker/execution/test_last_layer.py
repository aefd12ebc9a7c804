"""Prompt tokens whose hidden states nobody reads skip the last layer, and the answers keep their bits."""

from dataclasses import replace

import pytest

from shoal.worker.execution import runner
from shoal.worker.models.decoder import Decoder
from tests.adapters import load_adapter, save_adapter, with_lora
from tests.models import FAMILIES, save_model, slow_except
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request

SETTINGS = {"max_num_batched_tokens": 64, "enable_block_reuse": False}
DECODERS = [family for family in FAMILIES if family != "t5"]


def requests():
    """The first two decode while the third prefills."""
    prompts = random_tokens(3), random_tokens(42, seed=1), random_tokens(150, seed=2)
    return [request(prompt, 6) for prompt in prompts]


@pytest.fixture
def finished(monkeypatch):
    """A list that gets the rows which take the last layer, for each step in which the others skip it."""
    steps, finish_rows = [], Decoder.finish_rows

    def noting(model, rows, step):
        steps.append(rows.tolist())
        finish_rows(model, rows, step)

    monkeypatch.setattr(Decoder, "finish_rows", noting)
    return steps


@pytest.fixture
def compare(monkeypatch, finished):
    """Check that `run` gives the same answers with and without skipping."""

    def compare(run):
        with monkeypatch.context() as patch:
            patch.setattr(runner, "_MIN_SKIPPED_ROWS", 1000)
            expected = run()
        assert not finished
        assert run() == expected
        assert finished

    return compare


@pytest.mark.parametrize("family", slow_except(DECODERS, "llama", "gemma4_text", "deepseek_v3", "qwen3_next"))
def test_each_family(tmp_path, compare, family):
    layers = {"layer_types": ["linear_attention", "full_attention"], "num_hidden_layers": 2}
    save_model(tmp_path, family, **layers if "linear_attention" in FAMILIES[family].get("layer_types", ()) else {})
    driver = Driver(tmp_path, dtype="bfloat16", **SETTINGS)
    compare(lambda: driver.run(*requests()))


@pytest.mark.parametrize("settings", [{"enforce_eager": True}, {"kv_cache_dtype": "fp8"}])
def test_other_settings(tiny, compare, settings):
    driver = Driver(tiny, **SETTINGS | settings)
    compare(lambda: driver.run(*requests()))


def test_requests_with_different_adapters(tmp_path, compare):
    save_adapter(tmp_path / "adapter", save_model(tmp_path / "model"), 0)
    driver = Driver(tmp_path / "model", enable_lora=True, **SETTINGS)
    loras = [None, load_adapter(tmp_path / "adapter", driver.worker), None]
    compare(lambda: driver.run(*map(with_lora, requests(), loras)))


@pytest.mark.sets_speculation
def test_draft_tokens_beside_a_prefill(tiny, compare, finished):
    driver = Driver(tiny, speculative_tokens=3, **SETTINGS)
    driver.scheduler.config = replace(driver.scheduler.config, max_tokens_with_drafts=64)
    repeating = {"logit_bias": {5: 100}}
    compare(
        lambda: driver.run(request([5] * 9, 20, **repeating), later=(driver.core.num_steps + 2, request(range(50))))
    )
    assert len(finished[0]) > 2  # the prompt's last row, and the other request's token and draft


@pytest.mark.parametrize("sizes", [{"tp_size": 2}, {"ep_size": 2}])
def test_parallel_processes(tmp_path, compare, sizes):
    """Of two expert-parallel workers, only the first skips."""
    save_model(tmp_path, "deepseek_v3")
    compare(lambda: Sharded(tmp_path, **sizes, **SETTINGS).run(requests()))


def test_prompt_logprobs_and_a_last_layer_with_a_recurrent_state_take_every_row(tmp_path, tiny, finished):
    Driver(tiny).ask(random_tokens(60), prompt_logprobs=1)
    save_model(tmp_path, "qwen3_5_text", num_hidden_layers=2, layer_types=["full_attention", "linear_attention"])
    Driver(tmp_path).ask(random_tokens(60))
    assert not finished
