"""A draft model changes how many steps an answer takes, and nothing else.

Where a model drafts for itself, exact mode makes every draft right, unless the draft model's KV or noise is wrong.
"""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal import ConfigError
from shoal.config import EngineConfig
from shoal.worker.build import plan_worker, validate
from shoal.worker.loading.checkpoint import Checkpoint
from tests.adapters import load_adapter, save_adapter, with_lora
from tests.models import VOCABULARY, save_config, save_model, save_tokenizer
from tests.worker.comparison import edit_config, read_tensors, write_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedOps
from tests.worker.quantized.checkpoints import save_quantized
from tests.worker.speculation.drafting import accepted_some_and_rejected_some, always_draft, counts, save_similar
from tests.worker.test_weight_updates import sleep_and_wake, update

pytestmark = pytest.mark.sets_speculation

PROMPT = random_tokens(240)  # its answer crosses an attention segment's edge
SAMPLED = {"temperature": 0.9, "top_p": 0.9, "frequency_penalty": 0.3, "logit_bias": {7: 2}, "seed": 1}
SMALL = {"tokens_per_block": 8, "max_num_seqs": 4, "max_num_batched_tokens": 48, "max_model_len": 128}


def subjects(length=240, max_tokens=40):
    return [
        request(PROMPT[:length], max_tokens),
        request(PROMPT[: length // 2], max_tokens, **SAMPLED),
        request(PROMPT[5:9], max_tokens, prompt_logprobs=1),
    ]


def drafting(model, draft, **settings):
    driver = Driver(model, speculative_model=str(draft), **settings)
    always_draft(driver.worker)
    return driver


def accepted_all(driver):
    accepted, drafted = counts(driver)
    return 0 < accepted == drafted


def draft_rows(driver, monkeypatch):
    """A list that gets the first position of each pass of the draft model, for its first request."""
    starts, runner = [], driver.worker.runner.drafter
    launch = runner.launch
    monkeypatch.setattr(runner, "launch", lambda step, x: starts.append(step.scheduled[0].start) or launch(step, x))
    return starts


@pytest.fixture
def similar(tiny, tmp_path):
    return save_similar(tiny, tmp_path / "similar")


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
def test_a_model_that_drafts_for_itself_is_always_right(tmp_path, family):
    save_model(tmp_path, family)
    plain, driver = Driver(tmp_path, dtype="bfloat16"), drafting(tmp_path, tmp_path, dtype="bfloat16")
    assert driver.run(*subjects(240, 80)) == plain.run(*subjects(240, 80)) and accepted_all(driver)
    assert driver.core.num_steps < plain.core.num_steps / 4


@pytest.mark.parametrize(
    ("steps_in_flight", "settings"),
    [
        (2, {}),
        (1, {"enforce_eager": True, "max_num_seqs": 1, "speculative_tokens": 1}),
        (1, {"kv_max_tokens": 320, "host_cache_size": "8MiB", "max_num_batched_tokens": 37}),
        (1, {"kv_cache_dtype": "fp8", "max_attention_window": [200, 2048], "sink_token_length": 3}),
    ],
    ids=["two in flight", "one at a time", "preempted", "windows"],
)
def test_rejected_drafts_leave_no_trace(tiny, similar, steps_in_flight, settings, monkeypatch):
    plain, driver = Driver(tiny, **settings | {"speculative_tokens": 0}), drafting(tiny, similar, **settings)
    driver.core._max_steps_in_flight = steps_in_flight
    expected, starts = plain.run(*subjects()), draft_rows(driver, monkeypatch)
    assert driver.run(*subjects()) == expected and accepted_some_and_rejected_some(driver)
    assert max(starts) > len(PROMPT)  # the longest request was drafted for too
    assert bool(driver.scheduler.queues.num_preemptions) == ("kv_max_tokens" in settings)
    assert driver.ask(turn := PROMPT + expected[0].tokens) == plain.ask(turn)
    driver.core.reset_prefix_cache()
    assert not any(driver.scheduler.drafter.cache.stats()[key] for key in ("used_num_blocks", "cached_num_blocks"))


def test_drafts_may_stop_and_start_while_steps_are_in_flight(tiny):
    driver, lengths = drafting(tiny, tiny), [3, None, None, 1, 0, 2, *[None] * 20]
    driver.core._max_steps_in_flight = 2
    driver.scheduler.drafter.policy.choose = lambda *_: lengths[driver.core.num_steps % len(lengths)]
    requests = [*subjects(60, 80), replace(request(b"a" * 9, 30), grammar="start: /a{20}/")]
    assert driver.run(*requests) == Driver(tiny).run(*requests) and accepted_all(driver)


def test_a_preempted_request_is_drafted_for_rightly_again(tiny):
    driver = drafting(tiny, tiny, kv_max_tokens=128, tokens_per_block=8)
    driver.run(*(request(random_tokens(20, seed), 70) for seed in range(3)))
    assert driver.scheduler.queues.num_preemptions and accepted_all(driver)


def test_a_hybrid_model_takes_its_state_back(tiny, tmp_path):
    save_model(tmp_path, "qwen3_next")
    plain, driver = Driver(tmp_path), drafting(tmp_path, tiny)
    two = {"temperature": 8.0, "logit_bias": {7: 100, 8: 100}}  # the noise decides, and the two models share it
    requests = [request(PROMPT[: 60 + seed], 60, seed=seed, **two) for seed in range(2)]
    expected = plain.run(*requests)
    next_answer = plain.ask(turn := PROMPT[:60] + expected[0].tokens)
    for steps_in_flight in (1, 2):
        driver.core._max_steps_in_flight = steps_in_flight
        assert driver.run(*requests) == expected and accepted_some_and_rejected_some(driver)
        assert driver.ask(turn) == next_answer
        driver.core.reset_prefix_cache()


def test_it_has_a_prefix_cache_of_its_own_and_stores_nothing(tiny, tmp_path, monkeypatch):
    plain, storing, restored = (
        start(tiny, *draft, disk_cache_dir=tmp_path / name)
        for start, draft, name in ((Driver, (), "plain"), (drafting, (tiny,), "drafting"), (drafting, (tiny,), "plain"))
    )
    expected = plain.ask(PROMPT, 80)
    assert storing.ask(PROMPT, 80) == expected
    ours, theirs = ({x.name: x.read_bytes() for x in tmp_path.glob(f"{name}/*/??/*")} for name in ("plain", "drafting"))
    assert ours and ours == theirs
    starts = draft_rows(restored, monkeypatch)
    for first_computed in (0, 224):  # the model's prefix is from the disk, and then both are in their own caches
        answer = restored.ask(PROMPT, 80)
        assert answer == expected and answer.cached_tokens >= 224
        assert starts[0] == first_computed and accepted_all(restored)
        starts.clear()
    assert not restored.scheduler.drafter.cache.log  # KV events would pile up unread


def test_a_request_that_fails_over_is_drafted_for(tiny):
    driver, whole = drafting(tiny, tiny), request(PROMPT[:50], 40, **SAMPLED)
    [expected] = Driver(tiny).run(whole)
    [rest] = driver.run(replace(whole, generated=expected.tokens[:9]))
    assert (rest.tokens, rest.logprobs) == (expected.tokens[9:], expected.logprobs[9:]) and accepted_all(driver)


def test_what_is_not_drafted_for(tiny, tmp_path, monkeypatch):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, max_position_embeddings=300)
    plain, driver = Driver(tiny), drafting(tiny, tmp_path)
    driver.scheduler.drafter.config = replace(driver.scheduler.drafter.config, relative_size=1)
    starts = draft_rows(driver, monkeypatch)
    for requests in (
        [replace(request(b"a" * 9, 30), grammar="start: /a{20}/")],
        [request([seed], 20) for seed in range(9)],  # a step has no room for their drafts
        [request(PROMPT, 10)],  # too short an answer for so long a prompt
        [request(PROMPT + PROMPT[:60], 100)],  # longer than the draft model's context
    ):
        assert driver.run(*requests) == plain.run(*requests) and not starts
    outgrows = request(PROMPT, 100)
    assert driver.run(outgrows) == plain.run(outgrows) and accepted_all(driver) and 280 < starts[-1] < 300


def test_an_answer_ends_inside_a_draft(tiny):
    plain, driver = Driver(tiny), drafting(tiny, tiny)
    stops = request([7] * 9, 30, stop_ids=[7], logit_bias={7: 100}, min_tokens=9)
    assert driver.run(stops) == plain.run(stops) and driver.core.num_steps == 3  # 1 + 6 + 3


def test_adapters_are_drafted_for_by_the_same_draft_model(tiny, tmp_path):
    save_adapter(tmp_path, AutoModelForCausalLM.from_pretrained(tiny), lora_alpha=1)
    plain, driver = Driver(tiny, enable_lora=True), drafting(tiny, tiny, enable_lora=True)
    lora = load_adapter(tmp_path, plain.worker, driver.worker)
    requests = [with_lora(request(PROMPT[:30], 40), lora), request(PROMPT[:30], 40)]
    assert driver.run(*requests) == plain.run(*requests) and accepted_some_and_rejected_some(driver)


@pytest.mark.parametrize("draft_is_larger", [False, True])
def test_vocabularies_that_are_padded_differently(tiny, tmp_path, draft_is_larger):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, vocab_size=VOCABULARY + 61)
    tensors = read_tensors(tmp_path)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = torch.cat((tensors[name], 1.1 * tensors[name][:61]))
    write_tensors(tmp_path, tensors)
    model, draft = (tiny, tmp_path) if draft_is_larger else (tmp_path, tiny)
    driver, expected = drafting(model, draft), Driver(model).ask(PROMPT[:9], 40)
    assert driver.ask(PROMPT[:9], 40) == expected and counts(driver)[0]
    assert (max(expected.tokens) < VOCABULARY) == draft_is_larger


def test_a_draft_model_that_gives_nan_costs_only_its_drafts(tiny, similar):
    write_tensors(similar, {name: x * torch.nan for name, x in read_tensors(similar).items()})
    driver = drafting(tiny, similar)
    assert driver.run(*subjects(60)) == Driver(tiny).run(*subjects(60)) and counts(driver)[1]


def test_on_a_gpu_with_graphs_weight_updates_and_sleep(tiny, similar):
    expected, updated = (Driver(folder, **SMALL).run(*subjects(60, 14)) for folder in (tiny, similar))
    with SimulatedGpu() as gpu:
        driver = drafting(tiny, similar, ops=SimulatedOps(gpu), enable_weight_updates=True, **SMALL)
        assert driver.run(*subjects(60, 14)) == expected and accepted_some_and_rejected_some(driver)
        driver.core.sleep(2)
        memory = driver.worker.runner.drafter.memory
        assert all(part.is_released for part in memory._parts.values())
        driver.core.wake_up(["weights", "kv_cache"])
        update(driver, read_tensors(similar))
        driver.core.capture_graphs()
        assert driver.run(*subjects(60, 14)) == updated and accepted_all(driver)


def test_sleep_on_a_cpu_keeps_its_weights(tiny):
    driver = drafting(tiny, tiny, enable_weight_updates=True)
    expected = driver.ask(PROMPT[:70], 40)
    sleep_and_wake(driver, 2)
    update(driver, read_tensors(tiny))
    assert driver.ask(PROMPT[:70], 40) == expected and accepted_all(driver)


def test_across_shards_and_ranks(tmp_path):
    save_model(model := tmp_path / "model", "qwen3_moe")
    save_model(indivisible := tmp_path / "draft", num_attention_heads=3, num_key_value_heads=3)
    two = {"temperature": 8.0, "logit_bias": {7: 100, 8: 100}}
    requests = [request(PROMPT[: 9 + seed], 14 + 6 * seed, seed=seed, **two) for seed in range(2)]
    expected = Sharded(model, 2, 2).run(requests)
    for draft in (model, indivisible):
        sharded = Sharded(model, 2, 2, speculative_model=str(draft))
        for worker in sharded.workers:
            always_draft(worker)
        assert sharded.run(requests[:1], requests[1:]) == expected
        assert all(counts(worker)[0] for worker in sharded.workers)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_quantized_model_that_drafts_for_itself_is_always_right(tmp_path, load_format):
    save_quantized(tmp_path, "awq")
    driver = drafting(tmp_path, tmp_path, load_format=load_format)
    assert driver.ask(PROMPT[:9], 14) == Driver(tmp_path, load_format=load_format).ask(PROMPT[:9], 14)
    assert accepted_all(driver)


def config_of(model, draft, **settings):
    return EngineConfig.from_dict({"model": str(model), "speculative_model": str(draft)} | settings)


def test_the_plan_has_its_weights_and_a_pool_within_the_same_memory(tiny):
    config, checkpoint = config_of(tiny, tiny), Checkpoint.pin(str(tiny), None)
    (_, plain), (_, plan) = (
        plan_worker(x, checkpoint, 1 << 30) for x in (replace(config, speculative_model=None), config)
    )
    pool_bytes = plan.draft.pool.num_device_blocks * plan.draft.block_bytes
    assert plan.draft.weight_bytes == plain.weight_bytes and plain.free_bytes / 20 < pool_bytes < plain.free_bytes / 16
    assert plan.free_bytes + pool_bytes + plan.draft.weight_bytes < plain.free_bytes
    assert "; draft model " in str(plan) and "draft" not in str(plain)
    with pytest.raises(ConfigError, match="with those of speculative_model"):
        plan_worker(config, checkpoint, plain.weight_bytes * 3 // 2)


@pytest.mark.parametrize(
    ("model", "draft", "message"),
    [
        ("llama", "qwen3_next", "cannot draft: it has linear attention"),
        ("llama", "t5", "cannot draft: it is not a decoder-only model"),
        ("llama", "gpt2", "cannot draft: .* is not supported"),
        ("t5", "llama", "an encoder-decoder model takes no speculative_model"),
    ],
)
def test_a_kind_of_model_that_is_refused(tmp_path, model, draft, message):
    for family in (model, draft):
        save_config(tmp_path / family, family)
    with pytest.raises(ConfigError, match=message):
        validate(config_of(tmp_path / model, tmp_path / draft), Checkpoint.pin(str(tmp_path / model), None))


def test_another_vocabulary_is_refused(tiny, tmp_path):
    save_config(tmp_path, vocab_size=300)
    with pytest.raises(ConfigError, match="its vocabulary has 300 tokens, and the model's 259"):
        Driver(tiny, speculative_model=str(tmp_path))
    save_tokenizer(tmp_path)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] = {name: 255 - id_ for name, id_ in tokenizer["model"]["vocab"].items()}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(ConfigError, match="its tokenizer has the same id for only 1% of the model's tokens"):
        Driver(tiny, speculative_model=str(tmp_path))


def test_a_draft_model_with_no_draft_tokens_is_refused():
    assert config_of("model", "draft").max_draft_tokens == 5
    with pytest.raises(ConfigError, match="speculative_model needs speculative_tokens above 0"):
        config_of("model", "draft", speculative_tokens=0)


def test_a_model_without_an_lm_head_is_refused(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    edit_config(tmp_path, architectures=["LlamaModel"])
    write_tensors(tmp_path, {name: x.clone() for name, x in read_tensors(tiny).items() if name != "lm_head.weight"})
    with pytest.raises(ConfigError, match="without an LM head generates nothing: leave speculative_model unset"):
        Driver(tmp_path, speculative_model=str(tiny))


def test_a_missing_tensor_is_reported_before_the_model_is_loaded(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True)
    write_tensors(tmp_path, {name: x.clone() for name, x in read_tensors(tiny).items() if name != "lm_head.weight"})
    with pytest.raises(ConfigError, match=r"cannot draft: the checkpoint has no tensor lm_head\.weight"):
        Driver(tmp_path, speculative_model=str(tmp_path))  # the model lacks it too
