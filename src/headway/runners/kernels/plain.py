"""Each operation in plain torch: what runs on any device, and what the kernels are held to."""

from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        self._weight, self._bias = weight.t().contiguous(), bias

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if residual is None:
            return torch.addmm(self._bias, x, self._weight)
        return (residual + self._bias).addmm_(x, self._weight)


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    bias: Tensor
    epsilon: float

    def __call__(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, self.weight.shape, self.weight, self.bias, self.epsilon)


def attention(qkv: Tensor, bounds: NDArray[np.int64], relative: Tensor | None) -> Tensor:
    """Neighboring sequences of one length share a call, so sorted ones are the fastest."""
    groups = [(len(list(same)), length) for length, same in groupby(np.diff(bounds).tolist())]
    parts = []
    for part, (rows, length) in zip(
        qkv.split_with_sizes([rows * length for rows, length in groups]), groups, strict=True
    ):
        q, k, v = part.view(rows, length, *qkv.shape[1:]).permute(2, 0, 3, 1, 4).unbind()
        bias = None if relative is None else _by_distance(relative, length)
        attended = functional.scaled_dot_product_attention(q, k, v, bias)
        parts.append(attended.transpose(1, 2).reshape(rows * length, -1))
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _by_distance(relative: Tensor, length: int) -> Tensor:
    positions = torch.arange(length, device=relative.device)
    return relative[None, :, positions - positions[:, None] + relative.shape[1] // 2]
