"""Matches a PEFT adapter's tensors to a model's linear layers, and refuses an adapter that does not fit them."""

import re
from collections.abc import Mapping

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from shoal.errors import RequestError
from shoal.worker.loading.weights import text_only_name
from shoal.worker.lora.peft_files import PeftAdapter

_PREFIX = "base_model.model."
_TENSOR_NAME = re.compile(r"(.+)\.lora_([AB])\.weight")
_BERT_PREFIX = re.compile(r"^(bert|roberta)\.")  # of a model with a task's head
# The parts of a checkpoint that no text passes through.
_UNUSED_MODULE = re.compile(r"(^|\.)(pooler|visual|vision_tower|vision_model|audio_tower|multi_modal_projector)\.")
_NOT_SUPPORTED = "embeddings, lm_head, routed experts and MLA's kv_b_proj take no adapter"


def read_modules(
    adapter: PeftAdapter, shapes: Mapping[str, tuple[int, int]], dtype: torch.dtype
) -> dict[str, tuple[Tensor, Tensor]]:
    """An adapter's A [rank, in_features] and B [out_features, rank] for each of its layers, with B already scaled.

    `shapes` has the (out_features, in_features) of each layer that takes adapters, by its name in the checkpoint.
    """
    modules = {}
    for module, tensors in _tensors_by_module(adapter.tensors).items():
        name = _BERT_PREFIX.sub("", text_only_name(module))
        name = name if name in shapes else f"model.{name}"  # an embedder is trained without that prefix
        if name not in shapes:
            raise RequestError(
                f"it adapts {module:.200}, which is none of this model's linear layers ({_NOT_SUPPORTED})"
            )
        if name in modules:
            raise RequestError(f"it adapts {name} twice, the second time as {module:.200}")
        (out_features, in_features), rank = shapes[name], adapter.options.rank(module)
        a = _converted(module, "A", tensors, (rank, in_features), 1.0, dtype)
        b = _converted(module, "B", tensors, (out_features, rank), adapter.options.scaling(module), dtype)
        modules[name] = a, b
    if not modules:
        raise RequestError("it adapts none of the language model's layers")
    return modules


def _tensors_by_module(data: bytes) -> dict[str, dict[str, Tensor]]:
    try:
        tensors = safetensors.torch.load(data)
    except (SafetensorError, KeyError, ValueError) as error:  # the last two are for an unknown type, and no values
        raise RequestError(f"its safetensors file is damaged, or was still being written ({error})") from None
    modules: dict[str, dict[str, Tensor]] = {}
    for key, tensor in sorted(tensors.items()):
        if _UNUSED_MODULE.search(key):
            continue
        if not (match := _TENSOR_NAME.fullmatch(key.removeprefix(_PREFIX))):
            raise RequestError(f"its tensor {key:.200} is no lora_A or lora_B of a linear layer ({_NOT_SUPPORTED})")
        modules.setdefault(match[1], {})[match[2]] = tensor
    return modules


def _converted(
    module: str, letter: str, tensors: dict[str, Tensor], shape: tuple[int, int], scaling: float, dtype: torch.dtype
) -> Tensor:
    name = f"{module}.lora_{letter}"
    if (tensor := tensors.get(letter)) is None:
        raise RequestError(f"it has no tensor {name}")
    if tensor.shape != shape:
        raise RequestError(f"{name} has shape {tuple(tensor.shape)}, but this model and its rank call for {shape}")
    if not tensor.is_floating_point() or tensor.itemsize == 1:
        raise RequestError(f"{name} is of type {tensor.dtype}, but an adapter's weights cannot be quantised")
    if not (converted := (tensor.float() * scaling).to(dtype)).isfinite().all():
        raise RequestError(f"{name} has values that are NaN or infinite in {dtype}")
    return converted
