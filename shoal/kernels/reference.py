"""Plain PyTorch ops: the definition that the other backends are tested against, and their stand-in."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from shoal.kernels.ops import Batch, Draw, HeadNorm, Matrix, Ops, Pages

_LOW_32 = 0xFFFFFFFF


def _mix(x: Tensor) -> Tensor:
    """A bijection on 32 bits (MurmurHash3's finaliser), carried out in int64."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B & _LOW_32
    x = (x ^ (x >> 13)) * 0xC2B2AE35 & _LOW_32
    return x ^ (x >> 16)


def exponential_noise(noise_key: Tensor, vocabulary: int) -> Tensor:
    """[rows, vocabulary] draws from Exp(1), each a pure function of its row's key and its token id.

    The token with the largest probability / noise is a fair sample, and it stays the winner when other
    tokens are filtered out or added.
    """
    tokens = torch.arange(vocabulary, device=noise_key.device)
    low, high = noise_key[:, None] & _LOW_32, noise_key[:, None] >> 32 & _LOW_32
    bits = _mix(_mix(tokens ^ low) + high & _LOW_32)
    # Small noise lets unlikely tokens win, so that is the end which must keep its precision.
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log1p(-uniform)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


class ReferenceOps(Ops):
    name = "reference"
    exact = False

    def embed(self, tokens: Tensor, table: Matrix, out: Tensor) -> None:
        out.copy_(table.data[tokens])

    def add_rms_norm(self, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor) -> None:
        if delta is not None:
            residual += delta
        out.copy_(_rms_norm(residual, weight, eps))

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(F.linear(x, matrix.data, matrix.bias))

    def gated_linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        gate, up = F.linear(x, matrix.data, matrix.bias).float().chunk(2, dim=-1)
        out.copy_(F.silu(gate) * up)

    def rotate_and_store(self, qkv: Tensor, rotary: Tensor, norm: HeadNorm | None, batch: Batch, pages: Pages) -> None:
        _, _, kv_heads, tokens_per_block, head_dim = pages.data.shape
        heads = qkv.unflatten(1, (-1, head_dim))
        query, key, value = heads.float().tensor_split((-2 * kv_heads, -kv_heads), dim=1)
        if norm is not None:
            query, key = _rms_norm(query, norm.query, norm.eps), _rms_norm(key, norm.key, norm.eps)
        cos, sin = rotary[batch.positions, None].chunk(2, dim=-1)

        def rotate(x: Tensor) -> Tensor:
            first, second = x.chunk(2, dim=-1)
            return torch.cat((first * cos - second * sin, second * cos + first * sin), dim=-1)

        heads[:, : -2 * kv_heads] = rotate(query)
        real = batch.seats >= 0
        positions = batch.positions[real]
        slots = pages.table[batch.seats[real], positions // tokens_per_block]
        stored = torch.stack((rotate(key), value), dim=1)[real]
        pages.data[slots, :, :, positions % tokens_per_block] = stored.to(self.dtype)

    def attention(self, qkv: Tensor, scale: float, batch: Batch, pages: Pages, out: Tensor) -> None:
        _, _, _, tokens_per_block, head_dim = pages.data.shape
        queries = qkv[:, : out.shape[1]].unflatten(1, (-1, head_dim))
        seats, positions = batch.seats.tolist(), batch.positions.tolist()
        for start, end in pairwise(batch.query_starts.tolist()):
            if seats[start] < 0:
                continue
            context = torch.arange(positions[end - 1] + 1, device=self.device)
            slots = pages.table[seats[start], context // tokens_per_block]
            # [context, 2, kv_heads, head_dim] -> 2 x [1, kv_heads, context, head_dim]
            key, value = pages.data[slots, :, :, context % tokens_per_block].permute(1, 2, 0, 3)[:, None]
            attended = F.scaled_dot_product_attention(
                queries[None, start:end].transpose(1, 2).float(),
                key.float(),
                value.float(),
                attn_mask=context <= batch.positions[start:end, None],
                scale=scale,
                enable_gqa=True,
            )
            out[start:end] = attended[0].transpose(0, 1).flatten(1)

    def logsumexp(self, logits: Tensor, out: Tensor) -> None:
        torch.logsumexp(logits, dim=-1, out=out)

    def sample(self, logits: Tensor, draw: Draw, out: Tensor) -> None:
        greedy = draw.temperature == 0
        temperature = draw.temperature.masked_fill(greedy, 1)[:, None]
        weights = ((logits - logits.amax(-1, keepdim=True)) / temperature).exp()
        ranked, order = logits.sort(dim=-1, descending=True)
        floor = ranked.gather(1, draw.top_k[:, None].long() - 1)
        mass = (weights.gather(1, order) * (ranked >= floor)).double().cumsum(-1)
        needed = (mass < draw.top_p[:, None] * mass[:, -1:]).sum(-1, keepdim=True)
        floor = torch.where(draw.top_p[:, None] < 1, ranked.gather(1, needed), floor)
        kept = (logits >= floor) & (weights >= draw.min_p[:, None])
        race = weights * kept / exponential_noise(draw.noise_key, logits.shape[1])
        out.copy_(torch.where(greedy, logits.argmax(-1), race.argmax(-1)))
