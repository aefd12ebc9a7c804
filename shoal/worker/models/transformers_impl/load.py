"""Builds transformers' model from a weight source, and moves its linear layers into Shoal's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from shoal.errors import ConfigError
from shoal.worker.layers.context import LayerContext
from shoal.worker.layers.linear import Linear
from shoal.worker.layers.quant.method import UNQUANTIZED
from shoal.worker.loading.weights import WeightSource
from shoal.worker.models.transformers_impl.config import TransformersConfig
from shoal.worker.models.transformers_impl.layers import LinearLayer, LinearModule, TiedEmbedding
from shoal.worker.models.transformers_impl.trace import Trace, constructing


class _ModuleWeights(WeightSource):
    """The weight and the bias of one linear layer that transformers has loaded."""

    def __init__(self, layer: LinearLayer, module: Any) -> None:
        weight = module.weight.T if layer.is_transposed else module.weight
        self._tensors = {f"{layer.name}.weight": weight, f"{layer.name}.bias": module.bias}

    def __contains__(self, name: str) -> bool:
        return self.find(name) is not None

    def find(self, name: str) -> Tensor | None:
        return self._tensors.get(name)


def load_model(
    context: LayerContext, config: TransformersConfig, linears: Mapping[str, Linear], source: WeightSource
) -> Any:
    """transformers' model on the device, with `linears`, now loaded, in place of its linear layers.

    transformers reads the checkpoint, since it knows each model's renamed and fused tensors. It leaves those of the
    right dtype memory-mapped, and each linear layer is released once Shoal has packed it. Quantised and dummy layers
    are read by Shoal alone, and transformers gets a placeholder for each that takes no memory.
    """
    trace, ops = config.trace(context.tp_size), context.ops
    read_by_shoal = _layers_for_shoal(context, trace, source)
    tensors = _checkpoint_tensors(trace, source, read_by_shoal, ops.dtype)
    model, unused = _from_pretrained(config, tensors, ops.dtype)
    source.note_unused(unused)
    tensors.clear()
    for layer in trace.linears:
        linear, module = linears[layer.name], model.get_submodule(layer.name)
        linear.load(source if layer.name in read_by_shoal else _ModuleWeights(layer, module))
        model.set_submodule(layer.name, LinearModule(context, layer, linear, is_head=layer.name == trace.head))
    if trace.tied_embedding and trace.head:
        model.set_submodule(trace.tied_embedding, TiedEmbedding(context, linears[trace.head]))
    # Cloned, because a memory-mapped tensor would follow its file if that were overwritten.
    for tensor in (*model.parameters(), *model.buffers()) if ops.device.type == "cpu" else ():
        tensor.data = tensor.data.clone()
    return model.to(ops.device).requires_grad_(False)


def _layers_for_shoal(context: LayerContext, trace: Trace, source: WeightSource) -> set[str]:
    """The linear layers that are dummy or quantised. A head that the checkpoint lacks is tied, by transformers."""
    names = {layer.name for layer in trace.linears}
    if source.is_dummy:
        return names
    stored = names & {name.rpartition(".")[0] for name in source.names()}
    return {name for name in stored if context.quant and not UNQUANTIZED.is_stored(source, f"{name}.weight")}


def _checkpoint_tensors(
    trace: Trace, source: WeightSource, read_by_shoal: set[str], dtype: torch.dtype
) -> dict[str, Any]:
    """The tensors for transformers to load. It would cast 8-bit weights without their scales, so it gets none."""
    stored = {name: source.find(name) for name in source.names() if name.rpartition(".")[0] not in read_by_shoal}
    tensors = {name: x for name, x in stored.items() if x is not None and (x.itemsize > 1 or x.dtype == torch.bool)}
    for name, shape in trace.other_weights.items() if source.is_dummy else ():
        tensors[name] = source.get(name, tuple(shape) or (1,)).view(shape).cpu()
    for layer in trace.linears:
        if layer.name in read_by_shoal:
            weight = torch.zeros((), dtype=dtype).expand(layer.out_features, layer.in_features)
            tensors[f"{layer.name}.weight"] = weight.T if layer.is_transposed else weight
            if layer.has_bias:
                tensors[f"{layer.name}.bias"] = weight[:, 0]
    return tensors


def _from_pretrained(config: TransformersConfig, tensors: dict[str, Any], dtype: torch.dtype) -> tuple[Any, set[str]]:
    """Load the tensors as transformers does, but refuse where it would make up weights. Nothing is downloaded.

    Returns the model, and the names that it had no use for.
    """
    with constructing():
        model, report = config.model_class.from_pretrained(
            None,
            config=config.hf_config,
            state_dict=tensors,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation=None,  # not the config's, which could name code on the hub
            use_kernels=False,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    if report["mismatched_keys"]:
        name, found, expected = min(report["mismatched_keys"])
        raise ConfigError(f"{name} has shape {tuple(found)}, but the config calls for {tuple(expected)}")
    if report["missing_keys"]:
        name = min(report["missing_keys"])
        raise ConfigError(f"the checkpoint has no unquantised tensor {name}, which its config calls for")
    return model, set(report["unexpected_keys"])
