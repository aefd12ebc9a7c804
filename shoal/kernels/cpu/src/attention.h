// Writing pages and attending over them.
//
// A head's keys and values are both stored as right-hand sides for `multiply`: keys with the tokens as
// columns, values with the tokens as depth. Where a page or a head is narrower than a vector, loads run on
// into whatever follows (the pool ends in slack), and those lanes are dropped.
#pragma once
#include "norm.h"
#include "tile.h"

#define SEGMENT 256           // as in ops.py
#define QUERIES_PER_TASK 96  // (token, head) pairs that share one pass over a context

typedef struct {
    char *qkv;
    const int32_t *positions, *seats, *table;
    char *pool;
    i64 type, rows, heads, kv_heads, head_dim, page_tokens, page_stride, table_stride;
} Paged;

enum { KEYS, VALUES };

INLINE char *head_of(const Paged *op, i64 row, i64 head) {
    return op->qkv + (row * (op->heads + 2 * op->kv_heads) + head) * op->head_dim * size_of(activation_type(op->type));
}

INLINE i64 page_bytes(const Paged *op) { return op->page_tokens * op->head_dim * size_of(op->type); }

INLINE char *page_of(const Paged *op, i64 seat, i64 position, int half, i64 kv_head) {
    i64 slot = op->table[seat * op->table_stride + (position >> __builtin_ctzll(op->page_tokens))];
    return op->pool + slot * op->page_stride + (half * op->kv_heads + kv_head) * page_bytes(op);
}

typedef struct {
    Paged paged;
    const float *rotary, *query_norm, *key_norm;
    double eps;
} RotateAndStore;

INLINE void put(Type type, char *page, i64 element, float x) {
    if (type == F32) ((float *)page)[element] = x;
    else ((uint16_t *)page)[element] = type == F16 ? to_f16(x) : to_bf16(x);
}

INLINE void rotate_typed(Type type, const RotateAndStore *args, i64 row) {
    const Paged op = args->paged;
    const Type activations = activation_type(type);
    const i64 dim = op.head_dim, half = dim / 2, seat = op.seats[row], position = op.positions[row];
    if (seat < 0) return;
    const float *cos = args->rotary + position * dim, *sin = cos + half;
    const i64 token = position & (op.page_tokens - 1);
    float x[dim + LANES], turned[dim + LANES];
    for (i64 head = 0; head < op.heads + 2 * op.kv_heads; head++) {
        char *source = head_of(&op, row, head);
        for (i64 i = 0; i < dim; i += LANES)
            store(x + i, load_activations(activations, source + i * size_of(activations), dim - i));
        if (head >= op.heads + op.kv_heads) {
            char *page = page_of(&op, seat, position, VALUES, head - op.heads - op.kv_heads);
            for (i64 i = 0; i < dim; i++) put(type, page, element_at(type, token, i, dim), x[i]);
            continue;
        }
        const float *norm = head < op.heads ? args->query_norm : args->key_norm;
        if (norm) rms_norm(x, norm, dim, args->eps, F32, (char *)x);
        for (i64 i = 0; i < half; i++) {
            turned[i] = x[i] * cos[i] - x[half + i] * sin[i];
            turned[half + i] = x[half + i] * cos[i] + x[i] * sin[i];
        }
        if (head < op.heads) {
            for (i64 i = 0; i < dim; i += LANES)
                store_activations(activations, source + i * size_of(activations), load(turned + i), dim - i);
        } else {
            char *page = page_of(&op, seat, position, KEYS, head - op.heads);
            for (i64 i = 0; i < dim; i++) put(type, page, element_at(type, i, token, op.page_tokens), turned[i]);
        }
    }
}

static void rotate_and_store(const RotateAndStore *op, i64 row) { WITH_TYPE(op->paged.type, rotate_typed, op, row); }

typedef struct {
    Paged paged;
    char *out;
    double scale;
} Attention;

// One head of one token, and its softmax over the segments merged so far.
typedef struct {
    const char *vector;
    i64 visible;  // tokens of context
    float peak, mass, *sum;
} Query;

typedef struct {
    i64 seat, kv_head, start;
    int cold;  // no earlier tile has pulled it into the cache
} Segment;

// scores[r][t] = query r . key t, for at least the first `count` tokens of the segment.
INLINE void score(int rows, Type type, const Paged *op, Segment at, i64 count, const Query *queries,
                  float scores[][SEGMENT + PANEL]) {
    const char *left[TILE_ROWS], *right[TILE_VECS];
    UNROLLED (int r = 0; r < rows; r++) left[r] = queries[r].vector;
    const i64 step = MIN(LANES, op->page_tokens), last = (count - 1) & -step;
    for (i64 t = 0; t < count; t += TILE_VECS * step) {
        UNROLLED (int c = 0; c < TILE_VECS; c++) {
            i64 position = at.start + MIN(t + c * step, last), token = position & (op->page_tokens - 1);
            right[c] = page_of(op, at.seat, position, KEYS, at.kv_head) + token * column_bytes(type);
        }
        Tile sums;
        clear_tile(rows, sums);
        multiply(rows, type, sums, left, 0, op->head_dim, right, op->page_tokens * column_bytes(type), &(Prefetch){0});
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int c = 0; c < TILE_VECS; c++) store(scores[r] + t + c * step, sums[r][c]);
    }
}

// Turn scores into weights, zero from `visible` up to `count`, and merge their mass into the query.
// Its sum must then become sum * factors[0] + (weights . values) * factors[1].
INLINE void soften(Type activations, Query *query, float *scores, i64 visible, i64 count, float scale,
                   char *weights, float factors[2]) {
    for (i64 t = visible; t < count + LANES; t += LANES) store(scores + t, splat(-INFINITY));
    vec peaks = splat(-INFINITY), masses = splat(0);
    for (i64 t = 0; t < visible; t += LANES) peaks = vmax(peaks, load(scores + t));
    const float peak = lane_max(peaks) * scale;
    for (i64 t = 0; t < count; t += LANES) {
        vec weight = vexp(fused(load(scores + t), splat(scale), splat(-peak)));
        masses += weight;
        store_activations(activations, weights + t * size_of(activations), weight, LANES);
    }
    const float merged = peak > query->peak ? peak : query->peak;
    vec both = vexp((vec){query->peak - merged, peak - merged});
    factors[0] = both[0], factors[1] = both[1];
    query->mass = query->mass * both[0] + lane_sum(masses) * both[1];
    query->peak = merged;
}

INLINE void attend_segment(int rows, Type type, const Attention *args, Segment at, Query *queries) {
    const Paged *op = &args->paged;
    const i64 dim = op->head_dim, count = MIN(SEGMENT, queries[rows - 1].visible - at.start);
    float scores[TILE_ROWS][SEGMENT + PANEL] __attribute__((aligned(CACHE_LINE))), factors[TILE_ROWS][2];
    float weights[TILE_ROWS][SEGMENT] __attribute__((aligned(CACHE_LINE)));
    score(rows, type, op, at, count, queries, scores);
    const char *left[TILE_ROWS], *right[TILE_VECS];
    for (int r = 0; r < rows; r++) {
        i64 visible = MIN(SEGMENT, queries[r].visible - at.start);
        soften(activation_type(type), queries + r, scores[r], visible, count, args->scale, (char *)weights[r], factors[r]);
    }
    UNROLLED (int r = 0; r < rows; r++) left[r] = (const char *)weights[r];
    for (i64 column = 0; column < dim; column += PANEL) {
        Tile sums;
        clear_tile(rows, sums);
        for (i64 t = 0; t < count; t += op->page_tokens) {
            const i64 position = at.start + t, token = position & (op->page_tokens - 1);
            const char *page = page_of(op, at.seat, position, VALUES, at.kv_head);
            UNROLLED (int c = 0; c < TILE_VECS; c++)
                right[c] = page + element_at(type, token, column + c * LANES, dim) * size_of(type);
            multiply(rows, type, sums, left, t, MIN(t + op->page_tokens, count), right, dim * column_bytes(type),
                     &(Prefetch){0});
        }
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int c = 0; c < TILE_VECS; c++) {
                float *sum = queries[r].sum + column + c * LANES;
                store(sum, fused(load(sum), splat(factors[r][0]), sums[r][c] * factors[r][1]));
            }
    }
}

// A task is a row and a KV head. The row that opens a run of tokens does the whole run; the others have
// nothing to do. Runs end at multiples of a power of two, so none crosses a segment's edge.
INLINE void attention_typed(Type type, const Attention *args, i64 task) {
    const Paged *op = &args->paged;
    const i64 row = task % op->rows, kv_head = task / op->rows, group = op->heads / op->kv_heads;
    const i64 seat = op->seats[row], dim = op->head_dim, padded = CEIL_DIV(dim, PANEL) * PANEL;
    i64 run = 1, tokens = 1;
    while (2 * run * group <= QUERIES_PER_TASK) run *= 2;
#define CONTINUES(r) (op->seats[r] == op->seats[(r) - 1] && op->positions[r] & (run - 1))
    if (seat < 0 || (row && CONTINUES(row))) return;
    while (row + tokens < op->rows && CONTINUES(row + tokens)) tokens++;

    const i64 count = tokens * group;
    Query queries[count];
    float sums[count][padded] __attribute__((aligned(CACHE_LINE)));
    memset(sums, 0, sizeof sums);
    for (i64 q = 0; q < count; q++) {
        const char *vector = head_of(op, row + q / group, kv_head * group + q % group);
        queries[q] = (Query){vector, op->positions[row + q / group] + 1, -INFINITY, 0, sums[q]};
    }
    for (i64 start = 0; start < queries[0].visible; start += SEGMENT)
        for (i64 q = 0; q < count; q += TILE_ROWS)
            WITH_ROWS(count - q, attend_segment, type, args, (Segment){seat, kv_head, start, q == 0}, queries + q);

    const Type activations = activation_type(type);
    for (i64 q = 0; q < count; q++) {
        i64 first = ((row + q / group) * op->heads + kv_head * group + q % group) * dim;
        for (i64 i = 0; i < dim; i += LANES)
            store_activations(activations, args->out + (first + i) * size_of(activations),
                              load(sums[q] + i) / queries[q].mass, dim - i);
    }
}

static void attention(const Attention *op, i64 task) { WITH_TYPE(op->paged.type, attention_typed, op, task); }
