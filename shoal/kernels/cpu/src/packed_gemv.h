// A GEMV on a copy of bfloat16 weights that is packed, without loss, into 12 bits each. One row is bound by memory.
//
// A weight's low byte is kept as it is. Its high byte has the sign and the exponent's first seven bits, and becomes a
// 4-bit code: the sign, and how far those seven bits are below their largest value in the panel. So a group of four
// vectors becomes three:
//
//     plain    | weights 0 | weights 1 | weights 2 | weights 3 |
//     packed   | low bytes of 0 and 1 | low bytes of 2 and 3 | codes of all four |
//
// About one weight in 5,000 is too small for a code. Its group is flagged, and is read from the plain panel instead.
// The kernel multiplies the same values in the same order as `linear`, so the bits are the same.
#pragma once
#include "matrix.h"

#define GROUP_DEPTH (8 / TILE_VECS)  // the inputs that a group covers
#define MAX_PACKED_STREAMS 3         // as in backend.py
#define PACKED_LEAD 1536             // how many bytes ahead the kernel prefetches

typedef uvec PlainGroup[4], PackedGroup[3];

// The parts of a packed panel, in the order in which they lie. Each starts on a cache line.
typedef struct {
    uvec *high_bytes;  // the table for `look_up`, by code
    uint64_t *flags;   // a bit for each group
    PackedGroup *groups;
} PackedPanel;

// The sizes are those of `packed_panel_bytes` in packed.py.
INLINE PackedPanel packed_panel(char *packed, i64 inputs, i64 panel) {
    const i64 header = CACHE_LINE * (1 + CEIL_DIV(inputs, 2 * 8 * CACHE_LINE));
    char *own = packed + panel * (header + CEIL_DIV(inputs * PANEL * 3 / 2, CACHE_LINE) * CACHE_LINE);
    return (PackedPanel){(uvec *)own, (uint64_t *)(own + CACHE_LINE), (PackedGroup *)(own + header)};
}

INLINE uint32_t in_each_byte(uint8_t x) { return x * 0x01010101u; }

// Pack a group of a panel whose high bytes, without their signs, are at most `top`. Returns whether it needs a flag.
INLINE int pack_group(const PlainGroup plain, uint8_t top, PackedGroup packed) {
    uvec codes = {0}, excess = {0}, high;
    UNROLLED (int i = 0; i < 2; i++) {
        unzip_bytes(plain + 2 * i, packed + i, &high);
        const uvec distances = in_each_byte(top) - (high & in_each_byte(0x7f));
        codes |= ((high >> 4 & in_each_byte(8)) | (distances & in_each_byte(7))) << 4 * i;
        excess |= distances & ~in_each_byte(7);
    }
    packed[2] = codes;
    return lane_max(choose(excess != 0, splat(1), splat(0)));
}

// Packs some panels. A task is a panel.
typedef struct {
    const PlainGroup *plain;
    char *packed;
    i64 panels, inputs;
} PackWeights;

OUTLINE void pack_weights(const PackWeights *op, i64 index) {
    const i64 groups = op->inputs / GROUP_DEPTH;
    const PlainGroup *plain = op->plain + index * groups;
    const PackedPanel panel = packed_panel(op->packed, op->inputs, index);
    int16_t largest = 0;
    for (i64 i = 0; i < op->inputs * PANEL; i++) largest = MAX(largest, (int16_t)(((int16_t *)plain)[i] & 0x7fff));
    const uint8_t top = largest >> 8;
    for (int i = 0; i < sizeof(uvec); i++) ((uint8_t *)panel.high_bytes)[i] = (i & 8) << 4 | ((top - (i & 7)) & 0x7f);
    memset(panel.flags, 0, (char *)panel.groups - (char *)panel.flags);
    for (i64 group = 0; group < groups; group++)
        panel.flags[group / 64] |= (uint64_t)pack_group(plain[group], top, panel.groups[group]) << group % 64;
}

INLINE void fetch_bytes(const void *start, i64 count) {
    UNROLLED (i64 at = 0; at < count; at += CACHE_LINE) __builtin_prefetch((const char *)start + at, 0, 2);
}

// The flagged groups lie too far apart for the processor to foresee.
INLINE void fetch_flagged(const PackedPanel *panel, const PlainGroup *plain, i64 groups) {
    for (i64 first = 0; first < groups; first += 64)
        for (uint64_t flags = panel->flags[first / 64]; flags; flags &= flags - 1)
            fetch_bytes(plain + first + __builtin_ctzll(flags), sizeof *plain);
}

INLINE void multiply_group(Tile sums, const char *x, const PackedPanel *panel, const PlainGroup *plain, uint64_t group) {
    const uvec *packed = panel->groups[group];
    fetch_bytes((const char *)packed + PACKED_LEAD, sizeof(PackedGroup));
    PlainGroup weights;
    if (__builtin_expect(panel->flags[group / 64] >> group % 64 & 1, 0))
        UNROLLED (int i = 0; i < 4; i++) weights[i] = plain[group][i];
    else UNROLLED (int i = 0; i < 2; i++)
        zip_bytes(packed[i], look_up(*panel->high_bytes, packed[2] >> 4 * i & in_each_byte(15)), weights + 2 * i);
    const char *right[TILE_VECS];
    UNROLLED (int c = 0; c < TILE_VECS; c++) right[c] = (const char *)(weights + c);
    UNROLLED (int k = 0; k < GROUP_DEPTH; k += 2)
        multiply_step(1, BF16, sums, &x, group * GROUP_DEPTH + k, right, k / 2 * PANEL * column_bytes(BF16), 0);
}

// Multiply the one row by the panels `first`, `first + spacing` and so on, all at once: the sums of one AVX2 panel are
// too few to hide the latency of an addition.
INLINE void packed_panels(int streams, const Linear *op, char *packed, i64 first, i64 spacing) {
    const i64 groups = op->inputs / GROUP_DEPTH, last = panel_count(op) - 1;
    PackedPanel panels[MAX_PACKED_STREAMS];
    const PlainGroup *plain[MAX_PACKED_STREAMS];
    Tile sums[MAX_PACKED_STREAMS], results[MAX_PACKED_STREAMS];
    UNROLLED (int s = 0; s < streams; s++) {
        const i64 index = MIN(first + s * spacing, last);  // a stream without a panel repeats the last, and drops it
        panels[s] = packed_panel(packed, op->inputs, index);
        plain[s] = (const PlainGroup *)op->weights + index * groups;
        fetch_flagged(panels + s, plain[s], groups);
        fetch_outputs(op, 0, 1, index);
        UNROLLED (int c = 0; c < TILE_VECS; c++) sums[s][0][c] = load_bias(op, index, c);
    }
    for (i64 group = 0; group < groups; group++)
        UNROLLED (int s = 0; s < streams; s++) multiply_group(sums[s], op->x, panels + s, plain[s], group);
    UNROLLED (int s = 0; s < streams; s++)
        UNROLLED (int c = 0; c < TILE_VECS; c++) results[s][0][c] = sums[s][0][c];
    ROLLED (i64 panel = first, s = 0; panel <= last; panel += spacing, s++) store_tile(op, 0, 1, panel, results[s]);
}

OUTLINE void packed_gemv(const Linear *op, char *packed, i64 streams, i64 first, i64 spacing) {
    UNROLLED (int count = 1; count <= MAX_PACKED_STREAMS; count++)
        if (count == streams) packed_panels(count, op, packed, first, spacing);
}
