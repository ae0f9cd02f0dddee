/* The CPU kernels, built once for each instruction set, and their division among threads. */

#include <omp.h>
#if defined(__x86_64__)
#include <immintrin.h>
#endif

#include "problems.h"

#define BLOCK_BYTES (192 * 1024) /* of x: it stays in the L2 cache while every panel passes */
#define NEAR_BYTES 2048          /* of a panel, fetched into the L1 cache ahead of their use */
#define MIN_BLOCK_ROWS 48        /* or the weight is read from memory too often */

#define JOIN(a, b) a##_##b
#define JOINED(a, b) JOIN(a, b)
#define QUOTE(a) #a
#define QUOTED(a) QUOTE(a)
#define NAME(name) JOINED(name, SET)
#define VECTOR NAME(vector)
#define INTEGERS NAME(integers)
#define WORDS NAME(words)
#define SHORTS NAME(shorts)
#define PANEL (2 * LANES)
#define ATTENTION_ROWS (TILE_ROWS > HEAD_SIZE_STEP ? HEAD_SIZE_STEP : HEAD_SIZE_STEP / 2)
#define KERNEL static __attribute__((noinline, TARGET))
#define INLINE static inline __attribute__((always_inline, TARGET))

/* LANES is the floats in a vector. A tile's sums, two a row, all but fill the registers. */

#define SET portable
#define TARGET
#define LANES 4
#define TILE_ROWS 6
#include "set.h"

#if defined(__x86_64__)
#define SET avx2
#define TARGET target("avx2,fma,f16c")
#define LANES 8
#define TILE_ROWS 6
#include "set.h"

#define SET avx512
#define TARGET target("avx512f,avx512bw,fma")
#define LANES 16
#define TILE_ROWS 12
#include "set.h"

#define SET avx512_vnni
#define TARGET target("avx512f,avx512bw,avx512vnni,fma")
#define LANES 16
#define TILE_ROWS 12
#define VNNI
#include "set.h"
#endif

/* The sets that this processor can run, best first. Returns how many there are. */
static int usable_sets(const Kernels *sets[4])
{
    int count = 0;

#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
        sets[count++] = &kernels_avx512_vnni;
    if (__builtin_cpu_supports("avx512bw"))
        sets[count++] = &kernels_avx512;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        sets[count++] = &kernels_avx2;
#endif
    sets[count++] = &kernels_portable;
    return count;
}

static float *scratch_of(long floats)
{
    return aligned_alloc(64, CEILING(floats * sizeof(float), 64) * 64);
}

/* Each of the functions below returns 0 if there was no memory. */

static int run_linear(const Kernels *kernels, const Linear *p, int threads)
{
    const long depth = p->groups * GROUP;
    const long fit = BLOCK_BYTES / (depth * sizeof(float)) / TALLEST_TILE * TALLEST_TILE;
    const long most = fit < MIN_BLOCK_ROWS ? MIN_BLOCK_ROWS : LESSER(fit, MAX_BLOCK_ROWS);
    const long even = p->rows ? CEILING(p->rows, CEILING(p->rows, most)) : 1;
    const long block = CEILING(even, TALLEST_TILE) * TALLEST_TILE;
    int done = 1;

#pragma omp parallel num_threads(threads) if (threads > 1) reduction(& : done)
    {
        const long thread = omp_get_thread_num(), team = omp_get_num_threads();
        float *scratch = scratch_of((1 + block) * depth);
        done = scratch != NULL;
        for (long row = 0; done && row < p->rows; row += block)
            kernels->linear(p, row, LESSER(block, p->rows - row), p->panels * thread / team,
                            p->panels * (thread + 1) / team, scratch);
        free(scratch);
    }
    return done;
}

static long attention_scratch(long length, long size)
{
    return (length + HEAD_SIZE_STEP) * (2 * size + WIDEST_PANEL) + size * WIDEST_PANEL;
}

static int run_attention(const Kernels *kernels, const Attention *a, int threads)
{
    int done = 1;

#pragma omp parallel num_threads(threads) if (threads > 1) reduction(& : done)
    {
        float *scratch = scratch_of(attention_scratch(a->longest, a->head_size));
        done = scratch != NULL;
#pragma omp for schedule(dynamic)
        for (long task = 0; task < a->sequences * a->heads; task++) {
            const long *bounds = a->bounds + task / a->heads;
            if (scratch)
                kernels->attend(a, bounds[0], bounds[1] - bounds[0], task % a->heads, scratch);
        }
        free(scratch);
    }
    return done;
}

static long paged_scratch(long context)
{
    return TALLEST_TILE * (MAX_HEAD_SIZE + WIDEST_PANEL + score_stride(context));
}

/* Every thread walks through all the tiles, and does those that it is the first to claim. */
static void attend_claimed(const Kernels *kernels, const Paged *a, long *claimed, float *scratch)
{
    long task = 0, mine = __atomic_fetch_add(claimed, 1, __ATOMIC_RELAXED);

    for (long s = 0; s < a->sequences; s++) {
        const long rows = (a->bounds[s + 1] - a->bounds[s]) * (a->heads / a->key_heads);
        for (long head = 0; head < a->key_heads; head++) {
            for (long first = 0; first < rows; first += kernels->tile_rows) {
                if (task++ != mine)
                    continue;
                const long count = LESSER(kernels->tile_rows, rows - first);
                kernels->attend_paged(a, s, head, first, count, scratch);
                mine = __atomic_fetch_add(claimed, 1, __ATOMIC_RELAXED);
            }
        }
    }
}

static int run_paged(const Kernels *kernels, const Paged *a, int threads)
{
    long claimed = 0;
    int done = 1;

#pragma omp parallel num_threads(threads) if (threads > 1) reduction(& : done)
    {
        float *scratch = scratch_of(paged_scratch(a->table_size * BLOCK));
        long sequence = 0;
#pragma omp for schedule(static)
        for (long task = 0; task < a->bounds[a->sequences] * a->key_heads; task++) {
            while (task / a->key_heads >= a->bounds[sequence + 1])
                sequence++;
            kernels->remember(a, sequence, task / a->key_heads, task % a->key_heads);
        }
        done = scratch != NULL;
        if (done)
            attend_claimed(kernels, a, &claimed, scratch);
        free(scratch);
    }
    return done;
}
