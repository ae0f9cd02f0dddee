"""The operations that models are built of: in C where that is faster, and else in plain torch."""

from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.runners.kernels import cpu, plain
from headway.runners.kernels.plain import Norm

__all__ = ["Linear", "Norm", "attention", "make_linear"]


class Linear(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias + residual`, for `x` in two dimensions."""


def make_linear(weight: Tensor, bias: Tensor) -> Linear:
    width = _panel_width(weight)
    if width and len(weight) % width == 0:
        return cpu.Linear(weight, bias, width)
    return plain.Linear(weight, bias)


def attention(qkv: Tensor, bounds: NDArray[np.int64], relative: Tensor | None = None) -> Tensor:
    """Each token attends to its own sequence, which runs from one of `bounds` to the next.

    `qkv` is (tokens, 3, heads, size). `relative` is (heads, 2 × reach - 1): a bias for each
    distance from query to key, with zero in the middle.
    """
    width = _panel_width(qkv)
    if width and qkv.shape[-1] % cpu.HEAD_SIZE_STEP == 0:
        return cpu.attention(qkv, bounds, relative, width)
    return plain.attention(qkv, bounds, relative)


def _panel_width(tensor: Tensor) -> int | None:
    return cpu.best_width() if tensor.is_cpu and tensor.dtype == torch.float32 else None
