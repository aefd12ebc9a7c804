"""Quantise a dense model to 4 bits (W4A16) with compressed-tensors, by rounding to the nearest value.

    pip install compressed-tensors
    python benchmarks/quantize.py HuggingFaceTB/SmolLM2-360M-Instruct SmolLM2-360M-W4A16

It needs no data, and takes a minute. A calibrated method, such as GPTQ or AWQ, loses less quality at the same size.
"""

import argparse
from typing import Any

import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import AutoModelForCausalLM, AutoTokenizer


def integers(bits: int, group_size: int, *targets: str, symmetric: bool) -> dict[str, Any]:
    """One of compressed-tensors' `config_groups`."""
    weights = {"type": "int", "num_bits": bits, "strategy": "group", "group_size": group_size, "symmetric": symmetric}
    return {"targets": list(targets), "weights": weights}


@torch.no_grad()
def compress(model: torch.nn.Module, groups: list[dict[str, Any]], ignore: list[str]) -> Any:
    """Quantise the model in place, with scales from each group's extremes. Returns its `ModelCompressor`."""
    config_groups = {f"group_{i}": group for i, group in enumerate(groups)}
    apply_quantization_config(model, QuantizationConfig(config_groups=config_groups, ignore=ignore))
    layers: list[Any] = [layer for layer in model.modules() if hasattr(layer, "quantization_scheme")]
    for layer in layers:
        settings, global_scale = layer.quantization_scheme.weights, None
        low, high = layer.weight.view(*layer.weight_scale.shape, -1).aminmax(dim=-1)
        if hasattr(layer, "weight_global_scale"):
            global_scale = layer.weight_global_scale.copy_(generate_gparam(low.min(), high.max()))
        scales, zero_points = calculate_qparams(low, high, settings, global_scale)
        layer.weight_scale.copy_(scales)
        if hasattr(layer, "weight_zero_point"):
            layer.weight_zero_point.copy_(zero_points)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("folder", help="where to write the result")
    parser.add_argument("--group-size", type=int, default=64, help="it must divide every layer's inputs")
    parser.add_argument(
        "--head-bits", type=int, choices=(4, 8, 16), default=8, help="below 16, a tied LM head gets its own weights"
    )
    args = parser.parse_args()
    model: Any = AutoModelForCausalLM.from_pretrained(args.model)
    groups, ignore = [integers(4, args.group_size, "Linear", symmetric=False)], ["lm_head"]
    if args.head_bits < 16:
        model.config.tie_word_embeddings = False
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
        groups.append(integers(args.head_bits, args.group_size, "lm_head", symmetric=args.head_bits == 8))
        ignore = []
    compressor = compress(model, groups, ignore)
    model.save_pretrained(args.folder)
    compressor.update_config(args.folder)
    AutoTokenizer.from_pretrained(args.model).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
