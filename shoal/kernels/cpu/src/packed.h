// bfloat16 weights, packed without loss into 12 bits each.
//
// A weight's low byte is kept as it is. Its high byte has the sign and the exponent's first seven bits, its magnitude.
// Nearly all of a panel's magnitudes lie in one range of eight, so the high byte becomes a 4-bit code: the sign, and
// the magnitude's low three bits. A group of four vectors thus becomes three:
//
//     plain    | weights 0 | weights 1 | weights 2 | weights 3 |
//     packed   | low bytes of 0 and 1 | low bytes of 2 and 3 | codes of all four |
//
// About one weight in 5,000 lies outside the range. Each such exception has an entry in a list before the groups. A
// panel whose list would overflow, such as one with many zeros, is marked as unusable.
#pragma once
#include "tile.h"

#define GROUP_WEIGHTS (8 * LANES)
#define WEIGHTS_PER_EXCEPTION 512  // the list has room for one in so many. As in packed.py

typedef uvec PlainGroup[4], PackedGroup[3];

// A weight's index in its plain panel, times 256, plus the bits that its code gets wrong in its high byte.
typedef uint32_t Exception;
#define END_OF_LIST UINT32_MAX
#define UNUSABLE (UINT32_MAX - 1)

// The parts of a packed panel, in the order in which they lie. Each starts on a cache line.
typedef struct {
    uvec *high_bytes;       // the table for `look_up`, by code
    Exception *exceptions;  // in rising order
    PackedGroup *groups;
} PackedPanel;

INLINE i64 whole_lines(i64 bytes) { return CEIL_DIV(bytes, CACHE_LINE) * CACHE_LINE; }

// The sizes are those of `packed_panel_bytes` in packed.py.
INLINE PackedPanel packed_panel(char *packed, i64 inputs, i64 panel) {
    const i64 weights = inputs * PANEL, list = whole_lines((weights / WEIGHTS_PER_EXCEPTION + 1) * sizeof(Exception));
    char *own = packed + panel * (CACHE_LINE + list + whole_lines(weights * 3 / 2));
    return (PackedPanel){(uvec *)own, (Exception *)(own + CACHE_LINE), (PackedGroup *)(own + CACHE_LINE + list)};
}

INLINE uint32_t in_each_byte(uint8_t x) { return x * 0x01010101u; }

// A group's weights, of which the exceptions are still wrong.
INLINE void unpack_group(const PackedPanel *panel, i64 group, PlainGroup plain) {
    const uvec *packed = panel->groups[group];
    UNROLLED (int i = 0; i < 2; i++)
        zip_bytes(packed[i], look_up(*panel->high_bytes, packed[2] >> 4 * i & in_each_byte(15)), plain + 2 * i);
}

INLINE i64 next_group_with_exceptions(const PackedPanel *panel) { return *panel->exceptions / 256 / GROUP_WEIGHTS; }

// Correct a group's exceptions, and move `panel->exceptions` past them. So the groups must come in order.
INLINE void apply_exceptions(PackedPanel *panel, i64 group, PlainGroup plain) {
    while (next_group_with_exceptions(panel) == group) {
        const Exception exception = *panel->exceptions++;
        const int32_t weight = exception / 256 % GROUP_WEIGHTS, wrong = exception % 256 << (weight % 2 ? 24 : 8);
        UNROLLED (int i = 0; i < 4; i++) plain[i] ^= (uvec)((lane_ids() == weight / 2 - i * LANES) & wrong);
    }
}

INLINE int16_t magnitude(uint16_t weight) { return weight >> 8 & 0x7f; }

// The magnitude that has a code's low three bits, in the range that starts at `lowest`.
INLINE int16_t decoded_magnitude(int16_t code, int16_t lowest) { return lowest + ((code - lowest) & 7); }

INLINE i64 count_exceptions(const uint16_t *weights, i64 count, int16_t lowest) {
    int32_t total = 0;
    for (i64 i = 0; i < count; i++) total += (uint16_t)(magnitude(weights[i]) - lowest) > 7;
    return total;
}

// The start of a panel's range. It ends at the largest weight, unless that is an outlier.
static int16_t lowest_magnitude(const uint16_t *weights, i64 count) {
    int16_t lowest = 0;
    for (i64 i = 0; i < count; i++) lowest = MAX(lowest, (int16_t)(magnitude(weights[i]) - 7));
    for (i64 exceptions = count_exceptions(weights, count, lowest); lowest; lowest--) {
        const i64 with_lower = count_exceptions(weights, count, lowest - 1);
        if (with_lower >= exceptions) break;
        exceptions = with_lower;
    }
    return lowest;
}

INLINE void pack_group(const PlainGroup plain, PackedGroup packed) {
    uvec codes = {0}, high;
    UNROLLED (int i = 0; i < 2; i++) {
        unzip_bytes(plain + 2 * i, packed + i, &high);
        codes |= ((high >> 4 & in_each_byte(8)) | (high & in_each_byte(7))) << 4 * i;
    }
    packed[2] = codes;
}

// Packs some panels. A task is a panel.
typedef struct {
    const uint16_t *plain;
    char *packed;
    i64 panels, inputs;
} PackWeights;

OUTLINE void pack_weights(const PackWeights *op, i64 index) {
    const i64 count = op->inputs * PANEL;
    const uint16_t *weights = op->plain + index * count;
    const PackedPanel panel = packed_panel(op->packed, op->inputs, index);
    const int16_t lowest = lowest_magnitude(weights, count);
    uint8_t *high_bytes = (uint8_t *)panel.high_bytes;
    for (int i = 0; i < CACHE_LINE; i++) high_bytes[i] = (i & 8) << 4 | decoded_magnitude(i, lowest);
    Exception *next = panel.exceptions, *last = (Exception *)panel.groups - 1;
    memset(next, 0xff, (char *)panel.groups - (char *)next);  // END_OF_LIST
    for (i64 first = 0; first < count; first += GROUP_WEIGHTS) {
        pack_group((const uvec *)(weights + first), panel.groups[first / GROUP_WEIGHTS]);
        if (next > last || !count_exceptions(weights + first, GROUP_WEIGHTS, lowest)) continue;
        for (i64 i = first; i < first + GROUP_WEIGHTS && next <= last; i++) {
            const int16_t own = magnitude(weights[i]), wrong = own ^ decoded_magnitude(own, lowest);
            if (wrong) *next++ = i * 256 + wrong;
        }
    }
    if (next > last) panel.exceptions[0] = UNUSABLE;
}
