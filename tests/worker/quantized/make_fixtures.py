"""Writes fixtures/, with each format's own library. The tests do not need these libraries.

pip install compressed-tensors auto-round autoawq nvidia-modelopt
python -m tests.worker.quantized.make_fixtures [NAME ...]
"""

import json
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.models import save_model
from tests.worker.comparison import read_tensors
from tests.worker.quantized.checkpoints import FIXTURES, MODELS, PROBE, probe

GROUP = 32


def linear_layers(folder):
    """The small model's projections, by name, with an expert's as a checkpoint has them."""
    save_model(folder, "qwen3_moe", **MODELS["qwen3_moe"])
    layers = {}
    for name, weight in read_tensors(folder).items():
        if name.endswith("_proj.weight"):
            layers[name.removesuffix(".weight")] = layer = torch.nn.Linear(*weight.shape[::-1], bias=False)
            layer.weight.data = weight
    return layers


def scales_and_zeros(weight, bits, group_size, symmetric):
    """For [outputs, groups]. The scales are float16 values, and are large enough that nothing is clamped."""
    low, high = weight.view(len(weight), -1, group_size).aminmax(dim=-1)
    if symmetric:
        scales = (torch.maximum(-low, high) / (2 ** (bits - 1) - 1)).half().float()
        return scales, torch.full_like(scales, 2 ** (bits - 1))
    scales = ((high - low) / (2**bits - 2)).half().float()
    return scales, (-low / scales).ceil()


def gptq(folder, bits, symmetric, act_order=False, dynamic=None):
    """Packed and dequantised by AutoRound's GPTQ layer. With act-order, layers that share an input share an order."""
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    stored, weights = {}, {}
    for name, layer in linear_layers(folder).items():
        if dynamic and name.endswith("k_proj"):
            continue
        own_bits, size = (8, layer.in_features) if dynamic and name.endswith("down_proj") else (bits, GROUP)
        packed = QuantLinear(own_bits, size, layer.in_features, layer.out_features, bias=False, g_idx=True)
        packed.pack(layer, *scales_and_zeros(layer.weight.data, own_bits, size, symmetric), device="cpu")
        if act_order:
            torch.manual_seed(sum(name.rpartition(".")[0].encode()) + name.endswith(("o_proj", "down_proj")))
            packed.g_idx = packed.g_idx[torch.randperm(layer.in_features)]
        stored |= {f"{name}.{key}": x for key, x in packed.state_dict().items()}
        if size == layer.in_features:  # one group. With g_idx, the library takes no more outputs than inputs
            del packed.g_idx
        weights[f"{name}.weight"] = packed.float()(torch.eye(layer.in_features)).T
    config = {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": symmetric, "desc_act": act_order}
    return stored, weights, {"config": config | {"dynamic": dynamic}, "library": "auto-round"}


def awq(folder):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    stored, weights = {}, {}
    for name, layer in linear_layers(folder).items():
        scales, zeros = (x.T.contiguous() for x in scales_and_zeros(layer.weight.data, 4, GROUP, symmetric=False))
        packed = WQLinear_GEMM.from_linear(layer, 4, GROUP, scales=scales, zeros=zeros)
        stored |= {f"{name}.{key}": x for key, x in packed.state_dict().items()}
        weights[f"{name}.weight"] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    return stored, weights, {"config": config, "library": "autoawq"}


def compressed_tensors(folder, *groups, ignore=(), tolerance=1e-5):
    """`groups` are pairs of a target and its weights' settings."""
    from benchmarks.quantize import compress

    layers, model = linear_layers(folder), torch.nn.Module()
    for name, layer in layers.items():
        parent = model
        for part in name.split(".")[:-1]:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        parent.add_module(name.rpartition(".")[2], layer)
    compressor = compress(model, [{"targets": [x], "weights": weights} for x, weights in groups], list(ignore))
    quantized = [name for name, layer in layers.items() if hasattr(layer, "quantization_scheme")]
    stored = {f"{name}.{key}": x.clone() for name in quantized for key, x in layers[name].state_dict().items()}
    compressor.update_config(folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    config["ignore"].append("lm_head")  # which the library would list, if these layers were the whole model
    compressor.decompress_model(model)
    weights = {f"{name}.weight": layers[name].weight.data for name in quantized}
    return stored, weights, {"config": config, "library": "compressed-tensors", "tolerance": tolerance}


def modelopt(folder, preset):
    """Calibrated and exported by ModelOpt, with scales for an FP8 KV cache."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    model, settings = save_model(folder, "qwen3_moe", **MODELS["qwen3_moe"]), getattr(mtq, preset)
    settings = settings | {"quant_cfg": [*settings["quant_cfg"], *mtq.FP8_KV_CFG["quant_cfg"]]}
    mtq.quantize(model, settings, lambda model: model(torch.arange(256)[None]))
    export_hf_checkpoint(model, torch.float32, export_dir=(exported := folder / "exported"))
    tensors, weights = read_tensors(exported), {}
    stored = {name: x for name, x in tensors.items() if x.itemsize == 1 or "_scale" in name}
    for name, codes in stored.items():
        if name.endswith(".weight") and codes.dtype == torch.uint8:
            scales = {"scale": stored[f"{name}_scale"], "double_scale": stored[f"{name}_scale_2"]}
            packed = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            weights[name] = packed.dequantize(**scales, block_sizes={-1: 16})
        elif name.endswith(".weight"):
            weights[name] = FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=stored[f"{name}_scale"])
    config = json.loads((exported / "hf_quant_config.json").read_text())
    return stored, weights, {"config": config, "file": "hf_quant_config.json", "library": "nvidia-modelopt"}


def gpt_oss(folder):
    """Random codes and scales, which transformers dequantises: its quantiser needs a GPU."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    save_model(folder, "gpt_oss", **MODELS["gpt_oss"])
    stored, weights = {}, {}
    for name, weight in read_tensors(folder).items():
        if weight.ndim == 3:
            shape = (len(weight), weight.shape[2], weight.shape[1] // GROUP)
            stored[f"{name}_blocks"] = blocks = torch.randint(256, (*shape, GROUP // 2), dtype=torch.uint8)
            stored[f"{name}_scales"] = scales = torch.randint(122, 125, shape, dtype=torch.uint8)
            weights[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    ignored = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    config = {"quant_method": "mxfp4", "modules_to_not_convert": ignored}
    return stored, weights, {"config": config, "family": "gpt_oss", "library": "transformers"}


_INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": GROUP}
_FLOAT4 = {"type": "float", "num_bits": 4}
_NVFP4 = _FLOAT4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
_MXFP4 = _FLOAT4 | {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
_BFLOAT16_TOLERANCE = 0.01  # compressed-tensors dequantises 4-bit floats to bfloat16
MAKERS = {
    "awq": awq,
    "gptq-act-order": partial(gptq, bits=4, symmetric=False, act_order=True),
    "gptq-mixed": partial(
        gptq, bits=4, symmetric=True, dynamic={"-:.*k_proj": {}, "+:.*down_proj": {"bits": 8, "group_size": -1}}
    ),
    "w4a16": lambda folder: compressed_tensors(folder, ("Linear", _INT4 | {"symmetric": False})),
    "nvfp4": lambda folder: compressed_tensors(folder, ("Linear", _NVFP4), tolerance=_BFLOAT16_TOLERANCE),
    "mixed": lambda folder: compressed_tensors(
        folder,
        ("Linear", _INT4),
        ("re:.*experts", _MXFP4),
        ("re:.*[qo]_proj", {"type": "float", "num_bits": 8, "strategy": "channel"}),
        ("model.layers.0.mlp.down_proj", {"type": "int", "num_bits": 8, "strategy": "channel", "symmetric": False}),
        ignore=["model.layers.1.self_attn.v_proj"],
    ),
    "modelopt-fp8": partial(modelopt, preset="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, preset="NVFP4_DEFAULT_CFG"),
    "gpt-oss": gpt_oss,
}


@torch.no_grad()
def make(name):
    with tempfile.TemporaryDirectory() as folder:
        stored, weights, notes = MAKERS[name](Path(folder))
    notes = {"family": "qwen3_moe", "file": "config.json", "tolerance": 1e-5} | notes
    notes["version"] = version(notes["library"])
    tensors = stored | {PROBE + name: probe(weight) for name, weight in weights.items()}
    tensors = {name: x.contiguous() for name, x in tensors.items()}
    save_file(tensors, FIXTURES / f"{name}.safetensors", {"notes": json.dumps(notes)})


if __name__ == "__main__":
    for each in sys.argv[1:] or MAKERS:
        make(each)
