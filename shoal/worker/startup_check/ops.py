"""Checks of one op at one of the model's shapes. Each raises MismatchError, and writes only to memory of its own.

A check of a row-wise op takes the two backends, and then the arguments with which the model called the op. It keeps
the weights and the shapes of those, and replaces the activations with random ones.
"""

from collections.abc import Callable
from itertools import cycle, islice

import torch
from torch import Tensor

from shoal.kernels.checks.attention import AttentionCase, AttentionLayer, shared_prefix_step, step_after_shift
from shoal.kernels.checks.delta_net import DeltaNetCase, DeltaNetLayer
from shoal.kernels.checks.prefill import fused_step, unabsorbed_step
from shoal.kernels.checks.tools import integers, nans, noise, round_to_fp8
from shoal.kernels.ops import SEGMENT, Matrix, Ops, Routing, SamplingBatch
from shoal.worker.startup_check.compare import MismatchError, require_close, require_same_bits

_ROWS = 8
_MATMUL_ROWS = 130  # more than the largest tile has, so that a batch and a row alone take different tiles
_MAX_RESULT_VALUES = 1 << 21  # a wide matmul gets fewer rows
_NUDGE = 1e-3  # of the logits. A choice that this changes is a near tie, which a correct kernel may decide either way

_ALL, _LAST = slice(None), slice(-1, None)

Run = Callable[[Ops, slice], Tensor]  # runs the op of that backend on those rows, and returns [rows, width]


def check_rows(ops: Ops, reference: Ops, run: Run, dtype: torch.dtype) -> None:
    """Compare a batch with the reference; and its last row alone with the reference or, if exact, with the batch."""
    together, alone, expected = run(ops, _ALL), run(ops, _LAST), run(reference, _ALL)
    require_close(together, expected, dtype)
    require_close(torch.cat((together[:-1], alone)), expected, dtype)
    if ops.exact:
        require_same_bits(alone, together[_LAST])


def _random_like(ops: Ops, x: Tensor, seed: int, rows: int = _ROWS) -> Tensor:
    return noise(ops, rows, x.shape[1], seed=seed, dtype=x.dtype)


def matmul_dtype(ops: Ops, matrix: Matrix) -> torch.dtype:
    """The type whose tolerance applies. The CPU multiplies group-quantised weights by 16-bit integers."""
    if ops.quantizes_activations(matrix):
        return torch.bfloat16  # the matrix units keep fewer bits of an FP8 sum than float16 has
    return torch.float16 if matrix.group_format and ops.dtype == torch.float32 else ops.dtype


def as_multiplied(ops: Ops, x: Tensor, matrix: Matrix) -> Tensor:
    """x, rounded to FP8 if the backend would round it. So the reference multiplies the same values."""
    return round_to_fp8(x, matrix.scale_block) if ops.quantizes_activations(matrix) else x


def check_embed(ops: Ops, reference: Ops, tokens: Tensor, table: Matrix, out: Tensor, scale: float = 1.0) -> None:
    tokens = integers(ops, [(table.outputs - 1) * row // (_ROWS - 1) for row in range(_ROWS)])

    def run(backend: Ops, rows: slice) -> Tensor:
        result = nans(ops, len(tokens[rows]), table.inputs)
        backend.embed(tokens[rows].clone(), table, result, scale)
        return result

    check_rows(ops, reference, run, torch.float32)


def check_add_rms_norm(
    ops: Ops, reference: Ops, residual: Tensor, delta: Tensor | None, weight: Tensor, eps: float, out: Tensor
) -> None:
    residual, delta = _random_like(ops, residual, 0), None if delta is None else _random_like(ops, delta, 1)
    residual[0, 0] = 3000  # trained models have a few such activations, whose square overflows float16

    def run(backend: Ops, rows: slice) -> Tensor:
        updated = residual[rows].clone()
        result = nans(ops, *updated.shape, dtype=out.dtype)
        backend.add_rms_norm(updated, None if delta is None else delta[rows].clone(), weight, eps, result)
        return torch.cat((result.float(), updated - residual[rows]), dim=1)

    check_rows(ops, reference, run, out.dtype)


def check_add_layer_norm(
    ops: Ops, reference: Ops, residual: Tensor, delta: Tensor, weight: Tensor, bias: Tensor, eps: float, out: Tensor
) -> None:
    residual, delta = _random_like(ops, residual, 0) + 1, _random_like(ops, delta, 1)

    def run(backend: Ops, rows: slice) -> Tensor:
        updated = residual[rows].clone()
        result = nans(ops, *updated.shape, dtype=out.dtype)
        backend.add_layer_norm(updated, delta[rows].clone(), weight, bias, eps, result)
        return torch.cat((result.float(), updated), dim=1)

    check_rows(ops, reference, run, out.dtype)


def check_rms_norm(ops: Ops, reference: Ops, x: Tensor, weight: Tensor, eps: float) -> None:
    x = 3 * _random_like(ops, x, 0)

    def run(backend: Ops, rows: slice) -> Tensor:
        backend.rms_norm(result := x[rows].clone(), weight, eps)
        return result

    check_rows(ops, reference, run, x.dtype)


def _check_in_place(ops: Ops, reference: Ops, x: Tensor, op: Callable[[Ops, Tensor, slice], None]) -> None:
    """Check an op that changes x. Its rows keep their stride, since x may be some columns of a wider tensor."""
    whole = 20 * noise(ops, _ROWS, max(x.stride(0), x.shape[1]), seed=0, dtype=x.dtype)

    def run(backend: Ops, rows: slice) -> Tensor:
        op(backend, result := whole[rows].clone()[:, : x.shape[1]], rows)
        return result

    check_rows(ops, reference, run, x.dtype)


def check_group_rms_norm(ops: Ops, reference: Ops, x: Tensor, weight: Tensor, eps: float) -> None:
    _check_in_place(ops, reference, x, lambda backend, own, _: backend.group_rms_norm(own, weight, eps))


def check_scale(ops: Ops, reference: Ops, x: Tensor, factors: Tensor, indices: Tensor | None = None) -> None:
    factors, order = noise(ops, _ROWS, seed=1), integers(ops, range(_ROWS)[::-1])

    def op(backend: Ops, own: Tensor, rows: slice) -> None:
        backend.scale(own, factors, None if indices is None else order[rows].clone())

    _check_in_place(ops, reference, x, op)


def check_add(ops: Ops, reference: Ops, x: Tensor, addend: Tensor) -> None:
    addend = 20 * _random_like(ops, addend, 1)
    _check_in_place(ops, reference, x, lambda backend, own, rows: backend.add(own, addend[rows].clone()))


def check_soft_cap(ops: Ops, reference: Ops, logits: Tensor, cap: float) -> None:
    _check_in_place(ops, reference, logits, lambda backend, own, _: backend.soft_cap(own, cap))


def check_sigmoid_gate(ops: Ops, reference: Ops, x: Tensor, gate: Tensor) -> None:
    x, gate = _random_like(ops, x, 0), _random_like(ops, gate, 1)

    def run(backend: Ops, rows: slice) -> Tensor:
        backend.sigmoid_gate(result := x[rows].clone(), gate[rows].clone())
        return result

    check_rows(ops, reference, run, x.dtype)


def check_matmul(ops: Ops, reference: Ops, x: Tensor, matrix: Matrix, out: Tensor) -> None:
    """Check `linear`, `gated_linear` or `head_linear`, whichever takes this matrix."""
    name = "head_linear" if matrix.count else "gated_linear" if matrix.gated else "linear"
    x = _random_like(ops, x, 0, min(max(_MAX_RESULT_VALUES // out.shape[1], _ROWS), _MATMUL_ROWS))
    x = as_multiplied(ops, x, matrix)

    def run(backend: Ops, rows: slice) -> Tensor:
        # The output may be some columns of a wider tensor.
        result = nans(ops, len(x[rows]), max(out.stride(0), out.shape[1]), dtype=out.dtype)[:, -out.shape[1] :]
        getattr(backend, name)(x[rows].clone(), matrix, result)
        return result

    check_rows(ops, reference, run, matmul_dtype(ops, matrix))


def check_experts(
    ops: Ops,
    reference: Ops,
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Matrix,
    down: Matrix,
    out: Tensor,
    *,
    add: bool,
) -> None:
    """The rows share a few experts, from the first to the last, so that the reference reads only those.

    If the model's call skipped experts, as under expert parallelism on GPUs, then so do these rows.
    """
    top_k, num_experts = topk_ids.shape[1], len(down.data)
    used = min(top_k + 2, num_experts)
    skipped = [-1] * top_k if top_k > num_experts or (topk_ids.cpu() < 0).any() else []
    candidates = integers(ops, skipped + [(num_experts - 1) * i // max(used - 1, 1) for i in range(used)])
    topk_ids = candidates[noise(ops, _MATMUL_ROWS, len(candidates), seed=0).topk(top_k).indices.sort().values]
    x, before, topk_weights = (
        _random_like(ops, like, seed, _MATMUL_ROWS) for seed, like in enumerate((x, out, topk_weights), 1)
    )
    before, topk_weights = before / 16, topk_weights.sigmoid()  # the old output must not drown the experts'
    x = as_multiplied(ops, x, gate_up)

    def run(backend: Ops, rows: slice) -> Tensor:
        result = before[rows].clone()
        inputs, ids, weights = (each[rows].clone() for each in (x, topk_ids, topk_weights))
        backend.experts(inputs, ids, weights, gate_up, down, result, add=add)
        return result

    # The inputs of `down` cannot be rounded beforehand.
    check_rows(ops, reference, run, torch.float8_e4m3fn if ops.quantizes_activations(down) else matmul_dtype(ops, down))


def _check_choices(
    ops: Ops, reference: Ops, logits: Tensor, choose: Callable[[Ops, Tensor, slice], tuple[Tensor, Tensor | None]]
) -> None:
    """Check an op that picks [rows, k] ids from logits, and may give them weights. Near ties are left out."""
    (ids, weights), (expected_ids, expected_weights) = (choose(backend, logits, _ALL) for backend in (ops, reference))
    ids_alone, weights_alone = choose(ops, logits, _LAST)
    nudges = (sign * _NUDGE * _random_like(ops, logits, seed, len(logits)) for seed in (1, 2) for sign in (1, -1))
    nudged = torch.stack([choose(reference, logits + nudge, _ALL)[0] for nudge in nudges])
    is_clear = (nudged == expected_ids).all(2).all(0)
    if wrong := (is_clear & (ids != expected_ids).any(1)).nonzero().flatten().tolist():
        raise MismatchError(
            f"it chose otherwise than the reference in {len(wrong)} of {len(ids)} rows: "
            f"{ids[wrong[0]].tolist()} in place of {expected_ids[wrong[0]].tolist()}, for one"
        )
    if weights is not None and expected_weights is not None:
        require_close(weights.where(is_clear[:, None], expected_weights), expected_weights, torch.float32)
    if ops.exact:
        require_same_bits(ids_alone, ids[_LAST])
        if weights is not None and weights_alone is not None:
            require_same_bits(weights_alone, weights[_LAST])


def check_route(
    ops: Ops, reference: Ops, logits: Tensor, routing: Routing, topk_ids: Tensor, topk_weights: Tensor
) -> None:
    def choose(backend: Ops, logits: Tensor, rows: slice) -> tuple[Tensor, Tensor]:
        weights = nans(ops, len(logits[rows]), topk_ids.shape[1])
        ids = torch.full_like(weights, -1, dtype=torch.int32)
        backend.route(logits[rows].clone(), routing, ids, weights)
        return ids, weights

    _check_choices(ops, reference, _random_like(ops, logits, 0, 2 * _ROWS), choose)


def check_sample(ops: Ops, reference: Ops, logits: Tensor, params: SamplingBatch, out: Tensor, cutoffs: Tensor) -> None:
    vocab_size = logits.shape[1]
    few = min(5, vocab_size)
    settings = [(0, vocab_size, 1, 0), (2, few, 1, 0), (1.5, vocab_size, 0.3, 0), (2, vocab_size, 1, 0.5)]
    settings += [(1, vocab_size, 1, 0)]
    temperature, top_k, top_p, min_p = torch.tensor(list(islice(cycle(settings), _ROWS))).T.to(ops.device)
    fields = temperature, top_k.int(), top_p, min_p, (noise(ops, _ROWS, seed=3).double() * 2**60).long()

    def choose(backend: Ops, logits: Tensor, rows: slice) -> tuple[Tensor, None]:
        tokens = integers(ops, [-1] * len(logits[rows]))
        own = (field[rows].clone(memory_format=torch.contiguous_format) for field in fields)
        backend.sample(logits[rows].clone(), SamplingBatch(*own), tokens, cutoffs := nans(ops, len(tokens)))
        # How many pass the filters. Under top-p, the order of a sum can change that.
        num_kept = (logits[rows] >= cutoffs[:, None]).sum(1, dtype=torch.int32) * (top_p[rows] == 1)
        return torch.stack((tokens, num_kept), 1), None

    _check_choices(ops, reference, 2 * _random_like(ops, logits, 0), choose)


def check_logsumexp(ops: Ops, reference: Ops, logits: Tensor, out: Tensor) -> None:
    logits = 4 * _random_like(ops, logits, 0)
    logits[0] += 100  # whose exponential overflows

    def run(backend: Ops, rows: slice) -> Tensor:
        backend.logsumexp(logits[rows].clone(), result := nans(ops, len(logits[rows])))
        return result[:, None]

    check_rows(ops, reference, run, torch.float32)


# (request index, first position, end): a chunk across a segment's edge, a new prompt, and a decoding request.
_SPANS = [(0, SEGMENT - 24, SEGMENT + 12), (1, 0, 5), (2, 40, 41)]
_LENGTHS = [end + 1 for _, _, end in _SPANS]


def _attention_dtype(ops: Ops, case: AttentionCase) -> torch.dtype:
    """The type whose tolerance applies. In a quantised cache, a key's last bit can decide between two codes."""
    return ops.dtype if case.encoding == "auto" else torch.bfloat16


def check_rotation(ops: Ops, reference: Ops, case: AttentionCase) -> None:
    """Check the queries of `rotate_and_store`. Only attention can read the keys and values that it writes."""
    layers = {backend: AttentionLayer(backend, case, [_ROWS]) for backend in (ops, reference)}

    def run(backend: Ops, rows: slice) -> Tensor:
        positions = range(_ROWS)[rows]
        return layers[backend].store([(0, positions.start, positions.stop)])[0][:, : layers[backend].width]

    check_rows(ops, reference, run, ops.dtype)


def check_attention(ops: Ops, reference: Ops, case: AttentionCase) -> None:
    """Check a mixed step, a decode step and a decode step on a shared prefix, on small KV caches of their own."""
    layer, reference_layer = (AttentionLayer(backend, case, _LENGTHS) for backend in (ops, reference))
    for each in (layer, reference_layer):
        each.store([(req_index, 0, first) for req_index, first, _ in _SPANS if first])
    for spans in (_SPANS, [(req_index, end, end + 1) for req_index, _, end in _SPANS]):
        together, expected = (each.step(spans, padding=1)[:, 1] for each in (layer, reference_layer))
        require_close(together, expected, _attention_dtype(ops, case))
        if ops.exact:
            _, first, end = spans[0]
            require_same_bits(layer.step([(0, end - 1, end)])[0, 1], together[end - 1 - first])
    if not case.cross:
        apart, shared = shared_prefix_step(ops, case, [SEGMENT, SEGMENT, 0])
        require_close(shared, apart, ops.dtype)
        if ops.exact:
            require_same_bits(shared, apart)


# Both a later chunk and a first one: torch takes them by different calls.
_LONG_PREFILLS = [(0, 70, 110), (1, 0, 20), (2, 40, 41)]


def check_fused_prefill(ops: Ops, reference: Ops, case: AttentionCase) -> None:
    require_close(*fused_step(ops, case, _LONG_PREFILLS), _attention_dtype(ops, case))


def check_unabsorbed(ops: Ops, reference: Ops, case: AttentionCase, nope_dim: int, value_dim: int) -> None:
    require_close(*unabsorbed_step(ops, case, nope_dim, value_dim, _LONG_PREFILLS), _attention_dtype(ops, case))


def check_shift(ops: Ops, reference: Ops, case: AttentionCase) -> None:
    actual, expected = (step_after_shift(backend, case, 40)[:, 1] for backend in (ops, reference))
    require_close(actual, expected, _attention_dtype(ops, case))


def check_delta_net(ops: Ops, reference: Ops, case: DeltaNetCase) -> None:
    """Check two prefills that are long enough to run in chunks, then a decode step, on states of their own."""
    steps = [[(1, 0, 2), (0, 0, 40)], [(0, 40, 60)], [(0, 60, 61), (1, 2, 3)]]
    layer, reference_layer = (DeltaNetLayer(backend, case, [61, 3]) for backend in (ops, reference))
    together, expected = (
        torch.cat([each.step(spans, padding=1) for spans in steps]) for each in (layer, reference_layer)
    )
    require_close(together, expected, ops.dtype)
    if ops.exact:
        require_same_bits(layer.step([(0, 0, 61)]), together[2:-1])
