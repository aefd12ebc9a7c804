// LoRA: the two small matmuls that add a row's own adapter to a linear layer. See `Lora` in types.py.
//
//     shrink   shrunk = x @ A.T          an op of its own, before the layer
//     expand   sums += shrunk @ B.T      within the layer, on each tile of sums before its activation
//
// Both use the microkernel of tile.h, so a row's bits depend on no other row. They use only some vectors of its tile.
#pragma once
#include "tile.h"

#define RANK_STEP 16  // as in types.py
#define SHRINK_ROWS_PER_TASK 48
#define SHRINK_LEAD 2048  // how many bytes ahead a shrink prefetches

typedef struct {
    const int32_t *req_indices, *request_slots, *ranks;
    char *shrunk;
    i64 shrunk_stride;  // in bytes
    i64 max_rank;
} LoraRows;

// A row's slot; or -1 if it has no adapter, or one that leaves this layer alone.
INLINE i64 slot_of(const LoraRows *lora, i64 row) {
    const i64 request = lora->req_indices[row], slot = request < 0 ? -1 : lora->request_slots[request];
    return slot < 0 || !lora->ranks[slot] ? -1 : slot;
}

typedef struct {
    LoraRows lora;
    const char *x, *a;
    i64 type, rows, inputs, width, slots;  // `width` is the rows of one A
    i64 x_stride;                          // in bytes
} LoraShrink;

static i64 shrink_tasks(const LoraShrink *op) {
    return CEIL_DIV(op->rows, SHRINK_ROWS_PER_TASK) * op->slots * (op->width / RANK_STEP);
}

INLINE void shrink_tile(int rows, Type type, const LoraShrink *op, const i64 *own, const char *weights, i64 column) {
    const char *left[TILE_ROWS], *right[TILE_VECS];
    const i64 stride = PANEL * column_bytes(type), size = size_of(activation_type(type));
    UNROLLED (int r = 0; r < rows; r++) left[r] = op->x + own[r] * op->x_stride;
    const int vectors = RANK_STEP / LANES;
    UNROLLED (int c = 0; c < vectors; c++) right[c] = weights + c * LANES * column_bytes(type);
    Tile sums;
    clear_tile(rows, sums);
    i64 k = 0, offset = 0;
    for (; k + depth_per_step(type) <= op->inputs; k += depth_per_step(type), offset += stride) {
        __builtin_prefetch(weights + offset + SHRINK_LEAD * (PANEL / RANK_STEP), 0, 2);
        multiply_step(rows, vectors, type, sums, left, k, right, offset, 0);
    }
    if (type == BF16 && k < op->inputs) multiply_step(rows, vectors, type, sums, left, k, right, offset, 1);
    UNROLLED (int r = 0; r < rows; r++)
        UNROLLED (int c = 0; c < vectors; c++) {
            char *out = op->lora.shrunk + own[r] * op->lora.shrunk_stride + (column + c * LANES) * size;
            store_activations(activation_type(type), out, sums[r][c], LANES);
        }
}

INLINE void shrink_typed(Type type, const LoraShrink *op, i64 slot, i64 column, const i64 *own, i64 rows) {
    const i64 panel = slot * CEIL_DIV(op->width, PANEL) + column / PANEL;
    const char *weights = op->a + panel * panel_bytes(type, op->inputs) + column % PANEL * column_bytes(type);
    for (i64 done = 0; done < rows; done += TILE_ROWS) {
        WITH_ROWS(rows - done, shrink_tile, type, op, own + done, weights, column);
    }
}

// A task multiplies RANK_STEP rows of one slot's A by those of its rows of x that have that slot.
OUTLINE void lora_shrink(const LoraShrink *op, i64 task) {
    const i64 steps = op->width / RANK_STEP, column = task % steps * RANK_STEP, slot = task / steps % op->slots;
    if (column % op->lora.max_rank >= op->lora.ranks[slot]) return;
    const i64 first = task / steps / op->slots * SHRINK_ROWS_PER_TASK;
    i64 own[SHRINK_ROWS_PER_TASK], rows = 0;
    for (i64 row = first; row < MIN(first + SHRINK_ROWS_PER_TASK, op->rows); row++)
        if (slot_of(&op->lora, row) == slot) own[rows++] = row;
    WITH_TYPE(op->type, shrink_typed, op, slot, column, own, rows);
}

typedef struct {
    LoraRows lora;
    const char *b;           // in panels like the layer's own, with max_rank inputs
    const int32_t *offsets;  // followed by readable padding
    i64 b_stride;            // from one slot to the next, in bytes
} LoraExpand;

// The values of `shrunk` that each vector of a panel takes. Only a vector that spans two projections needs two passes.
typedef struct {
    ivec offsets[TILE_VECS];
    i64 first[TILE_VECS], passes;
} PanelOffsets;

INLINE void expand_tile(int rows, Type type, const LoraExpand *op, const PanelOffsets *panel, i64 pass, i64 row,
                        const char *weights, i64 rank, vec (*results)[TILE_VECS]) {
    const char *left[TILE_VECS][TILE_ROWS], *right[TILE_VECS];
    const i64 size = size_of(activation_type(type));
    Tile sums[TILE_VECS];  // each vector has its own left side, so it is the first vector of a tile of its own
    int32_t taken[TILE_VECS];
    UNROLLED (int c = 0; c < TILE_VECS; c++) {
        taken[c] = MIN(panel->first[c] + pass * op->lora.max_rank, panel->offsets[c][LANES - 1]);
        UNROLLED (int r = 0; r < rows; r++)
            left[c][r] = op->lora.shrunk + (row + r) * op->lora.shrunk_stride + taken[c] * size;
        right[c] = weights + c * LANES * column_bytes(type);
        clear_tile(rows, sums[c]);
    }
    for (i64 k = 0, offset = 0; k < rank; k += depth_per_step(type), offset += PANEL * column_bytes(type))
        UNROLLED (int c = 0; c < TILE_VECS; c++)
            multiply_step(rows, 1, type, sums[c], left[c], k, right + c, offset, 0);
    UNROLLED (int c = 0; c < TILE_VECS; c++) {
        const ivec is_own = panel->offsets[c] == (int32_t)(panel->first[c] + pass * op->lora.max_rank);
        UNROLLED (int r = 0; r < rows; r++) results[r][c] = choose(is_own, results[r][c] + sums[c][r][0], results[r][c]);
    }
}

INLINE void expand_typed(Type type, const LoraExpand *op, const PanelOffsets *offsets, i64 panel, i64 row, i64 rows,
                         Tile results) {
    for (i64 r = 0, count; r < rows; r += count) {  // each run of rows that share a slot
        const i64 slot = slot_of(&op->lora, row + r);
        for (count = 1; r + count < rows && slot_of(&op->lora, row + r + count) == slot;) count++;
        if (slot < 0) continue;
        const char *weights = op->b + slot * op->b_stride + panel * panel_bytes(type, op->lora.max_rank);
        for (i64 pass = 0; pass < offsets->passes; pass++) {
            WITH_ROWS(count, expand_tile, type, op, offsets, pass, row + r, weights, op->lora.ranks[slot], results + r);
        }
    }
}

// Add the adapters' terms to a tile of a layer's sums. A row without an adapter keeps its bits.
OUTLINE void lora_expand(const LoraExpand *op, Type type, i64 gated, i64 outputs, i64 panel, i64 row, i64 rows,
                         Tile results) {
    PanelOffsets offsets = {.passes = 1};
    UNROLLED (int c = 0; c < TILE_VECS; c++) {
        const int is_up = gated && c >= TILE_VECS / 2;
        const i64 column = MIN((panel * PANEL >> gated) + (c - is_up * TILE_VECS / 2) * LANES, outputs - 1);
        const int32_t *own = op->offsets + is_up * outputs + column, last = own[MIN(LANES, outputs - column) - 1];
        offsets.offsets[c] = (ivec)choose(lane_ids() < (int32_t)(outputs - column), load(own), (vec)(last + (ivec){0}));
        offsets.first[c] = own[0];
        if (last != own[0]) offsets.passes = MAX(offsets.passes, (last - own[0]) / op->lora.max_rank + 1);
    }
    WITH_TYPE(type, expand_typed, op, &offsets, panel, row, rows, results);
}

// Request a tile's part of each B, which then arrives while the tile is multiplied by the layer's own weights.
OUTLINE void fetch_adapters(const LoraExpand *op, Type type, i64 panel, i64 row, i64 rows) {
    const char *first = op->b + panel * panel_bytes(type, op->lora.max_rank);
    for (i64 r = row, previous = -1, slot; r < row + rows; r++, previous = slot)
        if ((slot = slot_of(&op->lora, r)) >= 0 && slot != previous)
            ROLLED (i64 at = 0, end = op->lora.ranks[slot] * PANEL * size_of(type); at < end; at += CACHE_LINE)
                __builtin_prefetch(first + slot * op->b_stride + at, 0, 2);
}
