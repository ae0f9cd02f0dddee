"""The operations that models are built of: in C or Triton if they can be, or in plain torch."""

from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.kernels import choice, cpu, plain, trial
from headway.kernels.operands import Activation, Heads, Projection, Quantized, Rows
from headway.kernels.plain import Norm

__all__ = ["Backend", "Linear", "Norm", "PagedAttention", "attention", "make_linear"]


class PagedAttention(Protocol):
    def __call__(self, qkv: Rows, step: Any, /) -> Rows:
        """`step` is Sequences, or for Triton, Tiled."""

    def read(self, blocks: list[int]) -> Tensor:
        """As (blocks, key heads, keys and values, tokens, size)."""

    def write(self, blocks: list[int], pages: Tensor) -> None: ...


class Linear(Protocol):
    def __call__(self, x: Rows, residual: Rows | None = None) -> Rows:
        """A projection of `x`, which has two dimensions, plus `residual`, which it may reuse."""


class Backend:
    """Makes a decoder's operations, all of one kind, since those compute in other types."""

    def __init__(self, device: torch.device, dtype: torch.dtype, heads: Heads) -> None:
        fits = device.type == "cpu" and heads.size <= cpu.MAX_HEAD_SIZE
        self._using = choice.for_decoders() if fits else None
        self.on_triton = trial.for_decoder(device, dtype, heads)
        self.name = self._using.name if self._using else "plain torch"
        if self.on_triton:
            from headway.kernels import gpu

            self.name, self._gpu = "Triton", gpu
        self.device = device
        # Of activations, and of weights. Few processors can multiply in 16 bits.
        self.dtype = torch.float32 if device.type == "cpu" else dtype
        self.weight_dtype = dtype if self._using else self.dtype

    def linear(self, projection: Projection) -> Linear:
        if self._using:
            return cpu.Linear(projection, self._using).on_arrays
        return self._gpu.Linear(projection) if self.on_triton else plain.Linear(projection)

    def rows(self, tensor: Tensor) -> Rows:
        return tensor.float().numpy() if self._using else tensor.to(self.dtype)

    def attention(self, heads: Heads, blocks: int) -> PagedAttention:
        if self._using:
            return cpu.PagedAttention(heads, blocks, self._using)
        if self.on_triton:
            return self._gpu.PagedAttention(heads, blocks, self.device, self.dtype)
        return plain.PagedAttention(heads, blocks, self.device, self.dtype)


def make_linear(weight: Tensor, bias: Tensor, activation: Activation, *, int8: bool) -> Linear:
    projection = Projection(Quantized.of(weight) if int8 else weight, bias, activation=activation)
    using = choice.for_decoders() if int8 else _instruction_set(weight)
    return cpu.Linear(projection, using) if using else plain.Linear(projection)


def attention(qkv: Tensor, bounds: NDArray[np.int64], relative: Tensor | None = None) -> Tensor:
    """Each token attends to its own sequence, which runs from one of `bounds` to the next.

    `qkv` is (tokens, 3, heads, size). `relative` is (heads, 2 × reach - 1): a bias for each
    distance from query to key, with zero in the middle.
    """
    using = _instruction_set(qkv)
    if using and qkv.shape[-1] % cpu.HEAD_SIZE_STEP == 0:
        return cpu.attention(qkv, bounds, relative, using)
    return plain.attention(qkv, bounds, relative)


def _instruction_set(tensor: Tensor) -> cpu.InstructionSet | None:
    return choice.for_encoders() if tensor.is_cpu and tensor.dtype == torch.float32 else None
