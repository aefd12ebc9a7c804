"""Exact mode for every family and KV cache dtype, on the CPU kernels."""

from dataclasses import replace
from functools import cache, partial

import pytest

from shoal import ConfigError
from tests.models import FAMILIES, WINDOW, save_model, slow_except
from tests.worker.driver import Driver, random_tokens, request

PROMPT = random_tokens(290)
SAMPLED = {"temperature": 0.9, "top_k": 50, "top_p": 0.95, "seed": 7, "frequency_penalty": 0.3}
SETUPS = {family: (family, {"dtype": "bfloat16"}) for family in FAMILIES if family != "llama"} | {
    "sinks": ("llama", {"max_attention_window": [24, 2048], "sink_token_length": 5}),
    "fp8": ("gemma3_text", {"kv_cache_dtype": "fp8", "dtype": "float16"}),
    "nvfp4": ("qwen3_next", {"kv_cache_dtype": "nvfp4"}),
    "fp8 latents": ("deepseek_v3", {"kv_cache_dtype": "fp8"}),
    "nvfp4 inputs": ("t5", {"kv_cache_dtype": "nvfp4"}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def of(family):
        save_model(path := tmp_path_factory.mktemp(family), family)
        return path

    return of


@pytest.fixture(scope="module", params=slow_except(SETUPS, "sinks", "fp8", "nvfp4", "fp8 latents", "nvfp4 inputs"))
def driver(request, folder):
    family, settings = SETUPS[request.param]
    return partial(Driver, folder(family), **settings)


def subject():
    return request(PROMPT, 40, **SAMPLED)


@pytest.fixture(scope="module")
def alone(driver):
    cold = driver()
    assert cold.worker.ops.exact
    return cold.run(subject())[0]


def has_encoder(driver):
    return driver.worker.spec.decoder_start_token_id is not None


def test_in_a_batch_with_other_chunks_blocks_and_threads(driver, alone):
    others = [request(random_tokens(5 + 23 * i, seed=i + 1), 10 + 3 * i, temperature=i % 2) for i in range(6)]
    busy = driver(max_num_batched_tokens=37, tokens_per_block=8, threads=1)
    assert busy.run(*others[:3], subject(), *others[3:])[3] == alone


def test_from_the_prefix_cache(driver, alone):
    warm = driver()
    for ending in (257, 258):  # the second shows a hybrid model where prompts diverge
        warm.ask(PROMPT if has_encoder(warm) else PROMPT[:201] + [ending] * 60, 1)
    [answer] = warm.run(subject())
    assert answer.cached_tokens == (290 if has_encoder(warm) else 160 if warm.scheduler.cache.takes_snapshots else 201)
    assert answer == alone


def test_onboarded_from_the_host_tier(driver, alone):
    tiered = driver(kv_max_tokens=768, max_model_len=384, max_num_seqs=1, host_cache_size="16MiB")
    tiered.run(subject())
    for seed in range(1, 9):
        tiered.ask(random_tokens(340, seed=seed), 40)
    before = [[block.on_device for block in group.tree.blocks.values()] for group in tiered.scheduler.cache.groups]
    assert all(False in group for group in before)
    [answer] = tiered.run(subject())
    assert tiered.stats["onboarded_blocks"] >= 2 * len(before)
    assert answer.cached_tokens >= 256
    assert answer == alone


@pytest.mark.parametrize("reuse", [True, False])
def test_after_preemption(driver, alone, reuse):
    one_at_a_time = driver(max_num_seqs=1, enable_block_reuse=reuse)
    answer, _ = one_at_a_time.run(subject(), later=(5, request(random_tokens(50, seed=1), priority=-1)))
    assert one_at_a_time.scheduler.queues.num_preemptions == 1
    assert answer == alone


def test_failed_over_to_a_cold_worker(driver, alone):
    [rest] = driver().run(replace(subject(), generated=alone.tokens[:17]))
    assert (rest.tokens, rest.logprobs) == (alone.tokens[17:], alone.logprobs[17:])


def test_a_first_chunk_of_one_token_does_not_inherit_the_previous_requests_state(folder):
    used = Driver(folder("qwen3_next"), max_num_seqs=1, max_num_batched_tokens=1, enable_block_reuse=False)
    first = used.ask(PROMPT[:9])
    assert used.ask(PROMPT[:9]) == first == Driver(folder("qwen3_next")).ask(PROMPT[:9])


@pytest.mark.parametrize("length", [WINDOW - 2, 2 * WINDOW])
def test_a_window_is_the_same_in_decode_as_in_prefill(folder, length):
    decoded = Driver(folder("mistral")).ask(PROMPT[:length], 6)
    prefilled = Driver(folder("mistral")).ask(PROMPT[:length] + decoded.tokens, 1, prompt_logprobs=3)
    assert prefilled.prompt_logprobs[-6:] == decoded.logprobs


def test_a_window_hides_all_but_its_sinks(folder):
    """Two layers with windows of 8 reach 14 tokens back."""

    def notices(position, **settings):
        driver = Driver(folder("llama"), max_attention_window=[8], **settings)
        return driver.ask(PROMPT[:70], 1) != driver.ask([*PROMPT[:position], 258, *PROMPT[position + 1 : 70]], 1)

    assert [notices(position) for position in (0, 54, 55)] == [False, False, True]
    assert [notices(position, sink_token_length=3) for position in (0, 2, 3)] == [True, True, False]


@pytest.mark.parametrize(("encoding", "head_bytes"), [("auto", 32), ("fp8", 16), ("nvfp4", 9)])
def test_quantised_blocks_are_stored_at_their_size(folder, encoding, head_bytes):
    worker = Driver(folder("llama"), dtype="bfloat16", kv_cache_dtype=encoding).worker
    [storage] = worker.runner.storages
    assert (
        storage.device_blocks.nbytes == worker.plan.device_bytes == 8192 * 2 * 2 * 2 * head_bytes
    )  # layers, K and V, heads


def test_the_cache_holds_latents_only(folder):
    assert Driver(folder("deepseek_v3"), dtype="bfloat16").worker.plan.block_bytes == [32 * 2 * (48 + 16) * 2]


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
def test_moved_keys_are_those_of_their_new_positions(tmp_path, family):
    """In a model of one layer a key depends on its token and position alone, so moving it loses nothing."""
    save_model(tmp_path, family, num_hidden_layers=1)
    moving = Driver(tmp_path, cache_reuse=16)
    moving.ask(PROMPT)
    for prompt in (PROMPT[:20] + PROMPT[111:], PROMPT[:20] + [258] * 45 + PROMPT[20:200]):
        moved, computed = moving.ask([*prompt, 7]), Driver(tmp_path).ask([*prompt, 7])
        assert moved.tokens == computed.tokens
        assert [x.logprob for x in moved.logprobs] == pytest.approx([x.logprob for x in computed.logprobs], abs=1e-4)
    assert moving.stats["moved_tokens"] == 179 + 180
    assert not moving.worker.ops.exact


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("deepseek_v3", {"max_attention_window": [64]}, "latent attention has no windows"),
        ("llama", {"sink_token_length": 4}, "sink_token_length needs a window"),
        ("llama", {"cross_kv_cache_fraction": 0.3}, "is for encoder-decoder models"),
        ("llama", {"cache_reuse": 16, "exact": True}, "cache_reuse is approximate"),
        *((family, {"cache_reuse": 16}, "needs every layer to keep all") for family in ("mistral", "qwen3_next", "t5")),
    ],
)
def test_settings_that_could_have_no_effect_are_refused(folder, family, settings, message):
    with pytest.raises(ConfigError, match=message):
        Driver(folder(family), **settings)
