"""Divides a step's paged attention among a GPU's programs. It runs on the host, once a step.

A tile is a run of one sequence's tokens. A split is a tile with a stretch of its context: a long
context has several, which run in parallel and are then merged (split-KV).
"""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headway.kernels.operands import Heads
from headway.protocol.inputs import Integers

MAX_PARTS = 64  # of one tile's context
SPARE_TILES = 8  # a graph has room for so many prompts that end within a tile


class Launch(NamedTuple):
    """The settings of one launch of the attention kernel."""

    rows: int  # the queries that a program takes, unless more of them share a key head
    splits: int  # none is longer than twice the launch's contexts over this number
    shortest: int  # of a context that is split, in tokens
    stages: int  # the depth of the pipeline that loads keys and values


# A load's address comes from the block table, which takes stages too: under five, none prefetches.
DECODE = Launch(rows=16, splits=128, shortest=128, stages=5)
PREFILL = Launch(rows=64, splits=64, shortest=512, stages=3)


class PagedTiles(NamedTuple):
    """A row of zeros is padding. Part p of a split's nth token is at `slot + nth * parts + p`."""

    tiles: Integers  # first token, count, position, offset in `tables`
    decodes: Integers  # the splits of the tiles with one token: the tile, part, parts, slot
    prefills: Integers  # the splits of the other tiles
    merges: Integers  # for each token whose context is split: the token, its slot, parts
    tables: Integers  # the block tables, end to end


def paged_tiles(
    heads: Heads, starts: Sequence[int], sizes: Sequence[int], tables: Sequence[Sequence[int]]
) -> PagedTiles:
    most, counts, lengths = tile_tokens(heads), np.array(sizes), np.array([*map(len, tables)])
    owner, nth = _spread(-(-counts // most))
    done = most * nth
    first, count = _offsets(counts)[owner] + done, np.minimum(counts[owner] - done, most)
    tiles = np.array([first, count, np.array(starts)[owner] + done, _offsets(lengths)[owner]]).T
    decodes, decode_merges = _split(tiles[count == 1], DECODE, 0)
    prefills, prefill_merges = _split(tiles[count > 1], PREFILL, DECODE.splits)
    merges = np.concatenate([decode_merges, prefill_merges])
    joined = array("i")
    for table in tables:
        joined.extend(table)  # one memcpy, since the scheduler's tables are arrays too
    return PagedTiles(tiles, decodes, prefills, merges, np.frombuffer(joined, np.int32))


def padded_shapes(heads: Heads, tokens: int) -> list[tuple[int, ...]]:
    """Room for all but the tables of a step, unless it has many short prompts."""

    def splits(tiles: int, launch: Launch) -> tuple[int, int]:
        return min(tiles * MAX_PARTS, tiles + launch.splits), 7

    prefills = min(tokens // 2, tokens // tile_tokens(heads) + SPARE_TILES)
    return [(tokens, 4), splits(tokens, DECODE), splits(prefills, PREFILL), (tokens, 3)]


def slots(heads: Heads) -> int:
    """The most partial results that a step can have, for each query head."""
    return DECODE.splits + PREFILL.splits * tile_tokens(heads)


def rows(heads: Heads, launch: Launch) -> int:
    return max(launch.rows, span(heads.queries // heads.keys))


def tile_tokens(heads: Heads) -> int:
    """Each token takes a row for every query that shares its keys."""
    return rows(heads, PREFILL) // (heads.queries // heads.keys)


def span(size: int) -> int:
    """Triton's blocks are powers of two, and its products at least 16 wide."""
    return max(1 << (size - 1).bit_length(), 16)


def _split(tiles: Integers, launch: Launch, first_slot: int) -> tuple[Integers, Integers]:
    """The splits and the merges. The longest splits start first, so that none runs on alone."""
    if not len(tiles):
        return np.empty((0, 7), np.int32), np.empty((0, 3), np.int32)
    first, count, position, _ = tiles.T
    contexts = position + count
    stretch = max(-(-contexts.sum() // launch.splits), launch.shortest)
    parts = np.minimum(np.maximum(contexts // stretch, 1), MAX_PARTS)
    merged = count * (parts > 1)
    slot = first_slot + _offsets(merged * parts)
    order = np.argsort(-contexts / parts, kind="stable")
    place, part = _spread(parts[order])
    tile = order[place]
    splits = np.column_stack([tiles[tile], part, parts[tile], slot[tile]])
    own, nth = _spread(merged)
    return splits, np.array([first[own] + nth, slot[own] + nth * parts[own], parts[own]]).T


def _offsets(counts: Integers) -> Integers:
    offsets: Integers = counts.cumsum() - counts
    return offsets


def _spread(counts: Integers) -> tuple[Integers, Integers]:
    """Each index, repeated by its count, and the number of each repeat."""
    owner = np.arange(len(counts)).repeat(counts)
    return owner, np.arange(len(owner)) - _offsets(counts)[owner]
