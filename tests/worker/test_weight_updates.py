"""Staging and committing a weight update, and sleeping, on one worker without Ray."""

import ctypes
import mmap
from contextlib import nullcontext

import pytest
import torch

from shoal.errors import ConfigError, EngineError, RequestError
from shoal.worker.loading.checkpoint import read_json
from shoal.worker.loading.config_match import require_same_config
from shoal.worker.loading.tensor_bytes import copy_in_buckets
from shoal.worker.loading.weights import NamedWeights
from tests.models import FAMILIES, save_config, save_model, slow_except
from tests.worker.comparison import PROMPT, edit_config, read_tensors, write_tensors
from tests.worker.driver import Driver
from tests.worker.execution.simulated_gpu import SimulatedGpu, SimulatedOps
from tests.worker.loading.test_fp8_checkpoints import save_fp8
from tests.worker.quantized.checkpoints import save_quantized

BOTH = ("weights", "kv_cache")
SHORT = PROMPT[:70]


def start(folder, **settings):
    return Driver(folder, enable_weight_updates=True, **settings)


def stage(driver, tensors):
    """Returns the names that the model does not know."""
    source = NamedWeights({each.spec.name: each.view for bucket in copy_in_buckets(tensors) for each in bucket})
    driver.worker.runner.memory.staged, unknown = driver.worker.stager.stage(source)
    return unknown


def update(driver, tensors, namespace=b"new"):
    assert not stage(driver, tensors)
    driver.core.commit_weights(namespace)


def sleep_and_wake(driver, level):
    driver.core.sleep(level)
    driver.core.wake_up(BOTH)
    driver.core.capture_graphs()


def resident_bytes(tensors):
    """How much of the tensors' memory is in RAM, as the operating system counts it."""
    total = 0
    for tensor in (each for each in tensors if each.untyped_storage().nbytes()):
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        pages = (ctypes.c_ubyte * (tensor.nbytes // mmap.PAGESIZE + 1))()
        assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), pages)
        total += sum(page & 1 for page in pages) * mmap.PAGESIZE
    return total


def assert_equals_a_fresh_worker(first, second, tensors, **settings):
    driver, expected = start(first, **settings), start(second, **settings).ask(SHORT)
    before, addresses = driver.ask(SHORT), [x.data_ptr() for x in driver.worker.runner.model.weight_tensors()]
    assert not stage(driver, tensors)
    assert driver.ask(SHORT) == before != expected  # staging changes nothing
    driver.core.commit_weights(b"new")
    assert addresses == [x.data_ptr() for x in driver.worker.runner.model.weight_tensors()]
    assert not driver.stats["cached_num_blocks"]
    assert (after := driver.ask(SHORT)) == expected and not after.cached_tokens
    sleep_and_wake(driver, 1)
    assert driver.ask(SHORT) == expected
    sleep_and_wake(driver, 2)
    update(driver, read_tensors(first), b"old")
    assert driver.ask(SHORT) == before


@pytest.mark.parametrize(
    "family", slow_except([*FAMILIES, "mixtral"], "mixtral", "qwen2", "deepseek_v3", "qwen3_next", "t5")
)
def test_a_trainers_state_dict_gives_a_fresh_workers_bits(tmp_path, family):
    save_model(tmp_path / "0", family)
    trained = save_model(tmp_path / "1", family, seed=1)
    assert_equals_a_fresh_worker(tmp_path / "0", tmp_path / "1", trained.state_dict())


def test_float32_parameters_of_a_tied_bfloat16_model(tmp_path):
    save_model(tmp_path / "0", tie_word_embeddings=True)
    trained = save_model(tmp_path / "1", tie_word_embeddings=True, seed=1)
    for tensors in (trained.named_parameters(), trained.state_dict()):
        assert_equals_a_fresh_worker(tmp_path / "0", tmp_path / "1", tensors, dtype="bfloat16")


def test_a_model_on_transformers_code(tmp_path):
    save_model(tmp_path / "0")
    trained = save_model(tmp_path / "1", seed=1)
    settings = {"model_impl": "transformers", "enable_block_reuse": False}
    assert_equals_a_fresh_worker(tmp_path / "0", tmp_path / "1", trained.state_dict(), **settings)


def test_fp8_weights(tmp_path):
    for seed in (0, 1):
        save_fp8(tmp_path / str(seed), "deepseek_v3", "deepseek", seed=seed)
    assert_equals_a_fresh_worker(tmp_path / "0", tmp_path / "1", read_tensors(tmp_path / "1"))


def test_four_bit_weights(tmp_path):
    for name in "01":
        save_quantized(tmp_path / name, "gptq-act-order")
    changed = {name: x * 1.5 if name.endswith("scales") else x for name, x in read_tensors(tmp_path / "1").items()}
    write_tensors(tmp_path / "1", changed)
    assert_equals_a_fresh_worker(tmp_path / "0", tmp_path / "1", changed)


def test_dummy_weights_are_replaced(tiny):
    driver = start(tiny, load_format="dummy")
    update(driver, read_tensors(tiny))
    assert driver.ask(SHORT) == start(tiny).ask(SHORT)


@pytest.mark.parametrize("on_gpu", [False, True], ids=["reference-ops", "simulated-gpu"])
def test_memory_from_torchs_allocator_is_freed_and_an_update_waits_on_the_host(tiny, tmp_path, on_gpu):
    trained = save_model(tmp_path, seed=1).state_dict()
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 128}
    settings |= {} if on_gpu else {"kernels": "reference"}
    before, after = (start(folder, **settings).ask(SHORT) for folder in (tiny, tmp_path))
    with SimulatedGpu() if on_gpu else nullcontext() as gpu:
        driver = start(tiny, ops=gpu and SimulatedOps(gpu), **settings)
        runner, core = driver.worker.runner, driver.core

        def held():
            parts = runner.model.weight_tensors(), [runner.storages[0].device_blocks]
            return [any(x.untyped_storage().nbytes() for x in part) for part in parts]

        core.sleep(1)
        assert held() == [not on_gpu, False]
        sleep_and_wake(driver, 1)
        assert driver.ask(SHORT) == before
        core.sleep(2)
        update(driver, trained)
        assert held() == [False, False]
        core.wake_up(["weights"])
        assert held() == [True, False]
        core.wake_up(["kv_cache"])
        core.capture_graphs()
        replays = gpu.num_replays if gpu else -1
        assert driver.ask(SHORT) == after
        assert not gpu or gpu.num_replays > replays


def test_waking_can_be_repeated_after_the_gpu_had_no_room(tiny, monkeypatch):
    def no_room(*_):
        raise torch.OutOfMemoryError

    driver = start(tiny, kernels="reference")
    before = driver.ask(SHORT)
    driver.core.sleep(1)
    with monkeypatch.context() as patch, pytest.raises(EngineError, match="no room for the kv_cache"):
        patch.setattr(torch.UntypedStorage, "resize_", no_room)
        driver.core.wake_up(BOTH)
    driver.core.wake_up(BOTH)
    driver.core.capture_graphs()
    assert driver.ask(SHORT) == before


def test_sleep_gives_the_pages_back(tmp_path):
    save_model(tmp_path, hidden_size=384, intermediate_size=2048)
    driver = start(tmp_path, kv_max_tokens=32768, host_cache_size="4MiB")
    weights, pools = driver.worker.runner.model.weight_tensors(), driver.worker.runner.storages[0].releasable_tensors()
    full = resident_bytes(weights), resident_bytes([pool.fill_(1) for pool in pools])
    assert min(full) > 16 << 20
    driver.core.sleep(1)
    assert resident_bytes(weights) == full[0] and resident_bytes(pools) < 0.02 * full[1]
    driver.core.sleep(2)
    assert resident_bytes(weights) < 0.02 * full[0]


NORM, QUERY = "model.norm.weight", "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({QUERY: None}, f"the update lacks {QUERY}. It must have every tensor"),
        ({NORM: None, "module.model.norm.weight": torch.ones(96)}, f"lacks {NORM}, though it has module.{NORM}"),
        ({QUERY: torch.ones(96, 95)}, r"q_proj.weight has shape \(96, 95\), but the config calls for \(96, 96\)"),
        ({QUERY: torch.ones(96, 96, dtype=torch.int8)}, f"{QUERY} is of type torch.int8"),
        ({NORM: torch.ones(96, dtype=torch.int64)}, f"{NORM} is of type torch.int64"),
        ({NORM: torch.ones(96).to(torch.float8_e4m3fn)}, f"{NORM} is of type torch.float8_e4m3fn"),
        ({"model.layers.1.self_attn.k_scale": torch.tensor(0.5)}, "KV cache scales cannot change"),
    ],
)
def test_an_update_that_does_not_fit_is_refused_by_name(tiny, change, message):
    with pytest.raises(ConfigError, match=message):
        stage(start(tiny), {name: x for name, x in (read_tensors(tiny) | change).items() if x is not None})


def test_a_tied_head_cannot_be_untied(tmp_path):
    tensors = save_model(tmp_path, tie_word_embeddings=True).state_dict()
    with pytest.raises(ConfigError, match="lm_head cannot be replaced in place"):
        stage(start(tmp_path), tensors | {"lm_head.weight": tensors["lm_head.weight"] + 1})


@pytest.mark.parametrize("model_impl", ["shoal", "transformers"])
def test_extra_names_are_unknown_unless_the_model_is_known_to_skip_them(tmp_path, model_impl):
    save_model(tmp_path)
    write_tensors(tmp_path, tensors := read_tensors(tmp_path) | {"model.rotary_emb.inv_freq": torch.ones(8)})
    extra = {"model.visual.blocks.0.weight": torch.ones(1), "value_head.weight": torch.ones(1)}
    assert stage(start(tmp_path, model_impl=model_impl), tensors | extra) == {"value_head.weight"}


def test_tensors_are_copied_as_they_come_whatever_their_strides():
    def reusing_one_buffer():
        buffer = torch.empty(3, 2, dtype=torch.bfloat16)
        for value in range(2):
            yield str(value), buffer.copy_(torch.arange(6).view(3, 2) + value).T

    others = {"scalar": torch.tensor(2.0), "empty": torch.ones(0, 3), "column": torch.ones(1, 4)[:, 0]}
    [first], [second] = copy_in_buckets(reusing_one_buffer()), copy_in_buckets(others)
    assert [each.view().tolist() for each in first] == [[[0, 2, 4], [1, 3, 5]], [[1, 3, 5], [2, 4, 6]]]
    assert all(torch.equal(each.view(), others[each.spec.name]) for each in second)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (torch.nn.Linear(1, 1), "not a Linear"),
        (torch.nn.Linear(1, 1).parameters(), "one item is a Parameter"),
        ({"a": [1.0]}, "must be a torch.Tensor, not a list"),
        ({1: torch.ones(1)}, "name must be text"),
        ({"a": torch.ones(1, device="meta")}, "dense tensor with all of its values"),
        ({"a": torch.ones(1, dtype=torch.complex64)}, "a is of type 'complex64'"),
    ],
)
def test_what_is_not_named_tensors_is_refused(weights, message):
    with pytest.raises(RequestError, match=message):
        list(copy_in_buckets(weights))


def test_a_folders_config_may_differ_only_as_saving_makes_it(tmp_path):
    save_config(tmp_path)
    served = read_json(tmp_path / "config.json")
    edit_config(tmp_path, use_cache=False, pad_token_id=2, dtype="bfloat16", transformers_version="4.0")
    edit_config(tmp_path, rope_parameters=None, rope_theta=served["rope_parameters"]["rope_theta"])
    require_same_config(served, tmp_path)
    edit_config(tmp_path, rope_theta=5.0)
    with pytest.raises(ConfigError, match=r"rope_theta is 5\.0 in .*, but 10000\.0 in the model being served"):
        require_same_config(served, tmp_path)
