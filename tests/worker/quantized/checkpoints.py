"""Small quantised checkpoints, whose quantised tensors each format's own library wrote: see make_fixtures.py.

A fixture holds those tensors, the quantisation config, and each weight's `probe` as the library dequantises it. The
model's other weights are random.
"""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from shoal.worker.layers.quant.method import WeightSlice
from shoal.worker.loading.weights import SafetensorsWeights
from shoal.worker.models.spec import ModelSpec
from tests.models import save_model
from tests.worker.comparison import edit_config, read_tensors, write_tensors

FIXTURES = Path(__file__).with_name("fixtures")
PROBE = "probe of "

_SIZES = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}
MODELS = {  # the first has a dense layer, then one with experts
    "qwen3_moe": _SIZES | {"intermediate_size": 64, "num_experts": 4, "mlp_only_layers": [0]},
    "gpt_oss": _SIZES | {"intermediate_size": 96, "num_local_experts": 4, "num_hidden_layers": 1},
}


def probe(weight):
    """The weight times two fixed vectors: a summary that any wrong value or order changes."""
    vectors = torch.arange(2 * weight.shape[-1], dtype=torch.float64).square().cos().view(-1, 2)
    return (weight.double() @ vectors).float()


def read_weight(folder, name, shape):
    """The weight `name` as Shoal reads it, dequantised. With three axes, it is a stack of experts."""
    source = SafetensorsWeights([folder / "model.safetensors"])
    method = ModelSpec.read(folder).quant.stored_method(source, name)
    weight = method.load(source, name, shape)
    if len(shape) == 2:
        return method.dequantize(weight)
    return torch.stack([method.dequantize(method.shard(weight, WeightSlice(expert=i))) for i in range(shape[0])])


def save_quantized(folder, fixture):
    """Write a checkpoint with the fixture's tensors, and check that Shoal reads them as their library does.

    Returns transformers' model with the dequantised weights.
    """
    path = FIXTURES / f"{fixture}.safetensors"
    with safe_open(path, "pt") as file:
        notes = json.loads(file.metadata()["notes"])
    stored = load_file(path)
    probes = {name.removeprefix(PROBE): stored.pop(name) for name in list(stored) if name.startswith(PROBE)}
    model = save_model(folder, notes["family"], **MODELS[notes["family"]])
    plain, config = read_tensors(folder), (folder / "config.json").read_text()

    def write_quantized():
        write_tensors(folder, {name: x for name, x in plain.items() if name not in probes} | stored)
        if notes["file"] == "config.json":
            edit_config(folder, quantization_config=notes["config"])
        else:
            (folder / notes["file"]).write_text(json.dumps(notes["config"]))

    write_quantized()
    for name, expected in probes.items():
        is_stack = expected.ndim == 3  # transformers has gpt-oss's experts as [experts, inputs, outputs]
        weight = read_weight(folder, name, tuple((plain[name].mT if is_stack else plain[name]).shape))
        torch.testing.assert_close(probe(weight), expected, rtol=0, atol=notes["tolerance"], msg=name)
        plain[name] = weight.mT if is_stack else weight
    write_tensors(folder, plain)
    (folder / "config.json").write_text(config)
    reference = type(model).from_pretrained(folder)
    write_quantized()
    return reference
