// The CPU kernels' entry point: runs a program, which is a list of ops, on a thread pool. It is built once for each
// instruction set.
//
// An op is a set of tasks whose results do not depend on which thread runs them. Each thread works through its own
// range of tasks and then steals from the others'. An op ends when its tasks are done, not when every thread has
// arrived, so a thread that the system has descheduled between tasks delays no other.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "attention.h"
#include "delta_net.h"
#include "elementwise.h"
#include "experts.h"
#include "layer_norm.h"
#include "rotary.h"
#include "route.h"
#include "sample.h"

#define ABI_VERSION 2  // as in core.py. Raise both when an opcode or the fields of an op change
#define SPINS_BEFORE_YIELD 200
#define AWAKE_NS 300000  // the pool spins for this long after a program: about the gap between steps
#define STACK_BYTES (8 << 20)

// Each op, in the order of `Opcode` in core.py: its function, the type of its arguments `x`, and its number of tasks.
// That number must follow from the arguments alone: a late thread may ask for it after later ops have changed memory.
#define OPS(OP)                                                      \
    OP(embed, Embed, x->table.rows)                                  \
    OP(add_rms_norm, AddRmsNorm, x->rows)                            \
    OP(rms_norm_in_place, RmsNorm, x->rows)                          \
    OP(sigmoid_gate, SigmoidGate, x->rows)                           \
    OP(linear, Linear, linear_tasks(x))                              \
    OP(quantize_inputs, QuantizeInputs, x->rows)                     \
    OP(quantize_expert_inputs, QuantizeExpertInputs, x->first.rows)  \
    OP(head_linear, HeadLinear, x->heads * linear_tasks(&x->first))  \
    OP(route, Route, x->rows)                                        \
    OP(group_by_expert, Grouping, 1)                                 \
    OP(expert_linear, ExpertLinear, expert_linear_tasks(x))          \
    OP(sum_experts, SumExperts, x->rows)                             \
    OP(rotate_and_store, RotateAndStore, x->batch.rows)              \
    OP(rotate_and_store_latent, RotateAndStoreLatent, x->batch.rows) \
    OP(shift, Shift, x->tokens)                                      \
    OP(delta_net, DeltaNet, x->sequences * x->key_heads)             \
    OP(logsumexp, LogSumExp, x->rows)                                \
    OP(interleaved_gemv, InterleavedGemv, interleaved_tasks(x))      \
    OP(group_rms_norm, GroupRmsNorm, x->own.rows)                    \
    OP(scale_rows, ScaleRows, x->own.rows)                           \
    OP(add_rows, AddRows, x->own.rows)                               \
    OP(soft_cap, SoftCap, x->own.rows)                               \
    OP(add_layer_norm, AddLayerNorm, x->rows)                        \
    OP(lora_shrink, LoraShrink, shrink_tasks(x))                     \
    OP(lora_linear, LoraLinear, lora_linear_tasks(x))                \
    OP(pack_weights, PackWeights, x->panels)                         \
    OP(plan_attention, PlanAttention, 1)
// The last opcodes. These ops have scratch memory for each thread, so their functions also take the thread's index.
#define OPS_WITH_SCRATCH(OP)                     \
    OP(attention, Attention, attention_tasks(x)) \
    OP(sample, Sample, x->rows)

#define OPCODE(name, Arguments, tasks) OPCODE_##name,
enum { OPS(OPCODE) OPS_WITH_SCRATCH(OPCODE) };

// One op of a program. Python writes it as 8-byte words, in the order of the fields.
typedef struct {
    i64 opcode, arguments[39];
} Op;

static i64 count_tasks(const Op *op) {
#define COUNT(name, Arguments, tasks)                                                \
    case OPCODE_##name: {                                                            \
        const Arguments *x = (const Arguments *)op->arguments;                       \
        _Static_assert(sizeof *x <= sizeof op->arguments, "an op needs more words"); \
        return tasks;                                                                \
    }
    switch (op->opcode) { OPS(COUNT) OPS_WITH_SCRATCH(COUNT) }
    return 0;
}

static void run_task(const Op *op, i64 task, i64 thread) {
#define RUN(name, Arguments, tasks) case OPCODE_##name: name((const Arguments *)op->arguments, task); break;
#define RUN_ON(name, Arguments, tasks) case OPCODE_##name: name((const Arguments *)op->arguments, task, thread); break;
    switch (op->opcode) { OPS(RUN) OPS_WITH_SCRATCH(RUN_ON) }
}

typedef struct {
    _Alignas(CACHE_LINE) _Atomic i64 value;
} Counter;

// The thread pool, and the program that it is running. The caller of shoal_run is thread 0.
static struct {
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
    i64 background, serial;
    const Op *ops;
    i64 op_count, threads;
    Counter *counters;  // for each op: the tasks claimed from each thread's range, then the tasks done
    Counter open;       // the running program's serial number, or 0
    Counter inside;     // background threads that may be looking at the program
} pool = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void wait_for(Counter *counter, i64 value) {
    for (i64 spins = 0; counter->value != value; spins++) {
        if (spins < SPINS_BEFORE_YIELD) relax();
        else sched_yield();
    }
}

// One thread's part in running the program.
static void work(i64 thread) {
    const i64 threads = pool.threads;
    for (i64 i = 0; i < pool.op_count; i++) {
        const Op *op = pool.ops + i;
        Counter *claimed = pool.counters + i * (threads + 1), *done = claimed + threads;
        const i64 tasks = count_tasks(op);
        i64 finished = 0;
        for (i64 attempt = 0; attempt < threads; attempt++) {
            const i64 owner = (thread + attempt) % threads;
            const i64 first = CEIL_DIV(tasks * owner, threads);
            const i64 count = CEIL_DIV(tasks * (owner + 1), threads) - first;
            for (i64 task; claimed[owner].value < count && (task = claimed[owner].value++) < count; finished++)
                run_task(op, first + task, thread);
        }
        if (finished) done->value += finished;
        wait_for(done, tasks);
    }
}

static i64 now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000ll + time.tv_nsec;
}

static void *background_loop(void *thread) {
    for (i64 seen = 0, serial;;) {
#define IDLE (!(serial = pool.open.value) || serial == seen)
        for (i64 until = now_ns() + AWAKE_NS; IDLE && now_ns() < until;) sched_yield();
        if (IDLE) {
            pthread_mutex_lock(&pool.sleep);
            while (IDLE) pthread_cond_wait(&pool.wake, &pool.sleep);
            pthread_mutex_unlock(&pool.sleep);
        }
        seen = serial;
        pool.inside.value++;
        if (pool.open.value == serial && (i64)thread < pool.threads) work((i64)thread);
        pool.inside.value--;
    }
    return NULL;
}

// Runs a program. Returns 0, or -1 when out of memory. If a thread cannot be started, the others steal its tasks.
int shoal_run(const Op *ops, i64 op_count, i64 threads) {
    if (threads == 1) {  // without the pool, and so without waiting for another caller's program
        for (const Op *op = ops; op < ops + op_count; op++)
            for (i64 task = 0, tasks = count_tasks(op); task < tasks; task++) run_task(op, task, 0);
        return 0;
    }
    const size_t bytes = op_count * (threads + 1) * sizeof(Counter);
    Counter *counters = aligned_alloc(CACHE_LINE, bytes);
    if (!counters) return -1;
    pthread_mutex_lock(&pool.caller);
    while (pool.background < threads - 1) {
        pthread_t handle;
        pthread_attr_t options;
        pthread_attr_init(&options);
        pthread_attr_setstacksize(&options, STACK_BYTES);
        pthread_create(&handle, &options, background_loop, (void *)++pool.background);
        pthread_attr_destroy(&options);
    }
    pool.ops = ops, pool.op_count = op_count, pool.threads = threads;
    pool.counters = memset(counters, 0, bytes);
    pthread_mutex_lock(&pool.sleep);
    pool.open.value = ++pool.serial;
    pthread_mutex_unlock(&pool.sleep);
    pthread_cond_broadcast(&pool.wake);
    work(0);
    pool.open.value = 0;
    wait_for(&pool.inside, 0);
    pthread_mutex_unlock(&pool.caller);
    free(counters);
    return 0;
}

int shoal_abi_version(void) { return ABI_VERSION; }
int shoal_panel(void) { return PANEL; }
int shoal_bf16_dot(void) { return BF16_DOT; }

// Whether this processor can run this build. Unlike the rest, this function is safe to call on any processor.
#if defined(__aarch64__)
int shoal_supported(void) { return 1; }
#else
enum { NEEDS_AVX512 = LANES == 16, NEEDS_BF16 = BF16_DOT };
__attribute__((target("no-avx"))) int shoal_supported(void) {
#define HAS __builtin_cpu_supports
    __builtin_cpu_init();
    return HAS("avx2") && HAS("fma") && (!NEEDS_AVX512 || (HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) &&
           (!NEEDS_BF16 || HAS("avx512bf16"));
}
#endif
