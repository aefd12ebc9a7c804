// Rotating queries and keys on their way into pages, and from page to page.
#pragma once
#include "norm.h"
#include "pages.h"

// `turns` holds cosines, then sines.
OUTLINE void rotate(float *restrict x, const float *restrict turns, i64 turning) {
    const i64 half = turning / 2;
    for (i64 i = 0; i < half; i++) {
        const float first = x[i], second = x[half + i], cos = turns[i], sin = turns[half + i];
        x[i] = first * cos - second * sin;
        x[half + i] = second * cos + first * sin;
    }
}

typedef struct {
    Batch batch;
    Pages pages;
    char *qkv;
    const float *rotary;
    i64 heads, turning;
    const float *query_norm, *key_norm;  // or null
    double eps;
} RotateAndStore;

OUTLINE void rotate_and_store(const RotateAndStore *op, i64 row) {
    const Pages *pages = &op->pages;
    const Type activations = activation_type(pages->type);
    const i64 dim = pages->head_dim, seat = op->batch.seats[row], position = op->batch.positions[row];
    const i64 keys = op->heads, values = keys + pages->kv_heads, all = values + pages->kv_heads;
    if (seat < 0) return;
    const Place place = place_of(pages, seat, position);
    float x[dim + LANES];
    for (i64 head = 0; head < all; head++) {
        char *source = op->qkv + (row * all + head) * dim * size_of(activations);
        read_activations(activations, source, dim, x);
        if (head >= values) {
            write_head(pages, place, VALUES, head - values, x);
            continue;
        }
        const float *norm = head < keys ? op->query_norm : op->key_norm;
        if (norm) rms_norm(x, norm, dim, op->eps, F32, (char *)x);
        if (op->turning) rotate(x, op->rotary + position * op->turning, op->turning);
        if (head < keys) write_activations(activations, source, dim, x);
        else write_head(pages, place, KEYS, head - keys, x);
    }
}

typedef struct {
    Batch batch;
    Pages pages;
    char *queries;
    const char *latents;
    const float *rotary, *norm;
    i64 heads, turning;
    double eps;
} RotateAndStoreLatent;

OUTLINE void rotate_and_store_latent(const RotateAndStoreLatent *op, i64 row) {
    const Type activations = activation_type(op->pages.type);
    const i64 dim = op->pages.head_dim, turning = op->turning, rank = dim - turning, size = size_of(activations);
    const i64 seat = op->batch.seats[row], position = op->batch.positions[row];
    if (seat < 0) return;
    const float *turns = op->rotary + position * turning;
    float x[dim + LANES];
    for (i64 head = 0; head < op->heads; head++) {
        char *end = op->queries + ((row * op->heads + head) * dim + rank) * size;
        read_activations(activations, end, turning, x);
        rotate(x, turns, turning);
        write_activations(activations, end, turning, x);
    }
    read_activations(activations, op->latents + row * dim * size, dim, x);
    rms_norm(x, op->norm, rank, op->eps, F32, (char *)x);
    rotate(x + rank, turns, turning);
    write_head(&op->pages, place_of(&op->pages, seat, position), KEYS, 0, x);
}

typedef struct {
    Pages pages;
    const int32_t *sources, *destinations;
    const float *turn;
    i64 tokens, turning;
} Shift;

OUTLINE void shift(const Shift *op, i64 token) {
    const Pages *pages = &op->pages;
    const i64 dim = pages->head_dim, size = pages->page_tokens, latent = pages->halves == 1;
    const Place from = {op->sources[token] / size, op->sources[token] % size};
    const Place to = {op->destinations[token] / size, op->destinations[token] % size};
    float x[dim + LANES];
    for (i64 head = 0; head < pages->kv_heads; head++) {
        read_head(pages, from, KEYS, head, x);
        rotate(latent ? x + dim - op->turning : x, op->turn, op->turning);
        write_head(pages, to, KEYS, head, x);
        if (latent) continue;
        if (is_staged(pages)) {  // as bytes, since encoding them again could round them again
            memcpy(token_of(pages, to, VALUES, head), token_of(pages, from, VALUES, head), pages->token_bytes);
        } else {
            read_head(pages, from, VALUES, head, x);
            write_head(pages, to, VALUES, head, x);
        }
    }
}
