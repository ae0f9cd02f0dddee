"""The operations for CUDA, in half precision: cuBLAS for products, and Triton between them."""

from collections.abc import Sequence
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headway.kernels import triton_kernels
from headway.kernels.embeddings import rows_of
from headway.kernels.operands import UNBOUNDED, Activation, Heads, Projection, Quantized, Window
from headway.kernels.plain import Norm
from headway.protocol.inputs import Integers
from headway.scheduling.blocks import BLOCK

ROWS, STEP = 64, 64  # the queries and the keys that attention takes at a time
GATE_SPAN = 1024
# A few sequences would leave most of the GPU idle, so their contexts are split (split-KV).
ENOUGH_PROGRAMS, MAX_SPLITS = 256, 16


class GpuLinear:
    """As `TorchLinear`, but it overwrites `residual`."""

    def __init__(self, projection: Projection) -> None:
        self._projection = projection

    def weight_rows(self, ids: Tensor) -> Tensor:
        return rows_of(self._projection.weight, ids)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        own = self._projection
        weight = own.weight.widened(x.dtype) if isinstance(own.weight, Quantized) else own.weight
        if own.norm is not None:
            x = functional.rms_norm(x, own.norm.shape, own.norm, own.epsilon)
        if residual is not None and own.bias is None and not own.activation:
            return residual.addmm_(x, weight.t())
        out = functional.linear(x, weight, own.bias)
        if own.activation == Activation.GELU:
            out = functional.gelu(out)
        elif own.activation == Activation.GATED:
            out = _gated(out)
        return out if residual is None else residual.add_(out)


class TiledBatch(NamedTuple):
    """A step's sequences, as paged attention reads them."""

    tiles: Tensor
    tables: Tensor
    rotation: Tensor | None


class GpuPagedAttention:
    """As `TorchPagedAttention`, but for all sequences at once, reading the cache in place."""

    def __init__(self, heads: Heads, blocks: int, device: torch.device, dtype: torch.dtype) -> None:
        self._heads = heads
        shape = (blocks, heads.keys, 2 * BLOCK, heads.size)
        self._cache = torch.empty(shape, device=device, dtype=dtype)
        self._norms = (None, None) if heads.norms is None else heads.norms.unbind()
        self._sizes = (heads.queries, heads.keys, heads.size, _span(heads.size))
        self._rows, self._tile_span = _rows(heads), _span(_tile_tokens(heads))

    def __call__(self, qkv: Tensor, step: TiledBatch) -> Tensor:
        heads, (query_norm, key_norm) = self._heads, self._norms
        grid = (len(step.tiles), heads.keys)
        places = (heads.epsilon, step.tiles, step.tables, self._cache)
        triton_kernels.write_kv_cache[grid](
            qkv, step.rotation, key_norm, *places, *self._sizes, self._tile_span, BLOCK
        )
        rows = len(qkv) * heads.queries
        parts = min(ENOUGH_PROGRAMS // (grid[0] * grid[1]), MAX_SPLITS)
        out = partials = qkv.new_empty(len(qkv), heads.queries * heads.size)
        weights = None
        if parts > 1:
            partials = qkv.new_empty(rows, parts, heads.size, dtype=torch.float32)
            weights = partials.new_empty(rows, parts)
        triton_kernels.attend_paged[(*grid, max(parts, 1))](
            *(qkv, step.rotation, query_norm, *places, heads.window, heads.sinks),
            *(partials, weights, heads.scaling, float(heads.softcap)),
            *(*self._sizes, self._rows, STEP, BLOCK),
            num_stages=_stages(heads.size),
        )
        if parts > 1:
            triton_kernels.merge_splits[(rows,)](
                partials, weights, out, parts, *self._sizes[2:], MAX_SPLITS
            )
        return out

    def read(self, blocks: list[int]) -> Tensor:
        return torch.unflatten(self._cache[blocks], 2, (2, BLOCK))

    def write(self, blocks: list[int], data: Tensor) -> None:
        self._cache[blocks] = data.flatten(2, 3).to(self._cache)


def paged_tiles(
    heads: Heads, starts: Sequence[int], sizes: Sequence[int], tables: Sequence[Sequence[int]]
) -> tuple[Integers, Integers]:
    """The tiles of a step, and its block tables end to end."""
    most = _tile_tokens(heads)
    firsts, offsets = accumulate(sizes, initial=0), accumulate(map(len, tables), initial=0)
    tiles = [
        (first + done, min(size - done, most), start + done, offset)
        for start, size, first, offset in zip(starts, sizes, firsts, offsets, strict=False)
        for done in range(0, size, most)
    ]
    return np.array(tiles), np.fromiter(chain.from_iterable(tables), np.int32)


def packed_tiles(bounds: Integers) -> Integers:
    spans = pairwise(bounds.tolist())
    return np.array([(at, *span) for span in spans for at in range(span[0], span[1], ROWS)])


def attention(
    qkv: Tensor, tiles: Tensor, relative: Tensor | None, window: Window = UNBOUNDED
) -> Tensor:
    tokens, _, heads, size = qkv.shape
    out = qkv.new_empty(tokens, heads * size)
    reach = 0 if relative is None else relative.shape[1] // 2 + 1
    triton_kernels.attend_packed[(len(tiles) * heads,)](
        *(qkv, tiles, relative, reach, *window, out, heads, size, _span(size), ROWS, STEP),
        num_stages=_stages(size),
    )
    return out


def add_and_norm(x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
    """Overwrites `x`."""
    rows, width = x.shape
    triton_kernels.add_and_norm[(rows,)](
        x, residual, norm.weight, norm.bias, norm.epsilon, width, _span(width)
    )
    return x


def _gated(wide: Tensor) -> Tensor:
    rows, width = len(wide), wide.shape[1] // 2
    out = wide.new_empty(rows, width)
    triton_kernels.gate[rows, -(-width // GATE_SPAN)](wide, out, width, GATE_SPAN)
    return out


def _rows(heads: Heads) -> int:
    return max(ROWS, _span(heads.queries // heads.keys))


def _tile_tokens(heads: Heads) -> int:
    """Each token takes a row for every query that shares its keys."""
    return _rows(heads) // (heads.queries // heads.keys)


def _span(size: int) -> int:
    """Triton's blocks are powers of two, and its products at least 16 wide."""
    return max(1 << (size - 1).bit_length(), 16)


def _stages(size: int) -> int:
    """The pipeline depth for loading keys. A wide head's would overflow shared memory."""
    return 3 if size <= 128 else 1
