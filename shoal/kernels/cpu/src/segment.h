// One KV head's keys and values for a segment of a context, as right-hand sides for `multiply`.
//
// Plain blocks are stored in that form. Others are staged: decoded without loss into plain blocks in scratch memory,
// once for all the queries of a task. So there is one attention loop, whatever the blocks hold.
#pragma once
#include "kv_cache.h"

#define SEGMENT 256  // as in ops.py

// The tokens of a segment that are read: the sinks, then the window. Either may be empty. Each starts at an
// even token, because bfloat16 values lie in pairs; a pair lies in one block, so no other block is read.
typedef struct {
    i64 from[2], to[2];
} Spans;

// The spans, in the segment at `start`, of the positions below `end` that are below `sinks` or from `first` on.
INLINE Spans spans_of(i64 start, i64 sinks, i64 first, i64 end) {
    end = CLAMP(end - start, 0, SEGMENT);
    sinks = CLAMP(sinks - start, 0, end), first = first - start >= end ? end : MAX(first - start, 0) & -2;
    if (first <= sinks) return (Spans){{0, 0}, {0, end}};
    return first < end ? (Spans){{0, first}, {sinks, end}} : (Spans){{0, 0}, {0, sinks}};
}

INLINE int is_empty(const Spans *spans) { return !spans->to[1]; }  // a lone span is always the second

// Where one KV head's keys and values for a segment lie.
typedef struct {
    const char *halves[2];     // the head's keys and its values in block 0
    const int32_t *block_ids;  // from the block of the segment's first token on
    i64 first_token;           // that token's offset in its block: 0, unless a block is larger than a segment
    i64 block_tokens, block_stride, value_width;
    // The processor's own prefetcher cannot follow a block table. So the first pass over the keys prefetches the
    // values, and the pass over the values prefetches the keys that are read next: for each block, one in `upcoming`.
    i64 fetched_bytes;
    const int32_t *upcoming;
} Segment;

INLINE i64 offset_in_block(const Segment *at, i64 t) { return (at->first_token + t) & (at->block_tokens - 1); }

INLINE const char *head_tile_at(const Segment *at, int half, i64 t) {
    return at->halves[half] + at->block_ids[t >> __builtin_ctzll(at->block_tokens)] * at->block_stride;
}

INLINE Segment plain_segment(const KvCache *cache, i64 req_index, i64 kv_head, i64 start) {
    const i64 size = cache->block_tokens;
    const int32_t *block_ids = cache->table + req_index * cache->table_stride + (start >> __builtin_ctzll(size));
    return (Segment){{head_tile_of(cache, 0, KEYS, kv_head), head_tile_of(cache, 0, VALUES, kv_head)},
                     block_ids, start & (size - 1), size, cache->block_stride, cache->head_dim};
}

// For each block of the segment at `start`, list the id of the block that is read a segment later. Past `end`, the
// next request's blocks follow, from the position `next_start` on.
INLINE void list_upcoming(const KvCache *cache, i64 req_index, i64 start, i64 end, i64 next_req_index, i64 next_start,
                          int32_t block_ids[]) {
    const int shift = __builtin_ctzll(cache->block_tokens);
    const i64 first = start >> shift, own = ((end - 1) >> shift) + 1, stride = cache->table_stride;
    const int32_t *table = cache->table + req_index * stride, *next_table = cache->table + next_req_index * stride;
    const i64 lead = MIN(own - first, ((SEGMENT - 1) >> shift) + 1);
    for (i64 i = 0, index = first + lead; i < lead; i++, index++)
        block_ids[i] = index < own ? table[index] : next_table[MIN((next_start >> shift) + index - own, stride - 1)];
}

INLINE const char *upcoming_keys(const Segment *at, i64 t) {
    return at->halves[KEYS] + at->upcoming[t >> __builtin_ctzll(at->block_tokens)] * at->block_stride;
}

// The type of the right-hand sides. It goes with the same activations as the weights' type does.
INLINE Type segment_type(const KvCache *cache) { return is_staged(cache) && cache->type == F16 ? F32 : cache->type; }

typedef vec Square[LANES];

INLINE void load_square(Encoding encoding, Type type, const uint8_t *const tokens[], i64 dim, i64 i, Square rows) {
    EVERY_LANE (int r = 0; r < LANES; r++) rows[r] = load_token(encoding, type, tokens[r], dim, i);
}

// Store a square as the elements from (k, column) on, in a right-hand side of that width.
INLINE void store_square(Type type, const char *side, i64 k, i64 column, i64 width, const Square rows) {
    float *words = (float *)side + (type == BF16 ? k / 2 : k) * width + column;
    if (type == BF16)
        UNROLLED (int r = 0; r < LANES / 2; r++)
            store(words + r * width, (vec)((uvec)rows[2 * r] >> 16 | (uvec)rows[2 * r + 1]));
    else EVERY_LANE (int r = 0; r < LANES; r++) store(words + r * width, rows[r]);
}

// Stage the keys, or the values, of the LANES tokens from t on. Latents are staged as both.
OUTLINE void stage_tokens(const KvCache *cache, const uint8_t *const tokens[], int half, const Segment *at, i64 t) {
    const Type type = segment_type(cache), stored = cache->type;
    const Encoding encoding = cache->encoding;
    const i64 dim = cache->head_dim, width = at->value_width, also_values = half == VALUES || cache->halves == 1;
    const char *keys = head_tile_at(at, KEYS, t), *values = head_tile_at(at, VALUES, t);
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

INLINE i64 padded_width(const KvCache *cache) { return CEIL_DIV(cache->head_dim, PANEL) * PANEL; }
INLINE i64 staging_bytes(const KvCache *cache) { return 2 * SEGMENT * padded_width(cache) * 4; }  // as in attention.py

// Decode the spans of the segment at `start` into `scratch`.
OUTLINE Segment staged_segment(const KvCache *cache, i64 req_index, i64 kv_head, i64 start, const Spans *spans,
                               char *scratch) {
    static const int32_t in_order[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    _Static_assert(SEGMENT / PANEL <= 16, "a staged block holds PANEL tokens");
    const i64 width = padded_width(cache), block_bytes = PANEL * width * size_of(segment_type(cache));
    const Segment at = {{scratch, scratch + SEGMENT / PANEL * block_bytes}, in_order, 0, PANEL, block_bytes, width};
    for (i64 t = 0; t < spans->to[1]; t += LANES) {
        if (t >= spans->to[0] && t + LANES <= spans->from[1]) continue;
        for (int half = 0; half < cache->halves; half++) {
            const uint8_t *tokens[LANES];
            for (int r = 0; r < LANES; r++) {  // a token outside the spans is replaced by one inside
                const i64 own = t + r < spans->to[0] ? t + r : CLAMP(t + r, spans->from[1], spans->to[1] - 1);
                tokens[r] = token_of(cache, locate(cache, req_index, start + own), half, kv_head);
            }
            stage_tokens(cache, tokens, half, &at, t);
        }
    }
    return at;
}
