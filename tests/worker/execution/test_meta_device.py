"""Whole workers on the Triton backend and torch's meta device, whose tensors have a size and a device but no values.

So a tensor on the wrong device, a read of a value by the host, and a blocking copy all fail here, and memory can be
counted. The kernels' launches are checked and not run.
"""

import weakref
from array import array
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

from shoal.kernels.device import PASSED_EVENT, GpuRuntime
from shoal.kernels.gpu import TritonOps
from shoal.kernels.gpu.tiles import GpuArch, GpuInfo
from shoal.worker.execution import graphs
from shoal.worker.execution.block_storage import max_read_bytes
from shoal.worker.layers.mlp import Mlp
from shoal.worker.step import NewRequest, ScheduledRequest, Step
from tests.adapters import load_adapter, save_adapter, with_lora
from tests.models import save_model, slow_except
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.execution.simulated_gpu import (
    EXPERT_PARALLEL,
    PinnedMemory,
    tensors_in,
)
from tests.worker.speculation.drafting import always_draft, save_with_head

META = torch.device("meta")
SMALL = {"tokens_per_block": 8, "max_num_seqs": 4, "max_num_batched_tokens": 48, "max_model_len": 128}
PROMPT = random_tokens(70)
GRAPH_BYTES = 1 << 20
FAMILIES = ["llama", "gemma3_text", "deepseek_v3", "qwen3_next", "t5", "gpt_oss", "gemma4_text", "llama4_text"]


class _Graph:
    def replay(self):
        pass


class _CheckDevices(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        gpu, inputs = self._gpu, list(tensors_in((args, kwargs)))
        result = op(*args, **kwargs or {})
        outputs = list(tensors_in(result))
        on_host = [each for each in inputs if not each.is_meta and each.ndim]
        if on_host and any(each.is_meta for each in inputs + outputs):
            assert op.overloadpacket in (torch.ops.aten.copy_, torch.ops.aten._to_copy), f"{op} got a host tensor"
            assert not gpu.is_capturing, "a captured step copies from the host"
            gpu.num_uploads += 1
            gpu.num_blocking_uploads += not all(map(gpu.is_pinned, on_host))
        for each in outputs:
            if each.is_meta:
                gpu.count(each.untyped_storage(), each.untyped_storage().nbytes())
        return result


class MetaGpu(PinnedMemory, GpuRuntime):
    """The runtime. Like torch's allocator, it keeps the most memory that was ever in use until `empty_cache`."""

    def __init__(self, total_bytes=16 << 30):
        PinnedMemory.__init__(self)
        GpuRuntime.__init__(self, META)
        self.is_capturing = False
        self.launches = []  # the names of the kernels that were launched and not replayed
        self.num_graphs = self.num_uploads = self.num_blocking_uploads = 0
        self._total_bytes, self._used_bytes, self._peak_bytes = total_bytes, 0, 0
        self.others_bytes = 0  # what other processes hold
        self._counted = weakref.WeakSet()

    def count(self, owner, size):
        if owner not in self._counted:
            self._counted.add(owner)
            self._add_bytes(size)
            weakref.finalize(owner, self._add_bytes, -size)

    def _add_bytes(self, size):
        self._used_bytes += size
        self._peak_bytes = max(self._peak_bytes, self._used_bytes)

    def empty_cache(self):
        self._peak_bytes = self._used_bytes

    def free_memory(self):
        return self._total_bytes - self.others_bytes - self._peak_bytes

    def total_memory(self):
        return self._total_bytes

    def reserved_memory(self):
        return self._peak_bytes

    def to_device(self, pinned):
        return pinned.to(META, non_blocking=True)

    def download(self, tensor):
        assert tensor.is_meta
        return torch.zeros(tensor.shape, dtype=tensor.dtype)

    def use_stream(self, stream):
        return nullcontext()

    def record_event(self):
        assert not self.is_capturing, "a captured step waits for the device"
        return PASSED_EVENT

    def capture(self, run, stream, share_pool_with):
        self.is_capturing = True
        run()
        self.is_capturing = False
        self.num_graphs += 1
        self.count(graph := _Graph(), GRAPH_BYTES)
        return graph


@pytest.fixture
def gpu(request, monkeypatch):
    from triton.runtime.jit import KernelInterface

    def launcher(kernel, grid):
        def launch(*args, **kwargs):
            assert all(each.is_meta for each in tensors_in((args, kwargs))), f"{kernel.fn.__name__} got a host tensor"
            runtime.launches.append(kernel.fn.__name__)

        return launch

    monkeypatch.setattr(KernelInterface, "__getitem__", launcher)
    runtime = MetaGpu(*getattr(request, "param", ()))
    with _CheckDevices(runtime):
        yield runtime


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    def save(family, **overrides):
        save_model(path := tmp_path_factory.mktemp(family), family, **overrides)
        return path

    return save


def start(gpu, model, *, exact=False, **settings):
    ops = TritonOps(META, torch.bfloat16, exact=exact, gpu=GpuInfo(GpuArch.HOPPER, 132), runtime=gpu)
    driver = Driver(model, ops=ops, dtype="bfloat16", **SMALL | settings)
    gpu.num_blocking_uploads = 0  # weights may be loaded that way
    return driver


@pytest.fixture(scope="module", params=slow_except(FAMILIES, "llama"))
def model(request, folder):
    return folder(request.param)


@pytest.mark.parametrize("settings", [{"speculative_tokens": 2}, {"exact": True, "kv_cache_dtype": "fp8"}], ids=str)
def test_a_worker_keeps_its_tensors_on_the_device_and_never_blocks_on_it(model, gpu, settings):
    driver = start(gpu, model, **settings)
    scored = 1 if driver.worker.spec.decoder_start_token_id is None else None
    sampled = {"temperature": 0.9, "frequency_penalty": 0.5, "logit_bias": {5: 2.0}, "min_tokens": 2}
    answers = driver.run(
        request(PROMPT, 4, prompt_logprobs=scored),
        request([0] * 9, 4, **sampled),
        replace(request([1, 2], 2), grammar=r"start: /\x00{9}/"),  # every token that comes from this device is 0
    )
    answers.append(driver.ask([*PROMPT[:67], 7], 2))
    assert [len(answer.tokens) for answer in answers] == [4, 4, 2, 2]
    assert gpu.num_graphs and not gpu.num_blocking_uploads


def test_a_step_takes_one_upload_from_a_reused_buffer_and_launches_no_kernel(model, gpu, monkeypatch):
    runner = start(gpu, model).worker.runner
    sampled = request([0], temperature=0.9, top_p=0.9, logprobs=None)
    runner.launch(Step(new_requests=[NewRequest(i, sampled, array("i", PROMPT)) for i in range(3)]))
    monkeypatch.setattr(gpu, "pin", None)
    decode, chunk = ScheduledRequest(0, 70, 71, True, range(0)), ScheduledRequest(1, 0, 20, False, range(0))
    drafts = ScheduledRequest(2, 70, 73, True, range(0), (5, 6))
    for scheduled in ([decode], [decode, chunk], [decode, drafts]):
        gpu.num_uploads, gpu.launches = 0, []
        runner.launch(Step(scheduled=scheduled, block_table_updates=[(0, 0, 0, 1)])).result()
        assert (gpu.num_uploads, gpu.num_blocking_uploads, gpu.launches) == (1, 0, [])


@pytest.mark.sets_speculation
@pytest.mark.parametrize("is_mtp", [False, True], ids=["draft model", "mtp"])
def test_drafts_are_replayed_and_stay_on_the_device(tiny, tmp_path, gpu, is_mtp):
    model, draft = (save_with_head(tmp_path, "deepseek_v3"), "mtp") if is_mtp else (tiny, str(tiny))
    driver = start(gpu, model, speculative_model=draft, max_num_batched_tokens=8, max_num_seqs=2)
    always_draft(driver.worker)
    gpu.launches = []
    answers = driver.run(request(PROMPT[:20], 12), request([0] * 3, 12, temperature=0.9, logprobs=None))
    assert [len(answer.tokens) for answer in answers] == [12, 12] and driver.scheduler.num_accepted_tokens
    assert set(gpu.launches) == {"_logsumexp"} and not gpu.num_blocking_uploads


def test_expert_parallelism_is_captured_and_reads_nothing_on_the_host(folder, gpu, monkeypatch):
    monkeypatch.setattr(graphs, "_MAX_MIXED_ROWS", 32)
    driver = start(gpu, folder("qwen3_moe", num_hidden_layers=1), groups=EXPERT_PARALLEL)
    gpu.launches = []
    assert len(driver.ask(PROMPT, 3).tokens) == 3 and not gpu.num_blocking_uploads
    assert gpu.launches.count("_sum_pairs") == 1  # in the first chunk, which is too long for a graph


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda ops, x: x.sum().item(), "meta tensors"),
        (lambda ops, x: x.tolist(), "meta tensor"),
        (lambda ops, x: x[torch.tensor([0])], "got a host tensor"),
        (lambda ops, x: ops.rms_norm(x, torch.ones(x.shape[1]), 1e-6), "got a host tensor"),
        (lambda ops, x: torch.ones(2).to(x.device), "a captured step copies from the host"),
        (lambda ops, x: ops.runtime.record_event().synchronize(), "a captured step waits"),
    ],
    ids=["item", "tolist", "host-index", "host-weight", "upload", "wait"],
)
def test_a_mistake_in_a_layer_is_caught(tiny, gpu, monkeypatch, mistake, message):
    ops = TritonOps(META, torch.bfloat16, exact=False, gpu=GpuInfo(GpuArch.HOPPER, 132), runtime=gpu)
    monkeypatch.setattr(Mlp, "__call__", lambda self, x, out: mistake(ops, x))
    with pytest.raises((AssertionError, RuntimeError), match=message):
        Driver(tiny, ops=ops, dtype="bfloat16", **SMALL)


def test_moving_cached_tokens_takes_no_blocking_upload_and_none_for_each_layer(tiny, gpu):
    driver = start(gpu, tiny, cache_reuse=16)
    driver.ask(PROMPT, 1)
    driver.ask([*PROMPT[:10], *PROMPT[31:], 7], 1)
    assert driver.stats["moved_tokens"] and not gpu.num_blocking_uploads
    gpu.num_uploads = 0
    assert len(driver.worker.runner.model.rope_shifts(3)) == 2 and gpu.num_uploads == 1


@pytest.fixture(scope="module")
def large_vocabulary(folder):
    return folder("llama", vocab_size=16384)


@pytest.mark.parametrize("gpu", [[640 << 20]], indirect=True)
@pytest.mark.parametrize("num_drafts", [pytest.param(0, marks=pytest.mark.sets_speculation), 63])
def test_the_memory_plan_leaves_room_for_graphs_drafts_grammars_and_reads(large_vocabulary, gpu, num_drafts):
    limits = {"tokens_per_block": 128, "max_num_batched_tokens": 256, "speculative_tokens": num_drafts}
    worker = start(gpu, large_vocabulary, kv_max_tokens=None, free_gpu_memory_fraction=0.9999, **limits).worker
    assert worker.plan.limited_by == "free_gpu_memory_fraction"
    heavy = request([0], temperature=1, repetition_penalty=1.2)
    step = Step(
        new_requests=[NewRequest(req_index, heavy, array("i", [0])) for req_index in range(4)],
        scheduled=[ScheduledRequest(i, 126 - num_drafts, 127, True, range(0), (0,) * num_drafts) for i in range(4)],
        grammar_bitmasks=dict.fromkeys(range(4), bytes(16384 // 8)),
    )
    worker.runner.launch(step).result()
    assert 0 <= gpu.free_memory() - max_read_bytes(*worker.plan.block_bytes) < GRAPH_BYTES


def test_an_adapter_reaches_its_slot_without_a_blocking_upload_or_a_new_graph(tiny, gpu, tmp_path):
    save_adapter(tmp_path, AutoModelForCausalLM.from_pretrained(tiny))
    driver = start(gpu, tiny, enable_lora=True)
    num_graphs, lora = gpu.num_graphs, load_adapter(tmp_path, driver.worker)
    answers = driver.run(with_lora(request(PROMPT, 3), lora), request([1, 2], 3))
    assert [len(answer.tokens) for answer in answers] == [3, 3]
    assert (gpu.num_graphs, gpu.num_blocking_uploads) == (num_graphs, 0)
