// MoE routing: choosing each row's top-k experts, and their weights.
#pragma once
#include <float.h>

#include "activation.h"

typedef struct {
    const float *logits, *bias;  // the bias may be null
    int32_t *topk_ids;
    float *weights;
    i64 rows, experts, top_k, sigmoid, groups, kept_groups, group_best, normalise;
    double scale;
} Route;

// Experts are chosen by priority: the score plus the bias. A priority is never below WORST until it is taken, so the
// chosen experts differ whatever the logits are.
#define WORST (-FLT_MAX)
#define TAKEN (-INFINITY)

// Mark the `count` highest priorities as taken, the first of equals first, and return their sum.
OUTLINE float take_best(float *priorities, i64 length, i64 count) {
    float total = 0;
    while (count--) {
        const float best = largest(priorities, length);
        i64 i = 0;
        while (priorities[i] != best) i++;
        priorities[i] = TAKEN, total += best;
    }
    return total;
}

INLINE void mask_groups(const Route *op, float *priorities) {
    const i64 size = op->experts / op->groups;
    float groups[op->groups], members[size];
    for (i64 g = 0; g < op->groups; g++) {
        memcpy(members, priorities + g * size, sizeof members);
        groups[g] = fmaxf(take_best(members, size, op->group_best), WORST);
    }
    take_best(groups, op->groups, op->kept_groups);
    for (i64 g = 0; g < op->groups; g++)
        for (i64 i = 0; groups[g] != TAKEN && i < size; i++) priorities[g * size + i] = WORST;
}

OUTLINE void route(const Route *op, i64 row) {
    const i64 experts = op->experts;
    const float *logits = op->logits + row * experts, peak = largest(logits, experts);
    float scores[experts + LANES], priorities[experts + LANES];
    vec masses = splat(0);
    for (i64 i = 0; i < experts; i += LANES) {
        const vec x = load_rest(logits + i, experts - i, -INFINITY);
        const vec score = op->sigmoid ? times_sigmoid(splat(1), x) : vexp(x - peak);
        store(scores + i, score), masses += score;
    }
    const float mass = op->sigmoid ? 1 : lane_sum(masses);
    for (i64 i = 0; i < experts; i += LANES) {
        const vec score = load(scores + i) / mass;
        const vec priority = op->bias ? score + load_rest(op->bias + i, experts - i, 0) : score;
        store(scores + i, score), store(priorities + i, choose(priority > WORST, priority, splat(WORST)));
    }
    if (op->kept_groups < op->groups) mask_groups(op, priorities);
    take_best(priorities, experts, op->top_k);

    int32_t *topk_ids = op->topk_ids + row * op->top_k;
    float total = 0;
    for (i64 expert = 0, k = 0; expert < experts; expert++)
        if (priorities[expert] == TAKEN) topk_ids[k++] = expert, total += scores[expert];
    const float divisor = op->normalise ? total + 1e-20f : 1, scale = op->scale;
    for (i64 k = 0; k < op->top_k; k++) op->weights[row * op->top_k + k] = scores[topk_ids[k]] / divisor * scale;
}
