// Gated delta net (linear attention). It runs token by token in prefill as in decode, so the bits do not depend on
// where a step ends.
//
// A task is a sequence and a key head, with the value heads that use that key head: no other task touches their
// channels of the convolution, or their states. A state is stored as strips of [key_dim][STRIP] columns, of which the
// last may be narrower. Columns do not mix, so both passes over a strip are made while it is in the L1 cache.
#pragma once
#include "activation.h"
#include "norm.h"

#define STRIP_VECS 4
#define STRIP (STRIP_VECS * LANES)

typedef struct {
    const char *projected;
    char *out;
    const int32_t *positions, *req_indices, *query_start_loc, *table;
    char *conv_states, *states;
    const float *convolution, *decay_rate, *decay_bias, *norm;
    i64 type, sequences, key_heads, key_dim, value_heads, value_dim, kernel, channels;
    i64 row_stride, conv_stride, state_stride;  // in bytes
    i64 table_stride;
    double eps;
} DeltaNet;

// out = silu(convolution) for `count` channels from `first` on, whose convolution state then takes in this row.
OUTLINE void convolve(const DeltaNet *op, const char *row, char *conv_state, int is_first, i64 first, i64 count,
                      float *out) {
    const Type type = op->type, activations = activation_type(type);
    const i64 size = size_of(type), taps = op->kernel;
    char newest[(count + LANES) * 4], *inputs[taps];  // rounded as the state would store it
    for (i64 tap = 0; tap < taps; tap++) {
        inputs[tap] = tap + 1 < taps ? conv_state + (tap * op->channels + first) * size : newest;
        if (is_first) memset(inputs[tap], 0, count * size);
    }
    read_activations(activations, row + first * size_of(activations), count, out);
    for (i64 i = 0; i < count; i++) put(type, newest, i, out[i]);
    for (i64 i = 0; i < count; i += LANES) {
        vec sum = splat(0);
        for (i64 tap = 0; tap < taps; tap++) {
            const vec weight = load_rest(op->convolution + tap * op->channels + first + i, count - i, 0);
            sum = fused(load_typed(type, inputs[tap] + i * size), weight, sum);
        }
        store(out + i, silu(sum));
    }
    for (i64 tap = 1; tap < taps; tap++) memcpy(inputs[tap - 1], inputs[tap], count * size);
}

// Scale x so that its L2 norm is `length`.
OUTLINE void set_l2_norm(float *x, i64 count, float length) {
    const float scale = length / sqrtf(sum_of_squares(x, count) + 1e-6f);
    for (i64 i = 0; i < count; i += LANES) store(x + i, load(x + i) * scale);
}

typedef struct {
    const float *query, *key;
    float decay, beta;  // the factor on the old state, and the size of the update
} Token;

// Apply one token's delta rule to a strip of the state, and replace the strip's values by its outputs.
INLINE void update_strip(i64 width, i64 key_dim, Token token, float *state, float *values) {
#define EACH_VEC UNROLLED (i64 c = 0, left = width; c < STRIP_VECS; c++, left -= LANES) if (left > 0)
    vec recalled[STRIP_VECS] = {0}, change[STRIP_VECS] = {0}, outputs[STRIP_VECS] = {0};
    for (i64 k = 0; k < key_dim; k++)
        EACH_VEC
            recalled[c] = fused(load_rest(state + k * width + c * LANES, left, 0), splat(token.key[k]), recalled[c]);
    EACH_VEC change[c] = (load(values + c * LANES) - recalled[c] * token.decay) * token.beta;
    for (i64 k = 0; k < key_dim; k++) {
        const vec key = splat(token.key[k]), query = splat(token.query[k]);
        EACH_VEC {
            float *own = state + k * width + c * LANES;
            const vec updated = fused(key, change[c], load_rest(own, left, 0) * token.decay);
            store_activations(F32, own, updated, left);
            outputs[c] = fused(updated, query, outputs[c]);
        }
    }
    EACH_VEC store(values + c * LANES, outputs[c]);
}

INLINE float activation_at(Type type, const char *row, i64 i) {
    return load_activations(type, row + i * size_of(type), 1)[0];
}

// Compute one token of one value head, from its convolved values to its gated norm.
OUTLINE void step_value_head(const DeltaNet *op, i64 row, i64 head, Token token, float *state, float *values) {
    const Type type = activation_type(op->type);
    const i64 dim = op->value_dim, heads = op->value_heads, size = size_of(type);
    const char *gates = op->projected + row * op->row_stride + op->channels * size;
    const float raw = activation_at(type, gates, heads * dim + heads + head) + op->decay_bias[head];
    token.decay = expf(op->decay_rate[head] * (raw > 20 ? raw : log1pf(expf(raw))));
    token.beta = times_sigmoid(splat(1), splat(activation_at(type, gates, heads * dim + head)))[0];
    i64 column = 0;
    for (; column + STRIP <= dim; column += STRIP)
        update_strip(STRIP, op->key_dim, token, state + column * op->key_dim, values + column);
    if (column < dim) update_strip(dim - column, op->key_dim, token, state + column * op->key_dim, values + column);
    rms_norm(values, op->norm, dim, op->eps, F32, (char *)values);
    for (i64 i = 0; i < dim; i += LANES) {
        const vec gate = silu(load_activations(type, gates + (head * dim + i) * size, dim - i));
        store_activations(type, op->out + ((row * heads + head) * dim + i) * size, load(values + i) * gate, dim - i);
    }
}

OUTLINE void delta_net(const DeltaNet *op, i64 task) {
    const i64 sequence = task / op->key_heads, key_head = task % op->key_heads, group = op->value_heads / op->key_heads;
    const i64 key_dim = op->key_dim, value_dim = op->value_dim, keys = op->key_heads * key_dim;
    float query[key_dim + LANES], key[key_dim + LANES], values[value_dim + LANES];
    for (i64 row = op->query_start_loc[sequence]; row < op->query_start_loc[sequence + 1] && op->req_indices[row] >= 0;
         row++) {
        const i64 block_id = op->table[op->req_indices[row] * op->table_stride], is_first = op->positions[row] == 0;
        const char *inputs = op->projected + row * op->row_stride;
        char *conv_state = op->conv_states + block_id * op->conv_stride;
        convolve(op, inputs, conv_state, is_first, key_head * key_dim, key_dim, query);
        convolve(op, inputs, conv_state, is_first, keys + key_head * key_dim, key_dim, key);
        set_l2_norm(query, key_dim, 1 / sqrtf(key_dim));
        set_l2_norm(key, key_dim, 1);
        for (i64 head = key_head * group; head < (key_head + 1) * group; head++) {
            float *state = (float *)(op->states + block_id * op->state_stride) + head * key_dim * value_dim;
            if (is_first) memset(state, 0, key_dim * value_dim * sizeof *state);
            convolve(op, inputs, conv_state, is_first, 2 * keys + head * value_dim, value_dim, values);
            step_value_head(op, row, head, (Token){query, key}, state, values);
        }
    }
}
