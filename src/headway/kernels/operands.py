"""The arguments of the kernels, common to all back ends."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

GROUP = 32  # as in problems.h
# A decoder's activations: tensors for torch, and arrays for the C kernels. A step makes hundreds,
# and making a tensor takes several times as long.
Rows = Any


class Activation(IntEnum):
    NONE = 0
    GELU = 1
    GATED = 2  # SiLU of the first half of the columns, times the second half


@dataclass(frozen=True, slots=True)
class Quantized:
    """A weight in int8, with a scale for each group of a row."""

    values: Tensor  # (rows, groups, GROUP)
    scales: Tensor  # (rows, groups), in float16
    shape: tuple[int, int]

    @classmethod
    def of(cls, weight: Tensor) -> Self:
        rows, depth = weight.shape
        groups = functional.pad(weight.float(), (0, -depth % GROUP)).view(rows, -1, GROUP)
        scales = (groups.abs().amax(2) / 127).half().clamp(min=2**-24)
        values = (groups / scales[..., None]).round_().clamp_(-127, 127).to(torch.int8)
        return cls(values, scales, (rows, depth))

    def widened(self, dtype: torch.dtype) -> Tensor:
        return (self.values * self.scales[..., None].to(dtype)).flatten(1)[:, : self.shape[1]]


@dataclass(frozen=True, slots=True)
class Projection:
    """`activation(norm(x) @ weight.T + bias)`."""

    weight: Tensor | Quantized
    bias: Tensor | None = None
    norm: Tensor | None = None  # the weight of an RMS normalization
    epsilon: float = 0
    activation: Activation = Activation.NONE


@dataclass(frozen=True, slots=True)
class Heads:
    """One layer's causal attention."""

    queries: int
    keys: int
    size: int
    window: int  # how many tokens a query sees, itself included
    norms: Tensor | None = None  # (2, size): RMS weights for queries and for keys
    epsilon: float = 0
    scale: float | None = None  # of the scores; None: one over the root of `size`
    softcap: float = 0  # if set, a score becomes `softcap * tanh(score / softcap)`
    sinks: Tensor | None = None  # (queries,): a score that joins each softmax, and has no value

    @property
    def scaling(self) -> float:
        return self.size**-0.5 if self.scale is None else self.scale


class Window(NamedTuple):
    """How many keys a query of an encoder sees on each side of itself. `after=0` is causal."""

    before: int = 2**30
    after: int = 2**30


UNBOUNDED = Window()


@dataclass(frozen=True, slots=True)
class PagedBatch:
    """The positions of a step's tokens in their sequences, and the sequences' block tables."""

    bounds: NDArray[np.int64]  # each sequence's first token in the step, then the end
    starts: NDArray[np.int64]  # the position of that token
    tables: NDArray[np.int64]  # (sequences, most blocks)
    rotation: Rows | None  # (tokens, head size): cosines, then sines. None: no RoPE is applied
