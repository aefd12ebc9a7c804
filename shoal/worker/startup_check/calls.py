"""Watches the calls that a model makes to its backend, and turns each distinct op and shape into a check."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from shoal.kernels.attention import AttentionPlan, can_unabsorb
from shoal.kernels.checks.attention import AttentionCase
from shoal.kernels.checks.delta_net import DeltaNetCase
from shoal.kernels.ops import DeltaNetWeights, Matrix, Ops, PagedKvCache, RecurrentStateCache, Routing
from shoal.worker.startup_check import ops as checks
from shoal.worker.startup_check.lora import check_lora_linear

_MAX_WINDOW = 128  # a wider one is narrowed to this, so that a short context still outgrows it
_ROW_WISE: dict[str, Callable[..., None]] = {
    "embed": checks.check_embed,
    "add_rms_norm": checks.check_add_rms_norm,
    "add_layer_norm": checks.check_add_layer_norm,
    "rms_norm": checks.check_rms_norm,
    "group_rms_norm": checks.check_group_rms_norm,
    "scale": checks.check_scale,
    "add": checks.check_add,
    "soft_cap": checks.check_soft_cap,
    "sigmoid_gate": checks.check_sigmoid_gate,
    "linear": checks.check_matmul,
    "gated_linear": checks.check_matmul,
    "head_linear": checks.check_matmul,
    "lora_linear": check_lora_linear,
    "route": checks.check_route,
    "experts": checks.check_experts,
    "logsumexp": checks.check_logsumexp,
    "sample": checks.check_sample,
}
_ATTENTION_METHODS = {
    "plan": "attention plan",
    "run": "attention",
    "run_latent": "latent attention",
    "run_unabsorbed": "unabsorbed latent attention",
}

# Takes an op's name, the backend's own method and that method's arguments, and must call it.
Interceptor = Callable[..., Any]
Check = Callable[[Ops, Ops], None]  # takes the backend and the reference


@contextmanager
def intercept(ops: Ops, interceptor: Interceptor) -> Iterator[None]:
    """Pass every op of this backend, its attention and its `capture` through the interceptor, within the block.

    The layers hold the backend itself, so its methods are shadowed on the instance. Serving then pays for no wrapper.
    A call that one op makes to another is the backend's own affair, and is not passed through.
    """
    in_op = False

    def call(name: str, op: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        nonlocal in_op
        if in_op:
            return op(*arguments, **keywords)
        in_op = name != "capture"
        try:
            return interceptor(name, op, *arguments, **keywords)
        finally:
            in_op = False

    attention = copy.copy(ops.attention_backend)  # which several backends may share
    for method, name in _ATTENTION_METHODS.items():
        setattr(attention, method, partial(call, name, getattr(ops.attention_backend, method)))
    names = (*Ops.__abstractmethods__, "capture")
    shadows = {name: partial(call, name, getattr(ops, name)) for name in names}
    shadows["attention_backend"] = attention  # type: ignore[assignment]
    shadowed = {name: vars(ops)[name] for name in shadows if name in vars(ops)}
    vars(ops).update(shadows)
    try:
        yield
    finally:
        for name in shadows:
            delattr(ops, name)
        vars(ops).update(shadowed)


def _dtype_name(x: Tensor) -> str:
    return str(x.dtype).removeprefix("torch.")


def _describe_argument(value: object) -> str | None:
    match value:
        case Tensor():
            return f"{_dtype_name(value)}[rows, {value.shape[1]}]" if value.ndim == 2 else None
        case Matrix():
            kind = f"fp8 in blocks of {value.scale_block}" if value.scale_block else _dtype_name(value.data)
            kind = str(value.group_format or kind)
            options = [kind, "with bias" if value.bias is not None else None, value.activation]
            stack = f"{value.count} x " if value.count else ""
            return f"{stack}[{value.rows}, {value.inputs}] weights ({' '.join(filter(None, options))})"
        case Routing():
            scores, bias = "sigmoid" if value.sigmoid else "softmax", " with bias" * (value.bias is not None)
            return f"{scores}{bias} in {value.kept_groups} of {value.groups} groups"
        case PagedKvCache():
            return f"KV blocks of {list(value.data.shape[1:])} ({value.encoding})"
        case RecurrentStateCache():
            return f"states of {list(value.recurrent.shape[1:])}"
    return None


def describe_call(name: str, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> str:
    """An op with its shapes and formats, apart from the number of rows. Calls that read alike run the same kernels."""
    switches = [keyword for keyword, value in keywords.items() if value is True]
    return f"{name}({', '.join([*filter(None, map(_describe_argument, arguments)), *switches])})"


class CallRecorder:
    """An `Interceptor` that collects a check for each distinct op and shape, by its description.

    `with_shift` adds `Ops.shift` for each shape of attention. No forward pass calls that op. Nor does a short
    step have long prefills, so their checks are added for each shape of attention in which `ops` would fuse them.
    """

    def __init__(self, ops: Ops, *, with_shift: bool) -> None:
        self.checks: dict[str, Check] = {}
        self._ops = ops
        self._with_shift = with_shift
        self._rotations: dict[int, tuple[str, int, bool]] = {}  # by a KV cache's address: op, rotary_dim and QK norm
        self._nope_dim = 0  # the inputs of the last `head_linear`. An MLA layer's first is W_UK, and its second W_UV
        self._unabsorbed: AttentionCase | None = None  # an MLA layer that is checked once its W_UV has been seen

    def __call__(self, name: str, op: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        if name == "head_linear":
            self._note_head_linear(arguments[1])
        match name, arguments:
            case "rotate_and_store", (_, rotary, norm, _, kv_cache):
                rotary_dim = 0 if rotary is None else rotary.shape[1]
                self._rotations[kv_cache.data.data_ptr()] = name, rotary_dim, norm is not None
            case "rotate_and_store_latent", (_, _, rotary, _, _, _, kv_cache):
                self._rotations[kv_cache.data.data_ptr()] = name, rotary.shape[1], False
            case (("attention" | "latent attention"), (plan, _, kv_cache, _)):
                self._add_attention(name, plan, kv_cache, keywords.get("bias"), keywords.get("sink_logits"))
            case "delta_net", (_, rule, _, states, _):
                self._add_delta_net(rule, states)
            case (("attention plan" | "unabsorbed latent attention" | "capture"), _):
                pass  # checked with attention, and by the replayed step
            case _:  # an op without a check raises KeyError, so none can be forgotten
                check = _ROW_WISE[name]
                self.checks.setdefault(
                    describe_call(name, arguments, keywords),
                    lambda ops, reference: check(ops, reference, *arguments, **keywords),
                )
        return op(*arguments, **keywords)

    def _add_attention(
        self, name: str, plan: AttentionPlan, kv_cache: PagedKvCache, bias: Tensor | None, sink_logits: Tensor | None
    ) -> None:
        _, _, kv_heads, tokens_per_block, _ = kv_cache.data.shape
        store, rotary_dim, normed = self._rotations[kv_cache.data.data_ptr()]
        case = AttentionCase(
            head_dim=kv_cache.head_dim,
            group=plan.key.num_heads // kv_heads,
            kv_heads=kv_heads,
            tokens_per_block=tokens_per_block,
            normed=normed,
            rotary_dim=rotary_dim,
            latent=kv_cache.is_latent,
            encoding=kv_cache.encoding,
            window=kv_cache.window and min(kv_cache.window, _MAX_WINDOW),
            sinks=min(kv_cache.sinks, _MAX_WINDOW // 2),
            max_distance=0 if bias is None else bias.shape[1] // 2,
            cross=kv_cache.lengths is not None,
            learned_sinks=sink_logits is not None,
        )
        if rotary_dim or normed:
            stored = replace(case, window=None, sinks=0)
            self.checks[f"{store}{stored}"] = partial(checks.check_rotation, case=stored)
        self.checks[f"{name}{case} on the keys and values of {store}"] = partial(checks.check_attention, case=case)
        if self._with_shift and rotary_dim:
            self.checks[f"shift{case}"] = partial(checks.check_shift, case=case)
        if self._ops.attention_backend.min_fused_rows(plan.key) and bias is None and sink_logits is None:
            if case.latent:
                self._unabsorbed = case
            else:
                self.checks[f"fused prefill{case}"] = partial(checks.check_fused_prefill, case=case)

    def _note_head_linear(self, stack: Matrix) -> None:
        case, nope_dim, value_dim = self._unabsorbed, self._nope_dim, stack.outputs
        if case is not None and can_unabsorb(nope_dim + (case.rotary_dim or 0), value_dim):
            subject = f"unabsorbed latent attention{case} with nope_dim={nope_dim}, value_dim={value_dim}"
            self.checks[subject] = partial(checks.check_unabsorbed, case=case, nope_dim=nope_dim, value_dim=value_dim)
        self._unabsorbed, self._nope_dim = None, stack.inputs

    def _add_delta_net(self, rule: DeltaNetWeights, states: RecurrentStateCache) -> None:
        _, value_heads, key_dim, value_dim = states.recurrent.shape
        case = DeltaNetCase(rule.key_heads, key_dim, value_heads, value_dim, len(rule.convolution))
        sizes = ", ".join(f"{name}={size}" for name, size in vars(case).items())
        self.checks[f"delta_net({sizes})"] = partial(checks.check_delta_net, case=case)
