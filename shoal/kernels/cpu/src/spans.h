// Quantises the inputs of a group-quantised linear layer to int16, so that its kernel can multiply integers.
//
// A row becomes a list of *spans*. A span is up to MAX_SPAN inputs of one group, with one scale, so its products sum
// exactly in an int32. Each input is off by at most 2^-16 of its span's largest. A row depends on no other row.
//
// The kernel takes STEP inputs at a time. Where a group ends inside a step, which happens only with group ids, both
// groups' spans have that step, with zeros for the other's inputs.
#pragma once
#include "simd.h"

#define MAX_SPAN 128  // as in quantized.py
#define STEP 8

// The next span follows `values`. One with no steps ends the row.
typedef struct {
    float scale, sum;  // the sum of `values`, which the zero point multiplies
    int32_t group, first_step, steps;
    int16_t values[];  // [steps][STEP], each step in the order in which `code_pairs` gives the weights
} Span;

typedef struct {
    const char *x;
    const int32_t *input_order, *group_ids;  // see `Matrix` in types.py; or null
    char *out;
    i64 activations, bits, rows, inputs, group_size;
    i64 x_stride, out_stride;  // in bytes
} QuantizeInputs;

typedef int16_t Step __attribute__((vector_size(STEP * 2), aligned(2)));

INLINE Step in_pairs(Step x, i64 bits) {
    return bits == 4 ? (Step){x[0], x[4], x[1], x[5], x[2], x[6], x[3], x[7]}
                     : (Step){x[0], x[2], x[1], x[3], x[4], x[6], x[5], x[7]};
}

// Write the span of x [steps * STEP], which is padded with zeros to whole vectors. Returns the next span.
INLINE Span *write_span(Span *span, const float *x, i64 bits, i64 group, i64 first_step, i64 steps) {
    vec peaks = splat(1e-30f), nans = splat(0), sums = splat(0);
    for (i64 i = 0; i < steps * STEP; i += LANES) {
        const vec v = load(x + i);
        peaks = vmax(peaks, vmax(v, -v)), nans = fused(v, splat(0), nans);  // NaN if any input is NaN or infinite
    }
    const float peak = lane_max(peaks), rounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Step rounded[MAX_SPAN / STEP + 2];
    for (i64 i = 0; i < steps * STEP; i += LANES) {
        const vec shifted = fused(load(x + i), splat(32767 / peak), splat(rounder));
        const hvec halves = __builtin_convertvector((uvec)shifted, hvec);
        memcpy((int16_t *)rounded + i, &halves, sizeof halves);
        sums += shifted - rounder;
    }
    *span = (Span){peak * (1.0f / 32767), lane_sum(sums + nans), group, first_step, steps};
    ROLLED (i64 i = 0; i < steps; i++) ((Step *)span->values)[i] = in_pairs(rounded[i], bits);
    return (Span *)(span->values + steps * STEP);
}

INLINE Span *spans_in_order(const QuantizeInputs *op, const char *x, Span *span) {
    const Type type = op->activations;
    const i64 inputs = op->inputs, group_size = op->group_size;
    float values[MAX_SPAN];
    for (i64 group = 0, first = 0; first < inputs; group++)
        for (i64 end = MIN(first + group_size, inputs), count; first < end; first += count) {
            count = MIN(end - first, MAX_SPAN);
            ROLLED (i64 i = 0; i < count; i += LANES)
                store(values + i, load_activations(type, x + (first + i) * size_of(type), count - i));
            span = write_span(span, values, op->bits, group, first / STEP, count / STEP);
        }
    return span;
}

INLINE Span *spans_by_group_id(const QuantizeInputs *op, const char *x, Span *span) {
    const int32_t *order = op->input_order, *ids = op->group_ids;
    for (i64 first = 0, end; first < op->inputs; first = end) {
        float values[MAX_SPAN + 2 * STEP] = {0};
        const i64 start = first / STEP * STEP, limit = MIN(first + MAX_SPAN, op->inputs);
        for (end = first; end < limit && ids[end] == ids[first]; end++)
            if (op->activations == F32) values[end - start] = ((const float *)x)[order[end]];
            else ((uint32_t *)values)[end - start] = (uint32_t)((const uint16_t *)x)[order[end]] << 16;
        span = write_span(span, values, op->bits, ids[first], start / STEP, CEIL_DIV(end - start, STEP));
    }
    return span;
}

OUTLINE void quantize_inputs(const QuantizeInputs *op, i64 row) {
    const char *x = op->x + row * op->x_stride;
    Span *first = (Span *)(op->out + row * op->out_stride);
    (op->input_order ? spans_by_group_id(op, x, first) : spans_in_order(op, x, first))->steps = 0;
}
