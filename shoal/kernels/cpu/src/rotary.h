// Rotary position embedding (RoPE), fused with the writes to the KV cache.
#pragma once
#include "norm.h"
#include "kv_cache.h"

// Rotate x[i] with x[i + rotary_dim / 2]. `cos_sin` holds cosines, then sines.
OUTLINE void rotate(float *restrict x, const float *restrict cos_sin, i64 rotary_dim) {
    const i64 half = rotary_dim / 2;
    for (i64 i = 0; i < half; i++) {
        const float first = x[i], second = x[half + i], cos = cos_sin[i], sin = cos_sin[half + i];
        x[i] = first * cos - second * sin;
        x[half + i] = second * cos + first * sin;
    }
}

typedef struct {
    Batch batch;
    KvCache cache;
    char *qkv;
    const float *rotary;
    i64 heads, rotary_dim;
    const float *query_norm, *key_norm;  // or null
    double eps;
} RotateAndStore;

OUTLINE void rotate_and_store(const RotateAndStore *op, i64 row) {
    const KvCache *cache = &op->cache;
    const Type activations = activation_type(cache->type);
    const i64 dim = cache->head_dim, req_index = op->batch.req_indices[row], position = op->batch.positions[row];
    const i64 keys = op->heads, values = keys + cache->kv_heads, all = values + cache->kv_heads;
    if (req_index < 0) return;
    const Location location = locate(cache, req_index, position);
    float x[dim + LANES];
    for (i64 head = 0; head < all; head++) {
        char *source = op->qkv + (row * all + head) * dim * size_of(activations);
        read_activations(activations, source, dim, x);
        if (head >= values) {
            write_head(cache, location, VALUES, head - values, x);
            continue;
        }
        const float *norm = head < keys ? op->query_norm : op->key_norm;
        if (norm) rms_norm(x, norm, dim, op->eps, F32, (char *)x);
        if (op->rotary_dim) rotate(x, op->rotary + position * op->rotary_dim, op->rotary_dim);
        if (head < keys) write_activations(activations, source, dim, x);
        else write_head(cache, location, KEYS, head - keys, x);
    }
}

typedef struct {
    Batch batch;
    KvCache cache;
    char *queries;
    const char *latents;
    const float *rotary, *norm;
    i64 heads, rotary_dim;
    double eps;
} RotateAndStoreLatent;

OUTLINE void rotate_and_store_latent(const RotateAndStoreLatent *op, i64 row) {
    const Type activations = activation_type(op->cache.type);
    const i64 dim = op->cache.head_dim, rotary_dim = op->rotary_dim, latent_dim = dim - rotary_dim;
    const i64 size = size_of(activations);
    const i64 req_index = op->batch.req_indices[row], position = op->batch.positions[row];
    if (req_index < 0) return;
    const float *cos_sin = op->rotary + position * rotary_dim;
    float x[dim + LANES];
    for (i64 head = 0; head < op->heads; head++) {
        char *end = op->queries + ((row * op->heads + head) * dim + latent_dim) * size;
        read_activations(activations, end, rotary_dim, x);
        rotate(x, cos_sin, rotary_dim);
        write_activations(activations, end, rotary_dim, x);
    }
    read_activations(activations, op->latents + row * dim * size, dim, x);
    rms_norm(x, op->norm, latent_dim, op->eps, F32, (char *)x);
    rotate(x + latent_dim, cos_sin, rotary_dim);
    write_head(&op->cache, locate(&op->cache, req_index, position), KEYS, 0, x);
}

// Copy cached tokens to other positions, rotating their keys by the distance moved: see `Ops.shift`.
typedef struct {
    KvCache cache;
    const int32_t *sources, *destinations;
    const float *cos_sin;
    i64 tokens, rotary_dim;
} Shift;

OUTLINE void shift(const Shift *op, i64 token) {
    const KvCache *cache = &op->cache;
    const i64 dim = cache->head_dim, size = cache->block_tokens, latent = cache->halves == 1;
    const Location from = {op->sources[token] / size, op->sources[token] % size};
    const Location to = {op->destinations[token] / size, op->destinations[token] % size};
    float x[dim + LANES];
    for (i64 head = 0; head < cache->kv_heads; head++) {
        read_head(cache, from, KEYS, head, x);
        rotate(latent ? x + dim - op->rotary_dim : x, op->cos_sin, op->rotary_dim);
        write_head(cache, to, KEYS, head, x);
        if (latent) continue;
        if (is_staged(cache)) {  // as bytes, since encoding them again could round them again
            memcpy(token_of(cache, to, VALUES, head), token_of(cache, from, VALUES, head), cache->token_bytes);
        } else {
            read_head(cache, from, VALUES, head, x);
            write_head(cache, to, VALUES, head, x);
        }
    }
}
