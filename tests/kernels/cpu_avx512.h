// Included ahead of core.c, this builds its AVX-512 code for a processor that has only AVX2.
//
// The compiler splits the wide vectors itself, and the intrinsics are spelt out here lane by lane. One that is
// missing stops the build with "target specific option mismatch", and belongs in this file.
#include <immintrin.h>
#include <math.h>
#include <stdint.h>

#define __AVX512F__ 1
#ifdef WITH_BF16
#define __AVX512BF16__ 1
#endif

typedef uint16_t Halves __attribute__((vector_size(32)));
typedef uint32_t Words __attribute__((vector_size(64)));

#define EMULATED static __attribute__((noinline, unused))
#define EACH_LANE(Type, value)                     \
    Type result;                                   \
    for (int i = 0; i < 16; i++) result[i] = value

static inline float as_float(uint32_t bits) { return (union { uint32_t bits; float x; }){bits}.x; }

// The bfloat16 instructions take and give zero in place of a subnormal.
static inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

#define _mm512_fmadd_ps emulated_fmadd
EMULATED __m512 emulated_fmadd(__m512 a, __m512 b, __m512 c) {
    EACH_LANE(__m512, __builtin_fmaf(a[i], b[i], c[i]));
    return result;
}

#define _mm512_max_ps emulated_max
EMULATED __m512 emulated_max(__m512 a, __m512 b) {
    EACH_LANE(__m512, a[i] > b[i] ? a[i] : b[i]);  // so b, if either is NaN
    return result;
}

#define _mm512_cvtph_ps emulated_from_f16
EMULATED __m512 emulated_from_f16(__m256i x) {
    EACH_LANE(__m512, _cvtsh_ss(((Halves)x)[i]));
    return result;
}

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding) emulated_to_f16(x)
EMULATED __m256i emulated_to_f16(__m512 x) {
    EACH_LANE(Halves, _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT));
    return (__m256i)result;
}

#define _mm512_madd_epi16 emulated_multiply_pairs
EMULATED __m512i emulated_multiply_pairs(__m512i a, __m512i b) {
    const __v32hi x = (__v32hi)a, y = (__v32hi)b;
    EACH_LANE(Words, x[2 * i] * y[2 * i] + x[2 * i + 1] * y[2 * i + 1]);
    return (__m512i)result;
}

// Only as it is called: no index has its top bit set.
#define _mm512_shuffle_epi8 emulated_shuffle
EMULATED __m512i emulated_shuffle(__m512i table, __m512i indices) {
    __v64qi result;
    for (int i = 0; i < 64; i++) result[i] = ((__v64qi)table)[(i & 48) + (((__v64qi)indices)[i] & 15)];
    return (__m512i)result;
}

// These three work within each 16 bytes.
#define _mm512_unpacklo_epi8(a, b) emulated_interleave(a, b, 0)
#define _mm512_unpackhi_epi8(a, b) emulated_interleave(a, b, 8)
EMULATED __m512i emulated_interleave(__m512i a, __m512i b, int first) {
    __v64qi result;
    for (int i = 0; i < 64; i++) result[i] = ((__v64qi)(i & 1 ? b : a))[(i & 48) + first + (i & 15) / 2];
    return (__m512i)result;
}

// Only as it is called: every value fits in a byte.
#define _mm512_packus_epi16 emulated_narrow
EMULATED __m512i emulated_narrow(__m512i a, __m512i b) {
    __v64qi result;
    for (int i = 0; i < 64; i++) result[i] = ((__v32hi)(i & 8 ? b : a))[(i & 48) / 2 + (i & 7)];
    return (__m512i)result;
}

#define _mm512_set1_epi32 emulated_splat
EMULATED __m512i emulated_splat(int x) {
    EACH_LANE(Words, x);
    return (__m512i)result;
}

#define _mm512_cvtepu16_epi32 emulated_widen
EMULATED __m512i emulated_widen(__m256i x) {
    EACH_LANE(Words, ((Halves)x)[i]);
    return (__m512i)result;
}

#define _mm256_maskz_loadu_epi16 emulated_masked_load
EMULATED __m256i emulated_masked_load(__mmask16 mask, const void *p) {
    EACH_LANE(Halves, mask >> i & 1 ? ((const uint16_t *)p)[i] : 0);
    return (__m256i)result;
}

#define _mm256_mask_storeu_epi16 emulated_masked_store
EMULATED void emulated_masked_store(void *p, __mmask16 mask, __m256i x) {
    for (int i = 0; i < 16; i++)
        if (mask >> i & 1) ((uint16_t *)p)[i] = ((Halves)x)[i];
}

static inline uint16_t nearest_even(uint32_t bits) {
    const float x = as_float(bits);
    if (x != x) return bits >> 16 | 0x40;
    return flushed(x) == 0 ? bits >> 16 & 0x8000 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define _mm512_cvtneps_pbh emulated_to_bf16
EMULATED __m256bh emulated_to_bf16(__m512 x) {
    EACH_LANE(Halves, nearest_even(((Words)x)[i]));
    return (__m256bh)result;
}

// The upper halves' product is added first, and each addition rounds.
static inline float add_pair(float sum, uint32_t a, uint32_t b) {
    sum = __builtin_fmaf(flushed(as_float(a & 0xffff0000)), flushed(as_float(b & 0xffff0000)), flushed(sum));
    return flushed(__builtin_fmaf(flushed(as_float(a << 16)), flushed(as_float(b << 16)), flushed(sum)));
}

#define _mm512_dpbf16_ps emulated_dot
EMULATED __m512 emulated_dot(__m512 sums, __m512bh a, __m512bh b) {
    EACH_LANE(__m512, add_pair(sums[i], ((Words)a)[i], ((Words)b)[i]));
    return result;
}

// Only as it is called: what is left above the floor.
#undef _mm512_reduce_ps
#define _mm512_reduce_ps(x, rounding) emulated_fraction(x)
EMULATED __m512 emulated_fraction(__m512 x) {
    EACH_LANE(__m512, isinf(x[i]) ? 0 : x[i] - floorf(x[i]));
    return result;
}

#define _mm512_scalef_ps emulated_scale
EMULATED __m512 emulated_scale(__m512 x, __m512 power) {
    EACH_LANE(__m512, x[i] * exp2(floorf(power[i])));
    return result;
}
