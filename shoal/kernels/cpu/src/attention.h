// Paged attention, one segment of the context at a time.
//
// A key's score is kept at the key's offset in its segment, so it meets the same lane and the same order of sums
// whichever queries are in the tile. A key that only the tile's other queries see adds exact zeros.
#pragma once
#include "attention_plan.h"

typedef struct {
    Batch batch;
    KvCache cache;
    const Run *runs;           // from `plan_attention`
    const char *queries;
    char *out, *scratch;       // scratch is [threads, staging_bytes], for a cache that is staged
    const int32_t *lengths;    // each request's number of keys, or null for causal attention
    const float *bias;         // [heads, 2 * max_distance + 1], or null
    const float *sink_logits;  // [heads], or null. A head's softmax starts with a key of that score and a zero value
    i64 query_stride;          // in bytes
    i64 heads, value_dim, max_distance, window, sinks;
    i64 parts;  // how many tasks divide the query heads of one KV head: more than 1 if threads would be idle
    double scale;
} Attention;

// One head of one token, and its softmax over the segments merged so far.
typedef struct {
    const char *vector;
    char *out;
    const float *bias;             // its head's entry for a distance of 0, or null
    i64 position, first, end;      // it sees the keys below `end` that are sinks, or from `first` on
    float peak, total, *weighted;  // the largest score, the sum of exp(score - peak), and the values weighted by those
} Query;

typedef float Scores[SEGMENT + PANEL];
typedef float Weights[SEGMENT];  // as activations

// scores[r][t] = query r . key t, for at least the tokens of the spans. Where a block is narrower than a vector,
// the next store overwrites the surplus lanes.
INLINE void score_keys(int rows, Type type, i64 dim, const Segment *at, const Spans *spans, const Query *queries,
                       Scores scores[]) {
    const char *left[TILE_ROWS], *right[TILE_VECS];
    UNROLLED (int r = 0; r < rows; r++) left[r] = queries[r].vector;
    const i64 step = MIN(LANES, at->block_tokens);
    Prefetch ahead = {left[0]};
    ROLLED (int span = 0; span < 2; span++)
        for (i64 t = spans->from[span] & -step, end = spans->to[span]; t < end; t += TILE_VECS * step) {
            UNROLLED (int c = 0; c < TILE_VECS; c++) {
                const i64 own = MIN(t + c * step, (end - 1) & -step);
                right[c] = head_tile_at(at, KEYS, own) + offset_in_block(at, own) * column_bytes(type);
            }
            Tile sums;
            clear_tile(rows, sums);
            if (!offset_in_block(at, t)) ahead = (Prefetch){head_tile_at(at, VALUES, t), at->fetched_bytes};
            multiply(rows, type, sums, left, 0, dim, right, at->block_tokens * column_bytes(type), &ahead);
            UNROLLED (int r = 0; r < rows; r++)
                UNROLLED (int c = 0; c < TILE_VECS; c++) store(scores[r] + t + c * step, sums[r][c]);
        }
}

// The relative position bias of the LANES keys from that distance on.
INLINE vec bias_at(const float *bias, i64 max_distance, i64 distance) {
    if (distance >= max_distance) return splat(bias[max_distance]);
    if (distance + LANES <= -max_distance) return splat(bias[-max_distance]);
    if (distance >= -max_distance && distance + LANES <= max_distance) return load(bias + distance);
    float lanes[LANES];
    for (int i = 0; i < LANES; i++) lanes[i] = bias[CLAMP(distance + i, -max_distance, max_distance)];
    return load(lanes);
}

// Online softmax: convert the spans' scores to weights, which are zero for keys that the query does not see, and update
// its peak and total. The caller must then set weighted = weighted * factors[0] + (weights . values) * factors[1].
OUTLINE void softmax_segment(const Attention *op, Query *query, i64 start, const Spans *spans, float *scores,
                             char *weights, float factors[2]) {
    const Type activations = activation_type(op->cache.type);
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
            const vec bias = bias_at(query->bias, op->max_distance, start + t - query->position);
            store(scores + t, fused(load(scores + t), splat(scale), bias));
        }
        scale = 1;
    }
    for (i64 t = sinks; t < first; t++) scores[t] = -INFINITY;
    for (i64 t = end; t < high + LANES; t += LANES) store(scores + t, splat(-INFINITY));
    vec peaks = splat(-INFINITY), totals = splat(0);
    for (i64 t = low; t < end; t += LANES) peaks = vmax(peaks, load(scores + t));
    const float peak = lane_max(peaks) * scale;
    for (i64 t = low; t < high; t += LANES) {
        vec weight = exp_for(activations, load(scores + t), scale, -peak);
        totals += weight;
        store_activations(activations, weights + t * size_of(activations), weight, LANES);
    }
    const float merged = peak > query->peak ? peak : query->peak;
    vec both = vexp((vec){query->peak - merged, peak - merged});
    factors[0] = both[0], factors[1] = both[1];
    query->total = query->total * both[0] + lane_sum(totals) * both[1];
    query->peak = merged;
}

// weighted = weighted * factors[0] + (weights . the spans' values) * factors[1], for each query.
INLINE void weigh_values(int rows, Type type, i64 dim, const Segment *at, const Spans *spans, const Query *queries,
                         const Weights weights[], const float factors[][2]) {
    const i64 width = at->value_width;
    const char *left[TILE_ROWS], *right[TILE_VECS];
    UNROLLED (int r = 0; r < rows; r++) left[r] = (const char *)weights[r];
    for (i64 column = 0; column < dim; column += PANEL) {
        Tile sums;
        clear_tile(rows, sums);
        ROLLED (int span = 0; span < 2; span++)
            for (i64 t = spans->from[span], end = spans->to[span], next; t < end; t = next) {
                const i64 token = offset_in_block(at, t);
                const char *first = head_tile_at(at, VALUES, t);
                first += element_at(type, token, column, width) * size_of(type);
                UNROLLED (int c = 0; c < TILE_VECS; c++) right[c] = first + c * LANES * column_bytes(type);
                next = MIN(t + at->block_tokens - token, end);
                Prefetch ahead = {first, at->fetched_bytes};
                if (ahead.bytes) ahead.next = upcoming_keys(at, t) + column * at->block_tokens * size_of(type);
                multiply(rows, type, sums, left, t, next, right, width * column_bytes(type), &ahead);
            }
        UNROLLED (int r = 0; r < rows; r++)
            UNROLLED (int c = 0; c < TILE_VECS; c++) {
                float *weighted = queries[r].weighted + column + c * LANES;
                store(weighted, fused(load(weighted), splat(factors[r][0]), sums[r][c] * factors[r][1]));
            }
    }
}

// The two products are functions of their own. Inlined into one, their loops run out of registers.
OUTLINE void score_tile(Type type, i64 rows, i64 dim, const Segment *at, const Spans *spans, const Query *queries,
                        Scores scores[]) {
    WITH_TYPE_AND_ROWS(type, rows, score_keys, dim, at, spans, queries, scores);
}

OUTLINE void weigh_tile(Type type, i64 rows, i64 dim, const Segment *at, const Spans *spans, const Query *queries,
                        const Weights weights[], const float factors[][2]) {
    WITH_TYPE_AND_ROWS(type, rows, weigh_values, dim, at, spans, queries, weights, factors);
}

INLINE void attend_tile(const Attention *op, const Segment *at, i64 start, Query *queries, i64 rows) {
    const Spans spans = spans_of(start, op->sinks, queries[0].first, queries[rows - 1].end);
    if (is_empty(&spans)) return;
    const Type type = segment_type(&op->cache);
    Scores scores[TILE_ROWS] __attribute__((aligned(CACHE_LINE)));
    Weights weights[TILE_ROWS] __attribute__((aligned(CACHE_LINE)));
    float factors[TILE_ROWS][2];
    score_tile(type, rows, op->cache.head_dim, at, &spans, queries, scores);
    for (i64 r = 0; r < rows; r++)
        softmax_segment(op, queries + r, start, &spans, scores[r], (char *)weights[r], factors[r]);
    weigh_tile(type, rows, op->value_dim, at, &spans, queries, weights, factors);
}

// Attention over the segments that a run reads: those from `run->shared` on. `queries` has `heads` queries for each
// row of the run, followed by those of the task's later runs.
OUTLINE void attend(const Attention *op, const Run *run, i64 kv_head, Query *queries, i64 heads, i64 thread) {
    const KvCache *cache = &op->cache;
    const Run *next = run[1].tokens ? run + 1 : run;  // which this thread probably goes on to
    const i64 req_index = op->batch.req_indices[run->row], end = queries[run->tokens * heads - 1].end;
    for (i64 start = run->shared; start < end; start += SEGMENT) {
        const Spans spans = spans_of(start, op->sinks, queries[0].first, end);
        if (is_empty(&spans)) continue;
        Segment at = is_staged(cache) ? staged_segment(cache, req_index, kv_head, start, &spans,
                                                       op->scratch + thread * staging_bytes(cache))
                                      : plain_segment(cache, req_index, kv_head, start);
        int32_t upcoming[SEGMENT / 2];
        if (!is_staged(cache)) {
            list_upcoming(cache, req_index, start, end, op->batch.req_indices[next->row], next->shared, upcoming);
            at.upcoming = upcoming, at.fetched_bytes = PANEL * column_bytes(cache->type);
        }
        i64 count = run->tokens * heads;
        for (const Run *later = run + 1; later->shared > start; later++) count += later->tokens * heads;
        for (i64 q = 0; q < count; q += TILE_ROWS, at.fetched_bytes = 0)
            attend_tile(op, &at, start, queries + q, MIN(TILE_ROWS, count - q));
    }
}

INLINE Query new_query(const Attention *op, i64 row, i64 head, float *weighted) {
    const i64 position = op->batch.positions[row], size = size_of(activation_type(op->cache.type));
    return (Query){
        .vector = op->queries + row * op->query_stride + head * op->cache.head_dim * size,
        .out = op->out + (row * op->heads + head) * op->value_dim * size,
        .bias = op->bias ? op->bias + head * (2 * op->max_distance + 1) + op->max_distance : NULL,
        .position = position,
        .first = op->window ? position + 1 - op->window : 0,
        .end = op->lengths ? op->lengths[op->batch.req_indices[row]] : position + 1,
        .peak = op->sink_logits ? op->sink_logits[head] : -INFINITY,
        .total = op->sink_logits ? 1 : 0,
        .weighted = weighted,
    };
}

INLINE void store_output(const Attention *op, const Query *query) {
    const Type type = activation_type(op->cache.type);
    const float scale = op->cache.scales[op->cache.halves - 1];
    const float total = query->total ? query->total : 1;  // a query that sees no key gives zeros
    for (i64 i = 0, dim = op->value_dim; i < dim; i += LANES)
        store_activations(type, query->out + i * size_of(type), load(query->weighted + i) / total * scale, dim - i);
}

static i64 attention_tasks(const Attention *op) { return op->batch.rows * op->cache.kv_heads * op->parts; }

// There is a task for each entry of the plan and each part of a KV head's query heads, since their number must not
// depend on the plan. Those whose entry starts no task have nothing to do.
OUTLINE void attention(const Attention *op, i64 task, i64 thread) {
    const Run *first = op->runs + task % op->batch.rows, *end = first + 1;
    if (!first->tokens || first->shared) return;
    const i64 part = task / op->batch.rows, group = op->heads / op->cache.kv_heads;
    const i64 first_head = part * group / op->parts, heads = (part + 1) * group / op->parts - first_head;
    i64 count = first->tokens * heads, q = 0;
    for (; end->shared; end++) count += end->tokens * heads;
    Query queries[count];
    float sums[count][CEIL_DIV(op->value_dim, PANEL) * PANEL] __attribute__((aligned(CACHE_LINE)));
    memset(sums, 0, sizeof sums);
    for (const Run *run = first; run < end; run++)
        for (i64 row = run->row; row < run->row + run->tokens; row++)
            for (i64 head = first_head; head < first_head + heads; head++, q++)
                queries[q] = new_query(op, row, head, sums[q]);
    q = 0;
    for (const Run *run = first; run < end; q += run++->tokens * heads)
        attend(op, run, part / op->parts, queries + q, heads, thread);
    for (q = 0; q < count; q++) store_output(op, queries + q);
}
