// Linear layers with group-quantised weights (see grouped.py), whose rows of x are spans (see spans.h).
//
// A panel is [words][PANEL] of 32-bit words, each holding consecutive codes of one column. As in tile.h, each output
// is summed by one lane: a span exactly, in integers, and the spans in rising order. So these kernels are exact too.
#pragma once
#include "encoding.h"
#include "matrix.h"
#include "spans.h"

#define GROUP_ROWS 4     // in a tile: fewer than TILE_ROWS, since unpacking the codes takes registers too
#define GROUP_LEAD 3072  // how many bytes of codes ahead a single tile prefetches
#define SCALES_LEAD 8    // and how many groups ahead
#define E2M1_ZERO 12     // an E2M1 code is looked up as this plus twice its value, which makes it an unsigned integer

// Pair j of a step's codes, in the halves of each lane: 4-bit codes j and j + 4, or a word's bytes 0 and 2, or 1 and 3.
INLINE uvec code_pairs(Codes codes, const char *step, int j) {
    static const uint8_t e2m1[4][16] = {[0 ... 3] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0}};
    if (codes == INT8) return (uvec)load(step + j / 2 * PANEL * 4) >> j % 2 * 8 & 0x00ff00ff;
    if (codes == INT4) return (uvec)load(step) >> 4 * j & 0x000f000f;
    return look_up((uvec)load(e2m1), (uvec)load(step) >> j % 2 * 4 & 0x0f0f0f0f) >> j / 2 * 8 & 0x00ff00ff;
}

INLINE vec load_scales(i64 type, const char *scales, i64 at) {
    if (type == SCALE_E4M3) return load_fp8((const uint8_t *)scales + at);
    if (type == SCALE_E8M0) return (vec)(load_u8(scales + at) << 23);
    return type == F32 ? load(scales + 4 * at) : load_typed(type, scales + 2 * at);
}

// results += one span of each row, times the panel. The rows' spans differ only in their values, scales and sums.
INLINE void add_span(int rows, Codes codes, const Linear *op, const char *x, i64 panel, Prefetch *ahead, Tile results) {
    const i64 stride = op->x_stride, step_bytes = code_bytes(codes, STEP);
    const Span *span = (const Span *)x;
    const char *step = op->weights + panel * code_bytes(codes, op->inputs) + span->first_step * step_bytes;
    const i64 at = (panel * op->groups + span->group) * PANEL;
    __builtin_prefetch(op->scales + (at + SCALES_LEAD * PANEL) * scale_bytes(op));
    if (op->zeros) __builtin_prefetch(op->zeros + at + SCALES_LEAD * PANEL);
    ivec sums[GROUP_ROWS][TILE_VECS] = {0};
    ROLLED (const int16_t *values = span->values, *end = values + span->steps * STEP; values < end; values += STEP) {
        UNROLLED (int line = 0; line < step_bytes; line += CACHE_LINE)
            if (!line || line < ahead->bytes) __builtin_prefetch(ahead->next + line);
        ahead->next += ahead->bytes;
        UNROLLED (int j = 0; j < STEP / 2; j++)
            UNROLLED (int c = 0; c < TILE_VECS; c++) {
                const uvec pairs = code_pairs(codes, step + c * LANES * 4, j);
                UNROLLED (int r = 0; r < rows; r++) {
                    sums[r][c] = add_pairs(sums[r][c], pairs, (const int16_t *)((char *)values + r * stride) + 2 * j);
                    IN_REGISTER(sums[r][c]);
                }
            }
        step += step_bytes;
    }
    UNROLLED (int c = 0; c < TILE_VECS; c++) {
        const vec scales = load_scales(op->scale_type, op->scales, at + c * LANES);
        const vec zeros = op->zeros ? __builtin_convertvector((ivec)load_u8(op->zeros + at + c * LANES), vec)
                                    : splat(codes == INT4 ? 8 : codes == INT8 ? 128 : E2M1_ZERO);
        UNROLLED (int r = 0; r < rows; r++) {
            const Span *own = (const Span *)(x + r * stride);
            const vec sum = fused(-zeros, splat(own->sum), __builtin_convertvector(sums[r][c], vec));
            results[r][c] = fused(sum, scales * own->scale, results[r][c]);
        }
    }
}

INLINE void group_tile(int rows, Codes codes, const Linear *op, i64 row, i64 panel, Prefetch *ahead, Tile results) {
    Tile sums;
    clear_tile(rows, sums);
    for (const Span *span = (const Span *)(op->x + row * op->x_stride); span->steps;
         span = (const Span *)(span->values + span->steps * STEP))
        add_span(rows, codes, op, (const char *)span, panel, ahead, sums);
    UNROLLED (int c = 0; c < TILE_VECS; c++) {
        const vec scales = op->row_scales ? load(op->row_scales + panel * PANEL + c * LANES) : splat(1);
        UNROLLED (int r = 0; r < rows; r++)
            results[r][c] = fused(sums[r][c], codes == E2M1 ? scales / 2 : scales, load_bias(op, panel, c));
    }
}

INLINE void group_typed(Codes codes, const Linear *op, i64 panel, i64 row, i64 rows) {
    i64 tiles = CEIL_DIV(rows, GROUP_ROWS);
    const i64 bytes = code_bytes(codes, op->inputs), lead = tiles == 1 ? GROUP_LEAD : bytes;
    Prefetch ahead = {op->weights + panel * bytes + lead, CEIL_DIV(code_bytes(codes, STEP), tiles)};
    for (; tiles; tiles--) {
        const i64 count = CEIL_DIV(rows, tiles);
        Tile results;
        fetch_outputs(op, row, count, panel);
        UNROLLED (int height = 1; height <= GROUP_ROWS; height++)
            if (height == count) group_tile(height, codes, op, row, panel, &ahead, results);
        store_tile(op, row, count, panel, results);
        row += count, rows -= count;
    }
}

OUTLINE void group_panel(const Linear *op, i64 panel, i64 row, i64 rows) {
    if (op->codes == INT4) group_typed(INT4, op, panel, row, rows);
    else if (op->codes == INT8) group_typed(INT8, op, panel, row, rows);
    else group_typed(E2M1, op, panel, row, rows);
}
