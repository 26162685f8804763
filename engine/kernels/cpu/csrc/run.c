/* The entry points: pick an instruction set, and run operations or the sampler on OpenMP threads. */
#include <omp.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "step.h"

#define SPINS_BEFORE_YIELD 400

typedef struct {
    _Alignas(64) atomic_int value;
} counter_t;

/* The named instruction set's kernels, or NULL if this CPU lacks it. */
const isa_t *kvrelay_isa(const char *name) {
#ifdef __x86_64__
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return NULL;
    if (!strcmp(name, "avx2")) return &kvrelay_avx2;
    if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw")) return NULL;
    if (!strcmp(name, "avx512")) return &kvrelay_avx512;
    if (!strcmp(name, "vnni") && __builtin_cpu_supports("avx512vnni")) return &kvrelay_vnni;
#endif
    return NULL;
}

/* Work stealing: each thread runs its own contiguous range of items, which keeps its reads sequential,
 * then takes items from the other ranges. `counters` has a cursor for each range, then the items done. */
static void run_op(const isa_t *isa, const op_t *op, const step_t *step, counter_t *counters,
                   int threads, int self, float *scratch) {
    int items = isa->count_items(op, step), finished = 0;
    for (int i = 0; i < threads; i++) {
        int owner = (self + i) % threads;
        int first = (int64_t)items * owner / threads, end = (int64_t)items * (owner + 1) / threads;
        atomic_int *cursor = &counters[owner].value;
        while (first + atomic_load(cursor) < end) {
            int item = first + atomic_fetch_add(cursor, 1);
            if (item >= end) break;
            isa->run_item(op, step, item, scratch);
            finished++;
        }
    }
    /* Wait for the items, not at a barrier, so that an idle, descheduled thread delays no other. */
    atomic_int *done = &counters[threads].value;
    if (finished) atomic_fetch_add(done, finished);
    for (int spins = 0; atomic_load(done) < items; spins++) {
        if (spins > SPINS_BEFORE_YIELD) sched_yield();
#ifdef __x86_64__
        __builtin_ia32_pause();
#endif
    }
}

/* Runs the operations in order. Returns 0, or -1 if memory ran out. */
int kvrelay_run(const isa_t *isa, const op_t *ops, int count, const step_t *step, int threads) {
    size_t counter_bytes = (size_t)count * (threads + 1) * sizeof(counter_t);
    size_t floats = isa->scratch_floats(step);
    counter_t *counters = aligned_alloc(64, counter_bytes + threads * floats * sizeof(float));
    if (!counters) return -1;
    memset(counters, 0, counter_bytes);
    float *scratch = (float *)((char *)counters + counter_bytes);
#pragma omp parallel num_threads(threads)
    {
        int self = omp_get_thread_num();
        for (int i = 0; i < count; i++)
            run_op(isa, &ops[i], step, counters + i * (threads + 1), threads, self, scratch + self * floats);
    }
    free(counters);
    return 0;
}

/* Samples a token for each request. Returns 0, or -1 if memory ran out. */
int kvrelay_sample(const isa_t *isa, const float *logits, int vocabulary, const sample_request_t *requests,
                   int count, int32_t *tokens, int threads) {
    size_t floats = 2 * (size_t)(vocabulary / SEGMENT + 1) * SEGMENT;
    float *scratch = aligned_alloc(64, threads * floats * sizeof(float));
    if (!scratch) return -1;
#pragma omp parallel for num_threads(threads) schedule(dynamic) if (count > 1)
    for (int i = 0; i < count; i++)
        tokens[i] = isa->sample_row(logits + (size_t)requests[i].row * vocabulary, vocabulary, &requests[i],
                                    scratch + omp_get_thread_num() * floats);
    free(scratch);
    return 0;
}
