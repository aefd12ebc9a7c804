"""Every build of the C core against the reference. The checks also compare bits, since the core is exact.

Every case of attention has NaN in unwritten memory, invalid block ids and padding rows: see `checks.AttentionLayer`.
"""

import dataclasses
import math

import pytest
import torch

from shoal.kernels import checks
from shoal.kernels.checks import AttentionCase, AttentionLayer
from shoal.kernels.cpu import available_cores
from shoal.kernels.ops import SEGMENT
from shoal.kernels.reference import ReferenceOps
from tests.kernels import sampling_cases
from tests.kernels.sampling_cases import sample

SMALL = AttentionCase(head_dim=16, group=2, kv_heads=1)


@pytest.fixture
def sampler(make_ops, threads):
    """Logits are float32, whatever the weights are."""
    return make_ops(torch.float32, threads)


def test_this_processor_has_a_build():
    assert available_cores(), "no build of the C core runs here: install Shoal with a C compiler present"


def test_embed(ops):
    for width in (1, 71, 128):
        checks.check_embed(ops, vocab_size=131, width=width)


def test_add_rms_norm(ops):
    for width in (3, 64, 1101):
        checks.check_norm(ops, rows=7, width=width)


def test_linear(ops):
    checks.check_linear(ops, rows=101, outputs=37, inputs=25, biased=True)  # more rows than one task takes
    checks.check_linear(ops, rows=13, outputs=64, inputs=128, biased=False)
    checks.check_linear(ops, rows=13, outputs=1100, inputs=75, biased=True)  # one row alone takes the interleaved GEMV
    for rows in range(1, 8):  # every height of tile
        checks.check_linear(ops, rows, outputs=5, inputs=rows, biased=True)


def test_new_weights_load_in_place(ops):
    for gated in (False, True):
        checks.check_load_matrix(ops, outputs=301, inputs=25, gated=gated)  # several panels, and half a pair of inputs
    checks.check_load_stack(ops, outputs=70, inputs=32, fp8_block=16)


def test_a_mixed_step_across_a_segment_edge(ops):
    chunks = [(0, 1), (SEGMENT - 7, 13), (SEGMENT - 1, 1), (0, 9)]
    checks.check_attention(ops, AttentionCase(16, 2, 2, normed=True), chunks)


@pytest.mark.parametrize(
    "heads",
    [
        AttentionCase(64, 3, 2, tokens_per_block=2),
        AttentionCase(80, 7, 1, tokens_per_block=4, normed=True),
        AttentionCase(96, 3, 1, tokens_per_block=8),
        AttentionCase(576, 1, 1, tokens_per_block=32),
        AttentionCase(6, 1, 3, tokens_per_block=4096),
        AttentionCase(2, 97, 1),  # more heads in a group than one task takes queries
    ],
    ids=str,
)
def test_head_sizes_groups_and_block_sizes(ops, heads):
    checks.check_attention(ops, heads, [(29, 6), (2, 1)])


def test_offsets_pass_two_to_the_31_and_32(ops):
    # Only the pool's last few blocks are ever touched, so the rest takes no memory.
    for offset_bytes in (2**31, 2**32):
        checks.check_attention(ops, SMALL, [(20, 5), (9, 1)], offset=offset_bytes // ops.dtype.itemsize)


def test_a_step_of_padding_alone_writes_nothing(ops):
    layer = AttentionLayer(ops, SMALL, [1])
    layer.step([], padding=3)
    assert layer.memory.isnan().all()


def test_chunks_and_decode_give_the_bits_of_one_prefill(ops):
    checks.check_exact_attention(ops, AttentionCase(10, 1, 1, normed=True), SEGMENT + 12)


def test_neither_the_block_size_nor_the_thread_count_changes_a_bit(make_ops, dtype):
    length = 2 * SEGMENT + 5

    def last_rows(threads, tokens_per_block):
        heads = dataclasses.replace(SMALL, tokens_per_block=tokens_per_block)
        layer = AttentionLayer(make_ops(dtype, threads), heads, [length])
        layer.store([(0, 0, length)])
        return layer.step([(0, length - 7, length)])

    expected = last_rows(1, 16)
    for power in range(1, 13):
        assert torch.equal(last_rows(3, 2**power), expected), f"blocks of {2**power} tokens"


def test_a_captured_program_follows_its_inputs(ops):
    checks.check_replay(ops, SMALL, [SEGMENT + 5, 3, 40])


def test_logsumexp(sampler):
    for vocab_size in (3, 64, 9001):
        checks.check_logsumexp(sampler, rows=4, vocab_size=vocab_size)


def test_logsumexp_of_nothing_is_minus_infinity(sampler):
    out = torch.zeros(1)
    sampler.logsumexp(torch.full((1, 9), -math.inf), out)
    assert out.item() == -math.inf


def test_sampling(sampler):
    for vocab_size in (41, 9001):
        checks.check_sample(sampler, rows=14, vocab_size=vocab_size)


def test_filters_keep_exactly_the_right_tokens(sampler):
    for settings, kept in sampling_cases.FILTERS:
        sampling_cases.check_filter(sampler, settings, kept)


def test_extreme_logits_give_a_possible_token(sampler):
    for logits, possible in sampling_cases.EXTREMES:
        for temperature in sampling_cases.TEMPERATURES:
            sampling_cases.check_extreme(sampler, logits, possible, temperature)


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [8, 1, 0, 16, 4, 2]),
        ({"temperature": 0.5}, [64, 1, 0, 256, 16, 4]),
        ({"top_k": 3}, [8, 0, 0, 16, 4, 0]),
        ({"top_p": 0.7}, [8, 0, 0, 16, 0, 0]),
        ({"min_p": 0.1}, [8, 0, 0, 16, 4, 2]),
    ],
    ids=str,
)
def test_tokens_are_drawn_as_often_as_their_weights_say(make_ops, settings, weights):
    draws, logits = 8000, torch.tensor([8, 1, 0, 16, 4, 2]).log()
    keys = torch.randint(-(2**63), 2**63 - 1, (draws,), generator=torch.Generator().manual_seed(0))
    tokens = sample(make_ops(torch.float32, 3), logits, keys, **settings)
    counts, expected = torch.tensor(tokens).bincount(minlength=len(logits)), torch.tensor(weights) / sum(weights)
    deviations = (draws * expected * (1 - expected)).sqrt()  # zero for a token that must never come
    assert ((counts - draws * expected).abs() <= 4 * deviations).all(), counts
    assert tokens == sample(ReferenceOps(torch.device("cpu"), torch.float32), logits, keys, **settings)
