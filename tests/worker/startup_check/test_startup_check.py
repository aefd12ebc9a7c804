"""The start-up check passes sound backends, leaves no trace, and names each kind of fault with the flag against it."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import pytest
import torch
import torch.distributed as dist
from transformers import BertConfig

from shoal.config import EngineConfig
from shoal.errors import ConfigError
from shoal.kernels.ops import Ops
from shoal.kernels.reference import ReferenceOps
from shoal.kernels.select import select_ops
from shoal.worker.build import build_worker
from shoal.worker.distributed.groups import ProcessGroups, init_groups
from shoal.worker.distributed.parallel_config import ParallelConfig
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.startup_check.calls import intercept
from shoal.worker.startup_check.compare import MismatchError, require_close
from shoal.worker.startup_check.run import naming_failed_ops
from tests.kernels.gpu_backend import DEVICE, triton_ops
from tests.kernels.wrong_ops import with_wrong_scale
from tests.models import save_config, save_model, slow_except
from tests.worker.comparison import edit_config, read_tensors, write_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedOps

CPU = torch.device("cpu")
DUMMY = {"load_format": "dummy", "startup_check": True}
COMMON = {"embed", "add_rms_norm", "linear", "gated_linear", "sample", "logsumexp"}
ATTENTION, MOE = {"rotate_and_store", "attention"}, {"route", "experts"}
OPS_OF = {  # one family for each kind of layer, with the ops that only some models use
    "qwen2": ATTENTION,
    "gemma3_text": ATTENTION | {"rms_norm"},
    "deepseek_v3": MOE | {"rotate_and_store_latent", "latent attention", "head_linear", "rms_norm"},
    "qwen3_next": ATTENTION | MOE | {"delta_net", "sigmoid_gate"},
    "gpt_oss": ATTENTION | MOE,
    "gemma4_text": ATTENTION | MOE | {"rms_norm", "group_rms_norm", "scale", "add", "soft_cap"},
    "t5": {"attention"},
}
REFERENCE, EAGER, NOT_EXACT = "--kernels reference runs", "--enforce-eager", "Leaving out --exact"


@pytest.fixture
def config_of(tmp_path):
    def save(family, **overrides):
        save_config(tmp_path / family, family, **overrides)
        return tmp_path / family

    return save


def cpu_ops(dtype=torch.float32, exact=True):
    return select_ops(CPU, dtype, exact, 1)


def checked_ops(worker):
    return {subject.partition("(")[0] for subject in worker.checked if not subject.startswith("a ")}


def refusal(model, ops, fault, **settings):
    """The message with which a worker refuses to start, when `fault` intercepts its backend's calls."""
    dtype = str(ops.dtype).removeprefix("torch.")
    with intercept(ops, fault), pytest.raises(ConfigError) as raised:
        Driver(model, ops=ops, dtype=dtype, **DUMMY | settings)
    return str(raised.value)


def spoiling(broken, argument, spoil):
    """A fault that changes one of an op's arguments, in place, after the op has run."""

    def fault(name, op, *arguments, **keywords):
        result = op(*arguments, **keywords)
        if name == broken:
            spoil(arguments[argument])
        return result

    return fault


@pytest.mark.parametrize("dtype", slow_except(["bfloat16", "float16", "float32"], "bfloat16"))
@pytest.mark.parametrize("family", OPS_OF)
def test_the_cpu_kernels_pass_for_each_kind_of_layer(config_of, family, dtype):
    worker = Driver(config_of(family), dtype=dtype, threads=1, **DUMMY).worker
    assert checked_ops(worker) == COMMON - ({"gated_linear"} if family == "gpt_oss" else set()) | OPS_OF[family]
    assert [subject.partition(" (")[0] for subject in worker.checked[-3:]] == [
        "a replayed decode step",
        "a replayed prefill step, with its logits and sampling",
        "a whole step's batch invariance",
    ]


def test_an_encoder_only_model_is_profiled_captured_and_checked_without_logits(tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_hidden_layers": 2}
    BertConfig(vocab_size=64, max_position_embeddings=24, architectures=["BertModel"], **sizes).save_pretrained(
        tmp_path
    )
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 24, "kv_max_tokens": 256}
    with SimulatedGpu(blocking=True) as gpu:
        worker = Driver(tmp_path, ops=SimulatedOps(gpu), **DUMMY | limits).worker
    assert checked_ops(worker) == {"embed", "add_layer_norm", "linear", "attention"}
    assert any(subject.startswith("a replayed prefill step") for subject in worker.checked)


def test_the_tests_cover_every_op():
    assert set().union(COMMON, *OPS_OF.values(), {"shift", "add_layer_norm", "lora_linear"}) >= Ops.__abstractmethods__


def test_each_distinct_shape_is_checked_once(config_of):
    shallow, deep = (Driver(config_of("llama", num_hidden_layers=n), **DUMMY).worker.checked for n in (2, 6))
    assert shallow == deep
    assert sum(subject.startswith("linear(") for subject in deep) == 4  # QKV, output, down and the LM head


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"kv_cache_dtype": "fp8"}, "encoding=fp8"),
        ({"kv_cache_dtype": "nvfp4", "cache_reuse": 32}, "shift("),
        ({"max_attention_window": [300, 20], "sink_token_length": 4}, "window=20, sinks=4"),
        ({"max_num_seqs": 1, "max_num_batched_tokens": 1, "tokens_per_block": 2, "max_model_len": 2}, "a replayed"),
        ({"kv_max_tokens": 32}, "([1, 96] hidden states)"),
        ({"speculative_tokens": 3}, "a replayed"),
    ],
)
def test_it_follows_the_settings(config_of, settings, expected):
    assert expected in "\n".join(Driver(config_of("llama"), **DUMMY, **settings).worker.checked)


def test_without_graphs_or_exact_mode_only_ops_are_checked(config_of):
    worker = Driver(config_of("llama"), enforce_eager=True, exact=False, **DUMMY).worker
    assert worker.checked
    assert not [subject for subject in worker.checked if subject.startswith("a ")]


@pytest.mark.parametrize("family", ["qwen3_next", "t5"])
def test_it_leaves_no_trace_and_a_cpu_worker_skips_it(config_of, family, monkeypatch):
    model, state = config_of(family), torch.random.get_rng_state()
    plain = Driver(model, load_format="dummy")
    ops = cpu_ops()
    allocate, attributes = ops.empty, set(vars(ops)) | {"empty"}
    monkeypatch.setattr(ops, "empty", lambda shape, dtype: allocate(shape, dtype).fill_(7))
    checked = Driver(model, ops=ops, kv_max_tokens=8192, **DUMMY)
    assert not plain.worker.checked
    assert all((storage.device_blocks == 7).all() for storage in checked.worker.runner.storages)
    table = checked.worker.runner.requests
    assert not any(tensor.any() for tensor in (table.token_ids, table.encoder_lens, *table.block_tables))
    assert (table.params, checked.core.num_steps, checked.stats) == ({}, 0, plain.stats)
    assert (checked.worker.plan.groups, checked.worker.namespace) == (plain.worker.plan.groups, plain.worker.namespace)
    assert set(vars(ops)) == attributes
    assert torch.equal(torch.random.get_rng_state(), state)
    assert checked.ask(random_tokens(50)) == plain.ask(random_tokens(50))


def test_it_passes_on_a_simulated_gpu_after_the_profile_run_and_with_captured_graphs(tiny):
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 48, "max_model_len": 128, "kv_max_tokens": 256}
    expected = Driver(tiny, **limits).ask(random_tokens(9))
    with SimulatedGpu(blocking=True) as gpu:
        driver = Driver(tiny, ops=SimulatedOps(gpu), startup_check=True, **limits)
        assert "a replayed decode step ([3, 96] hidden states)" in driver.worker.checked
        assert driver.ask(random_tokens(9)) == expected


@pytest.mark.parametrize("left_out", ["linear", "sample"])
def test_a_broken_graph_of_the_logits_or_of_sampling_is_named(tiny, left_out):
    def fault(name, op, *arguments, **keywords):
        is_left_out = name == left_out and not gpu.runs_at_once and (name == "sample" or arguments[1].outputs == 259)
        return None if is_left_out else op(*arguments, **keywords)

    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 128, "kv_max_tokens": 256}
    with (
        SimulatedGpu(blocking=True) as gpu,
        intercept(ops := SimulatedOps(gpu), fault),
        pytest.raises(ConfigError) as raised,
    ):
        Driver(tiny, ops=ops, startup_check=True, **limits)
    assert "failed at a replayed prefill step" in str(raised.value) and EAGER in str(raised.value)


def five_percent(x):
    x.mul_(1.05)


@pytest.mark.parametrize(
    ("family", "op", "argument", "spoil", "shape"),
    [
        ("llama", "embed", 2, five_percent, "[259, 96] weights (bfloat16)"),
        ("llama", "add_rms_norm", 4, five_percent, "float32[rows, 96]"),
        ("llama", "linear", 2, five_percent, "[160, 96] weights (bfloat16)"),
        ("llama", "linear", 2, lambda x: x[-1, -1].add_(1), "[160, 96] weights"),
        ("llama", "linear", 2, lambda x: x[128:].zero_(), "[160, 96] weights"),
        ("llama", "gated_linear", 2, lambda x: x[0, 0].fill_(torch.nan), "[272, 96] weights (bfloat16 silu)"),
        ("llama", "rotate_and_store", 0, five_percent, "head_dim=16, group=3, kv_heads=2"),
        ("llama", "attention", 3, five_percent, "head_dim=16, group=3, kv_heads=2"),
        ("llama", "logsumexp", 1, lambda x: x.add_(0.01), "float32[rows, 259]"),
        ("llama", "sample", 2, lambda x: x[1:].zero_(), "float32[rows, 259]"),
        ("llama", "sample", 3, lambda x: x.sub_(1), "float32[rows, 259]"),
        ("deepseek_v3", "rms_norm", 0, five_percent, "[rows, 64]"),
        ("deepseek_v3", "head_linear", 2, five_percent, "6 x [48, 32] weights"),
        ("deepseek_v3", "rotate_and_store_latent", 0, five_percent, "head_dim=64"),
        ("deepseek_v3", "latent attention", 3, five_percent, "latent=True"),
        ("deepseek_v3", "route", 2, lambda x: x.copy_(torch.arange(3)), "sigmoid with bias in 2 of 4 groups"),
        ("deepseek_v3", "route", 3, five_percent, "float32[rows, 12]"),
        ("deepseek_v3", "experts", 5, five_percent, "12 x [64, 96] weights"),
        ("qwen3_next", "sigmoid_gate", 0, five_percent, "[rows, 1]"),
        ("qwen3_next", "delta_net", 4, five_percent, "key_heads=2, key_dim=16"),
        ("t5", "attention", 3, five_percent, "max_distance=128, cross=True"),
    ],
)
def test_a_wrong_op_is_named(config_of, family, op, argument, spoil, shape):
    message = refusal(config_of(family), cpu_ops(torch.bfloat16), spoiling(op, argument, spoil))
    assert message.startswith(f"the start-up check failed at {op}(")
    assert shape in message
    assert re.search(r"relative error of \S+, and at most|chose otherwise", message)
    assert REFERENCE in message


def test_a_wrong_shift_is_named(config_of):
    fault = spoiling("shift", 0, lambda kv_cache: kv_cache.data.mul_(1.05))
    assert "failed at shift(head_dim=16" in refusal(config_of("llama"), cpu_ops(), fault, cache_reuse=32)


def test_a_slightly_wrong_attention_scale_is_named(config_of):
    with pytest.raises(ConfigError, match=r"failed at attention\(.*relative error"):
        Driver(config_of("llama"), ops=with_wrong_scale(CPU, 0.95), dtype="bfloat16", **DUMMY)


def test_an_op_that_is_wrong_only_for_one_row_is_named(config_of):
    fault = spoiling("gated_linear", 2, lambda x: x.mul_(2 if len(x) == 1 else 1))
    assert "failed at gated_linear(" in refusal(config_of("llama"), cpu_ops(exact=False), fault)


@pytest.mark.parametrize("rows", [3, 130], ids=["in a step", "in its check"])
def test_an_op_that_raises_is_named(config_of, rows):
    def out_of_resources(x):
        if len(x) == rows:
            raise RuntimeError("out of resource:\nshared memory")

    message = refusal(config_of("llama"), cpu_ops(), spoiling("gated_linear", 2, out_of_resources), exact=True)
    assert re.search(r"at gated_linear\(.*\[272, 96\].*RuntimeError: out of resource: shared memory", message)
    assert "--kernels reference, in place of --exact," in message


@pytest.mark.parametrize(
    ("failing_call", "subject", "flag"),
    [(1, "rms_norm(float32[rows, 16])", REFERENCE), (2, "the capture of a step", EAGER)],
)
def test_a_failure_in_the_warm_up_is_the_ops_and_one_in_the_capture_is_the_graphs(failing_call, subject, flag):
    calls, ops = count(1), cpu_ops()

    def fault(name, op, *arguments):
        if name == "capture":
            arguments[0]()  # the warm-up, as on a GPU
        elif next(calls) == failing_call:
            raise RuntimeError("operation not permitted")
        return op(*arguments)

    naming = naming_failed_ops(EngineConfig(model="m"), ops)
    with intercept(ops, fault), naming, pytest.raises(ConfigError) as raised:
        ops.capture(lambda: ops.rms_norm(torch.ones(1, 16), torch.ones(16), 1e-6))
    assert f"failed at {subject}: it raised RuntimeError: operation not permitted. {flag}" in str(raised.value)


def test_the_reference_kernels_start_and_give_the_same_tokens(tiny):
    reference = Driver(tiny, kernels="reference")
    assert type(reference.worker.ops) is ReferenceOps
    assert reference.ask(random_tokens(9)).tokens == Driver(tiny).ask(random_tokens(9)).tokens
    for contradiction in ("exact", "startup_check"):
        with pytest.raises(ConfigError, match="set kernels to auto"):
            EngineConfig(model="m", kernels="reference", **{contradiction: True})


def batch_dependent(x):
    x.mul_(1 + 2**-20 * (len(x) > 1))  # far inside the tolerance


@pytest.mark.parametrize(
    ("family", "op", "argument"),
    [
        ("llama", "linear", 2),
        ("llama", "attention", 3),
        ("qwen3_next", "route", 3),
        ("qwen3_next", "experts", 5),
    ],
)
def test_a_batch_dependent_op_is_named_in_exact_mode_only(config_of, family, op, argument):
    model, fault = config_of(family), spoiling(op, argument, batch_dependent)
    message = refusal(model, cpu_ops(), fault)
    assert re.search(rf"failed at {op}\(.*other bits alone than in a batch \(\d+ of \d+ values differ", message)
    assert NOT_EXACT in message
    with intercept(ops := cpu_ops(exact=False), fault):
        assert Driver(model, ops=ops, **DUMMY).worker.checked


def test_a_batch_dependence_that_only_a_whole_step_shows_is_named(config_of):
    fault = spoiling("linear", 2, lambda x: x.mul_(1 + 2**-10 * (len(x) == 3)))
    message = refusal(config_of("llama"), cpu_ops(), fault, enforce_eager=True)
    assert "failed at a whole step's batch invariance ([3, 96] hidden states)" in message
    assert NOT_EXACT in message


def replaying_nothing(name, op, *arguments, **keywords):
    return (lambda: None) if name == "capture" else op(*arguments, **keywords)


def failing_to_replay(name, op, *arguments, **keywords):
    return (lambda: 1 / 0) if name == "capture" else op(*arguments, **keywords)


def leaving_out_of_graphs(left_out):
    """A fault under which an op runs eagerly, but is missing from every graph, as if launched on another stream."""
    capturing = []

    def fault(name, op, *arguments, **keywords):
        if name != "capture":
            return None if capturing and name == left_out else op(*arguments, **keywords)
        capturing.append(True)
        graph = op(*arguments)
        capturing.clear()
        return graph

    return fault


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize(
    "fault",
    [replaying_nothing, failing_to_replay, leaving_out_of_graphs("embed"), leaving_out_of_graphs("attention")],
    ids=["nothing", "raises", "no embed", "no attention"],
)
def test_a_broken_replay_is_named_and_enforce_eager_avoids_it(tiny, fault, exact):
    message = refusal(tiny, cpu_ops(exact=exact), fault, load_format="auto")
    assert "failed at a replayed decode step" in message
    assert EAGER in message
    with intercept(ops := cpu_ops(exact=exact), fault):
        assert Driver(tiny, ops=ops, enforce_eager=True, startup_check=True).ask([1, 2]).tokens


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_outliers_and_nan_in_the_weights_are_not_blamed_on_a_kernel(tmp_path, dtype):
    save_model(tmp_path, "qwen2")
    tensors = read_tensors(tmp_path)
    for name, weight in tensors.items():
        weight[3] *= 1000 if "layers.0" in name else 1
    tensors["model.layers.1.mlp.down_proj.weight"][5, 5] = tensors["lm_head.weight"][5, 5] = torch.nan
    write_tensors(tmp_path, tensors)
    assert Driver(tmp_path, dtype=dtype, startup_check=True).worker.checked


def test_the_tolerance_admits_a_vendors_roundings_but_not_tf32():
    """A vendor's bfloat16 matmul may split the depth and round each part. The gate and up are then rounded again."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 512, generator=generator).bfloat16().float() for rows in (130, 4096))
    weight[:3] *= 256

    def gated(sums):
        gate, up = (sums.float() / 16).chunk(2, dim=1)
        return torch.nn.functional.silu(gate) * up

    parts = [(a @ b.T).bfloat16() for a, b in zip(x.chunk(4, 1), weight.chunk(4, 1), strict=True)]
    require_close(sum(parts), x @ weight.T, torch.bfloat16)
    require_close(gated(sum(parts)).bfloat16(), gated(x @ weight.T), torch.bfloat16)
    x = torch.randn(130, 512, generator=generator)
    require_close(x @ weight.T, x.double() @ weight.double().T, torch.float32)
    with pytest.raises(MismatchError):
        require_close(x.half().float() @ weight.T, x @ weight.T, torch.float32)  # float16 has TF32's ten bits


@pytest.mark.parametrize(("tp_size", "ep_size"), [(2, 1), (1, 2), pytest.param(2, 2, marks=pytest.mark.slow)])
def test_it_runs_under_tensor_and_expert_parallelism(config_of, tp_size, ep_size):
    model = config_of("qwen3_moe")
    checked, plain = (Sharded(model, tp_size, ep_size, load_format="dummy", startup_check=on) for on in (True, False))
    assert all(checked_ops(process) >= MOE for process in checked.processes)
    assert checked.run([request(random_tokens(9))]) == plain.run([request(random_tokens(9))])


@pytest.mark.slow
def test_expert_parallel_gpus_check_their_graphs_and_that_experts_are_skipped(config_of, monkeypatch):
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 64}
    start = partial(Sharded, config_of("qwen3_moe"), ep_size=2, on_gpus=True, **DUMMY | limits)
    assert all("a replayed prefill step" in "\n".join(process.checked) for process in start().processes)
    experts = SimulatedOps.experts
    monkeypatch.setattr(
        SimulatedOps, "experts", lambda ops, x, ids, *rest, add: experts(ops, x, ids.abs(), *rest, add=add)
    )
    with pytest.raises(ConfigError, match=r"failed at experts\("):
        start()


def test_one_shards_failure_stops_every_process(config_of):
    config, store = EngineConfig.from_dict({"model": str(config_of("qwen3_moe")), **DUMMY}), dist.HashStore()

    def start(rank):
        parallel = ParallelConfig(rank % 2, 2, rank // 2, 2)
        groups = ProcessGroups(parallel, *init_groups(parallel, store, "127.0.0.1", CPU, b"secret"))
        fault = spoiling("experts" if rank == 3 else None, 5, five_percent)
        with intercept(ops := cpu_ops(), fault), pytest.raises(ConfigError) as raised:
            build_worker(config, Checkpoint.pin(config.model, None), CPU, host_memory=1 << 28, ops=ops, groups=groups)
        return str(raised.value), groups  # whose connections stay open until all have ended

    with ThreadPoolExecutor(4) as threads:
        (message,) = {message for message, _ in list(threads.map(start, range(4)))}
    assert message.startswith("on worker 1, shard 1, the start-up check failed at experts(")


@pytest.mark.slow
def test_the_triton_kernels_pass_with_fp8_weights_and_a_wrong_one_is_named(config_of):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 32}
    model = config_of("deepseek_v3", n_routed_experts=4, n_group=2, topk_group=1, num_experts_per_tok=2, **sizes)
    edit_config(model, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 4, "max_model_len": 32, "kv_max_tokens": 128}
    config = EngineConfig.from_dict({"model": str(model), "dtype": "float16", **DUMMY, **limits})

    def start(ops):
        return build_worker(config, Checkpoint.pin(config.model, None), DEVICE, ops=ops)

    worker = start(triton_ops(scratch_bytes=1 << 20))
    assert checked_ops(worker) == COMMON | OPS_OF["deepseek_v3"]
    assert "4 x [64, 32] weights (fp8 in blocks of 16 silu)" in "\n".join(worker.checked)
    with (
        intercept(ops := triton_ops(scratch_bytes=1 << 20), spoiling("linear", 2, five_percent)),
        pytest.raises(ConfigError, match=r"failed at linear\(.*fp8 in blocks of 16"),
    ):
        start(ops)
