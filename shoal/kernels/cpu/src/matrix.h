// What the kernels of all linear layers share: their arguments, and how they store a tile of results.
//
// Weights are packed as panels of PANEL columns, each one contiguous: see panels.py. A gated panel holds its gate
// columns in the first half and the matching up columns in the second.
#pragma once
#include "activation.h"
#include "lora.h"
#include "tile.h"

// A task is one panel times this many rows: few enough that they stay in the L2 cache across panels.
#define ROWS_PER_TASK 96
#define FEW_ROWS 3      // with no more rows than this, a layer is memory-bound. As in backend.py
#define SHORT_LEAD 768  // how many bytes ahead such a layer prefetches

typedef enum { UNQUANTIZED, E4M3, INT4, INT8, E2M1 } Codes;
enum { SCALE_E4M3 = BF16 + 1, SCALE_E8M0 };  // scales have one of these types, or a `Type`

typedef struct {
    const char *x, *weights;
    const float *bias;  // in the panels' column order, or null
    char *out;
    i64 type, out_type, gated, activation, rows, outputs, inputs;
    i64 x_stride, out_stride;    // in bytes
    const int32_t *source_rows;  // for each output row, its row of x; or null for the same row
    const LoraExpand *adapters;  // null, except in the copy that `lora_linear` makes
    // The rest is for quantised weights. For FP8, a group is a scale block.
    i64 codes, scale_type, groups, group_size;
    const char *scales;       // [panels][groups][PANEL]
    const uint8_t *zeros;     // likewise, or null
    const float *row_scales;  // in the panels' column order, or null
} Linear;

INLINE i64 panel_count(const Linear *op) { return CEIL_DIV(op->outputs << op->gated, PANEL); }
INLINE i64 scale_bytes(const Linear *op) { return op->scale_type > BF16 ? 1 : size_of(op->scale_type); }

// The size of a panel of quantised weights.
INLINE i64 code_bytes(Codes codes, i64 inputs) {
    return PANEL * (codes == E4M3 ? CEIL_DIV(inputs, 2) * 2 : codes == INT8 ? inputs : inputs / 2);
}

// Move from the first matrix of a stack to another.
INLINE void select_matrix(Linear *op, i64 index) {
    const i64 panels = index * panel_count(op);
    op->weights += panels * (op->codes ? code_bytes(op->codes, op->inputs) : panel_bytes(op->type, op->inputs));
    if (op->bias) op->bias += panels * PANEL;
    if (op->scales) op->scales += panels * op->groups * PANEL * scale_bytes(op);
    if (op->zeros) op->zeros += panels * op->groups * PANEL;
    if (op->row_scales) op->row_scales += panels * PANEL;
}

INLINE const char *input_row(const Linear *op, i64 row) {
    return op->x + (op->source_rows ? op->source_rows[row] : row) * op->x_stride;
}

INLINE vec load_bias(const Linear *op, i64 panel, int c) {
    return op->bias ? load(op->bias + panel * PANEL + c * LANES) : splat(0);
}

// Activate a tile, and store the first `columns` results of each row.
INLINE void activate_tile(Activation activation, i64 gated, i64 columns, const Linear *op, i64 row, i64 rows, i64 panel,
                          Tile results) {
    const i64 stride = op->out_stride, size = size_of(op->out_type);
    const Type out_type = op->out_type;
    char *out = op->out + row * stride + (panel * PANEL >> gated) * size;
    for (i64 r = 0; r < rows; r++)
        for (i64 c = 0; c * LANES < columns; c++) {
            vec y = activate(activation, results[r][c]);
            if (gated) y *= activate_up(activation, results[r][c + TILE_VECS / 2]);
            store_activations(out_type, out + r * stride + c * LANES * size, y, columns - c * LANES);
        }
}

// Most tiles are whole, and plain or gated by SiLU. Those two kinds get loops without branches.
OUTLINE void store_tile(const Linear *op, i64 row, i64 rows, i64 panel, Tile results) {
    const i64 gated = op->gated, columns = MIN(op->outputs - (panel * PANEL >> gated), PANEL >> gated);
    if (op->adapters) lora_expand(op->adapters, op->type, gated, op->outputs, panel, row, rows, results);
    if (op->activation == IDENTITY && columns == PANEL)
        activate_tile(IDENTITY, 0, PANEL, op, row, rows, panel, results);
    else if (op->activation == SILU && gated && columns == PANEL / 2)
        activate_tile(SILU, 1, PANEL / 2, op, row, rows, panel, results);
    else activate_tile(op->activation, gated, columns, op, row, rows, panel, results);
}

// A tile's rows lie too far apart for the processor to foresee its stores.
INLINE void fetch_outputs(const Linear *op, i64 row, i64 rows, i64 panel) {
    const i64 bytes = (PANEL >> op->gated) * size_of(op->out_type);
    if (op->adapters) fetch_adapters(op->adapters, op->type, panel, row, rows);
    ROLLED (i64 r = row; r < row + rows; r++)
        ROLLED (i64 at = 0; at < bytes; at += CACHE_LINE)
            __builtin_prefetch(op->out + r * op->out_stride + panel * bytes + at, 1);
}
