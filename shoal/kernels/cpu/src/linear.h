// Linear layers, and the embedding lookup. The kernels for unquantised weights are here too.
#pragma once
#include "fp8_linear.h"
#include "group_linear.h"
#include "packed_gemv.h"

INLINE void linear_tile(int rows, Type type, const Linear *op, i64 row, i64 panel, Prefetch *ahead, Tile results) {
    const char *left[TILE_ROWS], *right[TILE_VECS];
    const i64 inputs = op->inputs;
    UNROLLED (int r = 0; r < rows; r++) left[r] = input_row(op, row + r);
    UNROLLED (int c = 0; c < TILE_VECS; c++)
        right[c] = op->weights + panel * panel_bytes(type, inputs) + c * LANES * column_bytes(type);
    Tile sums;  // apart from the results, which are indexed at run time and so cannot live in registers
    UNROLLED (int c = 0; c < TILE_VECS; c++) {
        vec bias = load_bias(op, panel, c);
        UNROLLED (int r = 0; r < rows; r++) sums[r][c] = bias;
    }
    multiply(rows, type, sums, left, 0, inputs, right, PANEL * column_bytes(type), ahead);
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int c = 0; c < TILE_VECS; c++) results[r][c] = sums[r][c];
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
    if (op->codes == UNQUANTIZED) WITH_TYPE(op->type, linear_typed, op, panel, row, rows);
    else if (op->codes == E4M3) fp8_panel(op, panel, row, rows);
    else group_panel(op, panel, row, rows);
}

static i64 linear_tasks(const Linear *op) { return panel_count(op) * CEIL_DIV(op->rows, ROWS_PER_TASK); }

// The tasks of a panel get equally many tiles, give or take one, so that equal ranges of tasks are equal work.
static void linear(const Linear *op, i64 task) {
    if (op->rows <= ROWS_PER_TASK) return linear_panel(op, task, 0, op->rows);  // so short that divisions would show
    const i64 panels = panel_count(op), part = task / panels;
    const i64 parts = CEIL_DIV(op->rows, ROWS_PER_TASK), tiles = CEIL_DIV(op->rows, TILE_ROWS);
    const i64 row = part * tiles / parts * TILE_ROWS, end = (part + 1) * tiles / parts * TILE_ROWS;
    linear_panel(op, task % panels, row, MIN(end, op->rows) - row);
}

// Interleaved GEMV, for few rows on cores that read faster from several addresses at once than from one. A task
// alternates among `streams` panels that lie far apart. Each output is summed in the same order as in `linear`.
#define MAX_STREAMS 4     // as in backend.py
#define STREAM_BYTES 512  // read from one panel before the task moves to the next

typedef struct {
    Linear linear;
    i64 streams;
    char *packed;  // the weights' packed copy, if that is to be read; or null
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
            vec bias = load_bias(op, panel, c);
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
    if (op->packed && packed_gemv(&op->linear, op->packed, op->streams, task, interleaved_tasks(op))) return;
    WITH_TYPE(op->linear.type, interleaved_typed, op, task);
}

// A linear layer with LoRA adapters, after `lora_shrink`. It is an interleaved GEMV unless `streams` is 0.
typedef struct {
    InterleavedGemv base;
    LoraExpand adapters;
} LoraLinear;

static i64 lora_linear_tasks(const LoraLinear *op) {
    return op->base.streams ? interleaved_tasks(&op->base) : linear_tasks(&op->base.linear);
}

OUTLINE void lora_linear(const LoraLinear *op, i64 task) {
    InterleavedGemv own = op->base;
    own.linear.adapters = &op->adapters;
    if (own.streams) interleaved_gemv(&own, task);
    else linear(&own.linear, task);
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
    select_matrix(&own, head);
    linear(&own, task % tasks);
    for (i64 row = task % tasks; row < own.rows; row += tasks)
        memcpy(own.out + row * own.out_stride + own.outputs * size, own.x + row * own.x_stride + own.inputs * size,
               op->extra * size);
}

typedef struct {
    Linear table;  // packed like a linear layer, so that a tied LM head can use the same memory. x is the tokens
    double scale;
} Embed;

OUTLINE void embed(const Embed *op, i64 row) {
    const Linear *table = &op->table;
    const i64 token = ((const int32_t *)table->x)[row], inputs = table->inputs;
    const char *panel = table->weights + token / PANEL * panel_bytes(table->type, inputs);
    float *out = (float *)table->out + row * inputs;
    const float scale = op->scale;
    if (table->codes == E4M3) for (i64 k = 0; k < inputs; k++) out[k] = fp8_weight(table, token, k) * scale;
    else for (i64 k = 0; k < inputs; k++)
        out[k] = get(table->type, panel, element_at(table->type, k, token % PANEL, PANEL)) * scale;
}
