"""Each quantised format, from tensors that its own library wrote: its values, its size, and exact mode with it."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from shoal.kernels.cpu import CpuOps
from shoal.kernels.reference import ReferenceOps
from shoal.worker.distributed.groups import ProcessGroups
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.loading.load import build_model, footprint
from shoal.worker.loading.weights import DummyWeights, SafetensorsWeights
from shoal.worker.models.spec import ModelSpec
from tests.models import slow_except
from tests.worker.comparison import PROMPT, error_on_prompt, largest_error, read_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.loading.test_fp8_checkpoints import tensors_in
from tests.worker.quantized.checkpoints import FIXTURES, save_quantized

CPU = torch.device("cpu")
FORMATS = sorted(path.stem for path in FIXTURES.iterdir())
TOLERANCE = 5e-3  # of a logprob, in float32. The CPU kernels round a quantised layer's inputs to 16-bit integers
SAMPLED = {"temperature": 0.9, "top_k": 50, "seed": 7}


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """A function from a fixture's name to its checkpoint's folder and its reference."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        return folder, save_quantized(folder, name)

    return make


class KeepingOps(ReferenceOps):
    """A backend that holds quantised weights at their size, without padding, but cannot compute with them."""

    keeps_fp8 = keeps_groups = True


@pytest.mark.parametrize("name", FORMATS)
def test_logprobs_match_transformers_on_the_dequantised_weights(quantized, name):
    folder, reference = quantized(name)
    assert error_on_prompt(Driver(folder), reference, PROMPT[:60]) < TOLERANCE
    assert error_on_prompt(Driver(folder, kernels="reference"), reference, PROMPT[:20]) < 1e-3


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("tp_size", [1, 2, 4])
def test_weights_keep_their_stored_size_and_the_plan_knows_it(quantized, name, tp_size):
    folder, parallel = quantized(name)[0], ParallelConfig(tp_size=tp_size)
    spec = ModelSpec.read(folder)
    planned = footprint(spec, torch.float32, keeps_fp8=True, max_model_len=100, parallel=parallel).weight_bytes
    for source in (SafetensorsWeights([folder / "model.safetensors"]), DummyWeights(CPU, torch.float32)):
        model = build_model(spec, KeepingOps(CPU, torch.float32), 100, 0, ProcessGroups(parallel))
        model.load_weights(source)
        assert sum(x.nbytes for x in tensors_in(model)) == planned
    if tp_size == 1:
        rope_bytes = 100 * 16 * 4
        assert planned - rope_bytes < 1.03 * sum(x.nbytes for x in read_tensors(folder).values())


@pytest.mark.parametrize("name", slow_except(FORMATS, "gptq-act-order", "mixed"))
def test_the_same_bits_in_a_batch_in_chunks_from_the_cache_and_after_resubmission(quantized, name):
    folder, prompt = quantized(name)[0], PROMPT[:110]
    first = Driver(folder, dtype="bfloat16")
    [alone] = first.run(request(prompt, 12, **SAMPLED))
    [cached] = first.run(request(prompt, 12, **SAMPLED))
    assert cached == alone and cached.cached_tokens == len(prompt) - 1

    others = [request(random_tokens(3 + 5 * i, seed=i + 1), 25) for i in range(7)]
    busy = Driver(folder, dtype="bfloat16", max_num_batched_tokens=13, threads=3)
    assert busy.run(*others, request(prompt, 12, **SAMPLED))[-1] == alone

    [rest] = Driver(folder, dtype="bfloat16").run(replace(request(prompt, 12, **SAMPLED), generated=alone.tokens[:5]))
    assert (rest.tokens, rest.logprobs) == (alone.tokens[5:], alone.logprobs[5:])


@pytest.mark.parametrize("name", slow_except(FORMATS, "gptq-act-order"))
def test_under_tensor_parallelism(quantized, name):
    """Four shards cut groups into parts of 8, 16 and 24 inputs."""
    (folder, reference), prompt = quantized(name), PROMPT[:40]
    sharded = Sharded(folder, 4, enable_block_reuse=False)
    [alone] = sharded.run([request(prompt)])
    assert largest_error(alone, reference, prompt) < TOLERANCE
    assert sharded.run([request(random_tokens(9, seed=1)), request(prompt)])[1] == alone


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq-act-order", "gpt-oss"])
def test_under_expert_parallelism(quantized, name):
    (folder, reference), prompt = quantized(name), PROMPT[:40]
    [answer] = Sharded(folder, 1, 2).run([request(prompt)])
    assert largest_error(answer, reference, prompt) < TOLERANCE


@pytest.mark.parametrize("name", ["modelopt-fp8", "modelopt-nvfp4"])
def test_modelopts_k_and_v_scales_reach_the_cache(quantized, name, monkeypatch):
    folder, seen, store = quantized(name)[0], [], CpuOps.rotate_and_store
    monkeypatch.setattr(CpuOps, "rotate_and_store", lambda *x: (seen.append(x[-1].scales), store(*x)))
    Driver(folder, kv_cache_dtype="fp8").ask(PROMPT[:10], 1)
    stored = read_tensors(folder)
    scales = [tuple(stored[f"model.layers.{i}.self_attn.{x}_proj.{x}_scale"].item() for x in "kv") for i in range(2)]
    assert seen[-2:] == scales and len({1, *scales[0], *scales[1]}) == 5


@pytest.mark.parametrize("name", slow_except(FORMATS, "mixed"))
def test_dummy_weights_run(quantized, name):
    answer = Driver(quantized(name)[0], load_format="dummy").ask(PROMPT[:10], 2)
    assert all(-20 < score.logprob <= 0 for score in answer.logprobs) and len(answer.logprobs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gptq-act-order", "mixed", "gpt-oss"])
def test_the_start_up_check_passes(quantized, name):
    assert Driver(quantized(name)[0], startup_check=True, max_model_len=64).worker.checked
