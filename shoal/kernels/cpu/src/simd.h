// SIMD primitives. What differs between instruction sets is here; the kernels are written over the type `vec`.
//
// The build turns contraction off, so a multiply and an add are fused only by a call to `fused`. That keeps
// differently unrolled copies of one loop bit-equal.
#pragma once
#include <math.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline, noclone))  // compiled once, however many callers it has
#define UNROLLED _Pragma("GCC unroll 8") for
#define EVERY_LANE _Pragma("GCC unroll 16") for
#define ROLLED _Pragma("GCC unroll 1") for
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CLAMP(x, low, high) MIN(MAX(x, low), high)
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

// A register tile is TILE_ROWS x TILE_VECS accumulators, which with its operands fills the register file.
#define TILE_ROWS 6
#if defined(__AVX512F__)
#define LANES 16
#define TILE_VECS 4
#elif defined(__AVX2__)
#define LANES 8
#define TILE_VECS 2
#elif defined(__aarch64__)
#define LANES 4
#define TILE_VECS 4
#else
#error "Shoal's CPU kernels need AVX2 or 64-bit Arm"
#endif

#ifdef __AVX512BF16__
#define BF16_DOT 1
#else
#define BF16_DOT 0
#endif

typedef int64_t i64;
typedef float vec __attribute__((vector_size(LANES * 4)));
typedef int32_t ivec __attribute__((vector_size(LANES * 4)));
typedef uint32_t uvec __attribute__((vector_size(LANES * 4)));
typedef uint16_t hvec __attribute__((vector_size(LANES * 2)));
typedef enum { F32, F16, BF16 } Type;

#if defined(__AVX512F__)
#include <immintrin.h>
INLINE vec fused(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec vmax(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec load_f16(const void *p) { return _mm512_cvtph_ps(_mm256_loadu_si256(p)); }
INLINE uvec load_u16(const void *p) { return (uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256(p)); }
INLINE hvec load_i8(const void *p) { return (hvec)_mm256_cvtepi8_epi16(_mm_loadu_si128(p)); }
#elif defined(__AVX2__)
#include <immintrin.h>
INLINE vec fused(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec vmax(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec load_f16(const void *p) { return _mm256_cvtph_ps(_mm_loadu_si128(p)); }
INLINE uvec load_u16(const void *p) { return (uvec)_mm256_cvtepu16_epi32(_mm_loadu_si128(p)); }
INLINE hvec load_i8(const void *p) { return (hvec)_mm_cvtepi8_epi16(_mm_loadl_epi64(p)); }
#else
#include <arm_neon.h>
INLINE vec fused(vec a, vec b, vec c) { return vfmaq_f32(c, a, b); }
INLINE vec vmax(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec load_f16(const void *p) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(p))); }
INLINE uvec load_u16(const void *p) { return (uvec)vmovl_u16(vld1_u16(p)); }
INLINE hvec load_i8(const void *p) { return (hvec)vget_low_s16(vmovl_s8(vld1_s8(p))); }
#endif

#ifdef __aarch64__
INLINE uint16_t to_f16(float x) { return vget_lane_u16(vreinterpret_u16_f16(vcvt_f16_f32(vdupq_n_f32(x))), 0); }
INLINE void relax(void) { __asm__ volatile("yield"); }
#else
INLINE uint16_t to_f16(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }
INLINE void relax(void) { _mm_pause(); }
#endif

// For quantised weights:
//   round_to_f16   rounds to the nearest float16
//   add_pairs      adds x[0] times the low half of each lane of `pairs`, and x[1] times the high half, as int16
//   look_up        replaces each byte, which is below 16, with that entry of a table that is repeated to fill a vector
#ifdef __aarch64__
INLINE vec round_to_f16(vec v) { return vcvt_f32_f16(vcvt_f16_f32(v)); }
INLINE uvec look_up(uvec table, uvec bytes) { return (uvec)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes); }
INLINE ivec add_pairs(ivec sums, uvec pairs, const int16_t *x) {
    return vmlal_n_s16(vmlal_n_s16(sums, vmovn_s32((ivec)pairs), x[0]), vshrn_n_s32((ivec)pairs, 16), x[1]);
}
#else
#if LANES == 16
#define WIDE(name) _mm512_##name
typedef __m512i wide;
#else
#define WIDE(name) _mm256_##name
typedef __m256i wide;
#endif
INLINE vec round_to_f16(vec v) { return WIDE(cvtph_ps)(WIDE(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT)); }
INLINE uvec look_up(uvec table, uvec bytes) { return (uvec)WIDE(shuffle_epi8)((wide)table, (wide)bytes); }
INLINE ivec add_pairs(ivec sums, uvec pairs, const int16_t *x) {
    int32_t both;
    memcpy(&both, x, 4);
    return sums + (ivec)WIDE(madd_epi16)((wide)pairs, WIDE(set1_epi32)(both));
}
#endif

// zip_bytes makes two vectors of 16-bit values from their low and their high bytes, and unzip_bytes is its inverse.
// The order of the bytes within a vector is whichever the instruction set does fastest.
#ifdef __aarch64__
INLINE void zip_bytes(uvec low, uvec high, uvec out[2]) {
    const uint8x16x2_t both = vzipq_u8((uint8x16_t)low, (uint8x16_t)high);
    out[0] = (uvec)both.val[0], out[1] = (uvec)both.val[1];
}
INLINE void unzip_bytes(const uvec values[2], uvec *low, uvec *high) {
    const uint8x16x2_t both = vuzpq_u8((uint8x16_t)values[0], (uint8x16_t)values[1]);
    *low = (uvec)both.val[0], *high = (uvec)both.val[1];
}
#else
INLINE void zip_bytes(uvec low, uvec high, uvec out[2]) {
    out[0] = (uvec)WIDE(unpacklo_epi8)((wide)low, (wide)high);
    out[1] = (uvec)WIDE(unpackhi_epi8)((wide)low, (wide)high);
}
INLINE void unzip_bytes(const uvec values[2], uvec *low, uvec *high) {
    *low = (uvec)WIDE(packus_epi16)((wide)(values[0] & 0x00ff00ff), (wide)(values[1] & 0x00ff00ff));
    *high = (uvec)WIDE(packus_epi16)((wide)(values[0] >> 8 & 0x00ff00ff), (wide)(values[1] >> 8 & 0x00ff00ff));
}
#endif

// Keeps a sum of integers in its order. Otherwise the compiler regroups its terms, and runs out of registers.
#ifdef __aarch64__
#define IN_REGISTER(v) __asm__("" : "+w"(v))
#elif LANES == 8 || defined(__AVX512BW__)
#define IN_REGISTER(v) __asm__("" : "+v"(v))
#else
#define IN_REGISTER(v)  // the tests' emulation of AVX-512 has no such registers
#endif

// `fused`, with the result in the register of `sum`. A tile needs all 16 registers of AVX2, and the compiler, left to
// choose the instructions' forms and order, spills some sums in the innermost loop.
INLINE vec accumulate(vec a, vec b, vec sum) {
#if LANES == 8
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return fused(a, b, sum);
#endif
}

INLINE i64 size_of(Type type) { return type == F32 ? 4 : 2; }

// Activations are float32, unless the processor multiplies the weights' own type.
INLINE Type activation_type(Type weights) { return BF16_DOT && weights == BF16 ? BF16 : F32; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }
INLINE void store(void *p, vec v) { memcpy(p, &v, sizeof v); }

INLINE vec load(const void *p) {
    vec v;
    memcpy(&v, p, sizeof v);
    return v;
}

INLINE uvec load_u8(const void *p) {
    const hvec halves = load_i8(p) & 0xff;
    return load_u16(&halves);
}

INLINE ivec lane_ids(void) {
    static const int32_t ids[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (ivec)load(ids);
}

// Load a vector from an array that has `left` values to go. Lanes past its end get `fill`, and are not read.
INLINE vec load_rest(const float *p, i64 left, float fill) {
    if (left >= LANES) return load(p);
    vec v = splat(fill);
    memcpy(&v, p, left * 4);
    return v;
}

INLINE vec swap_lanes(vec v, int distance) {
    vec swapped;
    EVERY_LANE (int i = 0; i < LANES; i++) swapped[i] = v[i ^ distance];
    return swapped;
}

INLINE float lane_sum(vec v) {
    UNROLLED (int distance = LANES / 2; distance; distance /= 2) v += swap_lanes(v, distance);
    return v[0];
}

INLINE float lane_max(vec v) {
    UNROLLED (int distance = LANES / 2; distance; distance /= 2) v = vmax(v, swap_lanes(v, distance));
    return v[0];
}

// Load a vector as `load_rest` does, with NaN as -inf: instruction sets differ on the maximum of a NaN.
INLINE vec load_ordered(const float *x, i64 left) {
    const vec v = load_rest(x, left, -INFINITY);
    return choose(v == v, v, splat(-INFINITY));
}

static float largest(const float *x, i64 count) {
    vec peaks = splat(-INFINITY);
    for (i64 i = 0; i < count; i += LANES) peaks = vmax(peaks, load_ordered(x + i, count - i));
    return lane_max(peaks);
}

// Transpose a LANES x LANES square: swap its two off-diagonal quarters, then those of each quarter, and so on.
INLINE void transpose(vec rows[LANES]) {
    UNROLLED (int distance = LANES / 2; distance; distance /= 2)
        UNROLLED (int pair = 0; pair < LANES / 2; pair++) {
            const int r = pair / distance * 2 * distance + pair % distance;
            const vec upper = rows[r], lower = rows[r + distance];
            const ivec right = (lane_ids() & distance) != 0;
            rows[r] = choose(right, swap_lanes(lower, distance), upper);
            rows[r + distance] = choose(right, lower, swap_lanes(upper, distance));
        }
}

// exp(x) for x <= 88, as 2^n * exp(r) with |r| <= ln(2) / 2. Exactly 0 below -87 and 1 at 0; NaN stays NaN.
INLINE vec vexp(vec x) {
    const vec rounder = splat(0x1.8p23f);  // adding it leaves the nearest integer in the low bits
    vec shifted = fused(x, splat(1.44269504f), rounder), n = shifted - rounder;
    vec r = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
    vec series = fused(r, splat(1.0f / 720), splat(1.0f / 120));
    series = fused(r, fused(r, series, splat(1.0f / 24)), splat(1.0f / 6));
    series = fused(r, fused(r, fused(r, series, splat(0.5f)), splat(1)), splat(1));
    return choose(x < -87.0f, splat(0), series * (vec)(((uvec)shifted + 127) << 23));
}

// exp(x * scale + shift), on its way to becoming an activation of that type. For bfloat16, which rounds by up to
// 4e-3, a cubic that is within 1e-4 does it in a third of the instructions. It too is 0 at -inf and 1 at 0.
INLINE vec exp_for(Type type, vec x, float scale, float shift) {
#if BF16_DOT
    if (type == BF16) {
        const vec power = fused(x, splat(scale * 1.44269504f), splat(shift * 1.44269504f));
        const vec f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // the fraction; 0 of -inf
        const vec slope = fused(f, fused(f, splat(0.07706773f), splat(0.22764424f)), splat(0.69511696f));
        return _mm512_scalef_ps(fused(f, slope, splat(1)), power);
    }
#endif
    return vexp(fused(x, splat(scale), splat(shift)));
}

INLINE uint16_t to_bf16(float x) {
    uint32_t bits;
    memcpy(&bits, &x, 4);
    return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Load a whole vector of that type as float32. It may read past the array, so the memory must end in padding.
INLINE vec load_typed(Type type, const void *p) {
    return type == F32 ? load(p) : type == F16 ? load_f16(p) : (vec)(load_u16(p) << 16);
}

INLINE float get(Type type, const char *array, i64 element) {
    return load_typed(type, array + element * size_of(type))[0];
}

INLINE void put(Type type, char *array, i64 element, float x) {
    if (type == F32) ((float *)array)[element] = x;
    else ((uint16_t *)array)[element] = type == F16 ? to_f16(x) : to_bf16(x);
}

// Store the first min(left, LANES) lanes as activations.
INLINE void store_activations(Type type, void *p, vec v, i64 left) {
#if BF16_DOT
    if (type == BF16) {
        _mm256_mask_storeu_epi16(p, left >= LANES ? 0xffff : (1 << left) - 1, (__m256i)_mm512_cvtneps_pbh(v));
        return;
    }
#endif
    if (left >= LANES) store(p, v);
    else memcpy(p, &v, left * 4);
}

// Load min(left, LANES) activations as float32. The other lanes are 0.
INLINE vec load_activations(Type type, const void *p, i64 left) {
#if BF16_DOT
    if (type == BF16) {
        __m256i halves = _mm256_maskz_loadu_epi16(left >= LANES ? 0xffff : (1 << left) - 1, p);
        return (vec)((uvec)_mm512_cvtepu16_epi32(halves) << 16);
    }
#endif
    return load_rest(p, left, 0);
}

// These two convert `count` activations to and from a float32 array `x`, which has room for LANES more values.
OUTLINE void read_activations(Type type, const char *source, i64 count, float *x) {
    for (i64 i = 0; i < count; i += LANES) store(x + i, load_activations(type, source + i * size_of(type), count - i));
}

OUTLINE void write_activations(Type type, char *out, i64 count, const float *x) {
    for (i64 i = 0; i < count; i += LANES) store_activations(type, out + i * size_of(type), load(x + i), count - i);
}

// Call `body(constant, ...)` with a run-time value turned into a compile-time one, to be specialised on.
#define WITH_TYPE(type, body, ...) \
    ((type) == BF16 ? body(BF16, __VA_ARGS__) : (type) == F16 ? body(F16, __VA_ARGS__) : body(F32, __VA_ARGS__))
#define WITH_ROWS(rows, body, ...)                \
    switch (rows) {                               \
    case 1: body(1, __VA_ARGS__); break;          \
    case 2: body(2, __VA_ARGS__); break;          \
    case 3: body(3, __VA_ARGS__); break;          \
    case 4: body(4, __VA_ARGS__); break;          \
    case 5: body(5, __VA_ARGS__); break;          \
    default: body(TILE_ROWS, __VA_ARGS__); break; \
    }
#define WITH_TYPE_AND_ROWS(type, rows, body, ...)                   \
    if ((type) == BF16) WITH_ROWS(rows, body, BF16, __VA_ARGS__)    \
    else if ((type) == F16) WITH_ROWS(rows, body, F16, __VA_ARGS__) \
    else WITH_ROWS(rows, body, F32, __VA_ARGS__)
