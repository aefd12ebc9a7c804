// One KV head's keys and values for a segment of a context, as right-hand sides for `multiply`.
//
// Plain pages are that already. Others are staged: decoded without loss into plain pages in scratch memory, once
// for all the queries of a task. So there is one attention loop, whatever the pages hold.
#pragma once
#include "pages.h"

#define SEGMENT 256  // as in ops.py

// The tokens of a segment that are read: the sinks, then the window. Either may be empty. Each starts at an
// even token, because bfloat16 values lie in pairs; a pair shares a page, so that touches no other.
typedef struct {
    i64 from[2], to[2];
} Spans;

// For the positions below `end` that are below `sinks` or from `first` on, in the segment at `start`.
INLINE Spans spans_of(i64 start, i64 sinks, i64 first, i64 end) {
    end = CLAMP(end - start, 0, SEGMENT);
    sinks = CLAMP(sinks - start, 0, end), first = first - start >= end ? end : MAX(first - start, 0) & -2;
    if (first <= sinks) return (Spans){{0, 0}, {0, end}};
    return first < end ? (Spans){{0, first}, {sinks, end}} : (Spans){{0, 0}, {0, sinks}};
}

INLINE int is_empty(const Spans *spans) { return !spans->to[1]; }  // the second is the last to be empty

typedef struct {
    const char *halves[2];  // in slot 0
    const int32_t *slots;   // from the page of the segment's first token
    i64 first_token;        // which is not 0 only in a page larger than a segment
    i64 page_tokens, slot_stride, value_width;
    // The processor's own prefetcher does not follow a page table. So the first pass over the keys fetches the values,
    // and that over the values fetches the keys that will be read next: for each page, those of a slot in `coming`.
    i64 fetched_bytes;
    const int32_t *coming;
} Segment;

INLINE i64 token_in_page(const Segment *at, i64 t) { return (at->first_token + t) & (at->page_tokens - 1); }

INLINE const char *page_in(const Segment *at, int half, i64 t) {
    return at->halves[half] + at->slots[t >> __builtin_ctzll(at->page_tokens)] * at->slot_stride;
}

INLINE Segment plain_segment(const Pages *pages, i64 seat, i64 kv_head, i64 start) {
    const i64 size = pages->page_tokens;
    const int32_t *slots = pages->table + seat * pages->table_stride + (start >> __builtin_ctzll(size));
    return (Segment){{page_of(pages, 0, KEYS, kv_head), page_of(pages, 0, VALUES, kv_head)},
                     slots, start & (size - 1), size, pages->slot_stride, pages->head_dim};
}

// For each page of the segment at `start`, a slot that is read a segment later. Past `end`, the next seat's follow.
INLINE void list_coming(const Pages *pages, i64 seat, i64 next_seat, i64 start, i64 end, int32_t slots[]) {
    const int shift = __builtin_ctzll(pages->page_tokens);
    const i64 own = ((end - 1) >> shift) + 1, lead = MIN(own, ((SEGMENT - 1) >> shift) + 1);
    for (i64 i = 0, page = (start >> shift) + lead; i < lead; i++, page++)
        slots[i] = page < own ? pages->table[seat * pages->table_stride + page]
                              : pages->table[next_seat * pages->table_stride + MIN(page - own, lead - 1)];
}

INLINE const char *coming_keys(const Segment *at, i64 t) {
    return at->halves[KEYS] + at->coming[t >> __builtin_ctzll(at->page_tokens)] * at->slot_stride;
}

// The type of the right-hand sides. It goes with the same activations as the weights' type does.
INLINE Type segment_type(const Pages *pages) { return is_staged(pages) && pages->type == F16 ? F32 : pages->type; }

typedef vec Square[LANES];

INLINE void load_square(Encoding encoding, Type type, const uint8_t *const tokens[], i64 dim, i64 i, Square rows) {
    EVERY_LANE (int r = 0; r < LANES; r++) rows[r] = load_token(encoding, type, tokens[r], dim, i);
}

// As the elements from (k, column) on, of a right-hand side of that width.
INLINE void store_square(Type type, const char *side, i64 k, i64 column, i64 width, const Square rows) {
    float *words = (float *)side + (type == BF16 ? k / 2 : k) * width + column;
    if (type == BF16)
        UNROLLED (int r = 0; r < LANES / 2; r++)
            store(words + r * width, (vec)((uvec)rows[2 * r] >> 16 | (uvec)rows[2 * r + 1]));
    else EVERY_LANE (int r = 0; r < LANES; r++) store(words + r * width, rows[r]);
}

// One half of the LANES tokens from t on.
OUTLINE void stage_tokens(const Pages *pages, const uint8_t *const tokens[], int half, const Segment *at, i64 t) {
    const Type type = segment_type(pages), stored = pages->type;
    const Encoding encoding = pages->encoding;
    const i64 dim = pages->head_dim, width = at->value_width, also_values = half == VALUES || pages->halves == 1;
    const char *keys = page_in(at, KEYS, t), *values = page_in(at, VALUES, t);
    for (i64 i = 0; i < dim; i += LANES) {
        Square rows;
        if (encoding == FP8) load_square(FP8, F32, tokens, dim, i, rows);
        else if (encoding == NVFP4) load_square(NVFP4, F32, tokens, dim, i, rows);
        else if (stored == BF16) load_square(PLAIN, BF16, tokens, dim, i, rows);
        else if (stored == F16) load_square(PLAIN, F16, tokens, dim, i, rows);
        else load_square(PLAIN, F32, tokens, dim, i, rows);
        if (also_values) store_square(type, values, t % PANEL, i, width, rows);
        if (half == VALUES) continue;
        transpose(rows);
        store_square(type, keys, i, t % PANEL, PANEL, rows);
    }
}

INLINE i64 padded_width(const Pages *pages) { return CEIL_DIV(pages->head_dim, PANEL) * PANEL; }
INLINE i64 staging_bytes(const Pages *pages) { return 2 * SEGMENT * padded_width(pages) * 4; }  // as in backend.py

OUTLINE Segment staged_segment(const Pages *pages, i64 seat, i64 kv_head, i64 start, const Spans *spans, char *scratch) {
    static const int32_t in_order[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    _Static_assert(SEGMENT / PANEL <= 16, "a staged page holds PANEL tokens");
    const i64 width = padded_width(pages), page_bytes = PANEL * width * size_of(segment_type(pages));
    const Segment at = {{scratch, scratch + SEGMENT / PANEL * page_bytes}, in_order, 0, PANEL, page_bytes, width};
    for (i64 t = 0; t < spans->to[1]; t += LANES) {
        if (t >= spans->to[0] && t + LANES <= spans->from[1]) continue;
        for (int half = 0; half < pages->halves; half++) {
            const uint8_t *tokens[LANES];
            for (int r = 0; r < LANES; r++) {  // one that is not read is replaced by one that is
                const i64 own = t + r < spans->to[0] ? t + r : CLAMP(t + r, spans->from[1], spans->to[1] - 1);
                tokens[r] = token_of(pages, place_of(pages, seat, start + own), half, kv_head);
            }
            stage_tokens(pages, tokens, half, &at, t);
        }
    }
    return at;
}
