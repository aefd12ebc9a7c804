"""Attention reads a prefix once for the requests that have its blocks, and gives each the bits that it gets alone."""

from dataclasses import replace

import pytest
import torch

from shoal.kernels.checks import AttentionCase, AttentionLayer
from shoal.kernels.checks.tools import make_batch, nans
from shoal.kernels.ops import SEGMENT

SMALL = AttentionCase(head_dim=16, group=3, kv_heads=1)


class Forks:
    """Requests that each have `length` tokens, of which the first `common` are in the blocks of a `parent` request."""

    def __init__(self, ops, heads, requests):
        self.ops, self.lengths = ops, [length for length, _, _ in requests]
        self.layer = layer = AttentionLayer(ops, heads, self.lengths)
        layer.store([(req_index, 0, length) for req_index, length in enumerate(self.lengths)])
        self.table = layer.kv_cache.block_table
        for req_index, (_, parent, common) in enumerate(requests):
            self.table[req_index, self.blocks(common)] = self.table[parent, self.blocks(common)].clone()

    def blocks(self, positions):
        return slice(positions // self.layer.heads.tokens_per_block)

    def last_rows(self, req_indices, count=1):
        return [(req_index, self.lengths[req_index] - count, self.lengths[req_index]) for req_index in req_indices]

    def attend(self, spans, after_planning=lambda: None):
        layer, batch = self.layer, make_batch(self.ops, spans, 1)
        rows = [layer.inputs[req_index][first:end] for req_index, first, end in spans] + [layer.inputs[0][:1]]
        queries = torch.cat(rows)[:, : layer.width].to(self.ops.activation_dtype).contiguous()
        out = nans(self.ops, len(queries), layer.out_width, dtype=queries.dtype)
        plan = layer.plan(batch, layer.kv_cache)
        after_planning()
        layer.attend(plan, queries, layer.kv_cache, out)
        return out[:-1]

    def attend_alone(self, spans):
        return torch.cat([self.attend([span]) for span in spans])

    def lose_blocks(self, lost):
        """Point each request's table at a block of NaN, for so many of its first positions."""
        unwritten = next(index for index, block in enumerate(self.layer.written()) if not block.any())
        for req_index, positions in lost.items():
            self.table[req_index, self.blocks(positions)] = unwritten


@pytest.mark.parametrize(
    "heads",
    [
        SMALL,
        replace(SMALL, kv_heads=2, tokens_per_block=SEGMENT, learned_sinks=True, max_distance=9),
        replace(SMALL, encoding="fp8"),
        replace(SMALL, head_dim=24, rotary_dim=8, latent=True),
        replace(SMALL, cross=True),
    ],
    ids=str,
)
def test_nested_prefixes_are_read_once_and_change_no_bit(make_ops, dtype, heads):
    # Two families, interleaved in the batch. Request 4 has one segment of request 0, and request 2 has two.
    one, two = SEGMENT, 2 * SEGMENT
    requests = [(two + 3, 0, 0), (one + 9, 1, 0), (two + 40, 0, two), (one + 20, 1, one), (one + 70, 0, one + 32)]
    forks = Forks(make_ops(dtype, 1), heads, [*requests, (5, 5, 0)])
    spans = [*forks.last_rows([0, 1, 5]), *forks.last_rows([2, 3], count=3), *forks.last_rows([4])]
    expected = forks.attend_alone(spans)
    assert expected.isfinite().all()
    # Only the request with the shortest prefix reads a segment, so the others' entries for it do not matter.
    assert torch.equal(forks.attend(spans, lambda: forks.lose_blocks({0: one, 2: two, 3: one})), expected)
    assert forks.attend(forks.last_rows([2])).isnan().all()


@pytest.mark.parametrize(
    "heads",
    [replace(SMALL, group=40), replace(SMALL, tokens_per_block=2 * SEGMENT), replace(SMALL, window=300, sinks=4)],
    ids=str,
)
def test_requests_on_one_prefix_are_divided_among_tasks_without_changing_a_bit(make_ops, threads, heads):
    # Each sees a different part of the common blocks: all of them, up to a segment's edge, or to just before one.
    common = 2 * SEGMENT
    forks = Forks(make_ops(torch.bfloat16, threads), heads, [(common + 1 + index, 0, common) for index in range(8)])
    edges = [(5, SEGMENT - 1, SEGMENT), (6, SEGMENT - 2, SEGMENT - 1), (7, SEGMENT - 3, SEGMENT + 2)]
    spans = forks.last_rows(range(5)) + edges
    assert torch.equal(forks.attend(spans), forks.attend_alone(spans))


def test_a_captured_step_finds_the_prefixes_of_each_replay(make_ops):
    forks = Forks(make_ops(torch.bfloat16, 1), SMALL, [(SEGMENT + 1, 0, 0), (SEGMENT + 2, 0, SEGMENT)])
    ops, layer, spans = forks.ops, forks.layer, forks.last_rows([0, 1])
    batch, out = make_batch(ops, spans, 0), nans(ops, 2, layer.out_width, dtype=ops.activation_dtype)
    queries = torch.stack([inputs[-1] for inputs in layer.inputs]).to(ops.activation_dtype)
    replay = ops.capture(lambda: layer.attend(layer.plan(batch, layer.kv_cache), queries, layer.kv_cache, out))
    for _ in ("shared", "no longer shared"):
        replay()
        assert torch.equal(out, forks.attend_alone(spans))
        forks.table[1, :2] = forks.table[0, :2].flip(0)


def test_a_plan_for_other_rows_is_refused(make_ops):
    forks = Forks(make_ops(torch.bfloat16, 1), SMALL, [(5, 0, 0)])
    ops, layer = forks.ops, forks.layer
    plan = layer.plan(make_batch(ops, [(0, 0, 5)], 0), layer.kv_cache)
    queries = layer.inputs[0][:2].to(ops.activation_dtype)
    out = nans(ops, 2, layer.out_width, dtype=ops.activation_dtype)
    with pytest.raises(ValueError, match="the plan is for 5 rows, but there are 2"):
        layer.attend(plan, queries, layer.kv_cache, out)
