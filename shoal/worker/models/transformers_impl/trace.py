"""Finds a model's layers by running one token through it on the meta device, which needs no weights and no memory."""

import copy
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionMaskInterface, PreTrainedConfig, logging
from transformers.pytorch_utils import Conv1D

from shoal.worker.models.transformers_impl.attention import AttentionCall, attending_with, use_attention
from shoal.worker.models.transformers_impl.config import OWN_ATTENTION, UnsupportedModelError
from shoal.worker.models.transformers_impl.layers import TP_STYLES, LinearLayer

_TRACED = "shoal_traced"
_REPLICATED_STYLES = ("replicate", "embedding_", "mla_kv_a_proj")  # prefixes of the styles that divide nothing here
_KNOWN_OPTIONS = ("position_ids", "cache_position", "s_aux")  # the tensors that an attention call may pass
_ATEN = torch.ops.aten
_CONSTRUCTION_LOCK = threading.Lock()


@dataclass(frozen=True)
class AttentionLayer:
    """One attention call of a forward pass, on one shard."""

    name: str  # of the module that makes it
    num_heads: int
    num_kv_heads: int
    head_dim: int  # the larger of a key's size and a value's
    window: int | None


@dataclass(frozen=True)
class Trace:
    """What one shard of a model consists of."""

    attention: list[AttentionLayer]
    linears: list[LinearLayer]  # those that Shoal's matmuls can stand in for
    body: str  # the name of the module that turns tokens into hidden states
    body_output: type  # the class of its result
    head: str | None  # the name of the LM head, if it is among `linears`
    tied_embedding: str | None  # the name of a plain embedding that has the head's weight
    hidden_size: int
    vocab_size: int
    other_weights: dict[str, torch.Size]  # the parameters and saved buffers outside `linears` and `tied_embedding`
    buffer_bytes: int  # of the buffers that the model computes for itself
    stacked_weight: str | None  # the name of a parameter that holds a matrix for each expert
    widest_activation: int  # values for each token
    tp_obstacle: str | None  # why tensor parallelism cannot divide it
    divided_sizes: set[int]  # the sizes that the number of shards must divide


@contextmanager
def constructing() -> Iterator[None]:
    """Let one thread at a time construct a model, quietly: transformers changes torch's global state meanwhile."""
    with _CONSTRUCTION_LOCK:
        verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            yield
        finally:
            logging.set_verbosity(verbosity)
            if had_progress_bar:
                logging.enable_progress_bar()


class _WithoutValues(TorchDispatchMode):
    """Lets code that branches on values run on meta tensors, as if all were zero. It notes what ops read."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.read: set[int] = set()  # the ids of parameters

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        flat = (each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg]))
        self.read |= {id(each) for each in flat if isinstance(each, nn.Parameter)}
        if args and isinstance(x := args[0], Tensor) and x.is_meta:
            if op is _ATEN.nonzero.default:
                return x.new_empty(0, x.ndim, dtype=torch.long)
            leaves_meta = op is _ATEN._to_copy.default and kwargs.get("device") == torch.device("cpu")
            if leaves_meta or op in (_ATEN._local_scalar_dense.default, _ATEN.bincount.default):
                return op(torch.zeros(x.shape, dtype=x.dtype), *args[1:], **kwargs)
        return op(*args, **kwargs)


def _describe_mask(*, mask_function: Any, config: PreTrainedConfig, **options: Any) -> Tensor:
    """The mask function of a trace: an empty mask, with its `window`, and its `pattern` if that is not causal."""
    mask: Any = torch.empty(1, 1, 1, 1, device="meta")
    mask.window, mask.pattern = options.get("local_size"), None
    is_chunked = mask.window and mask.window == getattr(
        config, "attention_chunk_size", None
    )  # the context is one chunk
    first, second = torch.tensor(0), torch.tensor(1)
    if options.get("use_vmap"):
        mask.pattern = "masked in a way of its own"
    elif not is_chunked and mask_function(first, first, first, second):
        mask.pattern = "bidirectional"
    return cast(Tensor, mask)


AttentionMaskInterface.register(_TRACED, _describe_mask)


def _describe_attention(call: AttentionCall, name: str) -> AttentionLayer:
    if call.options.get("softcap"):
        raise UnsupportedModelError("it soft-caps its attention scores")
    tensors = [key for key, value in call.options.items() if isinstance(value, Tensor) and key not in _KNOWN_OPTIONS]
    if any("indices" in key for key in tensors):
        raise UnsupportedModelError("it has sparse attention")
    if tensors:
        raise UnsupportedModelError(f"its attention takes {tensors[0]}, beside queries, keys and values")
    if not hasattr(call.mask, "window"):
        raise UnsupportedModelError("it makes or changes its own attention mask, as for ALiBi or another bias")
    if call.mask.pattern:
        raise UnsupportedModelError(f"its attention is {call.mask.pattern}, and not causal")
    (_, num_heads, _, key_size), (_, num_kv_heads, num_keys, value_size) = call.query.shape, call.value.shape
    if num_keys != 1 or call.key.shape[1] != num_kv_heads or num_heads % num_kv_heads:
        raise UnsupportedModelError("its attention does not have one key and one value for each token and KV head")
    return AttentionLayer(name, num_heads, num_kv_heads, max(key_size, value_size), call.mask.window)


def _find_linears(model: Any, tp_plan: dict[str, str]) -> list[LinearLayer]:
    """The plain linear layers, but for those that transformers keeps in float32."""
    in_float32 = [*(model._keep_in_fp32_modules or ()), *(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    layers = []
    for name, module in model.named_modules():
        if type(module) in (nn.Linear, Conv1D) and not any(part in name for part in in_float32):
            is_transposed = type(module) is Conv1D
            out_features, in_features = (module.weight.T if is_transposed else module.weight).shape
            style = _tp_style(tp_plan, name)
            style = style if style in TP_STYLES else None
            layers.append(LinearLayer(name, in_features, out_features, module.bias is not None, is_transposed, style))
    return layers


def _tp_style(tp_plan: dict[str, str], name: str) -> str | None:
    """How the plan divides a module or a parameter, if at all. Its keys have a star for each layer's number."""
    pattern = re.sub(r"\.\d+(?=\.|$)", ".*", name)
    style = next((style for key, style in tp_plan.items() if f".{pattern}".endswith(f".{key}")), None)
    return None if style is None or style.startswith(_REPLICATED_STYLES) else style


def _tp_obstacle(model: nn.Module, tp_plan: dict[str, str], linears: list[LinearLayer]) -> str | None:
    divided = {layer.name for layer in linears if layer.tp_style}
    for name, _ in (*model.named_modules(), *model.named_parameters()):
        if (style := _tp_style(tp_plan, name)) and name not in divided:
            return f"its tp_plan divides {name} as {style}, where only linear layers by rows or columns are supported"
    return None if divided else "it has no tp_plan"


def _run_one_token(model: Any, linears: list[LinearLayer], tp_size: int) -> tuple[Any, ...]:
    """Returns the attention layers, the body's name and result, the logits, and the ids of the parameters read."""
    names = {module: name for name, module in model.named_modules()}
    attention, bodies = [], []

    def attend(call: AttentionCall) -> Tensor:
        attention.append(_describe_attention(call, names[call.module]))
        return call.empty_output()

    def note_body(module: nn.Module, _: Any, output: Any) -> None:
        if getattr(output, "last_hidden_state", None) is not None and module is not model:
            bodies.append((names[module], output))

    for module in names:
        module.register_forward_hook(note_body)
    for layer in linears:
        model.get_submodule(layer.name).forward = partial(layer.empty_output, tp_size)
    use_attention(model, _TRACED)
    token = torch.zeros(1, 1, dtype=torch.long, device="meta")
    with torch.no_grad(), attending_with(attend), _WithoutValues() as mode:
        # With an attention_mask, transformers does not look for packed sequences in the positions.
        logits = model(input_ids=token, position_ids=token, attention_mask=token + 1, use_cache=False).logits
    if not attention or not bodies:
        raise UnsupportedModelError(OWN_ATTENTION)
    for module, name in names.items():
        if isinstance(module, nn.Conv1d) and id(module.weight) in mode.read:
            raise UnsupportedModelError(f"it has recurrent layers (the convolution {name})")
    return attention, *bodies[-1], logits, mode.read


def trace_model(model_class: Any, config: PreTrainedConfig, tp_size: int) -> Trace:
    """Trace one of `tp_size` shards. Raises `UnsupportedModelError` for layers that paged attention cannot run."""
    config = copy.deepcopy(config)
    config._attn_implementation = config._experts_implementation = "eager"
    with constructing(), torch.device("meta"):
        model = model_class(config).eval()
    tp_plan = dict(getattr(config, "base_model_tp_plan", None) or {})
    candidates = _find_linears(model, tp_plan)
    attention, body, output, logits, read = _run_one_token(model, candidates, tp_size)

    # A layer whose weight the model also reads for itself has to stay as it is.
    names = {module: name for name, module in model.named_modules()}
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    linears = [x for x in candidates if (m := model.get_submodule(x.name)) is head or id(m.weight) not in read]
    replaced = {layer.name for layer in linears}
    head_name = names[head] if names.get(head) in replaced else None
    is_tied = head_name and type(embedding) is nn.Embedding and embedding.weight is head.weight
    tied_embedding = names[embedding] if is_tied else None
    saved = model.state_dict(keep_vars=True)
    others = {name: x for name, x in saved.items() if name.rpartition(".")[0] not in {*replaced, tied_embedding}}
    stacked = {name: x for name, x in others.items() if x.ndim == 3 and min(x.shape) > 1}
    top_k = getattr(config, "num_experts_per_tok", None) or 1
    widths = [layer.out_features // tp_size for layer in linears if layer.name != head_name]
    return Trace(
        attention=attention,
        linears=linears,
        body=body,
        body_output=type(output),
        head=head_name,
        tied_embedding=tied_embedding,
        hidden_size=output.last_hidden_state.shape[-1],
        vocab_size=logits.shape[-1],
        other_weights={name: x.shape for name, x in others.items()},
        buffer_bytes=sum(x.nbytes for name, x in model.named_buffers() if name not in saved),
        stacked_weight=next(iter(stacked), None),
        widest_activation=max([0, *widths, *(top_k * max(x.shape[1:]) for x in stacked.values())]),
        tp_obstacle=_tp_obstacle(model, tp_plan, linears),
        divided_sizes={size for layer in linears if (size := layer.divided_size)},
    )
