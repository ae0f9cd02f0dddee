# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators, allow-untyped-calls
"""The Triton kernels. gpu.py launches them.

No argument depends on a batch's shape, so each is compiled once, and can be part of a CUDA graph.
Attention works through a list of tiles, each a run of one sequence's tokens. Zeros are an empty
tile. Scores are in base 2.
"""

import triton
import triton.language as tl

LOWEST = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet makes no NaN
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def gate(wide, out, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = columns < WIDTH
    gates = tl.load(wide + 2 * row * WIDTH + columns, inside).to(tl.float32)
    gated = tl.load(wide + (2 * row + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gates * tl.sigmoid(gates) * gated, inside)


@triton.jit
def add_and_norm(x, residual, weight, bias, epsilon, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    columns = tl.arange(0, SPAN)
    pointers, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    row = tl.load(x + pointers, inside, 0).to(tl.float32) + tl.load(residual + pointers, inside, 0)
    row = tl.where(inside, row - tl.sum(row) / WIDTH, 0)
    row *= tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)
    row = row * tl.load(weight + columns, inside) + tl.load(bias + columns, inside)
    tl.store(x + pointers, row, inside)


@triton.jit
def attend_packed(
    qkv,
    tiles,
    relative,
    reach,
    before,
    after,
    out,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """One tile and head. A tile is its first token, and where its sequence begins and ends."""
    tile, head = tiles + 3 * (tl.program_id(0) // HEADS), tl.program_id(0) % HEADS
    first, begin, end = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if first == end:
        return
    width: tl.constexpr = HEADS * SIZE
    tokens = first + tl.arange(0, ROWS)
    qkv += head * SIZE
    q = _load(qkv + tokens.to(tl.int64) * 3 * width, tokens < end, SIZE, SPAN)
    highest, total, mixed = _softmax_init(ROWS, SPAN)
    last = tl.minimum(first + ROWS + after, end)
    for start in range(tl.maximum(first - before, begin), last, STEP):
        others = start + tl.arange(0, STEP)
        pointers, mask = qkv + others.to(tl.int64) * 3 * width, others < end
        scores = tl.dot(q, _load(pointers + width, mask, SIZE, SPAN).T) * (LOG2_E / SIZE**0.5)
        if relative is not None:
            biases = relative + head * (2 * reach - 1) + reach - 1 + others - tokens[:, None]
            scores += LOG2_E * tl.load(biases, mask & (tokens < end)[:, None], 0).to(tl.float32)
        values = _load(pointers + 2 * width, mask, SIZE, SPAN)
        distances = others - tokens[:, None]
        seen = mask & (distances >= -before) & (distances <= after)
        highest, total, mixed = _softmax_step(scores, seen, values, highest, total, mixed)
    total = tl.where(total == 0, 1, total)  # a row past the end may have seen no key
    pointers = out + tokens.to(tl.int64) * width + head * SIZE
    _store(pointers, mixed / total[:, None], tokens < end, SIZE, SPAN)


@triton.jit
def write_kv_cache(
    qkv,
    rotation,
    norm,
    epsilon,
    tiles,
    tables,
    cache,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Writes one tile's keys and values of one head to the cache."""
    first, count, position, table = _paged_tile(tiles)
    if count == 0:
        return
    head, nth = tl.program_id(1), tl.arange(0, ROWS)
    tokens, mask = (first + nth).to(tl.int64), nth < count
    pointers = qkv + (tokens * (QUERIES + 2 * KEYS) + QUERIES + head) * SIZE
    keys = _rotated(pointers, rotation, tokens, mask, norm, epsilon, SIZE, SPAN)
    values = _load(pointers + KEYS * SIZE, mask, SIZE, SPAN)
    slots = _slots(cache, tables + table, position + nth, mask, head, KEYS, SIZE, BLOCK)
    _store(slots, keys, mask, SIZE, SPAN)
    _store(slots + BLOCK * SIZE, values, mask, SIZE, SPAN)


@triton.jit
def attend_paged(
    qkv,
    rotation,
    norm,
    epsilon,
    tiles,
    tables,
    cache,
    window,
    sinks,
    out,
    weights,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One tile, for all the queries that share a key head, over one split of its context.

    With several splits, each writes its log-sum-exp to `weights`, for `merge_splits`.
    """
    first, count, position, table = _paged_tile(tiles)
    if count == 0:
        return
    head, part, parts = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    group: tl.constexpr = QUERIES // KEYS
    nth, heads = tl.arange(0, ROWS) // group, head * group + tl.arange(0, ROWS) % group
    tokens, mask = (first + nth).to(tl.int64), nth < count
    pointers = qkv + (tokens * (QUERIES + 2 * KEYS) + heads) * SIZE
    q = _rotated(pointers, rotation, tokens, mask, norm, epsilon, SIZE, SPAN)
    begin, end = tl.maximum(position + 1 - window, 0), position + count
    stretch = tl.cdiv(end - begin, parts * STEP) * STEP
    begin += part * stretch
    end = tl.minimum(begin + stretch, end)
    highest, total, mixed = _softmax_init(ROWS, SPAN)
    if sinks is not None:  # only the first split counts them
        highest = tl.where(part == 0, LOG2_E * tl.load(sinks + heads).to(tl.float32), highest)
        total = tl.where(part == 0, 1, total)
    for start in range(begin, end, STEP):
        others = start + tl.arange(0, STEP)
        slots = _slots(cache, tables + table, others, others < end, head, KEYS, SIZE, BLOCK)
        scores = tl.dot(q, _load(slots, others < end, SIZE, SPAN).T) * (LOG2_E * SCALE)
        if SOFTCAP > 0:  # tanh(x) is 2 sigmoid(2x) - 1
            scores = LOG2_E * SOFTCAP * (2 * tl.sigmoid(scores * (2 / (LOG2_E * SOFTCAP))) - 1)
        values = _load(slots + BLOCK * SIZE, others < end, SIZE, SPAN)
        distances = (position + nth)[:, None] - others
        seen = (distances >= 0) & (distances < window)
        highest, total, mixed = _softmax_step(scores, seen, values, highest, total, mixed)
    total = tl.where(total == 0, 1, total)  # this split holds no key that the row attends to
    rows = (tokens * QUERIES + heads) * parts + part
    _store(out + rows * SIZE, mixed / total[:, None], mask, SIZE, SPAN)
    if weights is not None:
        tl.store(weights + rows, highest + tl.log2(total), mask)


@triton.jit
def merge_splits(
    partials, weights, out, parts, SIZE: tl.constexpr, SPAN: tl.constexpr, ROWS: tl.constexpr
):
    row, nth, columns = tl.program_id(0), tl.arange(0, ROWS), tl.arange(0, SPAN)
    logs = tl.load(weights + row * parts + nth, nth < parts, LOWEST)
    shares = tl.exp2(logs - tl.max(logs))
    mixed = shares[:, None] * _load(partials + (row * parts + nth) * SIZE, nth < parts, SIZE, SPAN)
    tl.store(out + row * SIZE + columns, tl.sum(mixed, 0) / tl.sum(shares), columns < SIZE)


@triton.jit
def _paged_tile(tiles):
    """A tile's first token, its token count, that token's position, and its table's offset."""
    tile = tiles + 4 * tl.program_id(0)
    return tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)


@triton.jit
def _slots(cache, table, positions, mask, head, KEYS, SIZE, BLOCK):
    """Where these positions' keys are. A block has a head's keys, and then its values."""
    blocks = tl.load(table + positions // BLOCK, mask, 0).to(tl.int64)
    return cache + ((blocks * KEYS + head) * 2 * BLOCK + positions % BLOCK) * SIZE


@triton.jit
def _rotated(
    pointers, rotation, tokens, mask, norm, epsilon, SIZE: tl.constexpr, SPAN: tl.constexpr
):
    """Loads heads, normalizes them and applies RoPE, each if it is given."""
    columns, half = tl.arange(0, SPAN), SIZE // 2
    partners, inside = (columns + half) % SIZE, mask[:, None] & (columns < SIZE)
    own = tl.load(pointers[:, None] + columns, inside, 0).to(tl.float32)
    other = tl.load(pointers[:, None] + partners, inside, 0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(own * own, 1) / SIZE + epsilon)[:, None]
        own *= scale * tl.load(norm + columns, columns < SIZE, 0)
        other *= scale * tl.load(norm + partners)
    if rotation is not None:
        angles = rotation + tokens[:, None] * SIZE + columns % half
        cos, sin = tl.load(angles, inside, 0), tl.load(angles + half, inside, 0)
        own = own * cos + tl.where(columns < half, -other, other) * sin
    return own.to(pointers.dtype.element_ty)


@triton.jit
def _softmax_init(ROWS: tl.constexpr, SPAN: tl.constexpr):
    highest = tl.full([ROWS], LOWEST, tl.float32)
    return highest, tl.zeros([ROWS], tl.float32), tl.zeros([ROWS, SPAN], tl.float32)


@triton.jit
def _softmax_step(scores, seen, values, highest, total, mixed):
    """One step of an online softmax, over the next run of keys."""
    scores = tl.where(seen, scores, float("-inf"))
    higher = tl.maximum(highest, tl.max(scores, 1))
    weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
    mixed = tl.dot(weights.to(values.dtype), values, mixed * kept[:, None])
    return higher, total * kept + tl.sum(weights, 1), mixed


@triton.jit
def _load(pointers, mask, SIZE: tl.constexpr, SPAN: tl.constexpr):
    """Loads a head from each address. Masked rows are zero: their memory may hold NaN."""
    columns = tl.arange(0, SPAN)
    return tl.load(pointers[:, None] + columns, mask[:, None] & (columns < SIZE), 0)


@triton.jit
def _store(pointers, rows, mask, SIZE: tl.constexpr, SPAN: tl.constexpr):
    columns = tl.arange(0, SPAN)
    tl.store(pointers[:, None] + columns, rows, mask[:, None] & (columns < SIZE))
