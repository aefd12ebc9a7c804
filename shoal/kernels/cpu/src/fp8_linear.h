// Linear layers with FP8 (E4M3) weights, which give the bits that they would if they were dequantised at load time:
// each weight is scaled and rounded to the model's type, and then goes through the microkernel of tile.h.
//
// A panel is [inputs / 2][PANEL][2] bytes. It holds no NaN: see panels.py.
#pragma once
#include "matrix.h"

#define FP8_CHUNK 256  // inputs that are decoded at a time, unless the rows are few

typedef int16_t Fp8Pairs __attribute__((vector_size(LANES * 4)));  // of two vectors' columns

INLINE vec round_to(Type type, vec v) {
    if (type != BF16) return type == F16 ? round_to_f16(v) : v;
    const vec spread = v * 0x1.0001p16f;  // Veltkamp's splitting keeps 8 bits, and breaks ties to even
    return spread - (spread - v);
}

// Two inputs' weights, as a right-hand side of the activations' type: float32 [2][PANEL], or bfloat16 [PANEL][2].
INLINE void decode_pair(Type type, const char *codes, const vec scales[TILE_VECS], vec out[]) {
    vec weights[2][TILE_VECS];
    UNROLLED (int k = 0; k < 2; k++)
        UNROLLED (int c = 0; c < TILE_VECS; c += 2) {
            const Fp8Pairs pairs = (Fp8Pairs)load(codes + c * LANES * 2);
            const Fp8Pairs halves = (k ? pairs : pairs << 8) >> 1 & (int16_t)0xbf80;  // float16, 256 times too small
            UNROLLED (int i = 0; i < 2; i++)
                weights[k][c + i] = round_to(type, load_f16((const hvec *)&halves + i) * scales[c + i]);
        }
    UNROLLED (int c = 0; c < TILE_VECS; c++)
        if (activation_type(type) == BF16) out[c] = (vec)((uvec)weights[0][c] >> 16 | (uvec)weights[1][c]);
        else out[c] = weights[0][c], out[TILE_VECS + c] = weights[1][c];
}

// The scales of input k, which also make up for how `decode_pair` reads the codes.
INLINE void load_block_scales(const Linear *op, i64 panel, i64 k, vec scales[TILE_VECS]) {
    const float *block = (const float *)op->scales + (panel * op->groups + k / op->group_size) * PANEL;
    UNROLLED (int c = 0; c < TILE_VECS; c++) scales[c] = load(block + c * LANES) * 256.0f;
}

INLINE const char *fp8_codes(const Linear *op, i64 panel, i64 k) {
    return op->weights + panel * code_bytes(E4M3, op->inputs) + k * PANEL;
}

static float fp8_weight(const Linear *op, i64 column, i64 k) {
    vec scales[TILE_VECS], weights[2 * TILE_VECS];
    load_block_scales(op, column / PANEL, k, scales);
    decode_pair(F32, fp8_codes(op, column / PANEL, k - k % 2), scales, weights);
    return round_to(op->type, splat(((const float *)weights)[k % 2 * PANEL + column % PANEL]))[0];
}

INLINE void multiply_pair(int rows, Type type, Tile sums, const char *const left[], i64 k, const vec *weights,
                          int lone) {
    const char *right[TILE_VECS];
    UNROLLED (int c = 0; c < TILE_VECS; c++) right[c] = (const char *)(weights + c);
    multiply_step(rows, TILE_VECS, activation_type(type), sums, left, k, right, 0, lone);
    if (activation_type(type) == F32 && !lone)
        multiply_step(rows, TILE_VECS, F32, sums, left, k + 1, right, PANEL * 4, 0);
}

// One tile, whose weights are decoded in registers.
INLINE void fp8_tile(int rows, Type type, const Linear *op, i64 row, i64 panel, Tile results) {
    const char *left[TILE_ROWS], *codes = fp8_codes(op, panel, 0);
    vec scales[TILE_VECS], weights[2 * TILE_VECS];
    Tile sums;
    UNROLLED (int r = 0; r < rows; r++) {
        left[r] = input_row(op, row + r);
        UNROLLED (int c = 0; c < TILE_VECS; c++) sums[r][c] = load_bias(op, panel, c);
    }
    for (i64 k = 0; k < op->inputs;) {
        load_block_scales(op, panel, k, scales);
        const i64 end = MIN(k + op->group_size, op->inputs);
        ROLLED (; k + 2 <= end; k += 2, codes += 2 * PANEL) {
            UNROLLED (int at = 0; at < 2 * PANEL; at += CACHE_LINE) __builtin_prefetch(codes + SHORT_LEAD + at, 0, 2);
            decode_pair(type, codes, scales, weights);
            multiply_pair(rows, type, sums, left, k, weights, 0);
        }
        if (k == end) continue;
        decode_pair(type, codes, scales, weights);
        multiply_pair(rows, type, sums, left, k++, weights, 1);
    }
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int c = 0; c < TILE_VECS; c++) results[r][c] = sums[r][c];
}

INLINE void decode_chunk(Type type, const Linear *op, i64 panel, i64 start, i64 end, vec *out) {
    for (i64 k = start; k < end;) {
        vec scales[TILE_VECS];
        load_block_scales(op, panel, k, scales);
        const char *codes = fp8_codes(op, panel, k);
        const i64 stop = MIN((k / op->group_size + 1) * op->group_size, end);
        ROLLED (; k < stop; k += 2, codes += 2 * PANEL) {
            decode_pair(type, codes, scales, out);
            out += TILE_VECS * size_of(activation_type(type)) / 2;
        }
    }
}

INLINE void chunk_tile(int rows, Type decoded, const Linear *op, i64 row, i64 start, i64 end, const vec *weights,
                       Prefetch *ahead, Tile results) {
    const char *left[TILE_ROWS], *right[TILE_VECS];
    Tile sums;
    UNROLLED (int r = 0; r < rows; r++) left[r] = input_row(op, row + r);
    UNROLLED (int c = 0; c < TILE_VECS; c++) {
        right[c] = (const char *)(weights + c);
        UNROLLED (int r = 0; r < rows; r++) sums[r][c] = results[r][c];
    }
    multiply(rows, decoded, sums, left, start, end, right, PANEL * 4, ahead);
    UNROLLED (int c = 0; c < TILE_VECS; c++)
        UNROLLED (int r = 0; r < rows; r++) results[r][c] = sums[r][c];
}

// Up to ROWS_PER_TASK rows. Each chunk of the weights is decoded once, for all of their tiles.
OUTLINE void fp8_tiles(const Linear *op, i64 panel, i64 row, i64 rows) {
    const i64 tiles = CEIL_DIV(rows, TILE_ROWS);
    const Type decoded = activation_type(op->type);
    vec weights[FP8_CHUNK * TILE_VECS];
    Tile results[ROWS_PER_TASK / TILE_ROWS];
    for (i64 i = 0; i < tiles * TILE_ROWS; i++)
        UNROLLED (int c = 0; c < TILE_VECS; c++) results[i / TILE_ROWS][i % TILE_ROWS][c] = load_bias(op, panel, c);
    for (i64 start = 0; start < op->inputs; start += FP8_CHUNK) {
        const i64 end = MIN(start + FP8_CHUNK, op->inputs);
        WITH_TYPE(op->type, decode_chunk, op, panel, start, end, weights);
        Prefetch ahead = {fp8_codes(op, panel, end), CEIL_DIV(PANEL * depth_per_step(decoded), tiles)};
        for (i64 tile = 0, done = 0, count; tile < tiles; tile++, done += count) {
            count = CEIL_DIV(rows - done, tiles - tile);
            if (decoded == BF16) {
                WITH_ROWS(count, chunk_tile, BF16, op, row + done, start, end, weights, &ahead, results[tile]);
            } else {
                WITH_ROWS(count, chunk_tile, F32, op, row + done, start, end, weights, &ahead, results[tile]);
            }
            if (end == op->inputs) store_tile(op, row + done, count, panel, results[tile]);
        }
    }
}

INLINE void fp8_few_rows(Type type, const Linear *op, i64 panel, i64 row, i64 rows) {
    Tile results;
    UNROLLED (int count = 1; count <= FEW_ROWS; count++)
        if (count == rows) fp8_tile(count, type, op, row, panel, results);
    store_tile(op, row, rows, panel, results);
}

OUTLINE void fp8_panel(const Linear *op, i64 panel, i64 row, i64 rows) {
    if (rows <= FEW_ROWS) WITH_TYPE(op->type, fp8_few_rows, op, panel, row, rows);
    else for (i64 done = 0; done < rows; done += ROWS_PER_TASK)
        fp8_tiles(op, panel, row + done, MIN(rows - done, ROWS_PER_TASK));
}
