// Measures this machine's roofline. `limits THREADS BYTES` prints the peak read bandwidth in bytes/s, and FLOP/s.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#ifdef __AVX512F__
#include <immintrin.h>
#define BYTES 64
#elif defined(__AVX2__)
#define BYTES 32
#else
#define BYTES 16
#endif
typedef float vec __attribute__((vector_size(BYTES)));

#ifdef __AVX512BF16__
#define MULTIPLY_ADD(sum, x) _mm512_dpbf16_ps(sum, (__m512bh)x, (__m512bh)x)
#define FLOPS BYTES
#else
#define MULTIPLY_ADD(sum, x) (sum * x + x)
#define FLOPS (BYTES / 2)
#endif

enum { CHAINS = 12, ITERATIONS = 20000000, STREAMS = 4, ROUNDS = 20 };
volatile float sink = 0.5f;

int main(int count, char **arguments) {
    const long threads = atol(arguments[1]), size = atol(arguments[2]), each = size / BYTES / threads / STREAMS;
    vec *memory = aligned_alloc(2 << 20, size + (2 << 20));
    madvise(memory, size, MADV_HUGEPAGE);
    for (long i = 0; i < size / 4; i++) ((float *)memory)[i] = i;  // a hypervisor may keep one copy of identical memory pages
    double reading = 1e9, multiplying = 1e9;
    for (int round = 0; round < ROUNDS; round++) {
        const double began = omp_get_wtime();
#pragma omp parallel num_threads(threads)
        {
            const vec *own = memory + omp_get_thread_num() * STREAMS * each;
            vec sums[STREAMS] = {0};
            for (long i = 0; i < each; i++)
                for (int s = 0; s < STREAMS; s++) sums[s] += own[s * each + i];
            for (int s = 0; s < STREAMS; s++) sink += sums[s][0];
        }
        const double read = omp_get_wtime();
#pragma omp parallel num_threads(threads)
        {
            vec sums[CHAINS], x = (vec){0} + 0.5f + 0 * sink;
            for (int c = 0; c < CHAINS; c++) sums[c] = x * (float)c;
            for (long i = 0; i < ITERATIONS; i++)
#pragma GCC unroll 12
                for (int c = 0; c < CHAINS; c++) sums[c] = MULTIPLY_ADD(sums[c], x);
            for (int c = 0; c < CHAINS; c++)
                for (int lane = 0; lane < BYTES / 4; lane++) sink += sums[c][lane];
        }
        const double done = omp_get_wtime();
        if (read - began < reading) reading = read - began;
        if (done - read < multiplying) multiplying = done - read;
    }
    printf("%g %g\n", size / reading, (double)threads * ITERATIONS * CHAINS * FLOPS / multiplying);
}
