"""Which format a quantisation config gives each layer, and the configs and tensors that are refused."""

import json

import pytest
import torch

from shoal.errors import ConfigError
from shoal.kernels.reference import ReferenceOps
from shoal.worker.layers.quant.config import QuantConfig
from shoal.worker.layers.quant.fp4 import Mxfp4Method, Nvfp4Method
from shoal.worker.layers.quant.fp8 import Fp8Method
from shoal.worker.layers.quant.integer import AwqMethod, GptqMethod
from shoal.worker.layers.quant.method import UNQUANTIZED
from shoal.worker.loading.load import build_model
from shoal.worker.loading.weights import SafetensorsWeights
from shoal.worker.models.spec import ModelSpec
from tests.worker.comparison import PROMPT, edit_config, error_on_prompt, read_tensors, write_tensors
from tests.worker.driver import Driver
from tests.worker.quantized.checkpoints import read_weight, save_quantized

AWQ, GPTQ = {"quant_method": "awq", "bits": 4}, {"quant_method": "gptq", "bits": 4}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
LAYERS = {
    "attention": "model.layers.1.self_attn.q_proj",
    "later attention": "model.layers.10.self_attn.q_proj",
    "mlp": "model.layers.1.mlp.gate_proj",
    "expert": "model.layers.1.mlp.experts.0.gate_proj",
    "head": "lm_head",
}


@pytest.mark.parametrize(
    ("config", "method", "left_alone"),
    [
        (
            AWQ | {"version": "GEMM", "modules_to_not_convert": ["model.layers.10."]},
            AwqMethod(4, 128),
            "later attention,head",
        ),
        (GPTQ | {"group_size": -1, "lm_head": True}, GptqMethod(4, None, True), ""),
        (GPTQ | {"desc_act": True, "static_groups": True}, GptqMethod(4, 128, True), "head"),
        (GPTQ | {"modules_in_block_to_quantize": [["self_attn.q_proj"]]}, GptqMethod(4, 128, True), "mlp,expert,head"),
        (
            MODELOPT | {"ignore": ["model.language_model.layers.1.self_attn*", "model.layers.1.mlp.gate"]},
            Nvfp4Method(),
            "attention",
        ),
        ({"quant_method": "fp8", "fmt": "float8_e4m3fn", "modules_to_not_convert": ["gate"]}, Fp8Method(None), "head"),
        ({"quant_method": "mxfp4"}, Mxfp4Method(), "attention,later attention,mlp,head"),
    ],
)
def test_the_layers_that_a_config_leaves_alone(config, method, left_alone):
    found = {kind: QuantConfig.read(config).configured_method(layer) for kind, layer in LAYERS.items()}
    assert found == {kind: UNQUANTIZED if kind in left_alone.split(",") else method for kind in LAYERS}


def test_modelopts_mixed_precision_from_its_own_file(tmp_path):
    layers = {
        "model.language_model.layers.1.self_attn.q_proj": {"quant_algo": "FP8"},
        "model.language_model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
        "lm_head": {"quant_algo": "NVFP4"},
    }
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "exclude_modules": ["mtp*"]}
    assert QuantConfig.find(tmp_path, None) is None
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    methods = list(map(QuantConfig.find(tmp_path, None).configured_method, LAYERS.values()))
    assert methods == [Fp8Method(None), UNQUANTIZED, UNQUANTIZED, Nvfp4Method(), Nvfp4Method()]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AWQ | {"version": "gemv"}, "AWQ's gemv layout"),
        (AWQ | {"bits": 8}, "8-bit AWQ"),
        (GPTQ | {"bits": 3}, "3-bit weights"),
        (GPTQ | {"dynamic": {".*o_proj": {"bits": 2}}}, "2-bit weights"),
        (GPTQ | {"group_size": 8}, "groups of 8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "GPTQ's marlin layout"),
        (GPTQ | {"pack_dtype": "int16"}, "packed into int16"),
        (GPTQ | {"adapter": {"name": "lora"}}, "GPTQ's adapter"),
        ({"quant_method": "gptq"}, "not valid: KeyError.'bits'"),
        (MODELOPT | {"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        (MODELOPT | {"group_size": 32}, "NVFP4 in groups of 32"),
    ],
)
def test_other_variants_are_refused_by_name(config, message):
    with pytest.raises(ConfigError, match=message):
        QuantConfig.read(config)


def test_tensors_that_contradict_the_config_are_refused(tmp_path):
    save_quantized(tmp_path, "gptq-act-order")
    tensors, at = read_tensors(tmp_path), "model.layers.0.mlp.down_proj"
    for name, tensor, message in [
        ("g_idx", None, "g_idx, which act-order calls for"),
        ("g_idx", torch.full((64,), 2, dtype=torch.int32), "does not put the inputs into groups of 32"),
        ("scales", torch.ones(1, 64), r"scales has shape \(1, 64\), but the config calls for \(2, 64\)"),
        ("qweight", torch.zeros(8, 64), "qweight is of type torch.float32"),
    ]:
        write_tensors(tmp_path, {key: x for key, x in (tensors | {f"{at}.{name}": tensor}).items() if x is not None})
        model = build_model(ModelSpec.read(tmp_path), ReferenceOps(torch.device("cpu"), torch.float32), 8, 1)
        with pytest.raises(ConfigError, match=message):
            model.load_weights(SafetensorsWeights([tmp_path / "model.safetensors"]))


def test_a_gptq_zero_point_of_0_in_both_versions_of_the_format(tmp_path):
    save_quantized(tmp_path, "gptq-act-order")
    tensors, at = read_tensors(tmp_path), "model.layers.0.mlp.down_proj"
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    tensors[f"{at}.qweight"].zero_(), tensors[f"{at}.scales"].fill_(-1)  # so that each weight is its zero point
    for form, word in (("gptq_v2", 0x780F1230), ("gptq", 0x780F1230 - 0x11111111)):
        tensors[f"{at}.qzeros"].fill_(word)
        write_tensors(tmp_path, tensors)
        edit_config(tmp_path, quantization_config=config | {"checkpoint_format": form})
        assert read_weight(tmp_path, f"{at}.weight", (64, 64))[:8, 0].tolist() == [0, 3, 2, 1, 15, 0, 8, 7]


def test_projections_of_one_layer_with_different_act_orders(tmp_path):
    reference = save_quantized(tmp_path, "gptq-act-order")
    tensors = read_tensors(tmp_path)
    layers = ["model.layers.0.self_attn.k_proj", "model.layers.0.mlp.up_proj"]
    write_tensors(tmp_path, tensors | {f"{at}.g_idx": tensors[f"{at}.g_idx"].roll(1) for at in layers})
    for at in layers:
        weight = reference.get_parameter(f"{at}.weight")
        weight.data = read_weight(tmp_path, f"{at}.weight", tuple(weight.shape))
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:40]) < 5e-3
