/* out = x @ weight + bias (+ residual), for one instruction set.
 *
 * Included once for each set, with NAME, TARGET and LANES (floats in a vector) defined.
 *
 * The weight is stored as panels two vectors wide: (columns / PANEL, depth, PANEL). A BLAS makes
 * that layout anew on every call, which for a few rows costs more than the arithmetic does.
 */

#define PANEL (2 * LANES)

typedef float NAME(vector) __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* Up to TILE_ROWS rows of one panel. `rows` is a constant once inlined, so the sums stay in
 * registers. Meanwhile it walks `ahead` through its part of the next panel, which is then in the
 * cache by the time it is needed. */
static inline __attribute__((always_inline, target(TARGET))) void
NAME(tile)(const Linear *p, long row, long column, int rows, const char *ahead, long stride)
{
    const long depth = p->depth;
    const float *x = p->x + row * depth;
    const NAME(vector) *weight = (const void *)(p->weight + column * depth);
    const NAME(vector) *bias = (const void *)(p->bias + column);
    NAME(vector) left[TILE_ROWS], right[TILE_ROWS];

    for (int r = 0; r < rows; r++) {
        left[r] = bias[0];
        right[r] = bias[1];
        __builtin_prefetch(p->out + (row + r) * p->columns + column, 1);
        if (p->residual)
            __builtin_prefetch(p->residual + (row + r) * p->columns + column);
    }
    for (long k = 0; k < depth; k++, weight += 2, ahead += stride) {
        __builtin_prefetch(ahead, 0, 2);
        for (int r = 0; r < rows; r++) {
            left[r] += x[r * depth + k] * weight[0];
            right[r] += x[r * depth + k] * weight[1];
        }
    }
    for (int r = 0; r < rows; r++) {
        const long at = (row + r) * p->columns + column;
        NAME(vector) *out = (void *)(p->out + at);
        if (p->residual) {
            const NAME(vector) *residual = (const void *)(p->residual + at);
            left[r] += residual[0];
            right[r] += residual[1];
        }
        out[0] = left[r];
        out[1] = right[r];
    }
}

static __attribute__((target(TARGET))) void
NAME(panel)(const Linear *p, long row, long end, long column)
{
    const long tiles = (end - row + TILE_ROWS - 1) / TILE_ROWS;
    const long stride = (PANEL * sizeof(float) + tiles - 1) / tiles;
    const long next = (column + PANEL) % p->columns;
    const char *ahead = (const char *)(p->weight + next * p->depth);

    for (; row < end; row += TILE_ROWS, ahead += stride * p->depth) {
        switch (end - row) {
        case 1: NAME(tile)(p, row, column, 1, ahead, stride); break;
        case 2: NAME(tile)(p, row, column, 2, ahead, stride); break;
        case 3: NAME(tile)(p, row, column, 3, ahead, stride); break;
        case 4: NAME(tile)(p, row, column, 4, ahead, stride); break;
        case 5: NAME(tile)(p, row, column, 5, ahead, stride); break;
        default: NAME(tile)(p, row, column, TILE_ROWS, ahead, stride);
        }
    }
}

#undef PANEL
#undef NAME
#undef TARGET
#undef LANES
