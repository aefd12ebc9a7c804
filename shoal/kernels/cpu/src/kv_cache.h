// The paged KV cache: where a token's keys and values lie, and how one head of them is written and read.
//
// A head tile is one head's keys, or values, in one block. It has one of two layouts. Plain (unquantised) keys and
// values are stored as right-hand sides for `multiply`: keys with the tokens as columns, values with the tokens as
// depth. Quantised ones, and MLA latents (which serve as both), are stored token after token, and attention stages
// them: see segment.h. A load may run on into whatever follows, since the pool ends in padding.
// The lanes that it reads there are dropped.
#pragma once
#include "encoding.h"
#include "tile.h"

// The rows of a step, as in `ForwardBatch`. A padding row's request index is -1.
typedef struct {
    const int32_t *positions, *req_indices;
    i64 rows;
} Batch;

// One layer's view of the KV pool, as in `PagedKvCache`. `halves` is 2 for keys and values, and 1 for latents.
typedef struct {
    char *pool;
    const int32_t *table;
    i64 type, encoding, halves, kv_heads, head_dim;
    i64 block_tokens;               // a power of two, from 2
    i64 token_bytes, block_stride;  // the bytes of one head of one token, and from one block to the next
    i64 table_stride;
    double scales[2];
} KvCache;

enum { KEYS, VALUES };

// Where a token is stored: its block, and its offset within that block.
typedef struct {
    i64 block_id, token;
} Location;

INLINE int is_staged(const KvCache *cache) { return cache->encoding != PLAIN || cache->halves == 1; }

INLINE Location locate(const KvCache *cache, i64 req_index, i64 position) {
    const i64 block_index = position >> __builtin_ctzll(cache->block_tokens);
    return (Location){cache->table[req_index * cache->table_stride + block_index],
                      position & (cache->block_tokens - 1)};
}

INLINE char *head_tile_of(const KvCache *cache, i64 block_id, int half, i64 kv_head) {
    const i64 tile_bytes = cache->block_tokens * cache->token_bytes;
    return cache->pool + block_id * cache->block_stride + (half * cache->kv_heads + kv_head) * tile_bytes;
}

// The address of one head of a token, in a cache that `is_staged`.
INLINE uint8_t *token_of(const KvCache *cache, Location at, int half, i64 kv_head) {
    return (uint8_t *)head_tile_of(cache, at.block_id, half, kv_head) + at.token * cache->token_bytes;
}

// Load values i to i + LANES from an address that `token_of` gave, without applying the layer's scale.
INLINE vec load_token(Encoding encoding, Type type, const uint8_t *token, i64 dim, i64 i) {
    if (encoding == PLAIN) return load_typed(type, token + i * size_of(type));
    return encoding == FP8 ? load_fp8(token + i) : load_nvfp4(token, dim, i);
}

INLINE void write_plain(Type type, const KvCache *cache, char *head_tile, i64 token, int half, const float *x) {
    const i64 dim = cache->head_dim, block_tokens = cache->block_tokens;
    if (cache->halves == 1)
        for (i64 i = 0; i < dim; i++) put(type, head_tile, token * dim + i, x[i]);
    else if (half == KEYS)
        for (i64 i = 0; i < dim; i++) put(type, head_tile, element_at(type, i, token, block_tokens), x[i]);
    else
        for (i64 i = 0; i < dim; i++) put(type, head_tile, element_at(type, token, i, dim), x[i]);
}

// Store one head of a token's key or value from `x`, which may be overwritten.
OUTLINE void write_head(const KvCache *cache, Location at, int half, i64 kv_head, float *x) {
    if (cache->encoding == PLAIN)
        WITH_TYPE(cache->type, write_plain, cache, head_tile_of(cache, at.block_id, half, kv_head), at.token, half, x);
    else encode(cache->encoding, x, cache->head_dim, cache->scales[half], token_of(cache, at, half, kv_head));
}

// Load one head of a token's key or value into `x`, which has room for LANES more values.
OUTLINE void read_head(const KvCache *cache, Location at, int half, i64 kv_head, float *x) {
    const Type type = cache->type;
    const i64 dim = cache->head_dim, block_tokens = cache->block_tokens;
    const char *head_tile = head_tile_of(cache, at.block_id, half, kv_head);
    const float scale = cache->scales[half];
    if (is_staged(cache))
        for (i64 i = 0; i < dim; i += LANES)
            store(x + i, load_token(cache->encoding, type, token_of(cache, at, half, kv_head), dim, i) * scale);
    else if (half == KEYS)
        for (i64 i = 0; i < dim; i++) x[i] = get(type, head_tile, element_at(type, i, at.token, block_tokens));
    else
        for (i64 i = 0; i < dim; i++) x[i] = get(type, head_tile, element_at(type, at.token, i, dim));
}
