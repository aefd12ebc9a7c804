"""Small models through the Triton ops in a whole worker, with two steps in flight as on a GPU."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps
from tests.kernels.gpu_backend import DEVICE, count_launches, each_mode, triton_ops
from tests.models import save_model
from tests.worker.driver import Driver, random_tokens, request

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="on a GPU, benchmarks/gpu_check.py does this")

PROMPT = random_tokens(11)
SETTINGS = {"tokens_per_block": 4, "max_num_batched_tokens": 8, "max_num_seqs": 4, "max_model_len": 32}
# The interpreter's time goes by the number of programs, so these have few layers and heads.
_NARROW = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
_TWO_LAYERS = _NARROW | {"num_hidden_layers": 2}
MODELS = {
    "qwen3": _NARROW | {"attention_bias": True},
    "gemma3_text": _TWO_LAYERS | {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 5},
    "deepseek_v3": _TWO_LAYERS | {"num_key_value_heads": 2, "n_routed_experts": 4, "n_group": 2, "topk_group": 1}
    | {"num_experts_per_tok": 2},
    "qwen3_next": _TWO_LAYERS | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 3, "num_experts_per_tok": 2},
    "gemma4_text": _TWO_LAYERS | {"sliding_window": 5, "num_experts": 3, "top_k_experts": 2},
    "gpt_oss": _NARROW | {"sliding_window": 5, "num_local_experts": 3, "num_experts_per_tok": 2},
    "t5": {"d_model": 32, "d_ff": 32, "num_heads": 2, "num_layers": 1, "num_decoder_layers": 1},
}  # fmt: skip


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model") / request.param
    save_model(folder, request.param, **MODELS[request.param])
    return folder


def run_requests(driver):
    """Chunks, a mixed step and decode steps; then a repeat, and a prompt that diverges inside a block."""
    scored = 0 if driver.worker.spec.decoder_start_token_id is None else None
    sampled = request(random_tokens(2, seed=1), 3, temperature=0.9, top_k=20, seed=3, frequency_penalty=0.5)
    together = driver.run(sampled, request(PROMPT, 2, prompt_logprobs=scored))
    return [*together, driver.ask(PROMPT, 1), driver.ask([*PROMPT[:6], 7], 1)]


@pytest.mark.slow
def test_tokens_and_logprobs_match_the_reference(model):
    expected = run_requests(Driver(model, ops=ReferenceOps(DEVICE, torch.float32), **SETTINGS))

    driver = Driver(model, ops=triton_ops(torch.float32), **SETTINGS)
    assert driver.worker.core._max_steps_in_flight == 1
    driver.worker.core._max_steps_in_flight = 2
    actual = run_requests(driver)

    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.tokens, ours.cached_tokens) == (theirs.tokens, theirs.cached_tokens)
        got, wanted = ([x.logprob for x in each.prompt_logprobs + each.logprobs] for each in (ours, theirs))
        assert got == pytest.approx(wanted, abs=1e-4)
    _, in_batch, repeated, diverged = actual
    assert repeated.logprobs == in_batch.logprobs[:1]  # bit for bit
    if model.name in ("qwen3", "deepseek_v3"):  # whose every layer keeps every token
        assert diverged.cached_tokens == 6


class TorchCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.seen[function] += 1
        return function(*arguments, **keywords or {})


@each_mode
def test_a_decode_step_reads_no_values_on_the_host_and_allocates_only_attention_plans(model, exact, monkeypatch):
    """A CUDA graph cannot capture a read by the host, and keeps for good whatever a step allocates."""
    runner = Driver(model, ops=triton_ops(exact=exact), dtype="float16", **SETTINGS).worker.core._runner
    launches = count_launches(monkeypatch)
    step = runner.graphs.decode_graph(4)
    with TorchCalls() as calls:
        step()
    matmuls = set() if exact else {torch.ops.aten.mm.out, torch.ops.aten.addmm.out}
    tables, groups = launches.count("_plan"), launches.count("_group_splits")  # each has two arrays
    assert calls.seen.pop(torch.ops.aten.new_empty.default) == 2 * tables + groups
    assert calls.seen.pop(torch.ops.aten.new_zeros.default, 0) == groups
    assert {function for function in calls.seen if not function.is_view} <= matmuls


def test_no_op_is_left_to_the_base_class():
    backend = type(triton_ops())
    inherited = {name for name, value in vars(Ops).items() if callable(value) and getattr(backend, name) is value}
    assert {name for name in inherited if not name.startswith("_")} == set()
