"""Tensor and expert parallelism, against transformers and against themselves."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig

from shoal import ConfigError
from shoal.config import EngineConfig
from shoal.kernels.ops import Fp8Weight
from shoal.worker.build import plan_worker, validate
from shoal.worker.distributed.groups import ProcessLostError
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.execution.profile import profile_run
from shoal.worker.layers.matrix import MatrixWeight
from shoal.worker.layers.quant.fp8 import Fp8Method
from shoal.worker.layers.quant.method import WeightSlice
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.memory.planner import MemoryPlanner
from tests.models import FAMILIES, save_model, slow_except
from tests.worker.comparison import fuse_experts, largest_error, read_tensors, write_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request

SLOW = pytest.mark.slow
PROMPT = random_tokens(150)
WITH_EXPERTS = ["deepseek_v2", "deepseek_v3", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text"]
WITH_EXPERTS += ["gpt_oss", "gemma4_text", "minimax_m2", "granitemoehybrid", "glm4_moe_lite", "llama4_text"]
BY_THREE = {"num_key_value_heads": 3, "intermediate_size": 144, "moe_intermediate_size": 48, "num_experts": 12}
HYBRID_BY_THREE = BY_THREE | {"linear_num_key_heads": 3, "linear_num_value_heads": 6}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @cache
    def of(family, **overrides):
        folder = tmp_path_factory.mktemp(family)
        return folder, save_model(folder, family, **overrides)

    return of


def worst_error(folder, reference, tp_size=1, ep_size=1):
    """The largest logprob error. Worker 0 has three requests; worker 1 has a short one, then runs dummy batches."""
    scored = None if reference.config.is_encoder_decoder else 3
    lengths = [(150, 12), (1, 5), (40, 20), (7, 2)]
    requests = [request(random_tokens(n, seed=n), new, prompt_logprobs=scored) for n, new in lengths]
    loads = [requests[:3], requests[3:]] if ep_size > 1 else [requests]
    answers = Sharded(folder, tp_size, ep_size, max_num_batched_tokens=64).run(*loads)
    return max(largest_error(answer, reference, each.prompt) for answer, each in zip(answers, requests, strict=True))


@pytest.mark.parametrize("family", slow_except(FAMILIES, "qwen2", "deepseek_v3", "qwen3_next", "t5"))
def test_two_shards_match_transformers(model, family):
    assert worst_error(*model(family), tp_size=2) < 1e-3


@pytest.mark.parametrize("family", slow_except(WITH_EXPERTS, "deepseek_v3"))
def test_two_expert_parallel_workers_match_transformers(model, family):
    assert worst_error(*model(family), ep_size=2) < 1e-3


def test_shards_that_outnumber_the_key_heads_with_biases_and_a_tied_head(model):
    settings = {"num_attention_heads": 8, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    assert worst_error(*model("llama", **settings), tp_size=4) < 1e-3


@pytest.mark.slow
def test_a_norm_over_all_heads_when_shards_outnumber_the_key_heads(model):
    assert worst_error(*model("minimax_m2", num_attention_heads=8), tp_size=4) < 1e-3


def test_tensor_and_expert_parallelism_together_on_stacked_experts(tmp_path):
    reference = save_model(tmp_path, "qwen3_5_moe_text")
    write_tensors(tmp_path, fuse_experts(read_tensors(tmp_path)))
    assert worst_error(tmp_path, reference, tp_size=2, ep_size=2) < 1e-3


@pytest.mark.parametrize("block", [16, 32, 128, 192])
@pytest.mark.parametrize("tp_size", [2, 3, 8])
def test_fp8_weights_keep_their_values_however_they_are_sharded(block, tp_size):
    whole = Fp8Weight(torch.randn(24, 192).to(torch.float8_e4m3fn), torch.rand(24, -(-192 // block)), block)
    method = Fp8Method((1, block))
    for axis, name in enumerate(("rows", "columns")):
        length = whole.values.shape[axis] // tp_size
        slices = (WeightSlice(**{name: slice(i * length, (i + 1) * length)}) for i in range(tp_size))
        parts = [method.shard(whole, part) for part in slices]
        assert method.can_merge(parts) or (axis == 1 and length % 16)
        assert torch.equal(torch.cat([part.dequantize() for part in parts], axis), whole.dequantize())


@pytest.mark.parametrize("dtype", slow_except(["float32", "bfloat16"], "bfloat16"))
@pytest.mark.parametrize(
    ("tp_size", "ep_size"), [(2, 1), (1, 2), pytest.param(3, 1, marks=SLOW), pytest.param(1, 3, marks=SLOW)]
)
def test_exact_mode_holds_within_one_sharding(model, tp_size, ep_size, dtype):
    folder, _ = model("qwen3_next", **HYBRID_BY_THREE) if 3 in (tp_size, ep_size) else model("qwen3_next")

    def subject():
        return request(PROMPT, 16, temperature=0.9, top_p=0.95, seed=7)

    [alone] = Sharded(folder, tp_size, ep_size, dtype=dtype).run([subject()])
    busy = Sharded(folder, tp_size, ep_size, dtype=dtype, max_num_batched_tokens=37)
    others = [[request(random_tokens(5 + 31 * i, seed=i + r), 4 + 5 * i) for i in range(3)] for r in range(ep_size)]
    assert busy.run(*others[:-1], [*others[-1], subject()])[-1] == alone  # on the last worker
    [again] = busy.run(*[[]] * (ep_size - 1), [subject()])
    assert (again.cached_tokens, again) == (128, alone)


def test_a_sharded_workers_blocks_come_back_from_the_host_and_from_the_disk(model, tmp_path):
    folder, _ = model("qwen3_next")
    small = {"kv_max_tokens": 256, "max_num_seqs": 1}
    tiered = Sharded(folder, 2, host_cache_size="8MiB", **small)
    prompts = [PROMPT, *(random_tokens(200, seed=seed) for seed in (1, 2, 3)), PROMPT]
    cold, *_, restored = (tiered.run([request(prompt)])[0] for prompt in prompts)
    assert (restored.cached_tokens, restored) == (128, cold)
    assert tiered.workers[0].core.scheduler.cache.stats()["onboarded_blocks"] >= 4
    stored = [Sharded(folder, 2, disk_cache_dir=tmp_path).run([request(PROMPT)])[0] for _ in range(2)]
    assert [answer.cached_tokens for answer in stored] == [0, 128] and stored == [cold, cold]
    assert Driver(folder, disk_cache_dir=tmp_path).ask(PROMPT).cached_tokens == 0


def test_each_process_holds_half_of_what_is_sharded(model):
    # Halves of these fill whole panels on every processor, so that no padding is counted.
    folder, _ = model("qwen3_moe", vocab_size=512, moe_intermediate_size=64, head_dim=64)

    def bytes_of(*sharding):
        """For each process, the bytes of its other matrices and of its experts."""
        held = []
        for process in Sharded(folder, *sharding).processes:
            matrices = [weight.matrix for weight in process.runner.model.weights if isinstance(weight, MatrixWeight)]
            held.append([sum(x.data.nbytes for x in matrices if bool(x.count) == stack) for stack in (False, True)])
        return held

    [[others, experts]] = bytes_of(1, 1)
    assert bytes_of(1, 2) == [[others, experts // 2]] * 2
    assert bytes_of(2, 1) == [[pytest.approx(others / 2, rel=0.1), experts // 2]] * 2  # the routers are whole


@pytest.mark.parametrize(("family", "tp_size", "ep_size"), [("t5", 2, 1), pytest.param("qwen3_next", 2, 2, marks=SLOW)])
def test_a_profile_run_on_all_processes_changes_no_answer(model, family, tp_size, ep_size):
    sharded = Sharded(model(family)[0], tp_size, ep_size, max_num_seqs=4, max_model_len=128)
    planner = MemoryPlanner(sharded._config, sharded.workers[0].spec, "cpu")
    [before] = sharded.run([request(PROMPT[:9], cache_salt="before")])
    list(sharded._threads.map(lambda process: profile_run(process.runner, planner), sharded.processes))
    assert sharded.run([request(PROMPT[:9])]) == [before]


@pytest.mark.sets_speculation
def test_with_two_steps_in_flight_no_worker_loses_a_turn_to_a_dummy_batch(model):
    """A worker with drafts cannot schedule ahead, while the other one can."""
    sharded = Sharded(model("qwen3_moe")[0], ep_size=2, speculative_tokens=2)
    drafting, plain = (worker.core for worker in sharded.workers)
    drafting._max_steps_in_flight = plain._max_steps_in_flight = 2
    plain.scheduler.config = replace(plain.scheduler.config, num_speculative_tokens=0)
    drafting._runner.launch = launch = Mock(wraps=drafting._runner.launch)
    answers = sharded.run([request([7] * 9, 12, logit_bias={7: 100})], [request(PROMPT, 12)])
    assert [len(answer.tokens) for answer in answers] == [12, 12] and drafting.scheduler.num_accepted_tokens
    is_dummy = [call.args[0].is_dummy_batch for call in launch.call_args_list]
    assert len(is_dummy) == 12 and any(is_dummy) and is_dummy == sorted(is_dummy)


def test_idle_workers_take_no_step_and_no_vote(model):
    sharded = Sharded(model("qwen3_moe")[0], ep_size=2)
    sharded.run([request(PROMPT, 5)])
    assert [worker.core.num_steps for worker in sharded.workers] == [5, 5]
    for worker in sharded.workers:  # one at a time, so that a vote would never end
        assert worker.core.step() == [] and worker.core.is_stalled


@pytest.mark.parametrize("steps_in_flight", [1, 2])
def test_quarantined_requests_on_different_workers_never_run_at_once(model, steps_in_flight):
    sharded, steps = Sharded(model("qwen3_moe")[0], ep_size=2), [[], []]
    for worker, alone in zip(sharded.workers, steps, strict=True):
        worker.core._max_steps_in_flight = steps_in_flight
        worker.core._on_isolated = lambda name, core=worker.core, alone=alone: name and alone.append(core.num_steps)
    quarantined = [[replace(request(PROMPT, 9), quarantined_until=4)] for _ in range(2)]
    assert sharded.run(*quarantined) == sharded.run([request(PROMPT, 9)]) * 2
    assert steps == [[0, 2, 4, 6], [1, 3, 5, 7]]


@pytest.mark.parametrize(("workers", "gibibytes"), [(8, 139), (16, 78), (64, 78)])
def test_deepseek_v3_has_a_plan_with_default_settings(tmp_path, workers, gibibytes):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    AutoConfig.for_model("deepseek_v3", quantization_config=fp8, dtype="bfloat16").save_pretrained(tmp_path)
    config = EngineConfig(model=str(tmp_path), workers=workers, expert_parallel=True)
    assert plan_worker(config, Checkpoint.pin(config.model, None), gibibytes << 30)[1].device_bytes > 10 << 30


@pytest.mark.sets_speculation
def test_a_step_is_pickled_once_for_all_shards(model, monkeypatch):
    sharded = Sharded(model("t5")[0], tp_size=4)
    monkeypatch.setattr(pickle, "dumps", dumps := Mock(wraps=pickle.dumps))
    sharded.run([request(PROMPT[:9], 3)])
    assert sum(bool(getattr(call.args[0], "scheduled", None)) for call in dumps.call_args_list) == 3


def test_a_message_with_a_wrong_signature_is_not_unpickled(model):
    first, second = (groups.tp for groups in Sharded(model("llama")[0], 2)._groups)
    object.__setattr__(first, "_secret", b"guessed")
    with ThreadPoolExecutor(1) as thread, pytest.raises(ProcessLostError, match="not signed"):
        thread.submit(first.send, "hello", 1)
        second.receive(0)


@pytest.mark.parametrize(
    ("family", "parallel", "message"),
    [
        ("llama", ParallelConfig(tp_size=3), "tensor_parallel_size 3 does not divide .* These do: 1, 2$"),
        ("t5", ParallelConfig(tp_size=3), "These do: 1, 2, 4$"),
        (
            "deepseek_v3",
            ParallelConfig(ep_size=5),
            "5 workers do not divide this model's 12 experts. These do: 2, 3, 4, 6, 12$",
        ),
        ("llama", ParallelConfig(ep_size=2), "for models with experts"),
    ],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(model, family, parallel, message):
    folder = str(model(family)[0])
    with pytest.raises(ConfigError, match=message):
        validate(EngineConfig(model=folder), Checkpoint.pin(folder, None), parallel)


def test_a_plan_is_for_one_shard(model):
    folder = str(model("llama")[0])
    configs = (EngineConfig(model=folder, tensor_parallel_size=size, max_model_len=64) for size in (1, 2))
    whole, half = (plan_worker(config, Checkpoint.pin(folder, None), 1 << 34)[1] for config in configs)
    assert half.block_bytes[0] * 2 == whole.block_bytes[0]
    assert half.weight_bytes == pytest.approx(whole.weight_bytes / 2, rel=0.02)
