// Activation functions. NaN stays NaN in each.
#pragma once
#include "simd.h"

typedef enum { IDENTITY, SILU, GELU, RELU, CLAMPED_SWIGLU, GELU_ERF } Activation;

#define SWIGLU_ALPHA 1.702f  // as in types.py
#define SWIGLU_LIMIT 7.0f

INLINE vec times_sigmoid(vec x, vec gate) { return x / (1.0f + vexp(-vmax(splat(-80), gate))); }
INLINE vec silu(vec x) { return times_sigmoid(x, x); }

INLINE vec at_most(vec x, float limit) { return choose(x > limit, splat(limit), x); }

// x times the normal distribution function, by formula 7.1.26 of Abramowitz and Stegun, whose error is below 1e-7.
INLINE vec gelu_erf(vec x) {
    const vec t = 1.0f / fused(vmax(x, -x), splat(0.3275911f * 0.70710678f), splat(1));
    vec series = fused(t, fused(t, splat(1.061405429f), splat(-1.453152027f)), splat(1.421413741f));
    series = fused(t, fused(t, series, splat(-0.284496736f)), splat(0.254829592f));
    const vec tail = 0.5f * t * series * vexp(-0.5f * x * x);
    return x * choose(x < 0.0f, tail, 1.0f - tail);
}

INLINE vec activate(Activation activation, vec x) {
    switch (activation) {
    case SILU: return silu(x);
    // The tanh form, since (1 + tanh(u)) / 2 = sigmoid(2 u).
    case GELU: return times_sigmoid(x, x * fused(x * x, splat(1.59576912f * 0.044715f), splat(1.59576912f)));
    case RELU: return choose(x < 0.0f, splat(0), x);
    case CLAMPED_SWIGLU: return times_sigmoid(at_most(x, SWIGLU_LIMIT), at_most(x, SWIGLU_LIMIT) * SWIGLU_ALPHA);
    case GELU_ERF: return gelu_erf(x);
    default: return x;
    }
}

// What a gated layer's activated gate is multiplied by.
INLINE vec activate_up(Activation activation, vec up) {
    return activation == CLAMPED_SWIGLU ? 1.0f - at_most(-at_most(up, SWIGLU_LIMIT), SWIGLU_LIMIT) : up;
}

typedef struct {
    char *x;
    const char *gate;
    i64 activations, rows, width, gates;  // `width` gates to a row, or one
} SigmoidGate;

OUTLINE void sigmoid_gate(const SigmoidGate *op, i64 row) {
    const Type type = op->activations;
    const i64 width = op->width, size = size_of(type);
    char *x = op->x + row * width * size;
    const char *gates = op->gate + row * op->gates * size;
    const vec first = splat(load_activations(type, gates, 1)[0]);
    for (i64 i = 0; i < width; i += LANES) {
        const vec gate = op->gates == 1 ? first : load_activations(type, gates + i * size, width - i);
        const vec gated = times_sigmoid(load_activations(type, x + i * size, width - i), gate);
        store_activations(type, x + i * size, gated, width - i);
    }
}
