// Small ops that change a tensor in place. Each task is one row, and rows lie `stride` bytes apart.
#pragma once
#include "norm.h"

typedef struct {
    char *x;
    i64 type, rows, width, stride;
} Rows;

typedef struct {
    Rows own;
    const float *weight;
    i64 group;  // the length of the weight
    double eps;
} GroupRmsNorm;

OUTLINE void group_rms_norm(const GroupRmsNorm *op, i64 row) {
    const Type type = op->own.type;
    float x[op->group + LANES];
    for (i64 first = 0; first < op->own.width; first += op->group) {
        char *group = op->own.x + row * op->own.stride + first * size_of(type);
        read_activations(type, group, op->group, x);
        rms_norm(x, op->weight, op->group, op->eps, type, group);
    }
}

typedef struct {
    Rows own;
    const float *factors;
    const int32_t *indices;  // or null
} ScaleRows;

OUTLINE void scale_rows(const ScaleRows *op, i64 row) {
    const Type type = op->own.type;
    const i64 width = op->own.width, size = size_of(type);
    const float factor = op->factors[op->indices ? op->indices[row] : 0];
    char *x = op->own.x + row * op->own.stride;
    for (i64 i = 0; i < width; i += LANES)
        store_activations(type, x + i * size, load_activations(type, x + i * size, width - i) * factor, width - i);
}

typedef struct {
    Rows own;
    const char *addend;  // contiguous
} AddRows;

OUTLINE void add_rows(const AddRows *op, i64 row) {
    const Type type = op->own.type;
    const i64 width = op->own.width, size = size_of(type);
    char *x = op->own.x + row * op->own.stride;
    for (i64 i = 0; i < width; i += LANES) {
        const vec addend = load_activations(type, op->addend + (row * width + i) * size, width - i);
        store_activations(type, x + i * size, load_activations(type, x + i * size, width - i) + addend, width - i);
    }
}

typedef struct {
    Rows own;
    double cap;
} SoftCap;

OUTLINE void soft_cap(const SoftCap *op, i64 row) {
    const Type type = op->own.type;
    const i64 width = op->own.width, size = size_of(type);
    const float cap = op->cap, slope = -2 / op->cap;
    char *x = op->own.x + row * op->own.stride;
    for (i64 i = 0; i < width; i += LANES) {
        // tanh(|u|) = (1 - e) / (1 + e), where e = exp(-2 |u|) cannot overflow.
        const vec v = load_activations(type, x + i * size, width - i), e = vexp(choose(v < 0.0f, -v, v) * slope);
        const vec magnitude = (1.0f - e) / (1.0f + e) * cap;
        store_activations(type, x + i * size, choose(v < 0.0f, -magnitude, magnitude), width - i);
    }
}
