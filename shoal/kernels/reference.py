"""The reference backend, in plain PyTorch. The other backends are tested against it, and it runs where they cannot."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.attention import AttentionBackend, AttentionPlan, PlanKey
from shoal.kernels.grouped import E2M1
from shoal.kernels.ops import (
    NVFP4_GROUP,
    DeltaNetWeights,
    ForwardBatch,
    Lora,
    LoraBatch,
    Matrix,
    Ops,
    PagedKvCache,
    QkNorm,
    RecurrentStateCache,
    Routing,
    SamplingBatch,
)
from shoal.kernels.types import SWIGLU_ALPHA, SWIGLU_LIMIT

_LOW_32 = 0xFFFFFFFF
_FP8_MAX = 448.0
_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": F.silu,
    "gelu": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "gelu_erf": F.gelu,
}


def _activate_gated(activation: str | None, sums: Tensor) -> Tensor:
    """A gated matrix's outputs, from the sums of its gate rows and then of its up rows."""
    gate, up = sums.float().chunk(2, dim=-1)
    if activation != "clamped_swiglu":
        return _ACTIVATIONS[activation](gate) * up
    gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
    return gate * (SWIGLU_ALPHA * gate).sigmoid() * (up + 1)


def activate(matrix: Matrix, sums: Tensor) -> Tensor:
    """A matrix's outputs, from the sums of its rows."""
    return _activate_gated(matrix.activation, sums) if matrix.gated else _ACTIVATIONS[matrix.activation](sums.float())


def lora_terms(x: Tensor, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    """What one adapter adds to the sums of x: see `Lora`."""
    shrunk, sizes = F.linear(x, a).split(b.shape[1], dim=1), offsets.unique(return_counts=True)[1].tolist()
    return torch.cat([F.linear(own, rows) for own, rows in zip(shrunk, b.split(sizes), strict=True)], dim=1)


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32 bits (MurmurHash3's finaliser), carried out in int64."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _LOW_32
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _LOW_32
    return x ^ (x >> 16)


def exponential_noise(noise_key: Tensor, vocab_size: int) -> Tensor:
    """[rows, vocab_size] draws from Exp(1), each a pure function of its row's key and its token id.

    The token with the largest probability / noise is a fair sample, and it stays the winner when other
    tokens are filtered out or added.
    """
    tokens = torch.arange(vocab_size, device=noise_key.device)
    low, high = noise_key[:, None] & _LOW_32, noise_key[:, None] >> 32 & _LOW_32
    bits = _mix(_mix(tokens ^ low) + high & _LOW_32)
    # Small noise lets unlikely tokens win, so that is the end which must keep its precision.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log1p(-uniform)


def encode(x: Tensor, encoding: str, scale: float) -> Tensor:
    """Quantise float32 [..., head_dim] to bytes. Values round to the nearest, ties to even, and are clamped.

    FP8 is E4M3. NVFP4 is E2M1 codes, two to a byte, then an E4M3 scale for each group: its largest magnitude over 6.
    NaN stays NaN in both.
    """
    x = x / scale
    if encoding == "fp8":
        return x.clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    groups = x.unflatten(-1, (-1, NVFP4_GROUP))
    group_scales = encode(groups.abs().amax(-1), "fp8", E2M1[-1])
    magnitudes = (groups.abs() / group_scales.view(torch.float8_e4m3fn).float()[..., None]).nan_to_num(0)
    edges = [(low + high) / 2 for low, high in pairwise(E2M1)]
    codes = torch.stack([magnitudes >= edge if i % 2 else magnitudes > edge for i, edge in enumerate(edges)]).sum(0)
    codes = (codes + 8 * (groups < 0)).flatten(-2).to(torch.uint8)
    return torch.cat((codes[..., ::2] | codes[..., 1::2] << 4, group_scales), dim=-1)


def decode(data: Tensor, encoding: str, scale: float) -> Tensor:
    """Dequantise the bytes that `encode` gave to float32."""
    if encoding == "fp8":
        return data.view(torch.float8_e4m3fn).float() * scale
    pairs, group_scales = data.tensor_split([-data.shape[-1] // (NVFP4_GROUP // 2 + 1)], dim=-1)
    values = torch.tensor([*E2M1, *(-x for x in E2M1)], device=data.device)
    codes = torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2).long()
    return values[codes] * group_scales.view(torch.float8_e4m3fn).float().repeat_interleave(NVFP4_GROUP, -1) * scale


def _write(kv_cache: PagedKvCache, half: int, block_ids: Tensor, offsets: Tensor, x: Tensor) -> None:
    """Store x [tokens, kv_heads, head_dim] float32 as keys (half 0) or values (half 1)."""
    stored = (
        x.to(kv_cache.data.dtype)
        if kv_cache.encoding == "auto"
        else encode(x, kv_cache.encoding, kv_cache.scales[half])
    )
    kv_cache.data[block_ids, half, :, offsets] = stored


def _read(kv_cache: PagedKvCache, half: int, block_ids: Tensor, offsets: Tensor) -> Tensor:
    """Load keys (half 0) or values (half 1) as [tokens, kv_heads, head_dim] float32."""
    stored = kv_cache.data[block_ids, half, :, offsets]
    return stored.float() if kv_cache.encoding == "auto" else decode(stored, kv_cache.encoding, kv_cache.scales[half])


def _store(batch: ForwardBatch, kv_cache: PagedKvCache, *halves: Tensor) -> None:
    """Write each row's key and value, or its latent, at the row's position. Padding rows are skipped."""
    valid, tokens_per_block = batch.req_indices >= 0, kv_cache.data.shape[3]
    positions = batch.positions[valid]
    block_ids = kv_cache.block_table[batch.req_indices[valid], positions // tokens_per_block]
    for half, x in enumerate(halves):
        _write(kv_cache, half, block_ids, positions % tokens_per_block, x[valid])


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _rotate(x: Tensor, cos_sin: Tensor, *, at_end: bool = False) -> Tensor:
    """Apply RoPE to the first `rotary_dim` values of each head, or to the last."""
    rotary_dim = cos_sin.shape[-1]
    start = x.shape[-1] - rotary_dim if at_end else 0
    before, first, second, after = x.tensor_split((start, start + rotary_dim // 2, start + rotary_dim), dim=-1)
    cos, sin = cos_sin.chunk(2, dim=-1)
    return torch.cat((before, first * cos - second * sin, second * cos + first * sin, after), dim=-1)


def _sequences(batch: ForwardBatch) -> list[tuple[int, slice]]:
    """The request index and the rows of each sequence in the batch, without the padding."""
    req_indices, edges = batch.req_indices.tolist(), pairwise(batch.query_start_loc.tolist())
    return [(req_indices[a], slice(a, b)) for a, b in edges if a < b and req_indices[a] >= 0]


def _top_indices(scores: Tensor, count: int) -> Tensor:
    """The indices of the `count` highest scores. Of equal scores, the first wins."""
    return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]


class ReferenceAttention(AttentionBackend[AttentionPlan]):
    """Attention by torch's `scaled_dot_product_attention`, one sequence at a time. It has nothing to plan."""

    def _plan(self, batch: ForwardBatch, kv_cache: PagedKvCache, key: PlanKey) -> AttentionPlan:
        return AttentionPlan(batch, key)

    def _run(
        self,
        plan: AttentionPlan,
        queries: Tensor,
        kv_cache: PagedKvCache,
        out: Tensor,
        scale: float,
        bias: Tensor | None,
        sink_logits: Tensor | None = None,
    ) -> None:
        tokens_per_block = kv_cache.data.shape[3]
        batch, queries = (
            plan.batch,
            queries[:, : plan.key.num_heads * kv_cache.head_dim].unflatten(1, (-1, kv_cache.head_dim)),
        )
        for req_index, rows in _sequences(batch):
            own = batch.positions[rows, None]  # the queries' positions
            context = torch.arange(int(own[-1] + 1 if kv_cache.lengths is None else kv_cache.lengths[req_index])).to(
                own.device
            )
            visible = (context <= own) | (kv_cache.lengths is not None)
            if kv_cache.window is not None:
                visible &= (context > own - kv_cache.window) | (context < kv_cache.sinks)
            context, visible = context[visible.any(0)], visible[:, visible.any(0)]
            mask = torch.zeros_like(visible, dtype=torch.float32).masked_fill(~visible, -torch.inf)
            if bias is not None:
                max_distance = bias.shape[1] // 2
                mask = mask + bias[:, max_distance + (context - own).clamp(-max_distance, max_distance)]
            locations = kv_cache.block_table[req_index, context // tokens_per_block], context % tokens_per_block
            key = _read(kv_cache, 0, *locations)
            value = key[..., : plan.key.value_dim] if kv_cache.is_latent else _read(kv_cache, 1, *locations)
            query, key, value = (x.float().transpose(0, 1)[None] for x in (queries[rows], key, value))
            if sink_logits is not None:  # one more key and value, both zero, whose score is the head's logit
                key, value = (F.pad(x, (0, 0, 0, 1)) for x in (key, value))
                mask = F.pad(mask.expand(len(sink_logits), -1, -1), (0, 1))
                mask[..., -1] = sink_logits[:, None]
            attended = F.scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale, enable_gqa=True)
            out[rows] = attended[0].transpose(0, 1).flatten(1)


class ReferenceOps(Ops):
    """The ops in plain PyTorch, on any device. They are slow, not exact, and read tensors on the host."""

    name = "reference"
    exact = False
    attention_backend = ReferenceAttention()

    def embed(self, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
        out.copy_(table.data[tokens].float() * scale)

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        if delta is not None:
            residual += delta
        out.copy_(_rms_norm(residual, weight, eps))

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        x.copy_(_rms_norm(x.float(), weight, eps))

    def group_rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> None:
        x.copy_(_rms_norm(x.float().unflatten(1, (-1, len(weight))), weight, eps).flatten(1))

    def scale(self, x: Tensor, factors: Tensor, indices: Tensor | None = None) -> None:
        x.copy_(x.float() * (factors[:1] if indices is None else factors[indices])[:, None])

    def add(self, x: Tensor, addend: Tensor) -> None:
        x += addend

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.copy_(cap * (logits / cap).tanh())

    def add_layer_norm(
        self, residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor
    ) -> None:
        residual.copy_(F.layer_norm(residual + delta, weight.shape, weight, bias, eps))
        out.copy_(residual)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        x.copy_(x * gate.float().sigmoid())

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(_ACTIVATIONS[matrix.activation](F.linear(x, matrix.data, matrix.bias).float()))

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(_activate_gated(matrix.activation, F.linear(x, matrix.data, matrix.bias)))

    def lora_linear(self, x: Tensor, matrix: Matrix, lora: Lora, batch: LoraBatch, out: Tensor) -> None:
        sums = F.linear(x, matrix.data, matrix.bias).float()
        slots = batch.row_slots()
        for slot in slots[slots >= 0].unique().tolist():
            if lora.ranks[slot]:
                sums[slots == slot] += lora_terms(x[slots == slot], lora.a.data[slot], lora.b.data[slot], lora.offsets)
        out.copy_(activate(matrix, sums))

    def head_linear(self, x: Tensor, stack: Matrix, out: Tensor) -> None:
        own, extra = x.unflatten(1, (len(stack.data), -1)).tensor_split([stack.inputs], dim=-1)
        out.copy_(torch.cat((torch.einsum("rhi,hoi->rho", own, stack.data), extra), dim=-1).flatten(1))

    def route(self, logits: Tensor, routing: Routing, topk_ids: Tensor, topk_weights: Tensor) -> None:
        scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
        priorities = (scores if routing.bias is None else scores + routing.bias).unflatten(1, (routing.groups, -1))
        kept = _top_indices(priorities.topk(routing.group_best).values.sum(-1), routing.kept_groups)
        masked = torch.ones_like(priorities[..., 0], dtype=torch.bool).scatter_(1, kept, False)
        best = (
            _top_indices(priorities.masked_fill(masked[..., None], -torch.inf).flatten(1), topk_ids.shape[1])
            .sort()
            .values
        )
        chosen_scores = scores.gather(1, best)
        topk_ids.copy_(best)
        topk_weights.copy_(
            (chosen_scores / (chosen_scores.sum(-1, keepdim=True) + 1e-20) if routing.normalise else chosen_scores)
            * routing.scale
        )

    def experts(
        self,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        gate_up: Matrix,
        down: Matrix,
        out: Tensor,
        *,
        add: bool,
    ) -> None:
        total = torch.zeros_like(out, dtype=torch.float32)
        for expert in topk_ids[topk_ids >= 0].unique().tolist():
            rows, ks = (topk_ids == expert).nonzero(as_tuple=True)
            gate_up_bias, down_bias = (None if each.bias is None else each.bias[expert] for each in (gate_up, down))
            hidden = _activate_gated(gate_up.activation, F.linear(x[rows], gate_up.data[expert], gate_up_bias))
            update = F.linear(hidden.to(x.dtype), down.data[expert], down_bias)
            total[rows] += update * topk_weights[rows, ks, None]
        out.copy_(total + out if add else total)

    def rotate_and_store(
        self, qkv: Tensor, rotary: Tensor | None, norm: QkNorm | None, batch: ForwardBatch, kv_cache: PagedKvCache
    ) -> None:
        kv_heads = kv_cache.data.shape[2]
        heads = qkv.unflatten(1, (-1, kv_cache.head_dim))
        query, key, value = heads.float().tensor_split((-2 * kv_heads, -kv_heads), dim=1)
        if norm is not None:
            query, key = _rms_norm(query, norm.query, norm.eps), _rms_norm(key, norm.key, norm.eps)
        if rotary is not None:
            query, key = (_rotate(x, rotary[batch.positions, None]) for x in (query, key))
        heads[:, : -2 * kv_heads] = query
        _store(batch, kv_cache, key, value)

    def rotate_and_store_latent(
        self,
        queries: Tensor,
        latents: Tensor,
        rotary: Tensor,
        norm: Tensor,
        eps: float,
        batch: ForwardBatch,
        kv_cache: PagedKvCache,
    ) -> None:
        cos_sin, heads = rotary[batch.positions, None], queries.unflatten(1, (-1, kv_cache.head_dim))
        heads.copy_(_rotate(heads.float(), cos_sin, at_end=True))
        start, end = latents[:, None].float().tensor_split([len(norm)], dim=-1)
        _store(batch, kv_cache, torch.cat((_rms_norm(start, norm, eps), _rotate(end, cos_sin)), dim=-1))

    def shift(self, kv_cache: PagedKvCache, sources: Tensor, destinations: Tensor, cos_sin: Tensor) -> None:
        size = kv_cache.data.shape[3]
        old, new = ((tokens // size, tokens % size) for tokens in (sources, destinations))
        _write(kv_cache, 0, *new, _rotate(_read(kv_cache, 0, *old), cos_sin, at_end=kv_cache.is_latent))
        kv_cache.data[new[0], 1:, :, new[1]] = kv_cache.data[old[0], 1:, :, old[1]]

    def delta_net(
        self, projected: Tensor, rule: DeltaNetWeights, batch: ForwardBatch, states: RecurrentStateCache, out: Tensor
    ) -> None:
        _, heads, key_dim, value_dim = states.recurrent.shape
        keys, channels = rule.key_heads * key_dim, rule.convolution.shape[1]
        for req_index, rows in _sequences(batch):
            conv_state, state = (
                pool[int(states.block_table[req_index, 0])] for pool in (states.convolution, states.recurrent)
            )
            if batch.positions[rows.start] == 0:
                conv_state.zero_(), state.zero_()
            new_inputs, gate, beta, raw_decay = projected[rows].split(
                [channels, heads * value_dim, heads, heads], dim=1
            )
            # Rounded as the state stores them, so that the bits do not depend on where a step ends.
            inputs = torch.cat((conv_state, new_inputs.to(conv_state.dtype)))
            conv_state.copy_(inputs[len(new_inputs) :])
            mixed = F.silu((inputs.float().unfold(0, len(rule.convolution), 1) * rule.convolution.T).sum(-1))
            query, key, value = mixed.tensor_split((keys, 2 * keys), dim=1)
            query, key = (x.unflatten(1, (-1, key_dim)) for x in (query, key))
            query, key = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6) for x in (query, key))
            query, key = (x.repeat_interleave(heads // rule.key_heads, 1)[..., None] for x in (query, key))
            value, beta = value.unflatten(1, (heads, -1)), beta.float().sigmoid()[..., None]
            decay = (rule.decay_rate * F.softplus(raw_decay + rule.decay_bias)).exp()[..., None, None]
            outputs = torch.empty_like(value)
            for t in range(len(new_inputs)):
                state *= decay[t]
                state += key[t] * ((value[t] - (state * key[t]).sum(1)) * beta[t])[:, None]
                outputs[t] = (state * query[t]).sum(1) * key_dim**-0.5
            out[rows] = _rms_norm(outputs, rule.norm, rule.eps).flatten(1) * F.silu(gate.float())

    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        torch.logsumexp(logits, dim=-1, out=out)

    def sample(self, logits: Tensor, params: SamplingBatch, out: Tensor, cutoffs: Tensor) -> None:
        greedy = params.temperature == 0
        temperature = params.temperature.masked_fill(greedy, 1)[:, None]
        weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
        ranked, order = logits.sort(dim=-1, descending=True)
        threshold = ranked.gather(1, params.top_k[:, None].long() - 1)
        mass = (weights.gather(1, order) * (ranked >= threshold)).double().cumsum(-1)
        needed = (mass < params.top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
        threshold = torch.where(params.top_p[:, None] < 1, ranked.gather(1, needed), threshold)
        kept = (logits >= threshold) & (weights >= params.min_p[:, None])
        ratios = weights * kept / exponential_noise(params.noise_key, logits.shape[1])
        out.copy_(torch.where(greedy, logits.argmax(-1), ratios.argmax(-1)))
        cutoffs.copy_(logits.masked_fill(~kept, torch.inf).amin(-1).masked_fill(greedy, -torch.inf))
