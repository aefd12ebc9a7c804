"""FP8 checkpoints, against transformers' model with the same rounded weights; and what weights take in memory."""

import json
import re
from dataclasses import is_dataclass

import pytest
import torch
import torch.nn.functional as F

from shoal.errors import ConfigError
from shoal.kernels.reference import ReferenceOps
from shoal.worker.loading.load import build_model, footprint
from shoal.worker.loading.weights import DummyWeights, SafetensorsWeights
from shoal.worker.models.spec import ModelSpec
from tests.models import FAMILIES, save_config, save_model
from tests.worker.comparison import PROMPT, edit_config, error_on_prompt, fuse_experts, read_tensors, write_tensors
from tests.worker.driver import Driver

CPU = torch.device("cpu")
BLOCK = (24, 32)  # so that blocks straddle heads, and the last of a row or a column is often short
LEFT_ALONE = r"lm_head|.*\.(embed_tokens|gate|shared_expert_gate|conv1d|in_proj_(a|b|ba))"


def compressed_tensors(strategy, form="float-quantized", **changes):
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False, "strategy": strategy}
    weights |= {"block_structure": list(BLOCK) if strategy == "block" else None} | changes
    activations = {"type": "float", "num_bits": 8, "dynamic": True, "strategy": "token"}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": activations}},
        "ignore": ["lm_head", r"re:.*in_proj_(a|b|ba)$"],
        "quantization_status": "compressed",
    }


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_GATES = {"modules_to_not_convert": [f"linear_attn.in_proj_{x}" for x in ("a", "b", "ba")]}
SCHEMES = {  # a config, the name of a weight's scales, and what shares one
    "deepseek": (_FP8 | _GATES | {"fmt": "e4m3", "weight_block_size": list(BLOCK)}, "_scale_inv", "block"),
    "fp8-tensor": (_FP8 | _GATES, "_scale", "scalar"),
    "tensor": (compressed_tensors("tensor", "naive-quantized"), "_scale", "tensor"),
    "channel": (compressed_tensors("channel"), "_scale", "channel"),
    "block": (compressed_tensors("block"), "_scale", "block"),
}


def quantise(weight, strategy):
    """A weight's FP8 values, their scales as a checkpoint stores them, and the dequantised weight."""
    *_, rows, inputs = weight.shape
    height, width = {"block": BLOCK, "channel": (1, inputs)}.get(strategy, (rows, inputs))
    largest = F.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0]
    scales = (largest / 448 * (1.01 + 3 * torch.rand_like(largest))).bfloat16()  # no two alike
    spread = scales.float().repeat_interleave(height, -2).repeat_interleave(width, -1)[..., :rows, :inputs]
    values = (weight / spread).to(torch.float8_e4m3fn)
    return values, scales.reshape({"scalar": (), "tensor": (1,)}.get(strategy, scales.shape)), values.float() * spread


def save_fp8(folder, family, scheme, *, fused=False, left_alone=LEFT_ALONE, seed=0):
    """Write an FP8 checkpoint, and return transformers' model with the rounded weights."""
    config, suffix, strategy = SCHEMES[scheme]
    model = save_model(folder, family, seed=seed)
    rounded = fuse_experts(read_tensors(folder)) if fused else read_tensors(folder)
    stored = dict(rounded)
    for name, weight in rounded.items():
        if weight.ndim > 1 and not re.fullmatch(left_alone, name.removesuffix(".weight")):
            stored[name], stored[name + suffix], rounded[name] = quantise(weight, strategy)
    write_tensors(folder, rounded)
    reference = type(model).from_pretrained(folder)
    write_tensors(folder, stored)
    edit_config(folder, quantization_config=config)
    return reference


class Fp8KeepingOps(ReferenceOps):
    """A backend that holds FP8 weights in 8 bits, as a GPU does, but cannot compute with them."""

    keeps_fp8 = True

    def allocate_matrix(self, rows, inputs, *, fp8_block=None, **options):
        assert fp8_block is None or fp8_block % 16 == 0 or fp8_block == inputs
        return super().allocate_matrix(rows, inputs, fp8_block=fp8_block, **options)


def tensors_in(model):
    """Every tensor that a model and its layers hold, once each, except for lists of row indices."""
    found, seen = [], set()

    def visit(x):
        if isinstance(x, list | tuple):
            for part in x:
                visit(part)
        elif id(x) not in seen:
            seen.add(id(x))
            if isinstance(x, torch.Tensor) and x.dtype != torch.int64:
                found.append(x)
            elif is_dataclass(x) or type(x).__module__.startswith(("shoal.worker.models", "shoal.worker.layers")):
                visit(list(vars(x).values()))

    visit(model)
    return found


def held_bytes(spec, weights, ops):
    """The bytes that a loaded model holds, by dtype. With no tokens, the activation buffers take none."""
    model = build_model(spec, ops, max_model_len=100, max_num_tokens=0)
    model.load_weights(weights)
    tensors = tensors_in(model)
    return {dtype: sum(x.nbytes for x in tensors if x.dtype == dtype) for dtype in {x.dtype for x in tensors}}


@pytest.mark.parametrize(
    ("family", "scheme", "fused"),
    [
        *(("qwen2", scheme, False) for scheme in SCHEMES),
        ("gemma3_text", "channel", False),
        ("deepseek_v2", "fp8-tensor", False),
        ("deepseek_v3", "deepseek", False),
        ("qwen3_moe", "tensor", False),
        ("qwen3_next", "deepseek", False),
        ("qwen3_5_moe_text", "deepseek", False),
        ("qwen3_5_moe_text", "deepseek", True),
        ("qwen3_5_moe_text", "channel", True),
    ],
)
def test_fp8_weights_are_read_as_they_were_rounded_and_stay_8_bit(tmp_path, family, scheme, fused):
    reference = save_fp8(tmp_path, family, scheme, fused=fused)
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:80]) < 1e-3

    spec, weights = ModelSpec.read(tmp_path), SafetensorsWeights([tmp_path / "model.safetensors"])
    held = held_bytes(spec, weights, Fp8KeepingOps(CPU, torch.bfloat16))
    # Only what MLA absorbs is dequantised.
    kept = [x for name, x in read_tensors(tmp_path).items() if x.itemsize == 1 and "kv_b" not in name]
    assert held[torch.uint8] == sum(x.nbytes for x in kept)
    assert sum(held.values()) == footprint(spec, torch.bfloat16, keeps_fp8=True, max_model_len=100).weight_bytes
    assert held == held_bytes(spec, DummyWeights(CPU, torch.bfloat16), Fp8KeepingOps(CPU, torch.bfloat16))


def test_the_file_says_which_matrices_are_fp8(tmp_path):
    reference = save_fp8(tmp_path, "qwen3_next", "block", left_alone=r".*\.(conv1d|k_proj|3\.up_proj)")
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:80]) < 1e-3


def test_dummy_fp8_weights_run(tmp_path):
    save_config(tmp_path, "deepseek_v3")
    edit_config(tmp_path, quantization_config=SCHEMES["deepseek"][0], dtype="float8_e4m3fn")
    driver = Driver(tmp_path, load_format="dummy")
    assert driver.worker.ops.dtype == torch.bfloat16
    assert driver.ask(PROMPT[:40]).finish_reason == "length"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_config_alone_gives_the_weights_bytes(tmp_path, family):
    save_model(tmp_path, family)
    spec, weights = ModelSpec.read(tmp_path), SafetensorsWeights([tmp_path / "model.safetensors"])
    held = held_bytes(spec, weights, ReferenceOps(CPU, torch.bfloat16))
    assert sum(held.values()) == footprint(spec, torch.bfloat16, keeps_fp8=True, max_model_len=100).weight_bytes


def test_deepseek_v3_has_its_671_billion_parameters(tmp_path):
    """transformers' defaults are the published sizes."""
    config = {"model_type": "deepseek_v3", "quantization_config": _FP8 | {"weight_block_size": [128, 128]}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    spec = ModelSpec.read(tmp_path)
    in_bf16, in_fp8 = (
        footprint(spec, torch.bfloat16, keeps_fp8=x, max_model_len=1).weight_bytes / 1e9 for x in (False, True)
    )
    assert round(in_bf16 / 2) == 671
    assert 671 < in_fp8 < 671 * 1.04  # each row has a scale of 4 bytes for every 128 values


@pytest.mark.parametrize(
    ("stored", "expected"),
    [
        ({}, (1, 1)),
        ({"k_scale": [0.5], "v_scale": [0.25]}, (0.5, 0.25)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 0.25}, (0.5, 0.25)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 0.25}, (0.5, 0.25)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"k_scale": [[[0.125]], [[0.5]]], "v_scale": [0.0]}, (0.5, 1)),
    ],
)
def test_k_and_v_scales_come_from_the_checkpoint(tiny, tmp_path, stored, expected):
    scales = {f"model.layers.1.self_attn.{name}": torch.tensor(value) for name, value in stored.items()}
    write_tensors(tmp_path, read_tensors(tiny) | scales)
    weights = SafetensorsWeights([tmp_path / "model.safetensors"])
    model = build_model(ModelSpec.read(tiny), ReferenceOps(CPU, torch.float32), max_model_len=8, max_num_tokens=1)
    model.load_weights(weights)
    assert model.kv_scales == [(1, 1), expected]


def test_the_checkpoints_scales_keep_an_fp8_cache_in_range(tmp_path):
    """Keys and values grow by a power of two, and queries and outputs shrink by it: the model is the same."""
    save_model(tmp_path)

    def answer():
        return Driver(tmp_path, kv_cache_dtype="fp8").ask(PROMPT[:40])

    expected, tensors = answer(), read_tensors(tmp_path)
    layers = [f"model.layers.{i}.self_attn" for i in range(2)]
    for at in layers:
        for name, factor in {"k": 2**10, "q": 2**-10, "v": 2**12, "o": 2**-12}.items():
            tensors[f"{at}.{name}_proj.weight"] *= factor
    write_tensors(tmp_path, tensors)
    assert answer().tokens != expected.tokens
    scales = {f"{at}.{x}_scale": torch.tensor(2.0**power) for at in layers for x, power in (("k", 10), ("v", 12))}
    write_tensors(tmp_path, tensors | scales)
    edit_config(
        tmp_path, quantization_config={"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8}}
    )
    assert answer() == expected


@pytest.mark.parametrize(
    ("config", "message"),
    [
        *(({"quant_method": x}, f"the method {x} are not supported: use") for x in ("hqq", "bitsandbytes")),
        ({"group_size": 64, "bits": 4}, "a method that their config does not name"),
        (_FP8 | {"fmt": "e5m2"}, "the format e5m2"),
        (_FP8 | {"weight_block_size": [128, 8]}, "no multiple of 16"),
        (compressed_tensors("group", "pack-quantized"), "format pack-quantized"),
        (compressed_tensors("channel", "naive-quantized", type="int"), "int8 weights"),
        (compressed_tensors("channel", num_bits=4), "float4 weights"),
        (compressed_tensors("channel", symmetric=False), "zero points"),
        (compressed_tensors("group"), "strategy group"),
        (compressed_tensors("channel") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse storage"),
        (compressed_tensors("block", block_structure=None), "quantization_config is not valid"),
        ("fp8", "quantization_config is not valid"),
    ],
)
def test_other_quantisations_are_refused_from_the_config(tmp_path, config, message):
    save_config(tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(ConfigError, match=message):
        Driver(tmp_path)


def test_tensors_that_the_config_does_not_explain(tmp_path):
    save_fp8(tmp_path, "llama", "channel")
    tensors, name = read_tensors(tmp_path), "model.layers.0.mlp.down_proj.weight"
    scales = tensors.pop(f"{name}_scale")
    for changes, message in [
        ({}, "is FP8, but the checkpoint has neither"),
        ({f"{name}_scale": torch.ones(4, 5)}, r"have shape \(4, 5\), which its config does not explain"),
        ({f"{name}_scale": scales.to(torch.uint8)}, "scales of type torch.uint8"),
        ({f"{name}_scale": scales, name: tensors[name].view(torch.int8)}, "is of type torch.int8"),
    ]:
        write_tensors(tmp_path, tensors | changes)
        with pytest.raises(ConfigError, match=message):
            Driver(tmp_path)
    edit_config(tmp_path, quantization_config=...)
    with pytest.raises(ConfigError, match=r"is of type torch\.float8_e4m3fn"):
        Driver(tmp_path)
