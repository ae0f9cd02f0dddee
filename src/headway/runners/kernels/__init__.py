"""The operations that models are built of: each in plain torch, and in C where that is faster."""

import logging
import time
from dataclasses import dataclass
from functools import cache
from typing import Protocol

import torch
from torch import Tensor
from torch.nn import functional

try:
    from headway.runners.kernels import _native
except ImportError:  # installed without a C compiler
    _native = None  # type: ignore[assignment]

log = logging.getLogger(__name__)

PANEL_WIDTHS = [width for width in (32, 16) if _native and _native.supports(width)]  # best first
# On full batches ours is about level with a good BLAS, and it is far ahead on small ones.
TOLERATED_SLOWDOWN = 1.3


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias + residual`, for `x` in two dimensions."""


class TorchLinear:
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._weight, self._bias = weight.t().contiguous(), bias

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return torch.addmm(self._bias, x, self._weight)
        return (residual + self._bias).addmm_(x, self._weight)


class PanelLinear:
    """Keeps its weight in the order in which linear.h reads it."""

    def __init__(self, weight: Tensor, bias: Tensor, width: int) -> None:
        self._panels = weight.unflatten(0, (-1, width)).transpose(1, 2).contiguous().numpy()
        self._bias = bias.numpy()

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out = torch.empty(len(x), len(self._bias))
        added = None if residual is None else residual.numpy()
        threads = torch.get_num_threads()
        _native.linear(x.numpy(), self._panels, self._bias, added, out.numpy(), threads)
        return out


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    bias: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


def make_linear(weight: Tensor, bias: Tensor) -> Linear:
    if weight.is_cpu and weight.dtype == torch.float32:
        width = _best_width()
        if width is not None and len(weight) % width == 0:
            return PanelLinear(weight, bias, width)
    return TorchLinear(weight, bias)


@cache
def _best_width() -> int | None:
    """Tries the kernel once against torch, since it cannot be tuned for every processor."""
    if not PANEL_WIDTHS:
        reason = "needs AVX2" if _native else "was not built, for want of a C compiler with OpenMP"
        log.info("running on plain torch: the faster linear kernel %s", reason)
        return None
    x, weight, bias = torch.randn(256, 768), torch.randn(768, 768), torch.randn(768)
    ours, plain = PanelLinear(weight, bias, PANEL_WIDTHS[0]), TorchLinear(weight, bias)
    if not torch.allclose(ours(x), plain(x), atol=1e-2):
        log.warning("running on plain torch: the linear kernel gives wrong results here")
        return None
    ours_s, plain_s = zip(*((_time_s(ours, x), _time_s(plain, x)) for _ in range(10)), strict=True)
    if min(ours_s) > TOLERATED_SLOWDOWN * min(plain_s):
        log.info("running on plain torch: it is faster than the linear kernel here")
        return None
    return PANEL_WIDTHS[0]


def _time_s(linear: Linear, x: Tensor) -> float:
    started = time.perf_counter()
    linear(x)
    return time.perf_counter() - started
