// The matmul microkernel, which serves linear layers and both products of attention.
//
// Columns lie across the lanes, so each output is summed by one lane of one accumulator, over the depth in
// rising order. No horizontal sum is taken, and no output depends on the tile's other rows.
// That is what makes the CPU kernels exact (batch-invariant).
//
// The right-hand side is stored as [depth][columns], and in bfloat16 as [depth / 2][columns][2].
#pragma once
#include "simd.h"

#define PANEL (TILE_VECS * LANES)
#define CACHE_LINE 64

typedef vec Tile[TILE_ROWS][TILE_VECS];

// Memory to prefetch during a multiply: `bytes` in each step of the loop, up to as many as a step reads.
// The line at `next` is requested even if `bytes` is 0, since a branch would cost more.
typedef struct {
    const char *next;
    i64 bytes;
} Prefetch;

INLINE i64 depth_per_step(Type type) { return type == BF16 ? 2 : 1; }
INLINE i64 column_bytes(Type type) { return type == F16 ? 2 : 4; }

// The size of a panel of unquantised weights.
INLINE i64 panel_bytes(Type type, i64 inputs) {
    return CEIL_DIV(inputs, depth_per_step(type)) * PANEL * column_bytes(type);
}

// Where element (k, column) lies in a right-hand side of that width.
INLINE i64 element_at(Type type, i64 k, i64 column, i64 width) {
    return type == BF16 ? (k / 2 * width + column) * 2 + k % 2 : k * width + column;
}

INLINE void clear_tile(int rows, Tile sums) {
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int c = 0; c < TILE_VECS; c++) sums[r][c] = splat(0);
}

INLINE void add_outer(int rows, int vectors, Tile sums, const char *const left[], i64 k, const vec right[]) {
    UNROLLED (int r = 0; r < rows; r++) {
        vec x = splat(((const float *)left[r])[k]);
        UNROLLED (int c = 0; c < vectors; c++) sums[r][c] = accumulate(x, right[c], sums[r][c]);
    }
}

// One step over the depth, for the first `vectors` of each row of the tile. `lone` says that a bfloat16 pair's second
// half was never written, and so may be NaN.
INLINE void multiply_step(int rows, int vectors, Type type, Tile sums, const char *const left[], i64 k,
                          const char *const right[], i64 offset, int lone) {
    vec b[TILE_VECS], half[TILE_VECS];
    UNROLLED (int c = 0; c < vectors; c++)
        b[c] = type == F16 ? load_f16(right[c] + offset) : load(right[c] + offset);
    if (type != BF16) {
        add_outer(rows, vectors, sums, left, k, b);
        return;
    }
#if BF16_DOT
    UNROLLED (int c = 0; c < vectors; c++) half[c] = lone ? (vec)((uvec)b[c] & 0xffff) : b[c];
    UNROLLED (int r = 0; r < rows; r++) {
        int32_t pair = 0;
        memcpy(&pair, left[r] + 2 * k, lone ? 2 : 4);
        __m512bh x = (__m512bh)_mm512_set1_epi32(pair);
        UNROLLED (int c = 0; c < vectors; c++) sums[r][c] = _mm512_dpbf16_ps(sums[r][c], x, (__m512bh)half[c]);
    }
#else
    UNROLLED (int c = 0; c < vectors; c++) half[c] = (vec)((uvec)b[c] << 16);
    add_outer(rows, vectors, sums, left, k, half);
    if (lone) return;
    UNROLLED (int c = 0; c < vectors; c++) half[c] = (vec)((uvec)b[c] & 0xffff0000);
    add_outer(rows, vectors, sums, left, k + 1, half);
#endif
}

// sums[r][c] += left[r][start : end] . right[c][0 : end - start], where right[c] advances `stride` bytes a step.
INLINE void multiply(int rows, Type type, Tile sums, const char *const left[], i64 start, i64 end,
                     const char *const right[], i64 stride, Prefetch *ahead) {
    i64 k = start, offset = 0;
    const char *next = ahead->next;
    const i64 bytes = ahead->bytes;
    for (; k + depth_per_step(type) <= end; k += depth_per_step(type), offset += stride) {
        UNROLLED (int at = 0; at < PANEL * column_bytes(type); at += CACHE_LINE)
            if (!at || at < bytes) __builtin_prefetch(next + at, 0, 2);
        next += bytes;
        multiply_step(rows, TILE_VECS, type, sums, left, k, right, offset, 0);
    }
    if (type == BF16 && k < end) multiply_step(rows, TILE_VECS, type, sums, left, k, right, offset, 1);
    ahead->next = next;
}
