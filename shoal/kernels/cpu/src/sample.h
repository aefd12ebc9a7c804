// Logsumexp, and sampling with top-k, top-p and min-p. The filters find a threshold on the logits, and sort nothing.
#pragma once
#include "simd.h"

typedef struct {
    const float *logits;
    float *out;
    i64 rows, vocab_size;
} LogSumExp;

OUTLINE void logsumexp(const LogSumExp *op, i64 row) {
    const float *x = op->logits + row * op->vocab_size, peak = largest(x, op->vocab_size);
    vec masses = splat(0);
    for (i64 i = 0; i < op->vocab_size; i += LANES)
        masses += vexp(load_rest(x + i, op->vocab_size - i, -INFINITY) - peak);
    op->out[row] = isinf(peak) ? peak : peak + logf(lane_sum(masses));
}

typedef struct {
    const float *logits, *temperature;
    const int32_t *top_k;
    const float *top_p, *min_p;
    const uint64_t *noise_key;
    int32_t *out;
    float *cutoffs;
    float *scratch;  // [threads, 3, width + LANES]
    i64 rows, vocab_size;
} Sample;

// Map a float's bits to an integer that sorts as the float does. The map is its own inverse.
INLINE int32_t flip(int32_t bits) { return bits < 0 ? bits ^ INT32_MAX : bits; }

INLINE float ranked_float(i64 rank) {
    int32_t bits = flip(rank);
    float x;
    memcpy(&x, &bits, 4);
    return x;
}

// The total weight of the logits at or above `threshold`. Without weights, their number.
INLINE float weight_from(const float *logits, const float *weights, i64 count, float threshold) {
    vec total = splat(0);
    for (i64 i = 0; i < count; i += LANES) {
        vec weight = weights ? load_rest(weights + i, count - i, 0) : splat(1);
        total += choose(load_rest(logits + i, count - i, NAN) >= threshold, weight, splat(0));
    }
    return lane_sum(total);
}

// The highest threshold that keeps at least `target` of the weight, by bisection over a float's 32 bits.
INLINE float find_threshold(const float *logits, const float *weights, i64 count, float target) {
    i64 low = flip(0xff800000), high = 0x7f800000;  // the two infinities
    while (low < high) {
        i64 middle = low + (high - low + 1) / 2;
        float kept = weight_from(logits, weights, count, ranked_float(middle));
        if (!weights && kept == target) return ranked_float(middle);
        if (kept >= target) low = middle;
        else high = middle - 1;
    }
    return ranked_float(low);
}

// A threshold that keeps the top k and few more: the k-th largest among the maxima of disjoint groups.
static float rough_threshold(const float *logits, i64 count, i64 k, float *maxima) {
    const i64 span = 32 * LANES, spans = count / span;
    if (spans * LANES < k) return -INFINITY;
    for (i64 s = 0; s < spans; s++) {
        vec peaks = splat(-INFINITY);
        for (i64 i = 0; i < span; i += LANES) peaks = vmax(peaks, load(logits + s * span + i));
        store(maxima + s * LANES, peaks);
    }
    return find_threshold(maxima, NULL, spans * LANES, k);
}

INLINE uint32_t mix(uint32_t x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
}

OUTLINE void sample(const Sample *op, i64 row, i64 thread) {
    const i64 vocab_size = op->vocab_size, top_k = op->top_k[row];
    const float *all = op->logits + row * vocab_size, peak = largest(all, vocab_size);
    const float temperature = isinf(peak) ? 0 : op->temperature[row];  // then no token has a weight
    float *logits = op->scratch + thread * 3 * (vocab_size + LANES), *weights = logits + vocab_size + LANES;
    int32_t *tokens = (int32_t *)(weights + vocab_size + LANES);

    float threshold =
        temperature == 0 ? peak : top_k < vocab_size ? rough_threshold(all, vocab_size, top_k, weights) : -INFINITY;
    i64 count = 0;
    for (i64 i = 0; i < vocab_size; i += LANES) {
        if (lane_max(load_ordered(all + i, vocab_size - i)) < threshold) continue;
        for (i64 token = i; token < MIN(i + LANES, vocab_size); token++) {
            logits[count] = all[token], tokens[count] = token;
            count += all[token] >= threshold;
        }
    }
    op->out[row] = count ? tokens[0] : 0;
    op->cutoffs[row] = -INFINITY;
    if (temperature == 0) return;

    if (top_k < count) threshold = find_threshold(logits, NULL, count, top_k);
    for (i64 i = 0; i < count; i += LANES) store(weights + i, vexp((load(logits + i) - peak) / temperature));
    if (op->top_p[row] < 1) {
        float target = op->top_p[row] * weight_from(logits, weights, count, threshold);
        threshold = fmaxf(threshold, fminf(peak, find_threshold(logits, weights, count, target)));
    }

    // Min-p is a bound on the weights, so the cutoff is the least logit whose weight reaches it.
    const float min_p = op->min_p[row];
    float least = min_p > 0 ? peak : -INFINITY;
    for (i64 i = 0; min_p > 0 && i < count; i++)
        if (weights[i] >= min_p && logits[i] < least) least = logits[i];
    op->cutoffs[row] = fmaxf(threshold, least);

    // The largest weight / noise wins. Noise exceeds its uniform draw, so few tokens need the logarithm.
    const uint32_t low = op->noise_key[row], high = op->noise_key[row] >> 32;
    float best = 0;
    for (i64 i = 0; i < count; i++) {
        float uniform = MIN(((float)mix(mix(tokens[i] ^ low) + high) + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
        if (weights[i] <= best * uniform || logits[i] < threshold || weights[i] < min_p) continue;
        float ratio = weights[i] / -log1pf(-uniform);
        if (ratio > best) best = ratio, op->out[row] = tokens[i];
    }
}
