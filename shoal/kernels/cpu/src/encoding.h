// KV cache quantisation to FP8 (E4M3) and NVFP4, byte for byte as `encode` in reference.py.
// Every decoded value fits bfloat16 exactly.
#pragma once
#include "simd.h"

#define NVFP4_GROUP 16  // as in ops.py

typedef enum { PLAIN, FP8, NVFP4 } Encoding;

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return bits;
}

INLINE uint8_t to_fp8(float x) {
    const uint32_t magnitude = bits_of(fabsf(x)), clamped = MIN(magnitude, bits_of(448));
    const uint32_t normal = ((clamped + 0x7ffff + (clamped >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    const uint32_t subnormal = bits_of(fabsf(x) + 0x1p14f) - bits_of(0x1p14f);  // floats there are 2^-9 apart
    return (bits_of(x) >> 24 & 0x80) |
           (magnitude > bits_of(INFINITY) ? 0x7f : magnitude < bits_of(0x1p-6f) ? subnormal : normal);
}

// Moved into a float16, an FP8 value is 256 times too small. The exponent's top bit starts as a copy of the
// sign. The sum's carry reaches that bit from NaN alone, so it ends as 1 for NaN and else as 0.
INLINE vec load_fp8(const uint8_t *p) {
    hvec halves = load_i8(p) << 7;
    halves ^= (halves + 0x80) & 0x4000;
    return load_f16(&halves) * 256.0f;
}

// The value of a group's FP8 scale, indexed by its low seven bits.
#define SCALE(b) ((b) == 127 ? NAN : (b) < 8 ? (b) / 512.0f : (8 + (b) % 8) * (1 << (b) / 8) / 1024.0f)
#define SCALES_4(b) SCALE(b), SCALE(b + 1), SCALE(b + 2), SCALE(b + 3)
#define SCALES_16(b) SCALES_4(b), SCALES_4(b + 4), SCALES_4(b + 8), SCALES_4(b + 12)
#define SCALES_64(b) SCALES_16(b), SCALES_16(b + 16), SCALES_16(b + 32), SCALES_16(b + 48)
static const float scale_values[128] = {SCALES_64(0), SCALES_64(64)};

// Decode values i to i + LANES of a head of `dim` values.
INLINE vec load_nvfp4(const uint8_t *head, i64 dim, i64 i) {
    uint32_t low, high;
    memcpy(&low, head + i / 2, 4), memcpy(&high, head + i / 2 + 4, 4);
    const vec words = choose(lane_ids() < 8, (vec)(low + (uvec){0}), (vec)(high + (uvec){0}));
    const uvec codes = (uvec)words >> (uvec)(lane_ids() & 7) * 4;
    // As a float's exponent and first digit, magnitudes 0 and 0.5 come out as 0.5 and 0.75, and the others right.
    const vec rough = (vec)(((codes & 7) << 22) + bits_of(-0.5f));
    const vec negative = vmax(rough, fused(rough, splat(2), splat(1)));
    return (vec)((uvec)negative ^ (~codes & 8) << 28) * scale_values[head[dim / 2 + i / NVFP4_GROUP] & 127];
}

INLINE void encode_nvfp4(const float *x, i64 dim, uint8_t *head) {
    for (i64 first = 0; first < dim; first += NVFP4_GROUP, x += NVFP4_GROUP) {
        uint32_t peak = 0, codes[NVFP4_GROUP];  // as bits, magnitudes keep their order and NaN is the largest
        for (int i = 0; i < NVFP4_GROUP; i++) peak = MAX(peak, bits_of(fabsf(x[i])));
        float top;
        memcpy(&top, &peak, 4);
        const uint8_t scale = head[dim / 2 + first / NVFP4_GROUP] = to_fp8(top / 6);
        for (int i = 0; i < NVFP4_GROUP; i++) {
            const float magnitude = fabsf(x[i]) / scale_values[scale & 127];
            codes[i] = 8 * (x[i] < 0) + (magnitude > 0.25f) + (magnitude >= 0.75f) + (magnitude > 1.25f) +
                       (magnitude >= 1.75f) + (magnitude > 2.5f) + (magnitude >= 3.5f) + (magnitude > 5);
        }
        for (int i = 0; i < NVFP4_GROUP; i += 2) head[(first + i) / 2] = codes[i] | codes[i + 1] << 4;
    }
}

// Quantise one head from `x`, which is overwritten.
OUTLINE void encode(Encoding encoding, float *restrict x, i64 dim, float scale, uint8_t *restrict head) {
    for (i64 i = 0; i < dim; i++) x[i] /= scale;
    if (encoding == NVFP4) encode_nvfp4(x, dim, head);
    else for (i64 i = 0; i < dim; i++) head[i] = to_fp8(x[i]);
}
