/* Causal attention over a paged float16 cache, read in place, for one instruction set.
 *
 * For each key head a block holds keys as (padded size, BLOCK), then values as (BLOCK, padded
 * size). So both products run across lanes, and prompts and single tokens take the same path.
 */

/* Normalizes a head and applies RoPE, each if it is given, and scales the head. */
INLINE void NAME(rotate)(const Paged *a, float *x, const float *norm, const float *cosines,
                         float scale)
{
    const long half = a->head_size / 2;

    if (norm) {
        const float factor = NAME(inverse_rms)(x, a->head_size, a->epsilon);
        for (long i = 0; i < a->head_size; i++)
            x[i] *= factor * norm[i];
    }
    if (!cosines) {
        for (long i = 0; i < a->head_size; i++)
            x[i] *= scale;
        return;
    }
    const float *sines = cosines + half;
#pragma omp simd
    for (long i = 0; i < half; i++) {
        const float first = x[i], second = x[half + i];
        x[i] = (first * cosines[i] - second * sines[i]) * scale;
        x[half + i] = (second * cosines[i] + first * sines[i]) * scale;
    }
}

INLINE void NAME(narrow)(Half *to, const float *from, long count, long padded)
{
    for (long i = 0; i < padded; i += LANES) {
        VECTOR v = {0};
        if (i + LANES <= count)
            v = *(const VECTOR *)(from + i);
        else if (i < count)
            memcpy(&v, from + i, (count - i) * sizeof(float));
        NAME(to_halves)(to + i, v);
    }
}

/* Prepares one token's queries of one key head in place, and puts its key and value in the cache. */
KERNEL void NAME(remember)(const Paged *a, long sequence, long token, long head)
{
    const long size = a->head_size, group = a->heads / a->key_heads;
    const long position = a->starts[sequence] + token - a->bounds[sequence];
    const float *cosines = a->rotation ? a->rotation + token * size : NULL;
    float *queries = a->qkv + token * (a->heads + 2 * a->key_heads) * size;
    float *key = queries + (a->heads + head) * size;
    Half *page = page_of(a, sequence, head, position), halves[MAX_HEAD_SIZE];

    for (long h = head * group; h < (head + 1) * group; h++)
        NAME(rotate)(a, queries + h * size, a->norms, cosines, LOG2_E * a->scale);
    NAME(rotate)(a, key, a->norms ? a->norms + size : NULL, cosines, 1);
    NAME(narrow)(halves, key, size, a->padded_size);
    for (long i = 0; i < size; i++)
        page[i * BLOCK + position % BLOCK] = halves[i];
    NAME(narrow)(page + (BLOCK + position % BLOCK) * a->padded_size, key + a->key_heads * size,
                 size, a->padded_size);
}

/* sums[r] += x[r] @ (low, high), which are vectors of the cache, `step` apart.
 *
 * Blocks are scattered, so the hardware cannot prefetch the next. The two vectors at `ahead`
 * are prefetched explicitly while these are used. */
INLINE void NAME(add_product)(int rows, VECTOR sums[][2], const float *x, long row_step,
                              const Half *low, const Half *high, long step, long depth,
                              const Half *ahead[2])
{
    for (long k = 0; k < depth; k++) {
        if (rows < TILE_ROWS) { /* a full tile is of a prompt, whose blocks are read many times */
            __builtin_prefetch(ahead[0] + k * step);
            __builtin_prefetch(ahead[1] + k * step);
        }
        const VECTOR first = NAME(from_halves)(low + k * step);
        const VECTOR second = NAME(from_halves)(high + k * step);
        EACH_ROW(r, rows) {
            sums[r][0] += x[r * row_step + k] * first;
            sums[r][1] += x[r * row_step + k] * second;
        }
    }
}

INLINE void NAME(score)(int rows, const Paged *a, const Span *s, const float *queries, float *scores)
{
    for (long key = s->first_key; key < s->end_key; key += PANEL) {
        const Half *ahead[2] = {key_at(a, s, key + AHEAD), key_at(a, s, key + AHEAD + LANES)};
        VECTOR sums[TILE_ROWS][2] = {0};
        NAME(add_product)(rows, sums, queries, MAX_HEAD_SIZE + LANES, key_at(a, s, key),
                          key_at(a, s, key + LANES), BLOCK, a->head_size, ahead);
        EACH_ROW(r, rows) {
            ((VECTOR *)(scores + r * s->stride + key))[0] = sums[r][0];
            ((VECTOR *)(scores + r * s->stride + key))[1] = sums[r][1];
        }
    }
}

/* Stops at the last key: the rest of the block is another sequence's, and may hold NaN. */
INLINE void NAME(mix)(int rows, const Paged *a, const Span *s, const float *scores, float *out)
{
    for (long column = 0; column < a->head_size; column += PANEL) {
        VECTOR sums[TILE_ROWS][2] = {0};
        for (long key = s->first_key; key < s->end_key; key += BLOCK) {
            const Half *values = values_at(a, s, key) + column;
            const Half *later = values_at(a, s, key + AHEAD) + column;
            const Half *ahead[2] = {later, later + PANEL};
            NAME(add_product)(rows, sums, scores + key, s->stride, values, values + LANES,
                              a->padded_size, LESSER(BLOCK, s->end_key - key), ahead);
        }
        EACH_ROW(r, rows) {
            ((VECTOR *)(out + r * (MAX_HEAD_SIZE + LANES) + column))[0] = sums[r][0];
            ((VECTOR *)(out + r * (MAX_HEAD_SIZE + LANES) + column))[1] = sums[r][1];
        }
    }
}

/* Softmax numerators of the keys that a head's query at `position` sees. Returns the denominator. */
INLINE float NAME(weigh)(const Paged *a, const Span *s, float *scores, long position, long head)
{
    const long end = CEILING(s->end_key, LANES) * LANES;
    const float sink = a->sinks ? a->sinks[head] * LOG2_E : -INFINITY;
    VECTOR top = (VECTOR){0} + sink, sum = {0};

    for (long key = s->first_key; a->softcap && key < end; key += LANES)
        *(VECTOR *)(scores + key) = NAME(soft_cap)(*(VECTOR *)(scores + key), a->softcap * LOG2_E);
    for (long key = s->first_key; key <= position - a->window; key++)
        scores[key] = -INFINITY;
    for (long key = position + 1; key < end; key++)
        scores[key] = -INFINITY;
    for (long key = s->first_key; key < end; key += LANES)
        top = NAME(larger)(top, *(VECTOR *)(scores + key));
    const float highest = NAME(largest)(top);
    for (long key = s->first_key; key < end; key += LANES)
        sum += *(VECTOR *)(scores + key) = NAME(exp2)(*(VECTOR *)(scores + key) - highest);
    return NAME(total)(sum) + (a->sinks ? exp2f(sink - highest) : 0);
}

/* A tile of the queries that share a key head, counted token by token and within a token by head.
 * `scratch` holds paged_scratch(longest context) floats. */
KERNEL void NAME(attend_paged)(const Paged *a, long sequence, long head, long first, long rows,
                               float *scratch)
{
    const long size = a->head_size, group = a->heads / a->key_heads, start = a->starts[sequence];
    const long end_key = start + (first + rows - 1) / group + 1, step = MAX_HEAD_SIZE + LANES;
    const long earliest = start + first / group + 1 - a->window;
    const Span s = {sequence, head, earliest > 0 ? earliest / BLOCK * BLOCK : 0, end_key,
                    score_stride(end_key)};
    float *tile = scratch, *scores = scratch + TILE_ROWS * step, totals[TILE_ROWS];

    for (long r = 0; r < tile_height(rows); r++) {
        const long row = first + LESSER(r, rows - 1), token = a->bounds[sequence] + row / group;
        const long at = token * (a->heads + 2 * a->key_heads) + head * group + row % group;
        memcpy(tile + r * step, a->qkv + at * size, size * sizeof(float));
    }
    WITH_ROWS(rows, NAME(score), a, &s, tile, scores);
    for (long r = 0; r < rows; r++)
        totals[r] = NAME(weigh)(a, &s, scores + r * s.stride, start + (first + r) / group,
                                head * group + (first + r) % group);
    WITH_ROWS(rows, NAME(mix), a, &s, scores, tile);
    for (long r = 0; r < rows; r++) {
        const long row = first + r, token = a->bounds[sequence] + row / group;
        float *out = a->out + (token * a->heads + head * group + row % group) * size;
        for (long i = 0; i < size; i++)
            out[i] = tile[r * step + i] * (1 / totals[r]);
    }
}
