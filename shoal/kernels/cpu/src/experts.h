// A mixture of experts as a grouped matmul: group the visits, two linear layers, and a sum for each row.
//
// A visit is a row and one of its experts. Visits are put in their experts' order, so that each panel of
// weights is read once, by a task that takes it through all of that expert's rows.
#pragma once
#include "linear.h"

typedef struct {
    int32_t expert, first, count;  // places in the order of visits
} Group;

typedef struct {
    const int32_t *chosen;  // [rows, per_row]
    int32_t *places;        // [rows, per_row]: where each visit comes in the order
    int32_t *sources;       // the row at each place
    Group *groups;          // the experts that are visited, then empty groups up to `most_groups`
    i64 rows, per_row, experts, most_groups;
} Grouping;

OUTLINE void group_by_expert(const Grouping *op, i64 task) {
    const i64 visits = op->rows * op->per_row;
    int32_t next[op->experts];
    memset(next, 0, sizeof next);
    memset(op->groups, 0, op->most_groups * sizeof(Group));
    for (i64 visit = 0; visit < visits; visit++) next[op->chosen[visit]]++;
    for (int32_t expert = 0, first = 0, group = 0; expert < op->experts; expert++) {
        const int32_t count = next[expert];
        if (count) op->groups[group++] = (Group){expert, first, count};
        next[expert] = first, first += count;
    }
    for (i64 visit = 0; visit < visits; visit++) {
        op->places[visit] = next[op->chosen[visit]]++;
        op->sources[op->places[visit]] = visit / op->per_row;
    }
}

typedef struct {
    Linear first;  // with the first expert's weights, and a row for each place
    const Group *groups;
    i64 most_groups;
} ExpertLinear;

static i64 expert_linear_tasks(const ExpertLinear *op) { return op->most_groups * panel_count(&op->first); }

OUTLINE void expert_linear(const ExpertLinear *op, i64 task) {
    const i64 panels = panel_count(&op->first);
    const Group group = op->groups[task / panels];
    if (!group.count) return;
    Linear own = op->first;
    own.weights += group.expert * matrix_bytes(&own);
    linear_panel(&own, task % panels, group.first, group.count);
}

typedef struct {
    const char *updates;  // a row for each place
    const int32_t *places;
    const float *weights;
    char *out;
    i64 activations, rows, width, per_row, add;
} SumExperts;

OUTLINE void sum_experts(const SumExperts *op, i64 row) {
    const Type type = op->activations;
    const i64 width = op->width, size = size_of(type);
    for (i64 i = 0; i < width; i += LANES) {
        vec total = splat(0);
        for (i64 visit = row * op->per_row; visit < (row + 1) * op->per_row; visit++) {
            const char *update = op->updates + (op->places[visit] * width + i) * size;
            total = fused(load_activations(type, update, width - i), splat(op->weights[visit]), total);
        }
        char *out = op->out + (row * width + i) * size;
        if (op->add) total += load_activations(type, out, width - i);
        store_activations(type, out, total, width - i);
    }
}
