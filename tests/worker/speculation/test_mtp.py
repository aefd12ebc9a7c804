"""MTP heads draft what transformers' heads do, and change how many steps an answer takes and nothing else."""

from itertools import takewhile
from operator import eq

import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal import ConfigError
from shoal.worker.build import WorkerHooks
from shoal.worker.execution.setup import UpdatedWeights
from shoal.worker.loading.weights import NamedWeights
from tests.models import save_config, save_model
from tests.worker.comparison import read_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedOps
from tests.worker.speculation.drafting import accepted_some_and_rejected_some, always_draft, counts, save_with_head
from tests.worker.speculation.test_draft_model import PROMPT, SMALL, drafting, subjects
from tests.worker.test_weight_updates import sleep_and_wake, update

pytestmark = pytest.mark.sets_speculation

FAMILIES = ["deepseek_v3", "glm4_moe", "glm4_moe_lite", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"]


def record_drafts(driver, monkeypatch):
    """A list that gets each draft's request, and the logits of each of its tokens. One request may run at a time."""
    drafts, runner = [], driver.worker.runner.drafter
    launch, sample = runner.launch, runner._sampler.sample

    def record_request(step, hidden_states):
        drafts.append((step.scheduled[0], []))
        return launch(step, hidden_states)

    def record_logits(*arguments):
        drafts[-1][1].append(runner._sampler.logits[0].clone())
        return sample(*arguments)

    monkeypatch.setattr(runner, "launch", record_request)
    monkeypatch.setattr(runner._sampler, "sample", record_logits)
    return drafts


def load_reference(folder):
    """transformers' model and its head, which finds its own way through the checkpoint's names."""
    from transformers.modeling_layers import MtpModel

    model = AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [r"^mtp\.", r"model\.layers\.2"]  # DeepSeek's says layer 61
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    model.config.mtp_mlp_layer_types = ["sparse"]
    model.config.first_k_dense_replace = 0
    return model, MtpModel.from_pretrained(model)


@torch.no_grad()
def reference_logits(model, head, tokens, offset, length):
    """The logits of each token of a greedy draft, from a head that sees the tokens from `offset` on."""
    states = model.model(torch.tensor([tokens[:-1]])).last_hidden_state[:, offset - 1 :]
    tokens, logits = tokens[offset:], []
    for _ in range(length):
        positions = torch.arange(offset, offset + len(tokens))[None]
        last = head.forward_layer(0, states, positions, None, input_ids=torch.tensor([tokens]))[:, -1:]
        logits.append(model.lm_head(last)[0, 0])
        states, tokens = torch.cat((states, last), dim=1), [*tokens, int(logits[-1].argmax())]
    return logits


@pytest.mark.parametrize("family", FAMILIES)
def test_drafts_are_those_of_transformers_and_the_right_ones_are_accepted(tmp_path, family, monkeypatch):
    driver = drafting(save_with_head(tmp_path, family), "mtp", speculative_tokens=2, max_num_batched_tokens=32)
    (model, head), plain, drafts = load_reference(tmp_path), Driver(tmp_path), record_drafts(driver, monkeypatch)
    prompt = PROMPT[:50]
    for is_cached in (False, True):
        answer = driver.ask(prompt, 24)
        assert answer == plain.ask(prompt, 24) and bool(answer.cached_tokens) == is_cached
        assert {each.offset for each, _ in drafts} == {answer.cached_tokens + 1}
        for each, logits in [draft for draft in drafts if draft[1]][::3]:
            expected = reference_logits(model, head, (prompt + answer.tokens)[: each.end], each.offset, len(logits))
            torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
        right = [
            sum(
                takewhile(bool, map(eq, (int(row.argmax()) for row in logits), answer.tokens[each.end - len(prompt) :]))
            )
            for each, logits in drafts
        ]
        assert counts(driver)[0] == sum(right) and (is_cached or 2 in right)
        drafts.clear()


def test_a_batch_gets_the_drafts_that_each_request_gets_alone(tmp_path):
    save_with_head(tmp_path, "deepseek_v3")
    alone, batched = (drafting(tmp_path, "mtp", speculative_tokens=3, enable_block_reuse=False) for _ in range(2))
    assert batched.run(*subjects()) == [alone.run(each)[0] for each in subjects()]
    assert counts(batched) == counts(alone)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_next"])
def test_on_a_gpu_with_preemption_and_the_host_tier(tmp_path, family):
    expected = Driver(save_with_head(tmp_path, family), **SMALL).run(*subjects(60, 20))
    with SimulatedGpu() as gpu:
        settings = SMALL | {
            "max_model_len": 96,
            "kv_max_tokens": 96,
            "host_cache_size": "8MiB",
            "speculative_tokens": 2,
        }
        driver = drafting(tmp_path, "mtp", ops=SimulatedOps(gpu), **settings)
        assert driver.run(*subjects(60, 20)) == expected and accepted_some_and_rejected_some(driver)
    assert driver.scheduler.queues.num_preemptions


def test_a_head_starts_afresh_after_a_gap_or_when_its_pool_is_full(tmp_path, monkeypatch):
    driver = drafting(save_with_head(tmp_path, "deepseek_v3"), "mtp")
    drafter, drafts = driver.scheduler.drafter, record_drafts(driver, monkeypatch)
    drafter.policy.choose = lambda *_: None if driver.core.num_steps == 3 else 2
    monkeypatch.setattr(drafter, "_max_len", 40)
    assert driver.ask(PROMPT[:9], 90) == Driver(tmp_path).ask(PROMPT[:9], 90)
    first, after_gap, when_full, *_ = dict.fromkeys(each.offset for each, _ in drafts)
    assert first == 1 and 9 < after_gap < 20 and 35 < when_full - after_gap <= 40


def test_across_shards_and_ranks(tmp_path):
    sharded = Sharded(save_with_head(tmp_path, "deepseek_v3"), 2, 2, speculative_model="mtp", speculative_tokens=2)
    for worker in sharded.workers:
        always_draft(worker)
    requests = subjects(60, 16)[:2]
    assert sharded.run(requests[:1], requests[1:]) == Sharded(tmp_path, 2, 2).run(requests)
    assert all(accepted > drafted / 3 for accepted, drafted in map(counts, sharded.workers))


def test_an_update_needs_no_head_and_nor_does_the_worker_that_replaces_one(tmp_path, caplog):
    driver = drafting(save_with_head(tmp_path, "qwen3_next"), "mtp", enable_weight_updates=True)
    expected, before = driver.ask(PROMPT[:40], 20), counts(driver)
    trained = {name: x.clone() for name, x in read_tensors(tmp_path).items() if not name.startswith("mtp.")}
    sleep_and_wake(driver, 2)
    update(driver, trained)
    assert driver.ask(PROMPT[:40], 20) == expected and counts(driver) == before

    save_model(tmp_path, "qwen3_next", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    with pytest.raises(ConfigError, match=r"speculative_model mtp cannot draft: the checkpoint has no tensor mtp\."):
        drafting(tmp_path, "mtp")
    source = NamedWeights({name: x.clone for name, x in trained.items()})
    hooks = WorkerHooks(updated_weights=UpdatedWeights(source, b"", {}))
    assert drafting(tmp_path, "mtp", hooks=hooks).ask(PROMPT[:40], 20) == expected and "random weights" in caplog.text


@pytest.mark.parametrize(("family", "overrides"), [("llama", {}), ("deepseek_v3", {"num_nextn_predict_layers": 0})])
def test_a_model_without_a_head_is_refused(tmp_path, family, overrides):
    save_config(tmp_path, family, **overrides)
    with pytest.raises(ConfigError, match="no multi-token-prediction head"):
        Driver(tmp_path, speculative_model="mtp")


def test_a_model_on_transformers_code_is_refused(tiny):
    with pytest.raises(ConfigError, match="mtp needs Shoal's own code"):
        Driver(tiny, speculative_model="mtp", model_impl="transformers")
