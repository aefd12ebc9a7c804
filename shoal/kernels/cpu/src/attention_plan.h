// The plan of a step's attention: which rows make one task, and which segments of their contexts they have in common.
//
// A run is some consecutive rows of one request. The plan sorts the runs by their block tables, so that requests on one
// prefix are neighbours, and a task reads a segment once for all of its runs that have the same blocks there (cascade
// attention). With a letter for each segment's blocks:
//
//     run   segments   shared
//      0    A B C      0             starts a task. Reads A for runs 0 to 2, B for runs 0 and 1, and C
//      1    A B D E    2 * SEGMENT   reads D and E
//      2    A F        SEGMENT       reads F
//      3    G H        0             starts the next task
//
// Each query still merges its segments from left to right, so sharing changes no bit.
#pragma once
#include <stdlib.h>

#include "segment.h"

#define QUERIES_PER_TASK 96  // (token, head) pairs that share one pass over a context

// As `_RUN_FIELDS` in attention.py.
typedef struct {
    i64 row, tokens;  // no tokens after the last run
    i64 shared;       // the positions that earlier runs of its task read for it: 0 if it starts a task
    i64 prefix_len;   // the positions that it can share: the whole segments that all of its rows see
    i64 blocks;       // how many hold those positions
    const int32_t *block_ids;
} Run;

typedef struct {
    Batch batch;
    KvCache cache;
    const int32_t *lengths;  // each request's number of keys, or null for causal attention
    Run *runs;               // [rows + 1]
    i64 group, window;       // `group` query heads use each KV head
    i64 max_shared_rows;     // in a task of several runs
} PlanAttention;

INLINE i64 common_blocks(const Run *a, const Run *b) {
    i64 count = 0;
    while (count < MIN(a->blocks, b->blocks) && a->block_ids[count] == b->block_ids[count]) count++;
    return count;
}

static int compare_runs(const void *first, const void *second) {
    const Run *a = first, *b = second;
    const i64 i = common_blocks(a, b);
    if (i < MIN(a->blocks, b->blocks)) return a->block_ids[i] < b->block_ids[i] ? -1 : 1;
    return a->prefix_len != b->prefix_len ? a->prefix_len - b->prefix_len : a->row - b->row;
}

// List the step's runs, and return their number. Runs end at multiples of a power of two, so that none crosses a
// segment's edge. Nothing is shared under a sliding window, where a block table need not hold the prefix.
static i64 list_runs(const PlanAttention *op) {
    const int32_t *req_indices = op->batch.req_indices, *positions = op->batch.positions;
    i64 longest = 1, count = 0;
    while (2 * longest * op->group <= QUERIES_PER_TASK) longest *= 2;
    for (i64 row = 0; row < op->batch.rows; row++) {
        const i64 req_index = req_indices[row];
        if (req_index < 0) continue;
        if (row && req_index == req_indices[row - 1] && positions[row] % longest) {
            op->runs[count - 1].tokens++;
            continue;
        }
        const i64 prefix_len = op->window ? 0 : (op->lengths ? op->lengths[req_index] : positions[row] + 1) & -SEGMENT;
        op->runs[count++] = (Run){
            .row = row,
            .tokens = 1,
            .prefix_len = prefix_len,
            .blocks = CEIL_DIV(prefix_len, op->cache.block_tokens),
            .block_ids = op->cache.table + req_index * op->cache.table_stride,
        };
    }
    return count;
}

OUTLINE void plan_attention(const PlanAttention *op, i64 task) {
    memset(op->runs, 0, (op->batch.rows + 1) * sizeof(Run));
    const i64 count = list_runs(op), max_rows = MIN(op->max_shared_rows, QUERIES_PER_TASK / op->group);
    qsort(op->runs, count, sizeof(Run), compare_runs);
    for (i64 i = 1, task_rows = op->runs[0].tokens; i < count; i++) {
        Run *run = op->runs + i, *previous = run - 1;
        const i64 common = common_blocks(previous, run) * op->cache.block_tokens & -SEGMENT;
        if (task_rows + run->tokens <= max_rows) run->shared = MIN(common, MIN(previous->prefix_len, run->prefix_len));
        task_rows = (run->shared ? task_rows : 0) + run->tokens;
    }
}
