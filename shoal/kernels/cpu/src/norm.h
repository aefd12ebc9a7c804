// RMS normalisation.
#pragma once
#include "simd.h"

typedef struct {
    float *residual;
    const char *delta;  // or null
    const float *weight;
    char *out;
    i64 activations, rows, width;
    double eps;
} AddRmsNorm;

INLINE float sum_of_squares(const float *x, i64 width) {
    vec squares = splat(0);
    for (i64 i = 0; i < width; i += LANES) {
        vec v = load_rest(x + i, width - i, 0);
        squares = fused(v, v, squares);
    }
    return lane_sum(squares);
}

OUTLINE void rms_norm(const float *x, const float *weight, i64 width, float eps, Type out_type, char *out) {
    const float scale = 1 / sqrtf(sum_of_squares(x, width) / width + eps);
    for (i64 i = 0; i < width; i += LANES) {
        vec v = load_rest(x + i, width - i, 0) * scale * load_rest(weight + i, width - i, 0);
        store_activations(out_type, out + i * size_of(out_type), v, width - i);
    }
}

OUTLINE void add_rms_norm(const AddRmsNorm *op, i64 row) {
    const i64 width = op->width, size = size_of(op->activations);
    float *x = op->residual + row * width;
    for (i64 i = 0; op->delta && i < width; i += LANES) {
        vec delta = load_activations(op->activations, op->delta + (row * width + i) * size, width - i);
        store_activations(F32, x + i, load_rest(x + i, width - i, 0) + delta, width - i);
    }
    rms_norm(x, op->weight, width, op->eps, op->activations, op->out + row * width * size);
}

typedef struct {
    char *x;
    const float *weight;
    i64 activations, rows, width;
    double eps;
} RmsNorm;

OUTLINE void rms_norm_in_place(const RmsNorm *op, i64 row) {
    char *own = op->x + row * op->width * size_of(op->activations);
    float x[op->width + LANES];
    read_activations(op->activations, own, op->width, x);
    rms_norm(x, op->weight, op->width, op->eps, op->activations, own);
}
