/* out = x @ weight + bias (+ residual), for one instruction set.
 *
 * Included once for each set, with NAME, TARGET and LANES (floats in a vector) defined.
 *
 * The weight is stored as panels two vectors wide: (columns / PANEL, depth, PANEL). A BLAS makes
 * that layout anew on every call, which for a few rows costs more than the arithmetic does.
 */

typedef float VECTOR __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

/* sums[r] += x[r] @ panel, where x[r][k] is at x[r * row_step + k * depth_step].
 *
 * `rows` is a constant once this is inlined, so the sums stay in registers. Meanwhile it walks
 * through memory from `ahead`, to have that in the cache when its turn comes. */
INLINE void NAME(accumulate)(VECTOR sums[][2], int rows, const float *x, long row_step,
                             long depth_step, const VECTOR *panel, long depth, const char *ahead,
                             long ahead_step)
{
    for (long k = 0; k < depth; k++, panel += 2, x += depth_step) {
        if (ahead)
            __builtin_prefetch(ahead + k * ahead_step, 0, 2);
        for (int r = 0; r < rows; r++) {
            sums[r][0] += x[r * row_step] * panel[0];
            sums[r][1] += x[r * row_step] * panel[1];
        }
    }
}

INLINE void NAME(tile)(const Linear *p, long row, long column, int rows, const char *ahead,
                       long ahead_step)
{
    const VECTOR *bias = (const VECTOR *)(p->bias + column);
    VECTOR sums[TILE_ROWS][2];

    for (int r = 0; r < rows; r++) {
        sums[r][0] = bias[0];
        sums[r][1] = bias[1];
        __builtin_prefetch(p->out + (row + r) * p->columns + column, 1);
        if (p->residual)
            __builtin_prefetch(p->residual + (row + r) * p->columns + column);
    }
    if (!ahead)
        __builtin_unreachable(); /* keeps that test out of the inner loop */
    NAME(accumulate)(sums, rows, p->x + row * p->depth, p->depth, 1,
                     (const VECTOR *)(p->weight + column * p->depth), p->depth, ahead, ahead_step);
    for (int r = 0; r < rows; r++) {
        const long at = (row + r) * p->columns + column;
        VECTOR *out = (VECTOR *)(p->out + at);
        if (p->residual) {
            const VECTOR *residual = (const VECTOR *)(p->residual + at);
            sums[r][0] += residual[0];
            sums[r][1] += residual[1];
        }
        out[0] = sums[r][0];
        out[1] = sums[r][1];
    }
}

/* Some rows of one panel. Each tile fetches its part of the next panel. */
static __attribute__((target(TARGET))) void
NAME(panel)(const Linear *p, long row, long end, long column)
{
    const long tiles = (end - row + TILE_ROWS - 1) / TILE_ROWS;
    const long step = (PANEL * sizeof(float) + tiles - 1) / tiles;
    const char *ahead = (const char *)(p->weight + (column + PANEL) % p->columns * p->depth);

    for (; row < end; row += TILE_ROWS, ahead += step * p->depth) {
        switch (end - row) {
        case 1: NAME(tile)(p, row, column, 1, ahead, step); break;
        case 2: NAME(tile)(p, row, column, 2, ahead, step); break;
        case 3: NAME(tile)(p, row, column, 3, ahead, step); break;
        case 4: NAME(tile)(p, row, column, 4, ahead, step); break;
        case 5: NAME(tile)(p, row, column, 5, ahead, step); break;
        default: NAME(tile)(p, row, column, TILE_ROWS, ahead, step);
        }
    }
}
