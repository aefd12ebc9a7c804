"""Streams, events and graphs, on a simulated GPU: the worker gives a CPU's bits, and needs every one of its waits."""

import ast
import threading
from array import array
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import shoal
from shoal import ConfigError
from shoal.cache.copies import BlockCopy, TierTransfer, TokenMove
from shoal.cache.pool import DEVICE, HOST
from shoal.kernels.device import CudaRuntime
from shoal.worker.execution import block_storage, graphs
from shoal.worker.execution.block_storage import BlockStorage
from shoal.worker.execution.resident_memory import ResidentMemory
from shoal.worker.step import BlockRead, BlockWrite, NewRequest, ScheduledRequest, Step
from tests.models import VOCABULARY, save_model, slow_except
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedOps

SMALL = {"tokens_per_block": 8, "max_num_seqs": 4, "max_num_batched_tokens": 48, "max_model_len": 128}
PROMPT = random_tokens(70)
WAIT_ONLY_TO_TIME = ("kernels/gpu/attention.py", "kernels/gpu/tuning.py")  # no result depends on their waits
each_schedule = pytest.mark.parametrize("early", [False, True], ids=["all-late", "side-streams-early"])


def first(poll):
    while not (found := poll()):
        pass
    return found[0]


def on_host(gpu, tensor):
    copy = gpu.download(tensor)
    gpu.run_until(gpu.record_event())
    return copy.tolist()


def transfer(storage, destination, device_block, host_block):
    storage.start_transfer(TierTransfer(0, 0, destination, [device_block], [host_block]))
    assert first(storage.finished_transfers) == (0, True)


def start_read(storage, *locations):
    """Returns a future of the blocks, or of the read's error."""

    def receive(read_id, blocks):
        assert read_id == 5
        return blocks

    storage.read(BlockRead(5, 0, list(locations)), receive)
    return storage._reads[-1].delivered


def read(storage, *locations):
    return start_read(storage, *locations).result()[:, 0].tolist()


def prefill(tokens, **fields):
    """A step that runs a whole prompt of up to one block, on block 0."""
    new = NewRequest(0, request(tokens), array("i", tokens))
    return Step(new_requests=[new], scheduled=[ScheduledRequest(0, 0, len(tokens), True, range(0))], **fields)


# Each of these scenarios needs some of the waits. `model` is a folder.


def offload_and_onboard(gpu, model):
    storage = BlockStorage(SimulatedOps(gpu), 8, 2, 2)
    storage.device_blocks[0].fill_(1)
    transfer(storage, HOST, 0, 1)
    assert read(storage, (HOST, 1)) == [1]
    before = storage.device_blocks[1].fill_(2).clone()
    transfer(storage, DEVICE, 1, 1)
    assert on_host(gpu, before) == [2] * 8 and on_host(gpu, storage.device_blocks[1]) == [1] * 8


def read_blocks_that_are_then_overwritten(gpu, model):
    storage = BlockStorage(SimulatedOps(gpu), 8, 2, 1)
    storage.device_blocks[0].fill_(1)
    transfer(storage, HOST, 0, 0)
    storage.device_blocks[1].fill_(2)
    blocks = start_read(storage, (DEVICE, 1), (HOST, 0), (DEVICE, 0))
    storage.device_blocks.fill_(3)
    assert blocks.result()[:, 0].tolist() == [2, 1, 1]


def write_blocks_that_a_step_still_uses(gpu, model):
    storage = BlockStorage(SimulatedOps(gpu), 8, 4, 0)
    storage.device_blocks.fill_(1)
    storage.write(BlockWrite(0, [3, 0, 1], np.array([[7], [8], [9]], np.uint8).repeat(8, 1)))
    storage.await_writes({0})
    assert on_host(gpu, storage.device_blocks[:, 0]) == [8, 9, 1, 7]


def capture_and_replay(gpu, model):
    ops = SimulatedOps(gpu)
    x, total = ops.empty((1,), torch.float32).fill_(1), ops.empty((1,), torch.float32)
    replay = ops.capture(lambda: total.add_(x))  # its warm-up adds 1
    x.fill_(10)
    replay()
    assert on_host(gpu, total) == [11]


def launch_more_steps_than_there_are_pinned_buffers(gpu, model):
    steps = [prefill(PROMPT[:length]) for length in (8, 3, 5)]
    runner, plain = (
        Driver(model, ops=ops, enforce_eager=True, **SMALL).worker.runner for ops in (SimulatedOps(gpu), None)
    )
    pending = [runner.launch(step) for step in steps]
    assert [each.result() for each in pending] == [plain.launch(step).result() for step in steps]


def sleep_behind_queued_work(gpu, model):
    weights, pool = (gpu.adopt(torch.zeros(8)).fill_(value) for value in (1, 2))
    memory, done = ResidentMemory([weights], [pool], gpu), gpu.record_event()

    def sizes():  # a failed assertion must not print a tensor that has no memory
        return [weights.untyped_storage().nbytes(), pool.untyped_storage().nbytes()]

    memory.sleep(1)
    has_waited = done.query()
    assert has_waited and sizes() == [0, 0]
    memory.wake_up(["weights"])
    assert sizes() == [32, 0] and on_host(gpu, weights) == [1] * 8


SCENARIOS = [
    sleep_behind_queued_work,
    offload_and_onboard,
    read_blocks_that_are_then_overwritten,
    write_blocks_that_a_step_still_uses,
    capture_and_replay,
    launch_more_steps_than_there_are_pinned_buffers,
]


def passes(scenario, tiny, **settings):
    try:
        with SimulatedGpu(**settings) as gpu:
            scenario(gpu, tiny)
    except AssertionError:
        return False
    return True


def waits_in_the_source():
    root = Path(shoal.__file__).parent
    folders = ("worker/distributed", "worker/execution", "worker/layers", "worker/models", "kernels/gpu")
    return {
        (str(path), node.lineno)
        for folder in folders
        for path in (root / folder).rglob("*.py")
        if path.relative_to(root).as_posix() not in WAIT_ONLY_TO_TIME
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr in ("wait_event", "wait_stream", "synchronize")
    }


@each_schedule
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_work_is_ordered(scenario, early, tiny):
    with SimulatedGpu(early_side_streams=early) as gpu:
        scenario(gpu, tiny)


def test_dropping_any_one_wait_fails_a_scenario(tiny):
    reached_by = {}
    for scenario in SCENARIOS:
        with SimulatedGpu() as gpu:
            scenario(gpu, tiny)
        for wait in gpu.waits:
            reached_by.setdefault(wait, []).append(scenario)
    assert {(wait.file, wait.line) for wait in reached_by} == waits_in_the_source()
    for wait, scenarios in reached_by.items():
        runs = (
            passes(each, tiny, dropped_wait=wait, early_side_streams=early)
            for each in scenarios
            for early in (False, True)
        )
        assert not all(runs), f"nothing fails without {wait}"


def workload(driver):
    """More requests than the pool holds; then the first prompt again, which has been offloaded by then."""
    has_encoder = driver.worker.spec.decoder_start_token_id is not None
    sampled = {"temperature": 0.9, "top_k": 20, "seed": 3, "frequency_penalty": 0.5}
    answers = [driver.ask(PROMPT, 3, prompt_logprobs=None if has_encoder else 1)]
    answers += driver.run(
        request(random_tokens(60, seed=1), 12, **sampled),
        request(random_tokens(75, seed=2), 9, logit_bias={5: 2.0}),
        replace(request(random_tokens(50, seed=3), 8, temperature=1, seed=1), grammar="start: /[a-z]{6}/"),
        request(random_tokens(4, seed=4) * 20, 10),
    )
    return [*answers, driver.ask(PROMPT, 3)]


@each_schedule
@pytest.mark.parametrize("family", slow_except(["llama", "gemma3_text", "deepseek_v3", "qwen3_next", "t5"], "llama"))
def test_a_worker_with_graphs_and_every_tier_gives_the_bits_of_a_plain_one(tmp_path, family, early, monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_MIXED_ROWS", 32)  # so that full steps run eagerly
    save_model(tmp_path, family)
    expected = workload(Driver(tmp_path, **SMALL))
    settings = SMALL | {"kv_max_tokens": 320 if family == "t5" else 160, "host_cache_size": 8 << 20}
    settings |= {"disk_cache_dir": tmp_path / "kv", "speculative_tokens": 2 * early}
    with SimulatedGpu(early_side_streams=early) as gpu:
        driver, restarted = (Driver(tmp_path, ops=SimulatedOps(gpu), **settings) for _ in range(2))
        gpu.num_replays = 0
        assert workload(driver) == expected
        assert restarted.ask(PROMPT, 3) == expected[-1]
    assert gpu.num_replays and driver.core._max_steps_in_flight == 2
    assert driver.stats["onboarded_blocks"] and restarted.core.stats()["cache"]["restored_blocks"]


def test_deferred_sampling_gives_what_a_whole_launch_does(tiny):
    only_the_letter_a = np.packbits(np.arange(VOCABULARY) == ord("a"), bitorder="little").tobytes()
    with SimulatedGpu() as gpu:
        runner = Driver(tiny, ops=SimulatedOps(gpu), **SMALL).worker.runner
        whole = runner.launch(prefill(PROMPT[:8], grammar_bitmasks={0: only_the_letter_a}))
        runner.launch(prefill(PROMPT[:8], defers_sampling=True))
        deferred = runner.sample({0: only_the_letter_a})
        assert deferred.result() == whole.result() and whole.result().tokens == {0: [ord("a")]}


def hold(monkeypatch, gpu, method):
    """Make a method of the runtime block on any thread but this one, until the returned event is set."""
    released, original, own = threading.Event(), getattr(gpu, method), threading.current_thread()

    def held(tensor):
        assert threading.current_thread() is own or released.wait(60)
        return original(tensor)

    monkeypatch.setattr(gpu, method, held)
    return released


def test_incoming_blocks_hold_up_no_step_that_does_not_use_them(tiny, monkeypatch):
    with SimulatedGpu() as gpu:
        runner = Driver(tiny, ops=SimulatedOps(gpu), **SMALL).worker.runner
        blocks, released = runner.storages[0].device_blocks, hold(monkeypatch, gpu, "pin")
        write = BlockWrite(0, [3], np.full((1, blocks.shape[1]), 7, np.uint8))
        assert runner.launch(prefill(PROMPT[:8], writes=[write])).result().tokens
        assert not any(on_host(gpu, blocks[3]))
        released.set()


@pytest.mark.parametrize(
    "use",
    [
        {"block_table_updates": [(0, 0, 0, 3)]},
        {"copies": [BlockCopy(0, 3, 1)]},
        {"copies": [BlockCopy(0, 1, 3)]},
        {"copies": [TokenMove(0, [3 * 8], [8], 1)]},
        {"copies": [TokenMove(0, [8], [3 * 8], 1)]},
        {"transfers": [TierTransfer(0, 0, HOST, [3], [0])]},
        {"reads": [BlockRead(0, 0, [(DEVICE, 3)])]},
    ],
    ids=lambda use: next(iter(use)),
)
def test_a_step_that_uses_an_incoming_block_comes_after_its_write(tiny, use):
    with SimulatedGpu() as gpu:
        driver = Driver(tiny, ops=SimulatedOps(gpu), enforce_eager=True, host_cache_size=1 << 20, **SMALL)
        runner = driver.worker.runner
        [storage], runner.on_read = runner.storages, Mock()
        runner.launch(Step(writes=[BlockWrite(0, [3], np.ones((1, storage.device_blocks.shape[1]), np.uint8))]))
        written = storage.pending_writes[0].written.result()
        runner.launch(Step()).result()
        assert not written.query()
        runner.launch(Step(**use)).result()
        assert written.query()


def test_the_memory_of_incoming_blocks_is_kept_until_the_device_has_read_it():
    with SimulatedGpu() as gpu:
        storage = BlockStorage(SimulatedOps(gpu), 8, 4, 0)
        storage.write(BlockWrite(0, [3], blocks := np.ones((1, 8), np.uint8)))
        storage.await_writes({3})
        [write] = storage.pending_writes
        assert write.source is blocks and not write.written.result().query()
        on_host(gpu, storage.device_blocks[3])
        storage.await_writes(set())
        assert not storage.pending_writes


def test_outgoing_blocks_go_to_pinned_memory_and_hold_up_no_offload(monkeypatch):
    with SimulatedGpu() as gpu:
        storage, released = BlockStorage(SimulatedOps(gpu), 8, 2, 1), hold(monkeypatch, gpu, "download")
        blocks = start_read(storage, (DEVICE, 0))
        transfer(storage, HOST, 1, 0)
        assert not blocks.done()
        released.set()
        assert gpu.is_pinned(blocks.result().base)


def test_unfinished_reads_keep_within_their_device_memory(monkeypatch):
    monkeypatch.setattr(block_storage, "_MAX_READ_BYTES", 16)
    with SimulatedGpu() as gpu:
        storage, released = BlockStorage(SimulatedOps(gpu), 8, 2, 0), hold(monkeypatch, gpu, "download")
        oldest, _ = (start_read(storage, (DEVICE, 0)) for _ in range(2))
        result = oldest.result
        oldest.result = lambda: released.set() or result()
        start_read(storage, (DEVICE, 0))
        assert oldest.done()


def test_host_memory_that_cannot_be_pinned_is_refused(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setattr(gpu, "register_host_memory", lambda address, size: False)
    with pytest.raises(ConfigError, match="lower host_cache_size"):
        BlockStorage(SimulatedOps(gpu), 8, 1, 1)


def test_a_wait_for_a_cuda_event_sleeps(monkeypatch):
    """The simulated GPU shows that the host waits only for events. torch's default kind would spin."""
    monkeypatch.setattr(torch, "cuda", cuda := Mock())
    CudaRuntime(torch.device("cuda", 1)).record_event()
    cuda.Event.assert_called_once_with(blocking=True)
