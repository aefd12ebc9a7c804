"""The chunked form of the gated delta rule (Yang, Kautz and Hatamizadeh, 2024), which prefills on the matrix units.

Token i decays the state and adds to it the outer product of its key and its *update*, u_i. Take a chunk of tokens that
starts from the state S [key_dim, value_dim], with queries Q, keys K and values V as rows. Let d_i be the product of the
decays up to token i, and D_ij = d_i / d_j for j <= i, or else 0. Then the updates solve a triangular system:

    (I + A) U = beta (V - d K S)        A = beta (K K^T * D), below the diagonal

With T the inverse of I + A, everything that does not involve S is computed for all chunks at once (`prepare_chunks`),
and four products for each chunk remain to be done in order (`scan_chunks`):

    U  = [T beta V] + [-T beta d K] S
    O  = [d Q] S + [Q K^T * D] U
    S' = d_last S + [K d_last / d]^T U

The state is carried in float32, and the five *operands* in brackets are stored in float16, even for a bfloat16 model.
That rounds eight times less, but ends at 65,504. Queries and keys have length 1, and no entry of A or T exceeds 1. The
values have no bound, but U, O and S are linear in them and in the first state, so all are divided by a *scale* that is
1 unless they are large. It follows from this: a token adds at most v^2 to the squared length of its value's column of
S, and an update is at most |v| plus that length.

Chunks are counted from a sequence's first row in the step, so the bits depend on where steps end. That is not exact.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from shoal.kernels.gpu.dot import dot
from shoal.kernels.gpu.kv_cache import padded
from shoal.kernels.gpu.pdl import wait_for_inputs
from shoal.kernels.gpu.ragged import first_tile, sequence_of_tile

_LEVELS = tl.constexpr(5)
CHUNK = tl.constexpr(1 << _LEVELS.value)  # tokens
MIN_ROWS = tl.constexpr(16)  # a sequence with fewer rows goes token by token
MAX_KEY_DIM = 128  # a larger state would not fit the registers
_LEAST_DECAY = tl.constexpr(1e-13)  # as good as 0, and keeps the sums of logarithms small enough to subtract
_MAX_LENGTH = tl.constexpr(2.0**14)  # of a scaled column of S. An update may be twice that, and still fits float16


@dataclass(frozen=True)
class OperandLayout:
    """Where the operands lie among the values of one row and value head. Their widths are padded for a tile."""

    key_dims: int
    value_dims: int
    state_weights: int  # -T beta d K. T beta V lies before it, at 0
    queries: int  # d Q
    keys: int  # K d_last / d
    scores: int  # Q K^T * D
    width: int

    @staticmethod
    def of(key_dim: int, value_dim: int) -> "OperandLayout":
        keys, values = padded(key_dim), padded(value_dim)
        starts = [values + index * keys for index in range(4)]
        return OperandLayout(keys, values, starts[0], starts[1], starts[2], starts[3], starts[3] + CHUNK.value)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return dot(left, right, tl.full((left.shape[0], right.shape[1]), 0, tl.float32))


@triton.jit
def _scale(squares: tl.tensor) -> tl.tensor:
    """The scale for a state in which no column's squared length exceeds `squares`."""
    return tl.maximum(tl.sqrt(squares) / _MAX_LENGTH, 1.0)


@triton.jit
def _invert(lower: tl.tensor) -> tl.tensor:
    """The inverse of I + lower, which is strictly lower triangular, by doubling the size of its diagonal blocks.

    If X and Y invert two neighbouring blocks, and B lies below the first, then -Y B X lies there in the joint inverse.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in tl.static_range(1, _LEVELS):
        below, blocks = tl.where((row ^ column) >> level == 1, lower, 0.0).to(tl.float16), inverse.to(tl.float16)
        inverse -= _product(_product(blocks, below).to(tl.float16), blocks)
    return inverse


@triton.jit
def _chunked_rows(
    query_start_loc: tl.tensor, sequence: tl.tensor, req_indices: tl.tensor, first_row: tl.tensor, end_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A sequence's begin and end, counted from `first_row`, and its request index: -1 if it is not run in chunks."""
    begin = tl.maximum(tl.load(query_start_loc + sequence), first_row)
    end = tl.minimum(tl.load(query_start_loc + sequence + 1), end_row)
    return begin - first_row, end - first_row, tl.load(req_indices + begin, mask=end - begin >= MIN_ROWS, other=-1)


@triton.jit(do_not_specialize=["first_row", "end_row", "req_indices", "query_start_loc", "sequences"])
def prepare_chunks(
    first_row: tl.tensor,
    end_row: tl.tensor,
    req_indices: tl.tensor,
    query_start_loc: tl.tensor,
    sequences: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    operands: tl.tensor,  # [rows, value_heads, OPERANDS.width]
    chunk_decays: tl.tensor,  # [rows, value_heads]: d_last, at each chunk's first row
    chunk_squares: tl.tensor,  # likewise, the largest sum of squares of a column of V. T beta V has that one's scale
    SIZES: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """One program computes the operands of one chunk and value head."""
    wait_for_inputs()
    chunk, head = tl.program_id(0) // SIZES.value_heads, tl.program_id(0) % SIZES.value_heads
    sequence = sequence_of_tile(chunk, query_start_loc, sequences, first_row, 1, CHUNK)
    begin, end, req_index = _chunked_rows(query_start_loc, sequence, req_indices, first_row, end_row)
    start = begin + (chunk - first_tile(begin, sequence, 1, CHUNK)) * CHUNK
    if (req_index < 0) | (start >= end):
        return

    # Rows past the end neither decay the state nor add to it.
    index, dims = tl.arange(0, CHUNK), tl.arange(0, OPERANDS.key_dims)[None, :]
    own_gates = gates + ((start + index) * SIZES.value_heads + head) * 2
    beta = tl.load(own_gates, mask=start + index < end, other=0.0)
    logs = tl.log(tl.maximum(tl.load(own_gates + 1, mask=start + index < end, other=1.0), _LEAST_DECAY))
    log_decay, log_last = tl.cumsum(logs, 0), tl.sum(logs)
    is_causal = index[:, None] >= index[None, :]
    ratios = tl.exp(tl.where(is_causal, log_decay[:, None] - log_decay[None, :], float("-inf")))
    decay = tl.exp(log_decay)
    tl.store(chunk_decays + start * SIZES.value_heads + head, tl.exp(log_last))

    rows = start + index[:, None]
    valid, own = rows < end, operands + (rows * SIZES.value_heads + head) * OPERANDS.width
    source = mixed + rows * SIZES.channels + head // (SIZES.value_heads // SIZES.key_heads) * SIZES.key_dim + dims
    queries = tl.load(source, mask=valid & (dims < SIZES.key_dim), other=0.0)
    keys = tl.load(source + SIZES.keys, mask=valid & (dims < SIZES.key_dim), other=0.0)
    tl.store(own + OPERANDS.queries + dims, queries * decay[:, None], mask=valid)
    tl.store(own + OPERANDS.keys + dims, keys * tl.exp(log_last - log_decay)[:, None], mask=valid)
    queries, keys = queries.to(tl.float16), keys.to(tl.float16)
    tl.store(own + OPERANDS.scores + index[None, :], _product(queries, tl.trans(keys)) * ratios, mask=valid)

    lower = tl.where(index[:, None] > index[None, :], _product(keys, tl.trans(keys)) * ratios * beta[:, None], 0.0)
    solver = _invert(lower) * beta[None, :]
    tl.store(own + OPERANDS.state_weights + dims, _product((-solver * decay[None, :]).to(tl.float16), keys), mask=valid)
    within = tl.arange(0, OPERANDS.value_dims)[None, :]
    value_source = mixed + rows * SIZES.channels + 2 * SIZES.keys + head * SIZES.value_dim + within
    values = tl.load(value_source, mask=valid & (within < SIZES.value_dim), other=0.0)
    squares = tl.max(tl.sum(values * values, 0))
    tl.store(chunk_squares + start * SIZES.value_heads + head, squares)
    values *= 1 / _scale(squares)
    tl.store(own + within, _product(solver.to(tl.float16), values.to(tl.float16)), mask=valid)


@triton.jit(
    do_not_specialize=["first_row", "end_row", "positions", "req_indices", "table", "table_stride", "query_start_loc"]
)
def scan_chunks(
    first_row: tl.tensor,
    end_row: tl.tensor,
    positions: tl.tensor,
    req_indices: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    query_start_loc: tl.tensor,
    states: tl.tensor,
    state_stride: tl.tensor,
    operands: tl.tensor,
    chunk_decays: tl.tensor,
    chunk_squares: tl.tensor,
    outputs: tl.tensor,  # [rows, values]
    SIZES: tl.constexpr,
    OPERANDS: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """One program carries some values of one head of one sequence from its first chunk to its last.

    It computes the transposes of U, O and S, so that each product's result is the left side of the next.
    """
    wait_for_inputs()
    begin, end, req_index = _chunked_rows(query_start_loc, tl.program_id(1), req_indices, first_row, end_row)
    if req_index < 0:
        return

    head, part = tl.program_id(0) % SIZES.value_heads, tl.program_id(0) // SIZES.value_heads
    within, dims = part * VALUES + tl.arange(0, VALUES), tl.arange(0, OPERANDS.key_dims)[None, :]
    values, is_value = head * SIZES.value_dim + within[:, None], within[:, None] < SIZES.value_dim
    block_id = tl.load(table + req_index * table_stride).to(tl.int64)
    own_state, in_state = states + block_id * state_stride + values * SIZES.key_dim + dims, dims < SIZES.key_dim
    continued = tl.load(positions + first_row + begin) > tl.full((1, 1), 0, tl.int32)
    state = tl.load(own_state, mask=is_value & in_state & continued, other=0.0)

    index, squares = tl.arange(0, CHUNK), tl.max(tl.sum(state * state, 1))
    for first in range(begin, end, CHUNK * CHUNK):
        starts = first + index * CHUNK
        squares += tl.sum(tl.load(chunk_squares + starts * SIZES.value_heads + head, mask=starts < end, other=0.0))
    scale = _scale(squares)
    state *= 1 / scale

    for start in range(begin, end, CHUNK):
        rows = start + index
        valid, own = rows[:, None] < end, operands + (rows[:, None] * SIZES.value_heads + head) * OPERANDS.width
        updates = tl.load(own + within[None, :], mask=valid, other=0.0)
        state_weights = tl.load(own + OPERANDS.state_weights + dims, mask=valid, other=0.0)
        queries = tl.load(own + OPERANDS.queries + dims, mask=valid, other=0.0)
        keys = tl.load(own + OPERANDS.keys + dims, mask=valid, other=0.0)
        scores = tl.load(own + OPERANDS.scores + index[None, :], mask=valid, other=0.0)
        rounded = state.to(tl.float16)
        rescale = _scale(tl.load(chunk_squares + start * SIZES.value_heads + head)) / scale
        updates = dot(rounded, tl.trans(state_weights), tl.trans(updates).to(tl.float32) * rescale).to(tl.float16)
        out = dot(updates, tl.trans(scores), _product(rounded, tl.trans(queries))) * scale
        state = dot(updates, keys, state * tl.load(chunk_decays + start * SIZES.value_heads + head))
        tl.store(outputs + rows[None, :] * SIZES.values + values, out, mask=is_value & (rows[None, :] < end))
    tl.store(own_state, state * scale, mask=is_value & in_state)
