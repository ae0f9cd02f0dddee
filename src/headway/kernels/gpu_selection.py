"""Decides whether to use the Triton kernels, by testing them against torch for each model."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headway.errors import one_line
from headway.kernels import plain
from headway.kernels.operands import Activation, Heads, PagedBatch, Projection

log = logging.getLogger(__name__)

TOLERANCE = 0.03  # of a row's norm, which leaves room for bfloat16

Random = Callable[..., Tensor]
Pairs = Iterator[tuple[Tensor, Tensor]]  # from a kernel, and from its plain form


def for_decoder(device: torch.device, dtype: torch.dtype, heads: Heads) -> bool:
    return _passes(device, dtype, partial(_decoder_pairs, heads))


def for_encoder(
    device: torch.device, dtype: torch.dtype, heads: int, size: int, bias: bool
) -> bool:
    return _passes(device, dtype, partial(_encoder_pairs, heads, size, bias))


def suits(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cuda" and dtype != torch.float32


def agree(ours: Tensor, theirs: Tensor) -> bool:
    ours, theirs = ours.float(), theirs.float()
    return bool(((ours - theirs).norm(dim=1) <= TOLERANCE * theirs.norm(dim=1)).all())


def _passes(device: torch.device, dtype: torch.dtype, pairs: Callable[[Random], Pairs]) -> bool:
    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    if not suits(device, dtype):
        return False
    generator = torch.Generator().manual_seed(0)
    try:
        if all(agree(ours, theirs) for ours, theirs in pairs(random)):
            return True
        problem = "give wrong results here"
    except Exception as error:  # no Triton, no C compiler for it, or an unsupported GPU
        problem = f"do not run here ({one_line(error)})"
    log.warning("running on plain torch, which is much slower: the GPU kernels %s", problem)
    return False


def _decoder_pairs(heads: Heads, random: Random) -> Pairs:
    from headway.kernels import gpu

    x = random(5, 64)
    gated = Projection(random(128, 64) / 8, activation=Activation.GATED)
    yield gpu.GpuLinear(gated)(x), plain.TorchLinear(gated)(x)
    heads = replace(heads, norms=None if heads.norms is None else random(2, heads.size))
    ours = gpu.GpuPagedAttention(heads, 24, x.device, x.dtype)
    theirs = plain.TorchPagedAttention(heads, 24, x.device, x.dtype)
    tables = np.arange(24).reshape(12, 2).T
    for starts, sizes in [([0, 0], [150, 3]), ([150, 3], [1, 1])]:
        qkv = random(sum(sizes), (heads.queries + 2 * heads.keys) * heads.size)
        angles = random(len(qkv), heads.size // 2)
        rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
        tiles, joined = gpu.paged_tiles(heads, starts, sizes, tables.tolist())
        tiled = gpu.TiledBatch(_indices(tiles, x), _indices(joined, x), rotation)
        step = PagedBatch(np.cumsum([0, *sizes]), np.array(starts), tables, rotation)
        yield ours(qkv, tiled), theirs(qkv, step)


def _encoder_pairs(heads: int, size: int, bias: bool, random: Random) -> Pairs:
    from headway.kernels import gpu

    bounds, width = np.array([0, 3, 73]), heads * size
    qkv, relative = random(73, 3, heads, size), random(heads, 139) if bias else None
    tiles = _indices(gpu.packed_tiles(bounds), qkv)
    yield gpu.attention(qkv, tiles, relative), plain.attention(qkv, bounds, relative)
    x, residual = random(5, width), random(5, width)
    norm = plain.Norm(random(width), random(width), 1e-5)
    yield gpu.add_and_norm(x.clone(), residual, norm), norm(x + residual)


def _indices(values: object, beside: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=beside.device)
