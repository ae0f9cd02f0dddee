/* Adds each row's own adapter to a linear layer's product, for one instruction set.
 *
 * A part of an adapter is two thin matrices. Each is stored in panels one vector wide, as
 * (panels, depth, LANES): first the one down to the rank, then the one up to the part's columns.
 */

INLINE void NAME(thin_product)(int rows, VECTOR sums[], const float *const x[], const VECTOR *panel,
                               long depth)
{
    EACH_ROW(r, rows) sums[r] = (VECTOR){0};
    for (long k = 0; k < depth; k++) {
        __builtin_prefetch((const char *)(panel + k) + NEAR_BYTES);
        EACH_ROW(r, rows) sums[r] += x[r][k] * panel[k];
    }
}

/* `rows` is the tile's height, and a constant once inlined. Rows past `t->count` are not stored. */
INLINE void NAME(add_part)(int rows, const LowRank *p, const LowRankPart *part, const LowRankTile *t,
                           const float factors[], float *scratch)
{
    const long stride = CEILING(part->rank, LANES) * LANES;
    const VECTOR *panel = (const VECTOR *)(p->weights + part->offset);
    const float *x[TILE_ROWS];
    VECTOR sums[TILE_ROWS];

    EACH_ROW(r, rows) x[r] = p->x + t->rows[LESSER(r, t->count - 1)] * p->depth;
    for (long at = 0; at < stride; at += LANES, panel += p->depth) {
        NAME(thin_product)(rows, sums, x, panel, p->depth);
        EACH_ROW(r, rows) *(VECTOR *)(scratch + r * stride + at) = sums[r] * factors[r];
    }
    EACH_ROW(r, rows) x[r] = scratch + r * stride;
    for (long at = 0; at < part->columns; at += LANES, panel += part->rank) {
        NAME(thin_product)(rows, sums, x, panel, part->rank);
        EACH_ROW(r, rows) {
            if (r >= t->count)
                break;
            float *y = p->y + t->rows[r] * p->width + part->first_column + at;
            if (at + LANES <= part->columns) {
                *(VECTOR *)y += sums[r];
            } else {
                const VECTOR last = sums[r];
                for (long i = 0; i < part->columns - at; i++)
                    y[i] += last[i];
            }
        }
    }
}

/* `count` floats, and zeros after them. */
INLINE VECTOR NAME(load_some)(const float *from, long count)
{
    VECTOR loaded = {0};

    if (count >= LANES)
        return *(const VECTOR *)from;
    memcpy(&loaded, from, count * sizeof(float));
    return loaded;
}

INLINE void NAME(activate_row)(const LowRank *p, long row)
{
    const float *y = p->y + row * p->width;

    for (long at = 0; at < p->columns; at += LANES) {
        const long left = p->columns - at, to = row * p->columns + at;
        VECTOR value = NAME(load_some)(y + at, left);
        if (p->activation == GELU)
            value = NAME(gelu)(value);
        if (p->activation == GATED)
            value = NAME(silu)(value) * NAME(load_some)(y + p->columns + at, left);
        if (p->residual)
            value += NAME(load_some)(p->residual + to, left);
        if (left >= LANES)
            *(VECTOR *)(p->out + to) = value;
        else
            memcpy(p->out + to, &value, left * sizeof(float));
    }
}

KERNEL void NAME(low_rank)(const LowRank *p, const LowRankTile *t, float *scratch)
{
    float factors[TILE_ROWS] = {0};

    for (long r = 0; r < t->count && t->adapter >= 0; r++) {
        const float *x = p->x + t->rows[r] * p->depth;
        factors[r] = p->normalizes ? NAME(inverse_rms)(x, p->depth, p->epsilon) : 1;
        if (p->affine) {
            const float *scale = p->affine + 2 * t->adapter * p->width, *shift = scale + p->width;
            float *y = p->y + t->rows[r] * p->width;
            for (long i = 0; i < p->width; i++)
                y[i] = y[i] * scale[i] + shift[i];
        }
    }
    for (const LowRankPart *part = p->parts; part < p->parts + p->part_count; part++)
        if (part->adapter == t->adapter)
            WITH_ROWS(t->count, NAME(add_part), p, part, t, factors, scratch);
    for (long r = 0; r < t->count && (p->out != p->y || p->activation || p->residual); r++)
        NAME(activate_row)(p, t->rows[r]);
}
