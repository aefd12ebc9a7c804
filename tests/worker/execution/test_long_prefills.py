"""Whole workers whose long prefills take fused attention, unabsorbed MLA and the chunked delta net."""

import pytest
import torch

from shoal.errors import ConfigError
from shoal.kernels.reference import ReferenceOps
from tests.kernels.gpu_backend import DEVICE, triton_ops
from tests.kernels.test_gpu_worker import MODELS
from tests.models import save_model
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.execution.test_meta_device import gpu, start  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.skipif(DEVICE.type != "cpu", reason="they run in Triton's interpreter")]

MIN_ROWS = 16
SETTINGS = {"tokens_per_block": 8, "max_num_batched_tokens": 24, "max_num_seqs": 2, "max_model_len": 64}
SIZES = {
    "qwen3": MODELS["qwen3"] | {"num_hidden_layers": 1},
    "deepseek_v3": MODELS["deepseek_v3"] | {"num_hidden_layers": 1, "first_k_dense_replace": 1},
    "qwen3_next": MODELS["qwen3_next"] | {"mlp_only_layers": [0, 1]},
}


@pytest.fixture
def model(request, tmp_path):
    save_model(tmp_path, request.param, **SIZES[request.param])
    return tmp_path


def tune_on(device_type, monkeypatch):
    """Have `tune` choose MIN_ROWS on that device. Returns a list that gets the queries of each fused call."""
    from shoal.kernels.gpu import attention, fused

    monkeypatch.setattr(attention, "_TUNED_DEVICE", device_type)
    monkeypatch.setattr(attention, "_MIN_UNABSORBED_ROWS", MIN_ROWS)
    monkeypatch.setattr(attention, "_TIMED_ROWS", (MIN_ROWS,))
    monkeypatch.setattr(attention, "_seconds", lambda run, _: 1 if run.args[-1].long_prefills else 2)
    calls, attend = [], fused._attend
    monkeypatch.setattr(fused, "_attend", lambda q, *rest: calls.append(q.shape[1]) or attend(q, *rest))
    return calls


@pytest.mark.parametrize("model", SIZES, indirect=True)
def test_logprobs_match_the_reference_across_chunks_and_from_the_cache(model, monkeypatch):
    prompt, calls = random_tokens(54), tune_on("cpu", monkeypatch)
    drivers = [
        Driver(model, ops=ops, dtype=str(ops.dtype).removeprefix("torch."), startup_check=False, **SETTINGS)
        for ops in (triton_ops(exact=False, scratch_bytes=1 << 20), ReferenceOps(DEVICE, torch.float32))
    ]
    calls.clear()
    actual, expected = (
        [*driver.run(request([5, 6], 2), request(prompt, 1, prompt_logprobs=0)), driver.ask([*prompt, 7], 1)]
        for driver in drivers
    )
    assert len(calls) >= 2 and actual[-1].cached_tokens >= 32  # a delta net's snapshot lies there
    for ours, theirs in zip(actual, expected, strict=True):
        got, wanted = ([x.logprob for x in each.prompt_logprobs + each.logprobs] for each in (ours, theirs))
        assert got == pytest.approx(wanted, abs=0.03)


@pytest.mark.parametrize(
    ("model", "subject"),
    [("qwen3", "fused prefill"), ("deepseek_v3", "unabsorbed latent attention")],
    indirect=["model"],
)
def test_the_start_up_check_names_a_wrong_fused_kernel(model, subject, monkeypatch):
    from shoal.kernels.gpu import fused
    from shoal.worker.startup_check import run

    tune_on("cpu", monkeypatch)
    check_ops, attend, outcomes = run._check_ops, fused._attend, []

    def check_sound_then_wrong(config, ops, checks):
        own = {name: check for name, check in checks.items() if name.startswith(subject)}  # the others are slow
        outcomes.append(check_ops(config, ops, own))
        monkeypatch.setattr(fused, "_attend", lambda q, k, v, scale: attend(q, k, v, 1.1 * scale))
        return check_ops(config, ops, own)

    monkeypatch.setattr(run, "_check_ops", check_sound_then_wrong)
    with pytest.raises(ConfigError, match=rf"failed at {subject}\(.*--kernels reference"):
        Driver(model, ops=triton_ops(exact=False), dtype="float16", startup_check=True, **SETTINGS)
    assert outcomes == [None]


@pytest.mark.parametrize("model", ["qwen3", "deepseek_v3"], indirect=True)
def test_they_keep_their_tensors_on_the_device_and_read_none_on_the_host(model, gpu, monkeypatch):  # noqa: F811
    from shoal.kernels.gpu import fused

    # The meta device has no fused kernel, and torch's mask cannot be made under the mode that watches the tensors.
    monkeypatch.setattr(fused, "_attend", lambda q, k, v, scale: v.new_empty(*q.shape[:2], v.shape[2]))
    calls = tune_on("meta", monkeypatch)
    driver = start(gpu, model, enforce_eager=True)
    calls.clear()
    driver.run(request([1, 2], 3), request(random_tokens(70), 1))
    assert len(calls) == 2 and not gpu.num_blocking_uploads
