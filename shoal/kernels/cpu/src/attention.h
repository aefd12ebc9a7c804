// Attention over pages, a segment at a time.
//
// A token's score lies at its place in the segment, so it meets the same lane and the same order of sums
// whoever else is in the tile. What a neighbour sees and a query does not adds exact zeros.
#pragma once
#include "segment.h"

#define QUERIES_PER_TASK 96  // (token, head) pairs that share one pass over a context

typedef struct {
    Batch batch;
    Pages pages;
    const char *queries;
    char *out, *scratch;     // scratch is [threads, staging_bytes], where pages are staged
    const int32_t *lengths;  // or null
    const float *bias;       // or null
    i64 query_stride;        // in bytes
    i64 heads, value_dim, reach, window, sinks;
    i64 parts;  // into which the heads of a group are cut, where threads would be idle otherwise
    double scale;
} Attention;

// One head of one token, and its softmax over the segments merged so far.
typedef struct {
    const char *vector;
    const float *bias;         // its head's entry for a distance of 0, or null
    i64 position, first, end;  // it sees the keys below `end` that are sinks, or from `first` on
    float peak, mass, *sum;
} Query;

typedef float Scores[SEGMENT + PANEL];

// scores[r][t] = query r . key t, for at least the tokens of the spans. Where a page is narrower than a vector,
// the next store covers the lanes that are too many.
INLINE void score(int rows, Type type, i64 dim, const Segment *at, const Spans *spans, const Query *queries,
                  Scores scores[]) {
    const char *left[TILE_ROWS], *right[TILE_VECS];
    UNROLLED (int r = 0; r < rows; r++) left[r] = queries[r].vector;
    const i64 step = MIN(LANES, at->page_tokens);
    Prefetch ahead = {left[0]};
    ROLLED (int span = 0; span < 2; span++)
        for (i64 t = spans->from[span] & -step, end = spans->to[span]; t < end; t += TILE_VECS * step) {
            UNROLLED (int c = 0; c < TILE_VECS; c++) {
                const i64 own = MIN(t + c * step, (end - 1) & -step);
                right[c] = page_in(at, KEYS, own) + token_in_page(at, own) * column_bytes(type);
            }
            Tile sums;
            clear_tile(rows, sums);
            if (!token_in_page(at, t)) ahead = (Prefetch){page_in(at, VALUES, t), at->fetched_bytes};
            multiply(rows, type, sums, left, 0, dim, right, at->page_tokens * column_bytes(type), &ahead);
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int c = 0; c < TILE_VECS; c++) store(scores[r] + t + c * step, sums[r][c]);
        }
}

// The bias of the LANES keys from that distance on.
INLINE vec bias_at(const float *bias, i64 reach, i64 distance) {
    if (distance >= reach) return splat(bias[reach]);
    if (distance + LANES <= -reach) return splat(bias[-reach]);
    if (distance >= -reach && distance + LANES <= reach) return load(bias + distance);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = bias[CLAMP(distance + i, -reach, reach)];
    return load(lanes);
}

// Turn the spans' scores into weights, zero for what the query does not see, and merge their mass into it.
// Its sum must then become sum * factors[0] + (weights . values) * factors[1].
OUTLINE void soften(const Attention *op, Query *query, i64 start, const Spans *spans, float *scores, char *weights,
                    float factors[2]) {
    const Type activations = activation_type(op->pages.type);
    const i64 low = spans->to[0] ? 0 : spans->from[1] & -LANES, high = spans->to[1];
    const i64 end = CLAMP(query->end - start, low, high), first = CLAMP(query->first - start, low, end);
    const i64 sinks = CLAMP(op->sinks - start, low, end);
    if (sinks == low && first == end) {
        memset(weights, 0, SEGMENT * size_of(activations));
        factors[0] = 1, factors[1] = 0;
        return;
    }
    float scale = op->scale;
    if (query->bias) {
        for (i64 t = low; t < end; t += LANES) {
            const vec bias = bias_at(query->bias, op->reach, start + t - query->position);
            store(scores + t, fused(load(scores + t), splat(scale), bias));
        }
        scale = 1;
    }
    for (i64 t = sinks; t < first; t++) scores[t] = -INFINITY;
    for (i64 t = end; t < high + LANES; t += LANES) store(scores + t, splat(-INFINITY));
    vec peaks = splat(-INFINITY), masses = splat(0);
    for (i64 t = low; t < end; t += LANES) peaks = vmax(peaks, load(scores + t));
    const float peak = lane_max(peaks) * scale;
    for (i64 t = low; t < high; t += LANES) {
        vec weight = exp_for(activations, load(scores + t), scale, -peak);
        masses += weight;
        store_activations(activations, weights + t * size_of(activations), weight, LANES);
    }
    const float merged = peak > query->peak ? peak : query->peak;
    vec both = vexp((vec){query->peak - merged, peak - merged});
    factors[0] = both[0], factors[1] = both[1];
    query->mass = query->mass * both[0] + lane_sum(masses) * both[1];
    query->peak = merged;
}

// sums = the weights times the spans' values, in the PANEL columns from `column` on.
INLINE void weigh(int rows, Type type, const Segment *at, const Spans *spans, const char *const weights[], i64 column,
                  Tile sums) {
    const i64 width = at->value_width;
    const char *right[TILE_VECS];
    clear_tile(rows, sums);
    ROLLED (int span = 0; span < 2; span++)
        for (i64 t = spans->from[span], end = spans->to[span], next; t < end; t = next) {
            const i64 token = token_in_page(at, t);
            const char *first = page_in(at, VALUES, t) + element_at(type, token, column, width) * size_of(type);
            UNROLLED (int c = 0; c < TILE_VECS; c++) right[c] = first + c * LANES * column_bytes(type);
            next = MIN(t + at->page_tokens - token, end);
            Prefetch ahead = {first, at->fetched_bytes};
            if (ahead.bytes) ahead.next = coming_keys(at, t) + column * at->page_tokens * size_of(type);
            multiply(rows, type, sums, weights, t, next, right, width * column_bytes(type), &ahead);
        }
}

INLINE void attend_tile(int rows, Type type, const Attention *op, const Segment *at, i64 start, const Spans *spans,
                        Query *queries) {
    Scores scores[TILE_ROWS] __attribute__((aligned(CACHE_LINE)));
    float weights[TILE_ROWS][SEGMENT] __attribute__((aligned(CACHE_LINE))), factors[TILE_ROWS][2];
    score(rows, type, op->pages.head_dim, at, spans, queries, scores);
    const char *left[TILE_ROWS];
    UNROLLED (int r = 0; r < rows; r++) {
        soften(op, queries + r, start, spans, scores[r], (char *)weights[r], factors[r]);
        left[r] = (const char *)weights[r];
    }
    for (i64 column = 0; column < op->value_dim; column += PANEL) {
        Tile sums;
        weigh(rows, type, at, spans, left, column, sums);
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int c = 0; c < TILE_VECS; c++) {
                float *sum = queries[r].sum + column + c * LANES;
                store(sum, fused(load(sum), splat(factors[r][0]), sums[r][c] * factors[r][1]));
            }
    }
}

INLINE void attend_typed(Type type, const Attention *op, const Segment *at, i64 start, Query *queries, i64 rows) {
    const Spans spans = spans_of(start, op->sinks, queries[0].first, queries[rows - 1].end);
    if (is_empty(&spans)) return;
    WITH_ROWS(rows, attend_tile, type, op, at, start, &spans, queries);
}

// The queries are in the order of their positions. This thread will probably go on to `next_seat`.
OUTLINE void attend(const Attention *op, i64 seat, i64 next_seat, i64 kv_head, Query *queries, i64 count, i64 thread) {
    const Pages *pages = &op->pages;
    for (i64 start = 0; start < queries[count - 1].end; start += SEGMENT) {
        const Spans spans = spans_of(start, op->sinks, queries[0].first, queries[count - 1].end);
        if (is_empty(&spans)) continue;
        Segment at = is_staged(pages) ? staged_segment(pages, seat, kv_head, start, &spans,
                                                       op->scratch + thread * staging_bytes(pages))
                                      : plain_segment(pages, seat, kv_head, start);
        int32_t coming[SEGMENT / 2];
        if (!is_staged(pages)) {
            list_coming(pages, seat, next_seat, start, queries[count - 1].end, coming);
            at.coming = coming, at.fetched_bytes = PANEL * column_bytes(pages->type);
        }
        for (i64 q = 0; q < count; q += TILE_ROWS, at.fetched_bytes = 0)
            WITH_TYPE(segment_type(pages), attend_typed, op, &at, start, queries + q, MIN(TILE_ROWS, count - q));
    }
}

// The tokens in the run that this row opens, or 0. Runs end at multiples of a power of two, so that none
// crosses a segment's edge.
INLINE i64 run_length(const Batch *batch, i64 row, i64 group) {
    i64 longest = 1, tokens = 1;
    while (2 * longest * group <= QUERIES_PER_TASK) longest *= 2;
#define CONTINUES(r) (batch->seats[r] == batch->seats[(r) - 1] && batch->positions[r] & (longest - 1))
    if (batch->seats[row] < 0 || (row && CONTINUES(row))) return 0;
    while (row + tokens < batch->rows && CONTINUES(row + tokens)) tokens++;
    return tokens;
}

static i64 attention_tasks(const Attention *op) { return op->batch.rows * op->pages.kv_heads * op->parts; }

// A task is a row and a part of a KV head's group. The row that opens a run of tokens does the whole run; the
// others have nothing to do.
OUTLINE void attention(const Attention *op, i64 task, i64 thread) {
    const i64 row = task % op->batch.rows, part = task / op->batch.rows, group = op->heads / op->pages.kv_heads;
    const i64 tokens = run_length(&op->batch, row, group), seat = op->batch.seats[row];
    if (!tokens) return;
    const Type activations = activation_type(op->pages.type);
    const i64 first_head = part * group / op->parts, heads = (part + 1) * group / op->parts - first_head;
    const i64 count = tokens * heads, dim = op->value_dim, size = size_of(activations);
    Query queries[count];
    float sums[count][CEIL_DIV(dim, PANEL) * PANEL] __attribute__((aligned(CACHE_LINE)));
    memset(sums, 0, sizeof sums);
    for (i64 q = 0; q < count; q++) {
        const i64 head = first_head + q % heads, position = op->batch.positions[row + q / heads];
        queries[q] = (Query){
            .vector = op->queries + (row + q / heads) * op->query_stride + head * op->pages.head_dim * size,
            .bias = op->bias ? op->bias + head * (2 * op->reach + 1) + op->reach : NULL,
            .position = position,
            .first = op->window ? position + 1 - op->window : 0,
            .end = op->lengths ? op->lengths[seat] : position + 1,
            .peak = -INFINITY,
            .sum = sums[q],
        };
    }
    const i64 next_seat = row + tokens < op->batch.rows ? MAX(op->batch.seats[row + tokens], 0) : seat;
    attend(op, seat, next_seat, part / op->parts, queries, count, thread);

    const float scale = op->pages.scales[op->pages.halves - 1];
    for (i64 q = 0; q < count; q++) {
        char *out = op->out + ((row + q / heads) * op->heads + first_head + q % heads) * dim * size;
        const float mass = queries[q].mass ? queries[q].mass : 1;  // one that sees nothing gives zeros
        for (i64 i = 0; i < dim; i += LANES)
            store_activations(activations, out + i * size, load(sums[q] + i) / mass * scale, dim - i);
    }
}
