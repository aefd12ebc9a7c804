"""Adapters in one worker's batches and caches. The oracle is each request alone, on a worker with only its adapter."""

import shutil
from dataclasses import replace

import pytest
import torch

from shoal.errors import ConfigError
from shoal.kernels.select import select_ops
from shoal.request import LoraRef
from shoal.worker.startup_check.calls import intercept
from tests.adapters import load_adapter, with_lora
from tests.processes import wait_for
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedOps
from tests.worker.transfer.test_kv_transfer import pulling_from

PROMPT = random_tokens(70)
SAMPLED = {"temperature": 0.9, "seed": 5}
SMALL = {"enable_lora": True, "tokens_per_block": 8, "max_num_seqs": 8, "max_model_len": 128}


def start(model, folders, **settings):
    """A driver, and its adapters after None for the base model."""
    driver = Driver(model, **SMALL | settings)
    return driver, [None, *(load_adapter(folder, driver.worker) for folder in folders)]


def requests(loras, max_tokens=6, **params):
    return [with_lora(request(PROMPT, max_tokens, **SAMPLED | params), lora) for lora in loras]


@pytest.fixture(scope="module")
def alone(tiny, folders):
    """The answer of the base model without `enable_lora`, and then of each adapter."""
    answers = Driver(tiny).run(*requests([None]))
    for folder in folders:
        driver, loras = start(tiny, [folder], max_loras=1, max_lora_rank=40, enforce_eager=True)
        answers += driver.run(*requests(loras[1:]))
    assert len({answer.logprobs[0].logprob for answer in answers}) == 4
    return answers


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_num_batched_tokens": 13}, {"max_loras": 1}, {"max_loras": 2, "speculative_tokens": 3}],
    ids=["together", "chunks", "one-slot", "speculation"],
)
def test_a_request_has_the_same_bits_beside_any_adapters(tiny, folders, alone, settings):
    driver, loras = start(tiny, folders, enable_block_reuse=False, **settings)
    assert driver.run(*requests(loras + loras[::-1])) == alone + alone[::-1]


def test_preempted_requests_keep_their_bits(tiny, folders, alone):
    driver, loras = start(tiny, folders, kv_max_tokens=152, max_model_len=80, max_loras=2)
    assert driver.run(*requests(loras)) == alone
    assert driver.core.stats()["preemptions"]


def test_graphs_that_were_captured_before_any_adapter_serve_them_all(tiny, folders, alone):
    """Two steps are in flight, so a slot is refilled while a step that reads its old adapter is still queued."""
    with SimulatedGpu() as gpu:
        driver, loras = start(tiny, folders, ops=SimulatedOps(gpu), max_loras=1, max_num_batched_tokens=32)
        replays = gpu.num_replays
        assert driver.run(*requests(loras)) == alone
        assert gpu.num_replays > replays


def test_blocks_are_keyed_by_the_adapters_content(tiny, folders, alone, tmp_path):
    driver, loras = start(tiny, folders)
    for expected_hit in (0, len(PROMPT) - 1):
        answers = [driver.run(each)[0] for each in requests(loras)]
        assert answers == alone and {answer.cached_tokens for answer in answers} == {expected_hit}
    renamed = load_adapter(shutil.copytree(folders[0], tmp_path / "copy"), driver.worker)
    [answer] = driver.run(*requests([renamed]))
    assert answer == alone[1] and answer.cached_tokens == len(PROMPT) - 1
    stored = [event.stored for event in driver.core.kv_event_snapshot().events if event.stored]
    assert {each.lora_name for each in stored} == {None, "a", "b", "c"}


def test_the_disk_tier_keeps_adapters_apart_and_base_blocks_as_without_lora(tiny, folders, alone, tmp_path):
    Driver(tiny, **SMALL | {"enable_lora": False, "disk_cache_dir": tmp_path}).run(*requests([None]))
    writer, loras = start(tiny, folders, disk_cache_dir=tmp_path)
    assert writer.run(*requests(loras[1:2]))[0].cached_tokens == 0
    reader, _ = start(tiny, folders, disk_cache_dir=tmp_path)
    answers = reader.run(*requests(loras))
    assert answers == alone and [answer.cached_tokens >= 64 for answer in answers] == [True, True, False, False]


def test_the_host_tier_keeps_adapters_apart(tiny, folders, alone):
    driver, loras = start(tiny, folders, kv_max_tokens=96, max_model_len=80, host_cache_size="4MiB")
    assert [answer.cached_tokens for answer in driver.run(*requests(loras))] == [0] * 4
    answers = driver.run(*requests(loras))
    assert answers == alone and all(answer.cached_tokens >= 64 for answer in answers)
    assert driver.stats["onboarded_blocks"]


def test_a_decode_worker_pulls_early_only_the_blocks_of_its_requests_adapter(tiny, folders, alone):
    prefill, loras = start(tiny, folders)
    prefill.run(*requests(loras))
    decode, _ = start(tiny, folders, hooks=pulling_from(prefill))
    decode.core.add(replace(requests(loras[1:2])[0], kv_source="prefill", is_prefetch=True))
    wait_for(lambda: decode.core.step() or decode.core.stats()["cache"]["pulled_blocks"] == 8)
    answers = decode.run(*requests(loras))
    assert answers == alone and [answer.cached_tokens for answer in answers] == [0, 64, 0, 0]


def test_tokens_are_moved_only_within_an_adapter(tiny, folders):
    driver, [_, first, second, _] = start(tiny, folders, cache_reuse=16)
    driver.run(*requests([first]))
    for lora, is_moved in ((second, False), (None, False), (first, True)):
        driver.run(with_lora(request([1, 2, 3, *PROMPT[10:]], 1), lora))
        assert bool(driver.stats["moved_tokens"]) == is_moved


def finishing_order(driver, arrivals):
    """Add each list of requests before a step of its own. Returns the requests' indices in the order of their ends."""
    ids, order, arrivals = [each.id for batch in arrivals for each in batch], [], list(arrivals)
    while arrivals or not driver.core.is_idle:
        for each in arrivals.pop(0) if arrivals else ():
            driver.core.add(each)
        order += [ids.index(output.request_id) for output in driver.core.step() if output.finish_reason]
    return order


def test_a_request_that_waits_for_a_slot_is_passed_but_does_not_starve(tiny, folders):
    driver, [_, a, b, c] = start(tiny, folders, max_loras=2)
    steady = [requests([a, b], 4) for _ in range(8)]
    order = finishing_order(driver, [requests([a, b], 4), requests([c, None], 2), *steady])
    assert order.index(3) < order.index(2) < 8 and len(order) == 20


def test_a_better_priority_takes_a_slot_by_preempting_only_its_users(tiny, folders, alone):
    driver, [_, a, b, c] = start(tiny, folders, max_loras=2)
    [urgent] = requests([c], priority=-1)
    answers = driver.run(*requests([a, a, b, None]), later=(3, urgent))
    assert answers == [alone[i] for i in (1, 1, 2, 0, 3)] and driver.core.stats()["preemptions"] == 1


def test_an_adapter_is_removed_only_after_its_requests_and_later_ones_are_refused(tiny, folders):
    driver, [_, a, *_] = start(tiny, folders)
    driver.core.add(running := requests([a])[0])
    driver.core.step()
    assert not driver.core.remove_lora(a.key) and driver.core.stats()["lora_slots"] == ["a"]
    driver.core.abort(running.id)
    assert driver.core.remove_lora(a.key)
    assert [answer.finish_reason for answer in driver.run(*requests([a, LoraRef("x", b"x"), None]))] == [
        *["refused"] * 2,
        "length",
    ]
    assert (driver.core.stats()["loaded_loras"], driver.core.stats()["lora_slots"]) == (2, [])


def test_the_memory_plan_counts_the_slots(tiny):
    plain, adapted = Driver(tiny).worker, Driver(tiny, enable_lora=True, max_loras=3, max_lora_rank=20).worker
    stacks = [stack for each in adapted.runner.loras._matrices for stack in (each.lora.a, each.lora.b)]
    assert adapted.plan.weight_bytes - plain.plan.weight_bytes == sum(4 * 3 * x.rows * x.inputs for x in stacks)


def test_the_startup_check_passes_and_leaves_no_adapter(tiny, folders, alone):
    with SimulatedGpu(blocking=True) as gpu:
        driver, loras = start(tiny, folders, ops=SimulatedOps(gpu), startup_check=True, max_num_batched_tokens=32)
        assert sum(subject.startswith("lora_linear(") for subject in driver.worker.checked) == 4
        assert driver.core.stats()["loaded_loras"] == 3 and driver.run(*requests(loras)) == alone


@pytest.mark.parametrize("problem", ["differs from the reference's", "a row without an adapter has other bits"])
def test_the_startup_check_names_a_wrong_kernel(tiny, problem):
    def fault(name, op, *arguments, **keywords):
        if name == "lora_linear" and problem.startswith("differs"):
            x, matrix, _, _, out = arguments
            return (ops.gated_linear if matrix.gated else ops.linear)(x, matrix, out)
        result = op(*arguments, **keywords)
        if name == "lora_linear":
            arguments[-1].mul_(1 + 1e-6)
        return result

    ops = select_ops(torch.device("cpu"), torch.float32, True, 1)
    with intercept(ops, fault), pytest.raises(ConfigError, match=rf"failed at lora_linear\(.*{problem}"):
        Driver(tiny, ops=ops, startup_check=True, **SMALL)
