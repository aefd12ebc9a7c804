// FP8 (E4M3) and NVFP4, byte for byte as `encode` in reference.py. Every decoded value fits bfloat16 exactly.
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
    const uint32_t size = bits_of(fabsf(x)), clamped = MIN(size, bits_of(448));
    const uint32_t normal = ((clamped + 0x7ffff + (clamped >> 20 & 1)) >> 20) - ((127 - 7) << 3);
    const uint32_t subnormal = bits_of(fabsf(x) + 0x1p14f) - bits_of(0x1p14f);  // floats there are 2^-9 apart
    return (bits_of(x) >> 24 & 0x80) | (size > bits_of(INFINITY) ? 0x7f : size < bits_of(0x1p-6f) ? subnormal : normal);
}

// Moved into a float16, an FP8 value is 256 times too small. The exponent's top bit starts as a copy of the
// sign. The sum's carry reaches that bit from NaN alone, so it ends as 1 for NaN and else as 0.
INLINE vec load_fp8(const uint8_t *p) {
    hvec halves = load_i8(p) << 7;
    halves ^= (halves + 0x80) & 0x4000;
    return load_f16(&halves) * 256.0f;
}

// What a group's scale stands for, by its low seven bits.
#define STEP(b) ((b) == 127 ? NAN : (b) < 8 ? (b) / 512.0f : (8 + (b) % 8) * (1 << (b) / 8) / 1024.0f)
#define STEPS_4(b) STEP(b), STEP(b + 1), STEP(b + 2), STEP(b + 3)
#define STEPS_16(b) STEPS_4(b), STEPS_4(b + 4), STEPS_4(b + 8), STEPS_4(b + 12)
#define STEPS_64(b) STEPS_16(b), STEPS_16(b + 16), STEPS_16(b + 32), STEPS_16(b + 48)
static const float steps[128] = {STEPS_64(0), STEPS_64(64)};

// Values i to i + LANES of a head of `dim`.
INLINE vec load_nvfp4(const uint8_t *head, i64 dim, i64 i) {
    uint32_t low, high;
    memcpy(&low, head + i / 2, 4), memcpy(&high, head + i / 2 + 4, 4);
    const vec words = choose(lane_ids() < 8, (vec)(low + (uvec){0}), (vec)(high + (uvec){0}));
    const uvec codes = (uvec)words >> (uvec)(lane_ids() & 7) * 4;
    // As a float's exponent and first digit, the sizes 0 and 0.5 come out as 0.5 and 0.75, and the others right.
    const vec rough = (vec)(((codes & 7) << 22) + bits_of(-0.5f));
    const vec negative = vmax(rough, fused(rough, splat(2), splat(1)));
    return (vec)((uvec)negative ^ (~codes & 8) << 28) * steps[head[dim / 2 + i / NVFP4_GROUP] & 127];
}

INLINE void encode_nvfp4(const float *x, i64 dim, uint8_t *head) {
    for (i64 first = 0; first < dim; first += NVFP4_GROUP, x += NVFP4_GROUP) {
        uint32_t peak = 0, codes[NVFP4_GROUP];  // as bits, sizes keep their order and NaN is the largest
        for (int i = 0; i < NVFP4_GROUP; i++) peak = MAX(peak, bits_of(fabsf(x[i])));
        float top;
        memcpy(&top, &peak, 4);
        const uint8_t scale = head[dim / 2 + first / NVFP4_GROUP] = to_fp8(top / 6);
        for (int i = 0; i < NVFP4_GROUP; i++) {
            const float size = fabsf(x[i]) / steps[scale & 127];
            codes[i] = 8 * (x[i] < 0) + (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                       (size > 2.5f) + (size >= 3.5f) + (size > 5);
        }
        for (int i = 0; i < NVFP4_GROUP; i += 2) head[(first + i) / 2] = codes[i] | codes[i + 1] << 4;
    }
}

// `x` is overwritten.
OUTLINE void encode(Encoding encoding, float *restrict x, i64 dim, float scale, uint8_t *restrict head) {
    for (i64 i = 0; i < dim; i++) x[i] /= scale;
    if (encoding == NVFP4) encode_nvfp4(x, dim, head);
    else for (i64 i = 0; i < dim; i++) head[i] = to_fp8(x[i]);
}
