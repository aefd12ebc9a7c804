// The GEMV on packed weights, for up to FEW_ROWS rows. It multiplies the same values in the same order as `linear`.
#pragma once
#include "matrix.h"
#include "packed.h"

#define GROUP_DEPTH (GROUP_WEIGHTS / PANEL)  // the inputs that a group covers
#define MAX_PACKED_STREAMS 3                 // for one row. As in backend.py
#define PACKED_LEAD 1536                     // how many bytes ahead it prefetches

INLINE void multiply_group(int rows, Tile sums, const char *const x[], PackedPanel *panel, i64 group,
                           int has_exceptions) {
    UNROLLED (int at = 0; at < sizeof(PackedGroup); at += CACHE_LINE)
        __builtin_prefetch((const char *)panel->groups[group] + PACKED_LEAD + at, 0, 2);
    __asm__ volatile("" ::: "memory");  // otherwise the compiler keeps the tables and x in registers, and spills sums
    PlainGroup weights;
    unpack_group(panel, group, weights);
    if (has_exceptions) apply_exceptions(panel, group, weights);
    const char *right[TILE_VECS];
    UNROLLED (int c = 0; c < TILE_VECS; c++) right[c] = (const char *)(weights + c);
    UNROLLED (int k = 0; k < GROUP_DEPTH; k += 2)
        multiply_step(rows, TILE_VECS, BF16, sums, x, group * GROUP_DEPTH + k, right, k * PANEL * size_of(BF16), 0);
}

// The streams are multiplied at once, since the sums of one AVX2 panel are too few to hide an addition's latency.
INLINE int packed_panels(int rows, int streams, const Linear *op, char *packed, i64 first, i64 spacing) {
    const i64 groups = op->inputs / GROUP_DEPTH, last = panel_count(op) - 1;
    const char *x[FEW_ROWS];
    UNROLLED (int r = 0; r < rows; r++) x[r] = op->x + r * op->x_stride;
    PackedPanel panels[MAX_PACKED_STREAMS] = {0};
    Tile sums[MAX_PACKED_STREAMS], results[MAX_PACKED_STREAMS];
    UNROLLED (int s = 0; s < streams; s++) {
        const i64 index = MIN(first + s * spacing, last);  // a stream without a panel repeats the last, and drops it
        panels[s] = packed_panel(packed, op->inputs, index);
        if (panels[s].exceptions[0] == UNUSABLE) return 0;
        fetch_outputs(op, 0, rows, index);
        UNROLLED (int c = 0; c < TILE_VECS; c++)
            UNROLLED (int r = 0; r < rows; r++) sums[s][r][c] = load_bias(op, index, c);
    }
    for (i64 group = 0; group < groups; group++) {  // the inner loop has no register to spare for exceptions
        i64 stop = groups - 1;
        UNROLLED (int s = 0; s < streams; s++) stop = MIN(stop, next_group_with_exceptions(panels + s));
        for (; group < stop; group++)
            UNROLLED (int s = 0; s < streams; s++) multiply_group(rows, sums[s], x, panels + s, group, 0);
        UNROLLED (int s = 0; s < streams; s++) multiply_group(rows, sums[s], x, panels + s, group, 1);
    }
    UNROLLED (int s = 0; s < streams; s++)
        UNROLLED (int c = 0; c < TILE_VECS; c++)
            UNROLLED (int r = 0; r < rows; r++) results[s][r][c] = sums[s][r][c];
    ROLLED (i64 panel = first, s = 0; panel <= last; panel += spacing, s++) store_tile(op, 0, rows, panel, results[s]);
    return 1;
}

// Multiply the rows by the panels `first`, `first + spacing` and so on. If one is unusable, do nothing and return 0.
// More rows leave registers for fewer streams.
OUTLINE int packed_gemv(const Linear *op, char *packed, i64 streams, i64 first, i64 spacing) {
#define CASE(count, of_streams) \
    if (op->rows == count && streams == of_streams) return packed_panels(count, of_streams, op, packed, first, spacing)
    CASE(1, 1); CASE(1, 2); CASE(1, 3); CASE(2, 1); CASE(2, 2); CASE(3, 1);
#undef CASE
    return 0;
}
