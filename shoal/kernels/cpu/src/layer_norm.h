// Layer normalisation, after the addition to the residual (post-norm).
#pragma once
#include "simd.h"

typedef struct {
    float *residual;
    const char *delta;
    const float *weight, *bias;
    char *out;
    i64 delta_type, activations, rows, width;
    double eps;
} AddLayerNorm;

OUTLINE void add_layer_norm(const AddLayerNorm *op, i64 row) {
    const i64 width = op->width, delta_size = size_of(op->delta_type), out_size = size_of(op->activations);
    float *x = op->residual + row * width;
    vec sums = splat(0), squares = splat(0);
    for (i64 i = 0; i < width; i += LANES) {
        vec delta = load_activations(op->delta_type, op->delta + (row * width + i) * delta_size, width - i);
        store_activations(F32, x + i, load_rest(x + i, width - i, 0) + delta, width - i);
        sums += load_rest(x + i, width - i, 0);
    }
    const float mean = lane_sum(sums) / width;
    for (i64 i = 0; i < width; i += LANES) {
        vec centred = load_rest(x + i, width - i, mean) - mean;
        squares = fused(centred, centred, squares);
    }
    const float scale = 1 / sqrtf(lane_sum(squares) / width + (float)op->eps);
    for (i64 i = 0; i < width; i += LANES) {
        const i64 left = width - i;
        vec normed = (load_rest(x + i, left, 0) - mean) * scale;
        vec v = fused(normed, load_rest(op->weight + i, left, 0), load_rest(op->bias + i, left, 0));
        store_activations(F32, x + i, v, left);
        store_activations(op->activations, op->out + (row * width + i) * out_size, v, left);
    }
}
