// Linear layers. Weights are packed as panels of PANEL columns, each one contiguous. A gated panel holds
// its gate columns in the first half and the matching up columns in the second.
#pragma once
#include "tile.h"

// A task is one panel times this many rows: few enough that they stay in the L2 cache across panels.
#define ROWS_PER_TASK 96

typedef struct {
    const char *x, *weights;
    const float *bias;  // in the panels' column order, or null
    char *out;
    i64 type, out_type, gated, rows, outputs, inputs;
} Linear;

INLINE i64 panel_bytes(Type type, i64 inputs) {
    return CEIL_DIV(inputs, depth_per_turn(type)) * PANEL * column_bytes(type);
}

INLINE i64 panel_count(const Linear *op) { return CEIL_DIV(op->outputs << op->gated, PANEL); }
static i64 linear_tasks(const Linear *op) { return panel_count(op) * CEIL_DIV(op->rows, ROWS_PER_TASK); }

INLINE vec silu(vec x) { return x / (1.0f + vexp(-vmax(splat(-80), x))); }

INLINE void linear_tile(int rows, Type type, const Linear *op, i64 row, i64 panel, Prefetch *ahead) {
    const char *left[TILE_ROWS], *right[TILE_VECS];
    const i64 inputs = op->inputs, outputs = op->outputs, gated = op->gated;
    UNROLLED (int r = 0; r < rows; r++) left[r] = op->x + (row + r) * inputs * size_of(activation_type(type));
    UNROLLED (int c = 0; c < TILE_VECS; c++)
        right[c] = op->weights + panel * panel_bytes(type, inputs) + c * LANES * column_bytes(type);
    Tile sums;
    UNROLLED (int c = 0; c < TILE_VECS; c++) {
        vec bias = op->bias ? load(op->bias + panel * PANEL + c * LANES) : splat(0);
        UNROLLED (int r = 0; r < rows; r++) sums[r][c] = bias;
    }
    multiply(rows, type, sums, left, 0, inputs, right, PANEL * column_bytes(type), ahead);

    Tile results;  // indexed at run time below, which must not push the sums out of their registers
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int c = 0; c < TILE_VECS; c++) results[r][c] = sums[r][c];
    const Type out_type = op->out_type;
    char *out = op->out;
    for (i64 c = 0, column = panel * PANEL >> gated; c < TILE_VECS >> gated && column < outputs; c++, column += LANES)
        UNROLLED (int r = 0; r < rows; r++) {
            vec y = gated ? silu(results[r][c]) * results[r][c + TILE_VECS / 2] : results[r][c];
            store_activations(out_type, out + ((row + r) * outputs + column) * size_of(out_type), y, outputs - column);
        }
}

INLINE void linear_typed(Type type, const Linear *op, i64 task) {
    const i64 panels = panel_count(op), panel = task % panels;
    i64 row = task / panels * ROWS_PER_TASK, rows = MIN(ROWS_PER_TASK, op->rows - row);
    i64 tiles = CEIL_DIV(rows, TILE_ROWS);
    // This thread's next panel is usually the next in memory. Fetch it evenly while this one is multiplied.
    const char *following = op->weights + (panel + 1) * panel_bytes(type, op->inputs);
    const char *end = following + (panel + 1 < panels ? panel_bytes(type, op->inputs) : 0);
    Prefetch ahead = {following, CEIL_DIV(PANEL * column_bytes(type), CACHE_LINE * tiles)};
    for (; tiles; tiles--) {
        i64 count = CEIL_DIV(rows, tiles);
        if (ahead.next >= end) ahead.lines = 0;
        WITH_ROWS(count, linear_tile, type, op, row, panel, &ahead);
        row += count, rows -= count;
    }
}

static void linear(const Linear *op, i64 task) { WITH_TYPE(op->type, linear_typed, op, task); }

typedef struct {
    const int32_t *tokens;
    const char *weights;  // packed like any other, so a tied output layer shares them
    float *out;
    i64 type, rows, inputs;
} Embed;

static void embed(const Embed *op, i64 row) {
    const i64 token = op->tokens[row];
    const char *panel = op->weights + token / PANEL * panel_bytes(op->type, op->inputs);
    for (i64 k = 0; k < op->inputs; k++) {
        const char *p = panel + element_at(op->type, k, token % PANEL, PANEL) * size_of(op->type);
        op->out[row * op->inputs + k] = op->type == F32   ? *(const float *)p
                                        : op->type == F16 ? load_f16(p)[0]
                                                          : from_bf16(*(const uint16_t *)p);
    }
}
