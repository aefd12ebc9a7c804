// MoE as a grouped matmul: sort the pairs by expert, apply two linear layers, and sum each row's results.
//
// A pair is a row and one of its experts. With the pairs sorted, each panel of weights is read once, by a task that
// multiplies it by all of that expert's rows.
#pragma once
#include "linear.h"

typedef struct {
    int32_t expert, first, count;  // one expert's range of the sorted pairs
} Group;

typedef struct {
    const int32_t *topk_ids;  // [rows, per_row]
    int32_t *sorted_index;    // [rows, per_row]: each pair's index after sorting
    int32_t *source_rows;     // the row of each sorted pair
    Group *groups;            // the experts that have a row, then empty groups up to `max_groups`
    i64 rows, top_k, experts, max_groups;
} Grouping;

OUTLINE void group_by_expert(const Grouping *op, i64 task) {
    const i64 pairs = op->rows * op->top_k;
    int32_t next[op->experts];
    memset(next, 0, sizeof next);
    memset(op->groups, 0, op->max_groups * sizeof(Group));
    for (i64 pair = 0; pair < pairs; pair++) next[op->topk_ids[pair]]++;
    for (int32_t expert = 0, first = 0, group = 0; expert < op->experts; expert++) {
        const int32_t count = next[expert];
        if (count) op->groups[group++] = (Group){expert, first, count};
        next[expert] = first, first += count;
    }
    for (i64 pair = 0; pair < pairs; pair++) {
        op->sorted_index[pair] = next[op->topk_ids[pair]]++;
        op->source_rows[op->sorted_index[pair]] = pair / op->top_k;
    }
}

typedef struct {
    Linear first;  // with the first expert's weights, and a row for each sorted pair
    const Group *groups;
    i64 max_groups;
} ExpertLinear;

static i64 expert_linear_tasks(const ExpertLinear *op) { return op->max_groups * panel_count(&op->first); }

OUTLINE void expert_linear(const ExpertLinear *op, i64 task) {
    const i64 panels = panel_count(&op->first);
    const Group group = op->groups[task / panels];
    if (!group.count) return;
    Linear own = op->first;
    select_matrix(&own, group.expert);
    linear_panel(&own, task % panels, group.first, group.count);
}

typedef struct {
    QuantizeInputs first;  // with the first expert's order of inputs, and a row for each sorted pair
    const int32_t *source_rows;
    const Group *groups;
} QuantizeExpertInputs;

OUTLINE void quantize_expert_inputs(const QuantizeExpertInputs *op, i64 pair) {
    QuantizeInputs own = op->first;
    if (own.input_order) {
        const Group *group = op->groups;
        while (pair >= group->first + group->count) group++;
        own.input_order += group->expert * own.inputs, own.group_ids += group->expert * own.inputs;
    }
    own.x += (op->source_rows ? op->source_rows[pair] : pair) * own.x_stride;
    own.out += pair * own.out_stride;
    quantize_inputs(&own, 0);
}

typedef struct {
    const char *updates;  // a row for each sorted pair
    const int32_t *sorted_index;
    const float *weights;
    char *out;
    i64 activations, rows, width, top_k, add;
} SumExperts;

OUTLINE void sum_experts(const SumExperts *op, i64 row) {
    const Type type = op->activations;
    const i64 width = op->width, size = size_of(type);
    for (i64 i = 0; i < width; i += LANES) {
        vec total = splat(0);
        for (i64 pair = row * op->top_k; pair < (row + 1) * op->top_k; pair++) {
            const char *update = op->updates + (op->sorted_index[pair] * width + i) * size;
            total = fused(load_activations(type, update, width - i), splat(op->weights[pair]), total);
        }
        char *out = op->out + (row * width + i) * size;
        if (op->add) total += load_activations(type, out, width - i);
        store_activations(type, out, total, width - i);
    }
}
