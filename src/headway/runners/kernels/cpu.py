"""The C kernels, for float32 on x86. `width` is that of a panel, and picks the instruction set."""

import logging
import time
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.runners.kernels import plain

try:
    from headway.runners.kernels import _native
except ImportError:  # installed without a C compiler
    _native = None  # type: ignore[assignment]

log = logging.getLogger(__name__)

WIDTHS = [width for width in (32, 16) if _native and _native.supports(width)]  # best first
HEAD_SIZE_STEP = 4
# On full batches ours is about level with a good BLAS, and it is far ahead on small ones.
TOLERATED_SLOWDOWN = 1.3


class Linear:
    """Keeps its weight in the order in which linear.h reads it."""

    def __init__(self, weight: Tensor, bias: Tensor, width: int) -> None:
        self._panels = weight.view(-1, width, weight.shape[1]).transpose(1, 2).contiguous().numpy()
        self._bias = bias.numpy()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = torch.empty(len(x), len(self._bias))
        added = None if residual is None else residual.numpy()
        threads = torch.get_num_threads()
        _native.linear(x.numpy(), self._panels, self._bias, added, out.numpy(), threads)
        return out


def attention(
    qkv: Tensor, bounds: NDArray[np.int64], relative: Tensor | None, width: int
) -> Tensor:
    tokens, _, heads, size = qkv.shape
    out = torch.empty(tokens, heads * size)
    bias = None if relative is None else relative.numpy()
    _native.attention(qkv.numpy(), bounds, bias, out.numpy(), width, torch.get_num_threads())
    return out


@cache
def best_width() -> int | None:
    """Tries the kernels once against torch, since they cannot be tuned for every processor."""
    if not WIDTHS:
        problem = "need AVX2" if _native else "were not built, for want of a C compiler with OpenMP"
    else:
        problem = _problem_with(WIDTHS[0])
    if problem:
        log.info("running on plain torch: the CPU kernels %s", problem)
    return None if problem else WIDTHS[0]


def _problem_with(width: int) -> str:
    x, weight, bias = torch.randn(256, 768), torch.randn(768, 768), torch.randn(768)
    ours, theirs = Linear(weight, bias, width), plain.Linear(weight, bias)
    case = (x.view(256, 3, 4, 64), np.array([0, 7, 256]), None)
    pairs = [(ours(x), theirs(x)), (attention(*case, width), plain.attention(*case))]
    if not all(torch.allclose(a, b, atol=1e-3) for a, b in pairs):
        return "give wrong results here"
    ours_s, theirs_s = np.min([(_time_s(ours, x), _time_s(theirs, x)) for _ in range(10)], axis=0)
    return "are slower here" if ours_s > TOLERATED_SLOWDOWN * theirs_s else ""


def _time_s(linear: Callable[[Tensor], Tensor], x: Tensor) -> float:
    started = time.perf_counter()
    linear(x)
    return time.perf_counter() - started
