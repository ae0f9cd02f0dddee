"""Adapters' low-rank changes to a linear layer, where each row may have another adapter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from headway.kernels import cpu, plain
from headway.kernels.operands import Activation, Projection, Rows
from headway.protocol.inputs import Floats

BASE = -1  # the adapter of a row that has none


class Factors(NamedTuple):
    """Adds `x @ down.T @ up.T` to the columns from `first_column` on."""

    first_column: int
    down: Tensor  # (rank, depth)
    up: Tensor  # (columns, rank)


@dataclass(slots=True)
class LayerUpdate:
    """One adapter's change to a layer's product `y`: `y * scale + shift`, then the `factors`."""

    scale: Tensor
    shift: Tensor
    factors: list[Factors] = field(default_factory=list)


@dataclass(frozen=True)
class RowAdapters:
    """The number of each row's adapter."""

    numbers: NDArray[np.int64]
    device: torch.device

    @cached_property
    def rows(self) -> dict[int, NDArray[np.int64]]:
        """The rows of each adapter in use, in the order of the adapters."""
        used = sorted(set(self.numbers.tolist()) - {BASE})
        return {number: np.flatnonzero(self.numbers == number) for number in used}

    @cached_property
    def tensor(self) -> Tensor:
        numbers = torch.from_numpy(self.numbers)
        if self.device.type == "cuda":  # any other copy waits for the step that is running
            numbers = numbers.pin_memory()
        return numbers.to(self.device, non_blocking=True)


class LowRank(Protocol):
    def __call__(self, x: Rows, y: Rows, adapters: RowAdapters, residual: Rows | None) -> Rows:
        """Finishes a projection of `x` from its product `y`, which it overwrites.

        The adapters come before the activation, so `y` has had only the norm and the bias.
        """


class TorchLowRank:
    """Multiplies by all adapters at once and masks the ranks, so a GPU needs few launches."""

    def __init__(
        self,
        projection: Projection,
        updates: Sequence[LayerUpdate],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        width = projection.weight.shape[0]
        factors = [each for update in updates for each in update.factors]
        ranks = [sum(len(each.down) for each in update.factors) for update in updates]
        downs = [torch.empty(0, projection.weight.shape[1]), *(each.down for each in factors)]
        ups = [functional.pad(up.t(), (at, width - at - len(up))) for at, _, up in factors]
        self._down = torch.cat(downs).to(device, dtype)
        self._up = torch.cat([torch.empty(0, width), *ups]).to(device, dtype)
        self._bounds = list(accumulate(ranks, initial=0))
        self._adapter_of_rank = torch.repeat_interleave(torch.tensor(ranks)).to(device)
        affine = _affine(updates)
        self._affine = None if affine is None else affine.to(device, dtype)
        self._norm, self._epsilon = projection.norm, projection.epsilon
        self._activation = projection.activation

    def __call__(
        self, x: Tensor, y: Tensor, adapters: RowAdapters, residual: Tensor | None
    ) -> Tensor:
        if used := list(adapters.rows):
            if self._affine is not None:
                scale, shift = self._affine[adapters.tensor].unbind(1)
                y = torch.addcmul(shift, y, scale)
            if self._norm is not None:
                x = functional.rms_norm(x, self._norm.shape, self._norm, self._epsilon)
            ranks = slice(self._bounds[used[0]], self._bounds[used[-1] + 1])
            is_foreign = self._adapter_of_rank[ranks] != adapters.tensor[:, None]
            y.addmm_((x @ self._down[ranks].t()).masked_fill_(is_foreign, 0), self._up[ranks])
        y = plain.activated(y, self._activation)
        return y if residual is None else y.add_(residual)


class CpuLowRank:
    """Reads only the adapters in use, from weights in the order of low_rank.h."""

    def __init__(
        self, projection: Projection, updates: Sequence[LayerUpdate], isa: cpu.InstructionSet
    ) -> None:
        norm = 1 if projection.norm is None else projection.norm.float()
        strips, parts, offset = [torch.empty(0)], [], 0
        for number, update in enumerate(updates):
            for first_column, down, up in update.factors:
                parts.append((number, first_column, *up.shape, offset))
                strips += [_strips(down * norm, isa.width // 2), _strips(up, isa.width // 2)]
                offset += len(strips[-2]) + len(strips[-1])
        weights, affine = cpu.in_huge_pages((offset,), np.float32), _affine(updates)
        torch.cat(strips, out=torch.from_numpy(weights))
        table = np.array(parts, np.int64).reshape(-1, 5)
        self._weights = (weights, table, None if affine is None else affine.flatten(1).numpy())
        self._is_gated = projection.activation == Activation.GATED
        normalizes = projection.norm is not None
        self._settings = (normalizes, projection.epsilon, int(projection.activation), isa.number)

    def __call__(
        self, x: Floats, y: Floats, adapters: RowAdapters, residual: Floats | None
    ) -> Floats:
        out = np.empty((len(y), y.shape[1] // 2), np.float32) if self._is_gated else y
        cpu.low_rank(x, adapters.numbers, *self._weights, y, residual, out, *self._settings)
        return out


def _affine(updates: Sequence[LayerUpdate]) -> Tensor | None:
    """(adapters, scale and shift, columns), with the base last. None if it changes nothing."""
    table = torch.stack([torch.stack([each.scale, each.shift]) for each in updates])
    unchanged = torch.tensor([[1.0], [0.0]]).expand_as(table[:1])
    return None if bool((table == unchanged).all()) else torch.cat([table, unchanged])


def _strips(weight: Tensor, lanes: int) -> Tensor:
    padded = functional.pad(weight, (0, 0, 0, -len(weight) % lanes))
    return padded.reshape(-1, lanes, weight.shape[1]).transpose(1, 2).flatten()
