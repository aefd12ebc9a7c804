"""Quantised checkpoints in a whole worker on the Triton ops: in the interpreter, and on the meta device."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from shoal.kernels import checks
from shoal.kernels.reference import ReferenceOps
from shoal.worker.execution import setup
from shoal.worker.loading.weights import DummyWeights
from shoal.worker.startup_check import ops as startup
from shoal.worker.startup_check.calls import intercept
from shoal.worker.startup_check.compare import MismatchError
from shoal.worker.startup_check.reference import ChunkedReference
from tests.kernels.gpu_backend import DEVICE, triton_ops
from tests.models import save_config, slow_except
from tests.worker.comparison import edit_config
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.execution.test_meta_device import META, gpu  # noqa: F401
from tests.worker.quantized.checkpoints import save_quantized

triton = pytest.importorskip("triton")

from shoal.kernels.gpu import TritonOps, tuning  # noqa: E402
from shoal.kernels.gpu.tiles import GpuArch, GpuInfo  # noqa: E402

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, `shoal check` does this")

SETTINGS = {"tokens_per_block": 4, "max_num_batched_tokens": 8, "max_num_seqs": 2, "max_model_len": 32}
H100 = GpuInfo(GpuArch.HOPPER, 132, "e4m3", has_scaled_mm=True)
PROMPT = random_tokens(5)


def fp8_model(folder, block):
    """A dense layer and one with experts, with FP8 dummy weights."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "moe_intermediate_size": 32, "mlp_only_layers": [0]}
    counts = {"num_attention_heads": 1, "num_key_value_heads": 1, "num_experts": 2, "num_experts_per_tok": 2}
    save_config(folder, "qwen3_moe", num_hidden_layers=2, **sizes, **counts)
    edit_config(folder, quantization_config={"quant_method": "fp8", "weight_block_size": block})
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("fixture", ["gptq-act-order", "gpt-oss"])
def test_a_four_bit_checkpoint_matches_the_reference_and_is_exact(tmp_path, fixture):
    save_quantized(tmp_path, fixture)
    expected = Driver(tmp_path, ops=ReferenceOps(DEVICE, torch.float32), **SETTINGS).ask(PROMPT, 1)
    driver = Driver(tmp_path, ops=triton_ops(torch.float32), **SETTINGS)
    _, in_batch = driver.run(request([1], 1), request(PROMPT, 1))
    cached = driver.ask(PROMPT, 1)
    assert in_batch.tokens == expected.tokens
    assert in_batch.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)
    assert cached.cached_tokens == 4 and cached.logprobs == in_batch.logprobs


@pytest.mark.slow
@pytest.mark.parametrize(("name", "error"), [("linear", 1.03), ("experts", 1.1)])
def test_the_start_up_check_allows_for_fp8_activations_and_little_more(name, error):
    ops = triton_ops(exact=False, gpu=replace(H100, num_sms=2))
    x, out = ops.empty((2, 1, 32), ops.dtype)
    gate_up, down = (checks.weights(ops, rows, 32, rows, fp8_block=32) for rows in (64, 32))
    if name == "linear":
        check = partial(startup.check_matmul, ops, ChunkedReference(ops), x, ops.pack(down), out)
    else:
        routing, stacks = (
            (checks.integers(ops, [0])[None], torch.ones(1, 1)),
            (ops.stack([gate_up], gated=True), ops.stack([down])),
        )
        check = partial(startup.check_experts, ops, ChunkedReference(ops), x, *routing, *stacks, out, add=False)
    check()

    def spoil(name, op, *arguments, **keywords):
        op(*arguments, **keywords)
        arguments[-1].mul_(error)

    with intercept(ops, spoil), pytest.raises(MismatchError, match="its result differs"):
        check()


def test_blocks_computed_with_fp8_activations_are_not_shared_with_others(tmp_path):
    def fingerprint(**changes):
        ops = triton_ops(exact=False, gpu=replace(H100, **changes), scratch_bytes=1 << 16)
        driver = Driver(fp8_model(tmp_path, None), ops=ops, dtype="float16", load_format="dummy", **SETTINGS)
        return driver.worker.hardware_fingerprint  # which is part of a stored block's key, and which peers must share

    assert fingerprint() == fingerprint() != fingerprint(fp8=None)


@pytest.fixture(scope="module")
def scaled_mm_on_meta():
    """torch checks `_scaled_mm`'s arguments on the meta device, but only in the form that allocates its result."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(
            "_scaled_mm.out", lambda *args, out, **kwargs: out.copy_(torch._scaled_mm(*args, **kwargs)), "Meta"
        )
        yield


@pytest.mark.parametrize("weights", slow_except(["fp8-by-row", "fp8-by-block", "gptq-act-order"], "fp8-by-row"))
def test_a_worker_tunes_before_it_captures_and_never_reads_the_device(
    tmp_path,
    gpu,  # noqa: F811
    scaled_mm_on_meta,
    monkeypatch,
    weights,
):
    if is_fp8 := weights.startswith("fp8"):
        fp8_model(tmp_path, [32, 32] if "block" in weights else None)
    else:
        save_quantized(tmp_path, weights)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton"))
    monkeypatch.setattr(tuning, "_CALLS", 1)
    monkeypatch.setattr(setup, "DummyWeights", lambda device, dtype: DummyWeights(DEVICE, dtype))
    ops, events = TritonOps(META, torch.bfloat16, exact=False, gpu=H100, runtime=gpu, tuning_seconds=1000), []
    tune_shape = tuning._tune_shape

    def note_tuning(*arguments):
        events.append(gpu.num_graphs)
        tune_shape(*arguments)

    monkeypatch.setattr(tuning, "_tune_shape", note_tuning)
    driver = Driver(tmp_path, ops=ops, dtype="bfloat16", load_format="dummy" if is_fp8 else "auto", **SETTINGS)
    assert events[0] == 0  # no step's graph holds an untuned tile
    assert {shape.loop for shape in ops.matmuls.tiles.tuned} == {"plain", "fp8" if is_fp8 else "groups"}
    assert ("_quantize_rows" if is_fp8 else "_reorder_rows") in gpu.launches

    tuned, graphs, gpu.num_blocking_uploads = len(events), gpu.num_graphs, 0
    assert len(driver.ask(random_tokens(11), 2).tokens) == 2
    assert (len(events), gpu.num_graphs, gpu.num_blocking_uploads) == (tuned, graphs, 0)
