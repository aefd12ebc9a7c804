"""Compares a model on paged attention with the same modules run as plain transformers runs them.

The reference is the model's own eager attention, masks and cache, on one sequence, with no positions given. Both runs
share the weights. Rounding differences would grow from layer to layer and hide a small fault, so each attention layer
of the paged run is compared with the reference's, and then continues from the reference's result.

A round is two prefill chunks and two decodes. One starts at position 0, and one at the end of each sliding window.
The tokens between rounds are not computed: both caches get zeros for them, which also makes the few real tokens that
leave the window count for much.

    | round | zeros                                  | round |
    0       64                                     window
"""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionMaskInterface, Cache, DynamicCache
from transformers.masking_utils import eager_mask

from shoal.kernels.ops import ForwardBatch, PagedKvCache
from shoal.worker.layers.context import LayerContext
from shoal.worker.models.interface import ForwardContext
from shoal.worker.models.transformers_impl.attention import (
    WITHOUT_MASK,
    Attend,
    AttentionCall,
    attending_with,
    paged_attention,
    use_attention,
)
from shoal.worker.models.transformers_impl.config import UnsupportedModelError
from shoal.worker.models.transformers_impl.trace import Trace

_WITH_EAGER_MASK = "shoal_reference"
_BLOCK = 32  # tokens
_STEPS = (37, 25, 1, 1)  # the tokens in each step of a round
_ROUND = sum(_STEPS)  # a multiple of `_BLOCK`
_FAR_TOKENS = 4
# Of a token's error, relative to its norm. 16-bit kernels round the scores' softmax and their result.
_TOLERANCES = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}

ComputeLogits = Callable[[Tensor, Tensor, Attend], Tensor]  # from input ids and positions, as a step does

AttentionMaskInterface.register(_WITH_EAGER_MASK, eager_mask)


def compare_with_transformers(context: LayerContext, trace: Trace, model: Any, compute_logits: ComputeLogits) -> None:
    """Raise `UnsupportedModelError` if a step would differ from plain transformers. All shards must call it."""
    check = _Check(context, trace, model, compute_logits)
    check.run_rounds()
    check.run_last_positions()
    if context.groups.tp.all_gather(torch.tensor([len(check.problems)])).any():
        problem = check.problems[0] if check.problems else "another shard differs from plain transformers"
        raise UnsupportedModelError(problem)


def _by_token(x: Tensor, num_tokens: int) -> Tensor:
    """The last tokens of one sequence's [1, heads, tokens, size] as a step has them: [num_tokens, heads, 1, size]."""
    return x[:, :, -num_tokens:].transpose(0, 2).clone()


def _eager_attention(call: AttentionCall) -> Tensor:
    """The model's own attention function, in float32: in 16 bits it rounds the scores more than the kernels do."""
    attend = getattr(sys.modules[type(call.module).__module__], "eager_attention_forward", None)
    if attend is None:
        raise UnsupportedModelError("it has no eager attention to compare with")
    mask = None if call.mask is None else call.mask.float()
    output: Tensor = attend(
        call.module, call.query.float(), call.key.float(), call.value.float(), mask, **call.options
    )[0]
    return output.to(call.value.dtype)


def _own_value(call: AttentionCall) -> Tensor:
    """Attention in which a token sees only itself, and so needs no cache."""
    return call.value.repeat_interleave(call.query.shape[1] // call.value.shape[1], dim=1).transpose(1, 2).contiguous()


def _round_starts(windows: list[int], max_len: int) -> list[int]:
    starts = [0]
    for window in sorted(windows):
        if window + _BLOCK > starts[-1] + _ROUND and max(window, starts[-1] + _ROUND) < max_len:
            starts.append(max(window // _BLOCK * _BLOCK, starts[-1] + _ROUND))
    return starts


@dataclass
class _Check:
    context: LayerContext
    trace: Trace
    model: Any
    compute_logits: ComputeLogits
    problems: list[str] = field(default_factory=list)  # not raised at once, since other shards would wait for ever
    cache: Any = None  # the reference's

    @property
    def _max_len(self) -> int:
        """The positions that a step can have: a request's last token is never an input."""
        return self.context.max_model_len - 1

    def run_rounds(self) -> None:
        windows = [layer.window for layer in self.trace.attention if layer.window]
        starts, position = _round_starts(windows, self._max_len), 0
        kv_caches = self._paged_caches(starts)
        for start in starts:
            self._skip(start - position)
            position = start
            for num_tokens in _STEPS:
                if positions := range(position, min(position + num_tokens, self._max_len)):
                    paged = self._paged_attention(kv_caches, positions)
                    self._compare(positions, _WITH_EAGER_MASK, _eager_attention, paged)
                position += num_tokens

    def run_last_positions(self) -> None:
        """Check that a token's position comes from its own position id, whatever else is in the step."""
        positions = range(max(self._max_len - _FAR_TOKENS, 0), self._max_len)
        self.cache = DynamicCache(config=self.model.config)
        self.cache.get_seq_length = lambda *_, **__: positions.start
        self._compare(positions, WITHOUT_MASK, _own_value, _own_value)

        def first_key(other_position: int) -> Tensor:
            keys = []

            def attend(call: AttentionCall) -> Tensor:
                keys.append(call.key[:1])
                return _own_value(call)

            self.compute_logits(
                self._token_ids(range(2)), self._tensor([min(7, positions[-1]), other_position]), attend
            )
            return keys[0]

        if self._first_difference(first_key(positions[-1]), first_key(0)) is not None:
            self.problems.append("a token's keys change with the length of the longest sequence in its batch")

    def _compare(self, positions: range, masks: str, reference: Attend, attend: Attend) -> None:
        """Run the tokens at these positions through plain transformers, and then as a step."""
        input_ids, recorded = self._token_ids(positions), []

        def record(call: AttentionCall) -> Tensor:
            output = reference(call)
            inputs = [_by_token(x, len(positions)) for x in (call.query, call.key, call.value)]
            recorded.append((*inputs, output.transpose(0, 1).clone()))
            return output

        def compare(call: AttentionCall) -> Tensor:
            query, key, value, output = recorded[call.index]
            name = self.trace.attention[call.index].name
            self._expect(f"the queries of {name}", call.query, query, positions)
            self._expect(f"the keys of {name}", call.key, key, positions)
            self._expect(f"the values of {name}", call.value, value, positions)
            found = attend(replace(call, query=query, key=key, value=value))
            self._expect(f"the results of {name}", found, output, positions)
            return output.contiguous()

        expected = self._run_reference(input_ids, masks, record)
        self._expect(
            "the logits", self.compute_logits(input_ids, self._tensor(positions), compare), expected, positions
        )

    def _run_reference(self, input_ids: Tensor, masks: str, attend: Attend) -> Tensor:
        argument = "cache" if "cache" in inspect.signature(self.model.forward).parameters else "past_key_values"
        use_attention(self.model, masks)
        with attending_with(attend):
            output = self.model(input_ids=input_ids[None].long(), use_cache=True, **{argument: self.cache})
        use_attention(self.model, WITHOUT_MASK)
        self.cache = next((value for value in output.values() if isinstance(value, Cache)), None)
        if self.cache is None:
            raise UnsupportedModelError("it does not keep its keys and values in transformers' cache")
        logits: Tensor = output.logits[0]
        return logits

    def _skip(self, num_tokens: int) -> None:
        """Append zeros to the reference's cache."""
        for index, layer in enumerate(self.cache.layers if num_tokens else ()):
            if layer.keys is not None:
                zeros = (x.new_zeros(*x.shape[:-2], num_tokens, x.shape[-1]) for x in (layer.keys, layer.values))
                self.cache.update(*zeros, index)

    def _paged_caches(self, starts: list[int]) -> list[PagedKvCache]:
        """A cache for each layer, with blocks for the rounds. All the positions between them are in block 0."""
        ops, blocks_per_round = self.context.ops, _ROUND // _BLOCK
        used = [start // _BLOCK + offset for start in starts for offset in range(blocks_per_round)]
        table = torch.zeros(1, used[-1] + 1, dtype=torch.int32, device=ops.device)
        table[0, used] = self._tensor(range(1, len(used) + 1))
        caches = []
        for layer in self.trace.attention:
            data = ops.empty((len(used) + 1, 2, layer.num_kv_heads, _BLOCK, layer.head_dim), ops.dtype).zero_()
            is_narrow = layer.window is not None and layer.window < self.context.max_model_len
            caches.append(PagedKvCache(data, table, window=layer.window if is_narrow else None))
        return caches

    def _paged_attention(self, kv_caches: list[PagedKvCache], positions: range) -> Attend:
        ops, num_tokens = self.context.ops, len(positions)
        rows = self._tensor(positions), self._tensor([0] * num_tokens), self._tensor([0, num_tokens])
        batch = ForwardBatch(*rows, num_tokens)
        layers = zip(kv_caches, self.trace.attention, strict=True)
        plans = [ops.attention_backend.plan(batch, kv_cache, num_heads=layer.num_heads) for kv_cache, layer in layers]
        return lambda call: paged_attention(ops, ForwardContext(batch, kv_caches, plans), call)

    def _expect(self, subject: str, found: Tensor, expected: Tensor, positions: range) -> None:
        if not expected.isfinite().all() and subject != "the logits":  # a model may rule tokens out with -inf
            advice = ": set dtype to bfloat16" if self.context.ops.dtype == torch.float16 else ""
            self.problems.append(f"{subject} are not finite even in plain transformers{advice}")
        elif difference := self._first_difference(found, expected):
            row, error = difference
            self.problems.append(
                f"{subject} differ from those of plain transformers by {error:.1%} at position {positions[row]}"
            )

    def _first_difference(self, found: Tensor, expected: Tensor) -> tuple[int, float] | None:
        """The first row that is beyond the tolerance, and its relative error."""
        found, expected = (x.flatten(1).float().nan_to_num(torch.nan, 0, 0) for x in (found, expected))
        errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-6)
        tolerance = _TOLERANCES[self.context.ops.dtype]
        return next(((row, error) for row, error in enumerate(errors.tolist()) if not error <= tolerance), None)

    def _token_ids(self, positions: range) -> Tensor:
        generator = torch.Generator().manual_seed(positions.start)
        return self._tensor(torch.randint(self.trace.vocab_size, (len(positions),), generator=generator).tolist())

    def _tensor(self, values: list[int] | range) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.context.ops.device)
