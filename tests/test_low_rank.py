"""The adapters' kernels, against each row's merged weight in float64."""

import numpy as np
import pytest
import torch

from headway.kernels import cpu, plain
from headway.kernels.low_rank import (
    BASE,
    CpuLowRank,
    Factors,
    LayerUpdate,
    RowAdapters,
    TorchLowRank,
)
from headway.kernels.operands import Activation, Projection

CPU, DEPTH, WIDTH = torch.device("cpu"), 45, 106
SPANS = [[(0, 53, 16), (53, 53, 3)], [], [(7, 99, 37)], [(32, 32, 1)]]  # column, columns, rank


def updates(is_affine):
    def update(spans):
        factors = [Factors(at, torch.randn(r, DEPTH) / 7, torch.randn(n, r)) for at, n, r in spans]
        return LayerUpdate(
            1 + is_affine * torch.rand(WIDTH), is_affine * torch.rand(WIDTH), factors
        )

    return list(map(update, SPANS))


def expected(projection, updates, x, y, numbers):
    x, y = x.double(), y.double()
    if projection.norm is not None:
        x = x / (x.square().mean(1, keepdim=True) + projection.epsilon).sqrt() * projection.norm
    for row in np.flatnonzero(numbers != BASE):
        update = updates[numbers[row]]
        y[row] = y[row] * update.scale + update.shift
        for at, down, up in update.factors:
            y[row, at : at + len(up)] += up.double() @ down.double() @ x[row]
    return plain.activated(y, projection.activation)


@pytest.mark.parametrize("isa", [None, *cpu.SETS], ids=lambda isa: isa.name if isa else "torch")
@pytest.mark.parametrize("activation", Activation)
@pytest.mark.parametrize("is_full", [False, True])
def test_each_row_gets_its_own_adapter(isa, activation, is_full):
    torch.manual_seed(0)
    norm, own = torch.randn(DEPTH) if is_full else None, updates(is_full)
    projection = Projection(torch.empty(WIDTH, DEPTH), None, norm, 0.1, activation)
    kernel = (
        CpuLowRank(projection, own, isa)
        if isa
        else TorchLowRank(projection, own, CPU, torch.float32)
    )
    given = (lambda tensor: tensor.numpy().copy()) if isa else torch.clone
    for rows in (0, 1, 2, 5, 16, 23, 40, 70):
        numbers = np.random.default_rng(rows).integers(BASE, len(own), rows)
        x, y = torch.randn(rows, DEPTH), torch.randn(rows, WIDTH)
        right = expected(projection, own, x, y, numbers)
        residual = torch.randn(right.shape) * is_full
        adapters = RowAdapters(numbers, CPU)
        out = kernel(given(x), given(y), adapters, given(residual) if is_full else None)
        np.testing.assert_allclose(out, right + residual, rtol=1e-4, atol=2e-4)


@pytest.mark.skipif(not cpu.SETS, reason="the C kernels are not built")
@pytest.mark.parametrize(
    ("depth", "width", "numbers"),
    [(DEPTH + 1, WIDTH, [0]), (DEPTH, WIDTH - 1, [0]), (DEPTH, WIDTH, [9]), (DEPTH, WIDTH, [0, 0])],
)
def test_wrong_shapes_are_refused(depth, width, numbers):
    kernel = CpuLowRank(Projection(torch.empty(WIDTH, DEPTH)), updates(True), cpu.SETS[0])
    x, y = np.zeros((1, depth), np.float32), np.zeros((1, width), np.float32)
    with pytest.raises(ValueError, match="do not agree"):
        kernel(x, y, RowAdapters(np.array(numbers), CPU), None)
