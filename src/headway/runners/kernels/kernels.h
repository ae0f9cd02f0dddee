/* The CPU kernels, built once for each instruction set, and their division among threads. */

#include <math.h>
#include <stdlib.h>
#include <string.h>

#define TILE_ROWS 6              /* twelve sums, two weights and an input fill 16 registers */
#define BLOCK_BYTES (192 * 1024) /* of x: it stays in the L2 cache while every panel passes */
#define MIN_BLOCK_TILES 8        /* or the weight is read from memory too often */
#define ATTENTION_ROWS 4         /* divides every usual head size */
#define WIDEST_PANEL 32
#define LOG2_E 1.44269504f

#define PANEL (2 * LANES)
#define VECTOR NAME(vector)
#define INLINE static inline __attribute__((always_inline, target(TARGET)))

typedef struct {
    const float *x, *weight, *bias, *residual;
    float *out;
    long rows, depth, columns;
} Linear;

typedef struct {
    const float *qkv;      /* (tokens, 3, heads, head_size) */
    const long *bounds;    /* where each sequence starts, and where the last one ends */
    const float *relative; /* NULL, or (heads, 2 * reach - 1): a bias by key less query position */
    float *out;
    long sequences, longest, heads, head_size, reach;
} Attention;

typedef struct {
    long width; /* of a panel */
    void (*panel)(const Linear *p, long row, long end, long column);
    void (*attend)(const Attention *a, long start, long length, long head, float *scratch);
} Kernels;

#if defined(__x86_64__)
#include <xmmintrin.h>

#define NAME(name) name##_avx2
#define TARGET "avx2,fma"
#define LANES 8
#include "linear.h"
#include "attention.h"
#undef NAME
#undef TARGET
#undef LANES

#define NAME(name) name##_avx512
#define TARGET "avx512f,fma"
#define LANES 16
#include "linear.h"
#include "attention.h"
#endif

/* The kernels for panels of this width, if this processor can run them. */
static const Kernels *kernels_for(long width)
{
#if defined(__x86_64__)
    static const Kernels avx512 = {32, panel_avx512, attend_avx512};
    static const Kernels avx2 = {16, panel_avx2, attend_avx2};

    if (width == avx512.width && __builtin_cpu_supports("avx512f"))
        return &avx512;
    if (width == avx2.width && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return &avx2;
#endif
    return NULL;
}

static void run_linear(const Kernels *kernels, const Linear *p, int threads)
{
    const long tiles = BLOCK_BYTES / (TILE_ROWS * p->depth * sizeof(float));
    const long block = TILE_ROWS * (tiles > MIN_BLOCK_TILES ? tiles : MIN_BLOCK_TILES);

#pragma omp parallel num_threads(threads) if (threads > 1)
    for (long row = 0; row < p->rows; row += block) {
        const long end = row + block < p->rows ? row + block : p->rows;
#pragma omp for schedule(static) nowait
        for (long column = 0; column < p->columns; column += kernels->width)
            kernels->panel(p, row, end, column);
    }
}

static long attention_scratch(long length, long size)
{
    return (length + ATTENTION_ROWS) * (2 * size + WIDEST_PANEL) + size * WIDEST_PANEL;
}

/* Returns 0 if there was no memory. */
static int run_attention(const Kernels *kernels, const Attention *a, int threads)
{
    const size_t bytes = attention_scratch(a->longest, a->head_size) * sizeof(float);
    int done = 1;

#pragma omp parallel num_threads(threads) if (threads > 1) reduction(& : done)
    {
        float *scratch = aligned_alloc(64, (bytes + 63) / 64 * 64);
#pragma omp for schedule(dynamic)
        for (long task = 0; task < a->sequences * a->heads; task++) {
            const long *bounds = a->bounds + task / a->heads;
            if (scratch)
                kernels->attend(a, bounds[0], bounds[1] - bounds[0], task % a->heads, scratch);
            else
                done = 0;
        }
        free(scratch);
    }
    return done;
}
