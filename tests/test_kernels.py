"""Each C kernel against its plain form, on every instruction set that this processor has."""

import platform

import numpy as np
import pytest
import torch

from headway.runners import kernels
from headway.runners.kernels import cpu, plain

each_width = pytest.mark.parametrize("width", cpu.WIDTHS)


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are for x86")
def test_the_kernels_were_built():
    assert cpu.WIDTHS


@each_width
@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize(("depth", "panels"), [(1, 1), (37, 3), (1536, 5)])
def test_linear(width, depth, panels):
    weight, bias = torch.randn(panels * width, depth), torch.randn(panels * width)
    ours, theirs = cpu.Linear(weight, bias, width), plain.Linear(weight, bias)
    for rows in [*range(14), 47, 48, 49, 301]:
        x, residual = torch.randn(rows, depth), torch.randn(rows, len(bias))
        torch.testing.assert_close(ours(x), theirs(x), atol=1e-3, rtol=1e-5)
        torch.testing.assert_close(ours(x, residual), theirs(x, residual), atol=1e-3, rtol=1e-5)


@each_width
@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.parametrize(("size", "spread"), [(32, 1), (64, 1), (20, 1), (32, 6)])
def test_attention(width, relative, size, spread):
    bounds = np.cumsum([0, 1, 5, 5, 12, 13, 16, 17, 32, 33, 200, 2])
    qkv = spread * torch.randn(bounds[-1], 3, 3, size)
    bias = torch.randn(3, 2 * 200 - 1) if relative else None
    ours, theirs = cpu.attention(qkv, bounds, bias, width), plain.attention(qkv, bounds, bias)
    torch.testing.assert_close(ours, theirs, atol=1e-5 * spread**3, rtol=1e-4)


@each_width
def test_nan_stays_in_its_own_sequence(width):
    qkv = torch.randn(20, 3, 2, 32)
    qkv[7] = torch.nan
    out = cpu.attention(qkv, np.array([0, 5, 10, 20]), None, width)
    assert out.isnan().any(dim=1).tolist() == [False] * 5 + [True] * 5 + [False] * 10


@each_width
def test_wrong_shapes_are_refused(width):
    linear = cpu.Linear(torch.randn(width, 8), torch.randn(width), width)
    qkv, bounds = torch.randn(10, 3, 2, 32), np.array([0, 4, 10])
    for call in [
        lambda: linear(torch.randn(2, 9)),
        lambda: linear(torch.randn(2, 8).double()),
        lambda: linear(torch.randn(8, 2).t()),
        lambda: linear(torch.randn(2, 8), torch.randn(3, width)),
        lambda: cpu.attention(qkv, np.array([0, 4, 11]), None, width),
        lambda: cpu.attention(qkv, np.array([0, 12, 10]), None, width),
        lambda: cpu.attention(qkv, bounds.astype(np.int32), None, width),
        lambda: cpu.attention(qkv, bounds, torch.randn(2, 9), width),
        lambda: cpu.attention(torch.randn(10, 3, 2, 26), bounds, None, width),
    ]:
        with pytest.raises(ValueError, match=r"shapes|type|contiguous"):
            call()


def test_other_shapes_and_types_run_on_plain_torch():
    assert isinstance(kernels.make_linear(torch.randn(10, 8), torch.randn(10)), plain.Linear)
    half = torch.randn(32, 32).bfloat16()
    assert isinstance(kernels.make_linear(half, half[0]), plain.Linear)
