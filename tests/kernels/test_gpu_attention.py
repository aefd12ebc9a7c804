"""RoPE, cache writes and attention in Triton.

Every case has NaN in unwritten memory, invalid block ids and padding rows: see `checks.AttentionLayer`.
"""

import dataclasses

import pytest
import torch

from shoal.errors import ConfigError
from shoal.kernels import checks
from shoal.kernels.checks import AttentionCase, AttentionLayer
from shoal.kernels.ops import SEGMENT, ForwardBatch, PagedKvCache
from shoal.kernels.reference import ReferenceOps
from tests.kernels.gpu_backend import DEVICE, count_launches, each_mode, triton_ops

SMALL = AttentionCase(head_dim=16, group=2, kv_heads=1)
SPLIT_BYTES = 2 * (16 + 8) * 4  # of scratch memory, for SMALL


@pytest.mark.parametrize(
    ("dtype", "exact"), [pytest.param(torch.float32, True, marks=pytest.mark.slow), (torch.float16, False)], ids=str
)
def test_a_mixed_step_across_a_segment_edge(dtype, exact):
    chunks = [(0, 1), (SEGMENT - 6, 11), (SEGMENT - 1, 1), (0, 9)]
    checks.check_attention(triton_ops(dtype, exact=exact), SMALL, chunks)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("exact", "heads"),
    [
        (False, AttentionCase(64, 3, 2, tokens_per_block=2)),
        (True, AttentionCase(80, 7, 1, tokens_per_block=4, normed=True)),
        (True, AttentionCase(96, 1, 2, tokens_per_block=512)),
        (False, AttentionCase(256, 8, 1)),
        (False, AttentionCase(6, 17, 1)),  # more heads in a group than rows in a decode tile
    ],
    ids=str,
)
def test_head_sizes_groups_and_block_sizes(exact, heads):
    checks.check_attention(triton_ops(exact=exact), heads, [(58, 11), (3, 1)])


def test_a_tile_that_straddles_a_segment_edge_has_the_bits_of_two_chunks():
    """In the interpreter, the matrix products are float64: see gpu_backend.py."""
    # float32 hides nothing. The toy checks cut a whole sequence in many ways, in bfloat16.
    first, end = SEGMENT - 3, SEGMENT + 3
    layer = AttentionLayer(triton_ops(torch.float32), SMALL, [end])
    layer.store([(0, 0, first)])
    whole = layer.step([(0, first, end)])
    assert torch.equal(torch.cat([layer.step([(0, first, SEGMENT)]), layer.step([(0, SEGMENT, end)])]), whole)


def test_the_block_size_changes_no_bits():
    """In the interpreter, the matrix products are float64: see gpu_backend.py."""
    ops, length = triton_ops(), 70
    small, large = (
        AttentionLayer(ops, dataclasses.replace(SMALL, tokens_per_block=size), [length]).step([(0, 0, length)])
        for size in (2, 128)
    )
    assert torch.equal(small, large)


@pytest.mark.slow
def test_decode_has_the_bits_of_prefill_however_few_splits_fit():
    """In the interpreter, the matrix products are float64: see gpu_backend.py."""
    # float32, where no final rounding can hide a different order of merges.
    lengths = [3 * SEGMENT + 9, 5]
    layer = AttentionLayer(triton_ops(torch.float32), SMALL, lengths)
    layer.store([(req_index, 0, length) for req_index, length in enumerate(lengths)])
    in_prefill = layer.step([(req_index, length - 2, length) for req_index, length in enumerate(lengths)])[1::2]
    for splits in (1, 4, 5):  # a split table for each sequence; one split takes in several segments; all just fit
        layer.ops = triton_ops(torch.float32, scratch_bytes=splits * SPLIT_BYTES)
        in_decode = layer.step([(req_index, length - 1, length) for req_index, length in enumerate(lengths)])
        assert torch.equal(in_decode, in_prefill), splits


@pytest.mark.slow
@pytest.mark.parametrize("scratch_bytes", [4 * SPLIT_BYTES, 1 << 20])
def test_long_and_short_contexts_share_the_splits_outside_exact_mode(scratch_bytes):
    checks.check_attention(triton_ops(exact=False, scratch_bytes=scratch_bytes), SMALL, [(1200, 1), (1, 1)])


@pytest.fixture
def groups(monkeypatch):
    """For each planned decode step, its groups: the sorted (sequences, begin, end) of each."""
    from shoal.kernels.gpu import decode

    found, group_splits = [], decode.group_splits

    def record(table, *arguments, **mode):
        count, members = result = group_splits(table, *arguments, **mode)
        fields = [table.splits[group[group >= 0]].T.tolist() for group in members[: int(count)]]
        found.append(sorted((rows, *set(begins), *set(ends)) for rows, _, begins, ends, _ in fields))
        return result

    monkeypatch.setattr(decode, "group_splits", record)
    return found


def test_sequences_that_share_blocks_are_computed_together_with_the_same_bits(groups):
    """In the interpreter, the matrix products are float64: see gpu_backend.py."""
    heads = AttentionCase(16, 5, 1)  # a float32 tile has room for three sequences, and a row to spare
    checks.check_shared_prefix(triton_ops(torch.float32), heads, [SEGMENT, SEGMENT, 200, SEGMENT, SEGMENT, SEGMENT])
    assert groups == [[], [([0, 1, 3], 0, SEGMENT), ([4, 5], 0, SEGMENT)]]


def test_in_exact_mode_a_split_of_several_segments_stays_alone(groups):
    ops = triton_ops(torch.float32, scratch_bytes=8 * SPLIT_BYTES)  # two splits for each row, and the padding row
    checks.check_shared_prefix(ops, SMALL, [2 * SEGMENT] * 3)
    assert groups == [[], []]


def test_a_shared_prefix_is_grouped_outside_exact_mode_but_not_under_a_window(groups):
    ops, prefixes = triton_ops(exact=False), [600, 600, 0, 600]
    checks.check_shared_prefix(ops, SMALL, prefixes)
    assert groups[0] == [] and {tuple(rows) for rows, _, _ in groups[1]} == {(0, 1, 3)}
    checks.check_shared_prefix(ops, dataclasses.replace(SMALL, window=40), prefixes)
    assert len(groups) == 2


def test_splits_that_share_only_their_last_block_are_not_grouped(groups):
    layer = AttentionLayer(triton_ops(), SMALL, [33] * 4)
    layer.store([(req_index, 0, 32) for req_index in range(4)])
    layer.kv_cache.block_table[1:, 1] = layer.kv_cache.block_table[0, 1]
    layer.kv_cache.block_table[3, 0] = layer.kv_cache.block_table[2, 0]
    layer.step([(req_index, 31, 32) for req_index in range(4)])
    assert groups == [[([2, 3], 0, 32)]]


def test_offsets_pass_two_to_the_31():
    # Only the pool's last few blocks are ever touched, so the rest takes no memory on a CPU.
    checks.check_attention(triton_ops(), SMALL, [(20, 5), (9, 1)], offset=2**31)


def test_prefill_finds_its_sequence_beyond_the_first_tile_of_its_search(monkeypatch):
    ops, lengths = triton_ops(exact=False), [2] * 5 + [140]
    if DEVICE.type == "cpu":  # hundreds of programs would take the interpreter half a minute
        from triton.language import constexpr

        monkeypatch.setattr("shoal.kernels.gpu.ragged._SEARCH_WIDTH", constexpr(4))
    else:
        lengths = [2] * 256 + lengths
    spans = [(req_index, 0, length) for req_index, length in enumerate(lengths)]
    heads = AttentionCase(16, 1, 1)
    actual = AttentionLayer(ops, heads, lengths).step(spans)
    expected = AttentionLayer(ReferenceOps(DEVICE, torch.float16), heads, lengths).step(spans)
    checks.assert_close("attention", actual, expected, torch.float16)


@each_mode
def test_a_step_of_padding_alone_writes_nothing(exact):
    layer = AttentionLayer(triton_ops(exact=exact), SMALL, [1])
    layer.step([], padding=3)
    assert layer.memory.isnan().all()


@each_mode
def test_a_large_decode_step_plans_once_reads_no_values_on_the_host_and_allocates_only_its_plan(exact, monkeypatch):
    ops, launches = triton_ops(exact=exact), count_launches(monkeypatch)
    with torch.device("meta"):  # tensors without values: reading one raises
        rows, table = torch.empty(256, dtype=torch.int32), torch.empty(256, 131072 // 16, dtype=torch.int32)
        batch = ForwardBatch(rows, rows, torch.empty(257, dtype=torch.int32), max_query_len=1)
        kv_cache = PagedKvCache(torch.empty(1 << 16, 2, 8, 16, 128).half(), table)
        qkv, out = torch.empty(256, 48 * 128).half(), torch.empty(256, 32 * 128).half()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as planning:
        plan = ops.attention_backend.plan(batch, kv_cache, num_heads=32)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as layers:
        for _ in range(3):
            ops.attention_backend.run(plan, qkv, kv_cache, out, scale=0.1)
    assert launches == ["_plan", "_group_splits", *["_attend_splits", "_attend_splits", "_merge_splits"] * 3]
    views = {"aten::slice", "aten::as_strided", "aten::alias"}
    assert {event.name for event in layers.events()} <= views
    calls = [event.name for event in planning.events() if event.cpu_parent is None and event.name not in views]
    assert calls == ["aten::new_empty"] * 2 + ["aten::new_zeros", "aten::new_empty"]  # a split table, and its groups


def test_a_head_too_wide_is_refused_by_name():
    with pytest.raises(ConfigError, match="up to 512 values, not 528"):
        AttentionLayer(triton_ops(), AttentionCase(528, 1, 1), [1]).step([(0, 0, 1)])
