// Runs a program, which is a list of ops, on a team of threads. Built once for each instruction set.
//
// An op is a set of tasks whose results do not depend on who runs them. Each thread works through its own
// share and then steals, and an op ends when its tasks are done, not when every thread has arrived. So a
// thread that the system has put aside between tasks holds nobody up.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

#include "attention.h"
#include "delta_net.h"
#include "experts.h"
#include "rotary.h"
#include "route.h"
#include "sample.h"

#define SPINS_BEFORE_YIELD 200
#define AWAKE_NS 300000  // helpers stay awake for this long after a program: about the gap between steps
#define STACK_BYTES (8 << 20)

// Each kind of op, in the order of core.py: its function, its arguments `x`, and its number of tasks. That number
// follows from the arguments alone, since a late thread may ask for it when memory has moved on.
#define OPS(OP)                                                      \
    OP(embed, Embed, x->rows)                                        \
    OP(add_rms_norm, AddRmsNorm, x->rows)                            \
    OP(rms_norm_in_place, RmsNorm, x->rows)                          \
    OP(sigmoid_gate, SigmoidGate, x->rows)                           \
    OP(linear, Linear, linear_tasks(x))                              \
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
    OP(braid, Braid, braid_tasks(x))
// These come next. They have scratch memory for each thread, so their functions also take its number.
#define OPS_WITH_SCRATCH(OP)                     \
    OP(attention, Attention, attention_tasks(x)) \
    OP(sample, Sample, x->rows)

#define KIND(name, Arguments, tasks) KIND_##name,
enum { OPS(KIND) OPS_WITH_SCRATCH(KIND) };

// Python writes these as 8-byte words, in the order of the fields.
typedef struct {
    i64 kind, arguments[31];
} Op;

static i64 count_tasks(const Op *op) {
#define COUNT(name, Arguments, tasks)                                                \
    case KIND_##name: {                                                              \
        const Arguments *x = (const Arguments *)op->arguments;                       \
        _Static_assert(sizeof *x <= sizeof op->arguments, "an op needs more words"); \
        return tasks;                                                                \
    }
    switch (op->kind) { OPS(COUNT) OPS_WITH_SCRATCH(COUNT) }
    return 0;
}

static void run_task(const Op *op, i64 task, i64 thread) {
#define RUN(name, Arguments, tasks) case KIND_##name: name((const Arguments *)op->arguments, task); break;
#define RUN_ON(name, Arguments, tasks) case KIND_##name: name((const Arguments *)op->arguments, task, thread); break;
    switch (op->kind) { OPS(RUN) OPS_WITH_SCRATCH(RUN_ON) }
}

typedef struct {
    _Alignas(CACHE_LINE) _Atomic i64 value;
} Counter;

static struct {
    pthread_mutex_t caller, sleep;
    pthread_cond_t wake;
    i64 helpers, serial;
    const Op *ops;
    i64 op_count, threads;
    Counter *counters;  // for each op: the tasks claimed from each thread's share, then the tasks done
    Counter open;       // the running program's serial number, or 0
    Counter inside;     // helpers that may be looking at the program
} team = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static void wait_for(Counter *counter, i64 value) {
    for (i64 spins = 0; counter->value != value; spins++) {
        if (spins < SPINS_BEFORE_YIELD) relax();
        else sched_yield();
    }
}

static void work(i64 thread) {
    const i64 threads = team.threads;
    for (i64 i = 0; i < team.op_count; i++) {
        const Op *op = team.ops + i;
        Counter *claimed = team.counters + i * (threads + 1), *done = claimed + threads;
        const i64 tasks = count_tasks(op);
        i64 finished = 0;
        for (i64 turn = 0; turn < threads; turn++) {
            const i64 owner = (thread + turn) % threads;
            const i64 first = CEIL_DIV(tasks * owner, threads), share = CEIL_DIV(tasks * (owner + 1), threads) - first;
            for (i64 task; claimed[owner].value < share && (task = claimed[owner].value++) < share; finished++)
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

static void *help(void *thread) {
    for (i64 seen = 0, serial;;) {
#define IDLE (!(serial = team.open.value) || serial == seen)
        for (i64 until = now_ns() + AWAKE_NS; IDLE && now_ns() < until;) sched_yield();
        if (IDLE) {
            pthread_mutex_lock(&team.sleep);
            while (IDLE) pthread_cond_wait(&team.wake, &team.sleep);
            pthread_mutex_unlock(&team.sleep);
        }
        seen = serial;
        team.inside.value++;
        if (team.open.value == serial && (i64)thread < team.threads) work((i64)thread);
        team.inside.value--;
    }
    return NULL;
}

// Returns 0, or -1 when out of memory. If a helper cannot be started, the others steal its share.
int shoal_run(const Op *ops, i64 op_count, i64 threads) {
    const size_t bytes = op_count * (threads + 1) * sizeof(Counter);
    Counter *counters = aligned_alloc(CACHE_LINE, bytes);
    if (!counters) return -1;
    pthread_mutex_lock(&team.caller);
    while (team.helpers < threads - 1) {
        pthread_t helper;
        pthread_attr_t options;
        pthread_attr_init(&options);
        pthread_attr_setstacksize(&options, STACK_BYTES);
        pthread_create(&helper, &options, help, (void *)++team.helpers);
        pthread_attr_destroy(&options);
    }
    team.ops = ops, team.op_count = op_count, team.threads = threads;
    team.counters = memset(counters, 0, bytes);
    pthread_mutex_lock(&team.sleep);
    team.open.value = ++team.serial;
    pthread_mutex_unlock(&team.sleep);
    pthread_cond_broadcast(&team.wake);
    work(0);
    team.open.value = 0;
    wait_for(&team.inside, 0);
    pthread_mutex_unlock(&team.caller);
    free(counters);
    return 0;
}

int shoal_panel(void) { return PANEL; }
int shoal_bf16_dot(void) { return BF16_DOT; }

// Whether this processor can run this build. It alone must be safe to call on any.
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
