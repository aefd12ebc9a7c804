"""The Triton backend's prefills outside exact mode: fused attention, unabsorbed MLA and the chunked delta net.

Without a GPU, the fused attention is torch's kernel for the CPU.
"""

from dataclasses import replace

import pytest
import torch

from shoal.kernels.attention import plan_key
from shoal.kernels.checks import AttentionCase, AttentionLayer, DeltaNetCase, DeltaNetLayer
from shoal.kernels.checks.prefill import MIN_FUSED_ROWS, check_fused_prefill, check_unabsorbed_prefill
from shoal.kernels.checks.tools import make_batch
from shoal.kernels.reference import ReferenceOps
from shoal.worker.startup_check.compare import require_close
from tests.kernels.gpu_backend import DEVICE, count_launches, triton_ops
from tests.kernels.layer_cases import DELTA, LATENT

pytest.importorskip("triton")

GROUPED = AttentionCase(16, 2, 2, tokens_per_block=4)
# A later chunk, a decode, a first chunk, and a chunk that is too short to be fused.
CHUNKS = [(21, MIN_FUSED_ROWS + 1), (5, 1), (0, MIN_FUSED_ROWS), (2, MIN_FUSED_ROWS - 1)]


@pytest.fixture
def fused_calls(monkeypatch):
    """The (heads, queries, keys) of each call to torch's fused attention."""
    from shoal.kernels.gpu import fused

    calls, attend = [], fused._attend
    monkeypatch.setattr(
        fused, "_attend", lambda q, k, *rest: calls.append((*q.shape[:2], k.shape[1])) or attend(q, k, *rest)
    )
    return calls


@pytest.mark.parametrize("encoding", ["auto", *(pytest.param(x, marks=pytest.mark.slow) for x in ("fp8", "nvfp4"))])
def test_long_prefills_are_fused_beside_other_sequences(encoding, fused_calls):
    check_fused_prefill(triton_ops(exact=False), replace(GROUPED, encoding=encoding), CHUNKS)
    assert fused_calls == [(4, 9, 30), (4, 8, 8)]


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"window": 5}, {}),
        ({"learned_sinks": True}, {}),
        ({"max_distance": 4}, {}),
        ({}, {"exact": True}),
        ({}, {"dtype": torch.float32}),
    ],
    ids=str,
)
def test_what_the_fused_kernel_cannot_do_stays_on_triton(options, settings, fused_calls):
    heads = replace(GROUPED, kv_heads=1, **options)
    check_fused_prefill(triton_ops(**{"exact": False} | settings), heads, CHUNKS[:1])
    assert not fused_calls


def test_cross_attention_stays_on_triton(fused_calls):
    layer = AttentionLayer(triton_ops(exact=False), replace(GROUPED, cross=True), [20])
    layer.min_fused_rows = MIN_FUSED_ROWS
    assert layer.step([(0, 0, 9)]).isfinite().all() and not fused_calls


def test_a_context_too_long_for_the_scratch_memory_stays_on_triton(fused_calls):
    check_fused_prefill(triton_ops(exact=False, scratch_bytes=2048), GROUPED, [(21, 9), (0, 8)])
    assert fused_calls == [(4, 8, 8)]


def test_the_triton_kernel_skips_what_is_fused(monkeypatch):
    layer = AttentionLayer(triton_ops(exact=False), GROUPED, [9, 3])
    layer.min_fused_rows = MIN_FUSED_ROWS
    monkeypatch.setattr(layer.ops.attention_backend._fused, "run", lambda *_: None)
    out = layer.step([(0, 0, 9), (1, 0, 3)])[:, 1]
    assert out[:9].isnan().all() and out[9:].isfinite().all()


@pytest.mark.parametrize("encoding", ["auto", pytest.param("fp8", marks=pytest.mark.slow)])
def test_unabsorbed_mla_equals_the_absorbed_form(encoding, fused_calls):
    check_unabsorbed_prefill(triton_ops(exact=False), replace(LATENT, encoding=encoding), 24, 16, CHUNKS[:3])
    assert fused_calls == [(3, 9, 30), (3, 8, 8)]


def test_unabsorbed_mla_takes_as_many_heads_at_a_time_as_fit(fused_calls):
    ops = triton_ops(exact=False, scratch_bytes=2 * (9 * (48 + 512) + 64))
    ops._scratch.fill_(0xFF)  # NaN, beside the values
    check_unabsorbed_prefill(ops, replace(LATENT, group=5), 64, 16, [(1, 8)])
    assert fused_calls == [(3, 8, 9), (2, 8, 9)]


@pytest.fixture
def tuned(monkeypatch):
    """A function that tunes a backend for a layer of that case, and returns its `min_fused_rows`."""
    from shoal.kernels.gpu import attention

    monkeypatch.setattr(attention, "_TUNED_DEVICE", DEVICE.type)
    monkeypatch.setattr(attention, "_TIMED_ROWS", (64, 32, 16, 8))

    def tune(heads, *, exact=False):
        ops, num_heads = triton_ops(exact=exact), heads.group * heads.kv_heads
        count_launches(monkeypatch)
        first, other = (AttentionLayer(ops, heads, [length]).kv_cache for length in (1, 40))
        ops.attention_backend.tune(first, num_heads=num_heads, max_query_len=40)
        return ops.attention_backend.min_fused_rows(plan_key(other, num_heads))

    return tune


@pytest.mark.parametrize(
    ("fused_seconds", "expected"),
    [({32: 0.5, 16: 0.9, 8: 1.5}, 16), ({32: 0.5, 16: 2, 8: 0.5}, 32), ({32: 0.99, 16: 0.5, 8: 0.5}, None)],
)
def test_the_timing_picks_the_length_from_which_on_fused_attention_wins(tuned, monkeypatch, fused_seconds, expected):
    from shoal.kernels.gpu import attention

    def seconds(run, runtime):
        plan = run.args[0]
        return fused_seconds[plan.batch.max_query_len] if plan.long_prefills else 1

    monkeypatch.setattr(attention, "_seconds", seconds)
    assert tuned(GROUPED) == expected


def test_the_timing_runs_fused_attention_after_a_cached_chunk(tuned, fused_calls):
    tuned(GROUPED)
    assert (4, 32, 64) in fused_calls


def test_mla_needs_no_timing_and_exact_mode_is_never_tuned(tuned):
    assert (tuned(LATENT), tuned(LATENT, exact=True)) == (256, None)


def test_nothing_is_fused_where_torch_has_no_kernel(tuned, monkeypatch):
    monkeypatch.setattr("shoal.kernels.gpu.fused._BACKENDS", [])
    assert tuned(LATENT) is None


def test_a_captured_step_has_no_long_prefills():
    ops = triton_ops(exact=False)
    layer = AttentionLayer(ops, GROUPED, [9])
    layer.min_fused_rows = MIN_FUSED_ROWS
    assert layer.plan(make_batch(ops, [(0, 0, 9)], 0), layer.kv_cache).long_prefills == ()


def assert_follows_the_recurrence(layer, steps, case=DELTA):
    """Compare each step's output, and the states that it leaves, which a snapshot would copy, with the reference's.

    The tolerance is the start-up check's. In float16, single values carry the rounding of the operands too.
    """
    reference = DeltaNetLayer(ReferenceOps(DEVICE, layer.ops.dtype), case, [len(x) for x in layer.inputs])
    reference.inputs, reference.rule = layer.inputs, layer.rule
    for spans in steps:
        out, expected = (each.step(spans, padding=1) for each in (layer, reference))
        require_close(out, expected, out.dtype)
        block_ids = layer.states.block_table[[req_index for req_index, _, _ in spans], 0]
        states = layer.states.recurrent[block_ids].view(len(spans), -1, case.value_dim, case.key_dim).mT
        expected = reference.states.recurrent[block_ids]
        require_close(states.flatten(1), expected.flatten(1), out.dtype)
        assert torch.equal(layer.states.convolution[block_ids], reference.states.convolution[block_ids])
    assert (layer.memory[[0, -1]] == 0xFF).all()


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str)
def test_the_chunked_delta_net_is_right_wherever_a_step_ends(dtype):
    # Steps of several chunks, of a whole one, and of one row more and less than the least that is chunked.
    steps = [[(1, 0, 1), (0, 0, 67), (2, 0, 16)], [(2, 16, 31), (0, 67, 99), (1, 1, 34)], [(0, 99, 100)]]
    assert_follows_the_recurrence(DeltaNetLayer(triton_ops(dtype, exact=False), DELTA, [100, 34, 31]), steps)


@pytest.mark.slow
@pytest.mark.parametrize("decay_rate", [-1e-6, -1e4], ids=["no-decay", "total-decay"])
def test_the_chunked_delta_net_on_a_repeated_token(decay_rate):
    """Equal keys with beta near 1 make the triangular system as hard as it gets."""
    layer = DeltaNetLayer(triton_ops(exact=False), DELTA, [64])
    layer.inputs[0][:] = layer.inputs[0][0].clone()
    layer.inputs[0][:, -4:-2] = 6
    layer.rule.decay_rate.fill_(decay_rate)
    assert_follows_the_recurrence(layer, [[(0, 0, 64)]])


@pytest.mark.parametrize("large", [slice(0, 70), slice(33, 70)], ids=["every-chunk", "later-chunks"])
def test_the_chunked_delta_net_on_values_and_states_beyond_float16(large):
    layer, keys = DeltaNetLayer(triton_ops(torch.bfloat16, exact=False), DELTA, [90]), DELTA.key_heads * DELTA.key_dim
    layer.inputs[0][large, 2 * keys : 2 * keys + layer.width] *= 2**20
    layer.rule.decay_rate.fill_(-1e-3)
    assert_follows_the_recurrence(layer, [[(0, 0, 73)], [(0, 73, 90)]])  # in the second step only the state is large
    assert layer.states.recurrent[layer.states.block_table[0, 0]].abs().max() > torch.finfo(torch.float16).max


@pytest.mark.slow
def test_the_chunked_delta_net_at_a_real_head_size():
    case = DeltaNetCase(1, 128, 1, 128)
    layer = DeltaNetLayer(triton_ops(torch.bfloat16, exact=False), case, [90])
    assert_follows_the_recurrence(layer, [[(0, 0, 70)], [(0, 70, 90)]], case)


def test_the_chunked_delta_net_in_a_small_scratch_memory():
    # Slices of 40 rows leave the second sequence 5 rows, and then 19.
    layer = DeltaNetLayer(triton_ops(exact=False, scratch_bytes=384 + 40 * 624), DELTA, [35, 24])
    assert_follows_the_recurrence(layer, [[(0, 0, 35), (1, 0, 24)]])


def test_a_nan_in_one_sequence_reaches_no_other():
    layer = DeltaNetLayer(triton_ops(exact=False), DELTA, [17, 17])
    layer.inputs[1].fill_(torch.nan)
    out = layer.step([(0, 0, 17), (1, 0, 17)])
    assert out[:17].isfinite().all() and out[17:].isnan().all()


@pytest.mark.parametrize(("exact", "rows", "is_chunked"), [(False, 16, True), (False, 15, False), (True, 99, False)])
def test_only_long_sequences_outside_exact_mode_are_chunked(exact, rows, is_chunked, monkeypatch):
    layer, launches = DeltaNetLayer(triton_ops(exact=exact), DELTA, [rows]), count_launches(monkeypatch)
    layer.step([(0, 0, rows)])
    assert launches == ["_convolve", "_recurrence", *["prepare_chunks", "scan_chunks"] * is_chunked, "_gated_norm"]
