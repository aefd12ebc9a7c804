// Linear layers. Weights are packed as panels of PANEL columns, each one contiguous. A gated panel holds
// its gate columns in the first half and the matching up columns in the second.
#pragma once
#include "activation.h"
#include "tile.h"

// A task is one panel times this many rows: few enough that they stay in the L2 cache across panels.
#define ROWS_PER_TASK 96
#define FEW_ROWS 3      // with no more rows than this, a layer is memory-bound. As in backend.py
#define SHORT_LEAD 768  // how many bytes ahead such a layer prefetches

typedef struct {
    const char *x, *weights;
    const float *bias;  // in the panels' column order, or null
    char *out;
    i64 type, out_type, gated, activation, rows, outputs, inputs;
    i64 x_stride, out_stride;    // in bytes
    const int32_t *source_rows;  // for each output row, its row of x; or null for the same row
} Linear;

INLINE i64 panel_bytes(Type type, i64 inputs) {
    return CEIL_DIV(inputs, depth_per_step(type)) * PANEL * column_bytes(type);
}

INLINE i64 panel_count(const Linear *op) { return CEIL_DIV(op->outputs << op->gated, PANEL); }
INLINE i64 matrix_bytes(const Linear *op) { return panel_count(op) * panel_bytes(op->type, op->inputs); }
static i64 linear_tasks(const Linear *op) { return panel_count(op) * CEIL_DIV(op->rows, ROWS_PER_TASK); }

INLINE void linear_tile(int rows, Type type, const Linear *op, i64 row, i64 panel, Prefetch *ahead, Tile results) {
    const char *left[TILE_ROWS], *right[TILE_VECS];
    const i64 inputs = op->inputs;
    UNROLLED (int r = 0; r < rows; r++)
        left[r] = op->x + (op->source_rows ? op->source_rows[row + r] : row + r) * op->x_stride;
    UNROLLED (int c = 0; c < TILE_VECS; c++)
        right[c] = op->weights + panel * panel_bytes(type, inputs) + c * LANES * column_bytes(type);
    Tile sums;  // apart from the results, which are indexed at run time and so cannot live in registers
    UNROLLED (int c = 0; c < TILE_VECS; c++) {
        vec bias = op->bias ? load(op->bias + panel * PANEL + c * LANES) : splat(0);
        UNROLLED (int r = 0; r < rows; r++) sums[r][c] = bias;
    }
    multiply(rows, type, sums, left, 0, inputs, right, PANEL * column_bytes(type), ahead);
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int c = 0; c < TILE_VECS; c++) results[r][c] = sums[r][c];
}

OUTLINE void store_tile(const Linear *op, i64 row, i64 rows, i64 panel, Tile results) {
    const i64 outputs = op->outputs, gated = op->gated, stride = op->out_stride;
    const Type out_type = op->out_type;
    const Activation activation = op->activation;
    char *out = op->out + row * stride;
    for (i64 c = 0, column = panel * PANEL >> gated; c < TILE_VECS >> gated && column < outputs; c++, column += LANES)
        for (i64 r = 0; r < rows; r++) {
            vec y = activate(activation, results[r][c]);
            if (gated) y *= activate_up(activation, results[r][c + TILE_VECS / 2]);
            store_activations(out_type, out + r * stride + column * size_of(out_type), y, outputs - column);
        }
}

// A tile's rows lie too far apart for the processor to foresee its stores.
INLINE void fetch_outputs(const Linear *op, i64 row, i64 rows, i64 panel) {
    const i64 bytes = (PANEL >> op->gated) * size_of(op->out_type);
    ROLLED (i64 r = row; r < row + rows; r++)
        ROLLED (i64 at = 0; at < bytes; at += CACHE_LINE)
            __builtin_prefetch(op->out + r * op->out_stride + panel * bytes + at, 1);
}

INLINE void linear_typed(Type type, const Linear *op, i64 panel, i64 row, i64 rows) {
    i64 tiles = CEIL_DIV(rows, TILE_ROWS);
    // This thread's next panel is usually the next in memory. Fetch it evenly while this one is multiplied.
    const i64 bytes = panel_bytes(type, op->inputs), lead = rows <= FEW_ROWS ? SHORT_LEAD : bytes;
    Prefetch ahead = {op->weights + panel * bytes + lead, CEIL_DIV(PANEL * column_bytes(type), tiles)};
    for (; tiles; tiles--) {
        i64 count = CEIL_DIV(rows, tiles);
        Tile results;
        fetch_outputs(op, row, count, panel);
        WITH_ROWS(count, linear_tile, type, op, row, panel, &ahead, results);
        store_tile(op, row, count, panel, results);
        row += count, rows -= count;
    }
}

OUTLINE void linear_panel(const Linear *op, i64 panel, i64 row, i64 rows) {
    WITH_TYPE(op->type, linear_typed, op, panel, row, rows);
}

static void linear(const Linear *op, i64 task) {
    const i64 panels = panel_count(op), row = task / panels * ROWS_PER_TASK;
    linear_panel(op, task % panels, row, MIN(ROWS_PER_TASK, op->rows - row));
}

// Interleaved GEMV, for few rows on cores that read faster from several addresses at once than from one. A task
// alternates among `streams` panels that lie far apart. Each output is summed in the same order as in `linear`.
#define MAX_STREAMS 4     // as in backend.py
#define STREAM_BYTES 512  // read from one panel before the task moves to the next

typedef struct {
    Linear linear;
    i64 streams;
} InterleavedGemv;

static i64 interleaved_tasks(const InterleavedGemv *op) {
    return CEIL_DIV(panel_count(&op->linear), op->streams);
}

INLINE void interleaved_tile(int rows, Type type, const Linear *op, i64 first, i64 spacing) {
    const i64 panels = panel_count(op), inputs = op->inputs, stride = PANEL * column_bytes(type);
    const i64 bytes = panel_bytes(type, inputs), depth = CEIL_DIV(STREAM_BYTES, stride) * depth_per_step(type);
    const char *left[TILE_ROWS], *right[TILE_VECS];
    UNROLLED (int r = 0; r < rows; r++) left[r] = op->x + r * op->x_stride;
    Tile results[MAX_STREAMS];
    ROLLED (i64 panel = first, stream = 0; panel < panels; panel += spacing, stream++)
        UNROLLED (int c = 0; c < TILE_VECS; c++) {
            vec bias = op->bias ? load(op->bias + panel * PANEL + c * LANES) : splat(0);
            UNROLLED (int r = 0; r < rows; r++) results[stream][r][c] = bias;
        }
    for (i64 k = 0; k < inputs; k += depth)
        ROLLED (i64 panel = first, stream = 0; panel < panels; panel += spacing, stream++) {
            const char *weights = op->weights + panel * bytes + k / depth_per_step(type) * stride;
            Prefetch ahead = {weights + SHORT_LEAD, stride};
            Tile sums;
            UNROLLED (int c = 0; c < TILE_VECS; c++) {
                right[c] = weights + c * LANES * column_bytes(type);
                UNROLLED (int r = 0; r < rows; r++) sums[r][c] = results[stream][r][c];
            }
            multiply(rows, type, sums, left, k, MIN(k + depth, inputs), right, stride, &ahead);
            UNROLLED (int c = 0; c < TILE_VECS; c++)
                UNROLLED (int r = 0; r < rows; r++) results[stream][r][c] = sums[r][c];
        }
    ROLLED (i64 panel = first, stream = 0; panel < panels; panel += spacing, stream++)
        store_tile(op, 0, rows, panel, results[stream]);
}

INLINE void interleaved_typed(Type type, const InterleavedGemv *op, i64 task) {
    UNROLLED (int rows = 1; rows <= FEW_ROWS; rows++)
        if (rows == op->linear.rows) interleaved_tile(rows, type, &op->linear, task, interleaved_tasks(op));
}

OUTLINE void interleaved_gemv(const InterleavedGemv *op, i64 task) {
    WITH_TYPE(op->linear.type, interleaved_typed, op, task);
}

// A batched matmul with one matrix for each head. The `extra` values after each head's inputs are copied through.
typedef struct {
    Linear first;  // the first head's matmul
    i64 heads, extra;
} HeadLinear;

OUTLINE void head_linear(const HeadLinear *op, i64 task) {
    Linear own = op->first;
    const i64 tasks = linear_tasks(&own), head = task / tasks, size = size_of(own.out_type);
    own.x += head * (own.inputs + op->extra) * size;
    own.out += head * (own.outputs + op->extra) * size;
    own.weights += head * matrix_bytes(&own);
    linear(&own, task % tasks);
    for (i64 row = task % tasks; row < own.rows; row += tasks)
        memcpy(own.out + row * own.out_stride + own.outputs * size, own.x + row * own.x_stride + own.inputs * size,
               op->extra * size);
}

typedef struct {
    const int32_t *tokens;
    const char *weights;  // packed like a linear layer's, so that a tied LM head can use the same memory
    float *out;
    i64 type, rows, inputs;
    double scale;
} Embed;

OUTLINE void embed(const Embed *op, i64 row) {
    const i64 token = op->tokens[row];
    const char *panel = op->weights + token / PANEL * panel_bytes(op->type, op->inputs);
    const float scale = op->scale;
    for (i64 k = 0; k < op->inputs; k++)
        op->out[row * op->inputs + k] = get(op->type, panel, element_at(op->type, k, token % PANEL, PANEL)) * scale;
}
