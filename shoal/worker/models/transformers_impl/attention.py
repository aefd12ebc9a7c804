"""The attention function that Shoal registers with transformers, and the paged attention behind it.

A model calls the function once for each attention layer, after its own projections, norms and RoPE. The calls are
numbered in order, and a call's number is its cache index.

A step's tokens go through the model as a batch of sequences of length one, [num_tokens, 1], each with its position.
So nothing but attention can carry information from one token to another, or from one request to another.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface

from shoal.kernels.ops import Ops
from shoal.worker.models.interface import ForwardContext

# The name of the attention function. transformers builds no mask for it, since no mask function has this name.
WITHOUT_MASK = "shoal"


@dataclass(frozen=True)
class AttentionCall:
    """The arguments with which a model calls its attention function."""

    index: int  # the number of calls before it in this forward pass
    module: nn.Module
    query: Tensor  # [batch, heads, tokens, key size]
    key: Tensor  # [batch, KV heads, tokens, key size]
    value: Tensor  # [batch, KV heads, tokens, value size]
    mask: Any
    options: dict[str, Any]

    @property
    def scale(self) -> float:
        return float(self.options.get("scaling") or self.query.shape[-1] ** -0.5)

    @property
    def sink_logits(self) -> Tensor | None:
        sinks: Tensor | None = self.options.get("s_aux")
        return None if sinks is None else sinks.float()

    def empty_output(self) -> Tensor:
        """Zeros in the shape of the result: [batch, tokens, heads, value size]."""
        batch, heads, tokens, _ = self.query.shape
        return self.value.new_zeros(batch, tokens, heads, self.value.shape[-1])


Attend = Callable[[AttentionCall], Tensor]

_current: ContextVar[tuple[Attend, Iterator[int]]] = ContextVar("attention")


@contextmanager
def attending_with(attend: Attend) -> Iterator[None]:
    """Within the block, which is one forward pass, `attend` answers this thread's attention calls."""
    token = _current.set((attend, count()))
    try:
        yield
    finally:
        _current.reset(token)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    attend, indices = _current.get()
    return attend(AttentionCall(next(indices), module, query, key, value, attention_mask, options)), None


def use_attention(model: nn.Module, name: str) -> None:
    """Make a model call `attending_with`'s function, with the masks that are registered under `name`."""
    AttentionInterface.register(name, _attention)
    for module in model.modules():
        if (config := getattr(module, "config", None)) is not None:
            config._attn_implementation = name


def paged_attention(ops: Ops, step: ForwardContext, call: AttentionCall) -> Tensor:
    """Store a step's keys and values in the KV cache, and attend over it. The batch is [num_tokens, 1]."""
    kv_cache, plan = step.paged(call.index)
    num_tokens, num_heads, _, _ = call.query.shape
    head_dim, inputs = kv_cache.head_dim, (call.query, call.key, call.value)
    # Where keys and values differ in size, as in MLA, the smaller are padded with zeros.
    parts = [x if x.shape[-1] == head_dim else F.pad(x, (0, head_dim - x.shape[-1])) for x in inputs]
    qkv = torch.cat(parts, dim=1).to(ops.activation_dtype).flatten(1).contiguous()
    out = qkv.new_empty(num_tokens, num_heads * head_dim)
    ops.rotate_and_store(qkv, None, None, step.batch, kv_cache)
    ops.attention_backend.run(plan, qkv, kv_cache, out, scale=call.scale, sink_logits=call.sink_logits)
    heads = out.view(num_tokens, 1, num_heads, head_dim)[..., : call.value.shape[-1]]
    return heads.to(call.value.dtype).contiguous()
