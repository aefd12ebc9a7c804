// Where a token's keys and values lie, and writing and reading them one head at a time.
//
// A head's share of a page has one of two orders. Plain keys and values are right-hand sides for `multiply`:
// keys with the tokens as columns, values with the tokens as depth. Encoded ones, and latents (which serve as
// both), lie token after token, and attention stages them. Loads may run on into whatever follows, since the
// pool ends in slack, and those lanes are dropped.
#pragma once
#include "encoding.h"
#include "tile.h"

typedef struct {
    const int32_t *positions, *seats;
    i64 rows;
} Batch;

typedef struct {
    char *pool;
    const int32_t *table;
    i64 type, encoding, halves, kv_heads, head_dim;
    i64 page_tokens;                 // a power of two, from 2
    i64 token_bytes, slot_stride;    // the bytes of one head of one token, and from slot to slot
    i64 table_stride;
    double scales[2];
} Pages;

enum { KEYS, VALUES };

typedef struct {
    i64 slot, token;
} Place;

INLINE int is_staged(const Pages *pages) { return pages->encoding != PLAIN || pages->halves == 1; }

INLINE Place place_of(const Pages *pages, i64 seat, i64 position) {
    const i64 page = position >> __builtin_ctzll(pages->page_tokens);
    return (Place){pages->table[seat * pages->table_stride + page], position & (pages->page_tokens - 1)};
}

INLINE char *page_of(const Pages *pages, i64 slot, int half, i64 kv_head) {
    const i64 share = pages->page_tokens * pages->token_bytes;
    return pages->pool + slot * pages->slot_stride + (half * pages->kv_heads + kv_head) * share;
}

// Only where pages are staged.
INLINE uint8_t *token_of(const Pages *pages, Place at, int half, i64 kv_head) {
    return (uint8_t *)page_of(pages, at.slot, half, kv_head) + at.token * pages->token_bytes;
}

// Values i to i + LANES of such a token, without the pages' scale.
INLINE vec load_token(Encoding encoding, Type type, const uint8_t *token, i64 dim, i64 i) {
    if (encoding == PLAIN) return load_typed(type, token + i * size_of(type));
    return encoding == FP8 ? load_fp8(token + i) : load_nvfp4(token, dim, i);
}

INLINE void write_plain(Type type, const Pages *pages, char *page, i64 token, int half, const float *x) {
    const i64 dim = pages->head_dim, page_tokens = pages->page_tokens;
    if (pages->halves == 1) for (i64 i = 0; i < dim; i++) put(type, page, token * dim + i, x[i]);
    else if (half == KEYS) for (i64 i = 0; i < dim; i++) put(type, page, element_at(type, i, token, page_tokens), x[i]);
    else for (i64 i = 0; i < dim; i++) put(type, page, element_at(type, token, i, dim), x[i]);
}

// `x` may be overwritten.
OUTLINE void write_head(const Pages *pages, Place at, int half, i64 kv_head, float *x) {
    if (pages->encoding == PLAIN)
        WITH_TYPE(pages->type, write_plain, pages, page_of(pages, at.slot, half, kv_head), at.token, half, x);
    else encode(pages->encoding, x, pages->head_dim, pages->scales[half], token_of(pages, at, half, kv_head));
}

// `x` has room for LANES more.
OUTLINE void read_head(const Pages *pages, Place at, int half, i64 kv_head, float *x) {
    const Type type = pages->type;
    const i64 dim = pages->head_dim, page_tokens = pages->page_tokens;
    const char *page = page_of(pages, at.slot, half, kv_head);
    const float scale = pages->scales[half];
    if (is_staged(pages))
        for (i64 i = 0; i < dim; i += LANES)
            store(x + i, load_token(pages->encoding, type, token_of(pages, at, half, kv_head), dim, i) * scale);
    else if (half == KEYS) for (i64 i = 0; i < dim; i++) x[i] = get(type, page, element_at(type, i, at.token, page_tokens));
    else for (i64 i = 0; i < dim; i++) x[i] = get(type, page, element_at(type, at.token, i, dim));
}
