"""Turns decoded weights back into int8, without loss where they were small integers."""

import torch
from torch import Tensor
from torch.nn import functional

from headway.kernels.operands import GROUP, Quantized


def on_grid(weight: Tensor) -> Quantized:
    """Exact for each group that is int8 times a float16. Other groups are rounded.

    The scale is found from the values alone, so it need not be carried through whatever
    transposes, splits or fuses a weight on its way from the file.
    """
    rows, depth = weight.shape
    groups = functional.pad(weight.float(), (0, -depth % GROUP)).reshape(-1, GROUP)
    steps = _common_steps(groups)
    scales = steps.where(groups.amax(1) < 128 * steps, -steps).half()  # int8 has only -128
    values = (groups / scales[:, None]).round_().clamp_(-128, 127)
    inexact = ((values * scales[:, None]).sub_(groups).abs_().amax(1) != 0).nonzero()[:, 0]
    values = values.to(torch.int8)
    if len(inexact):
        rounded = Quantized.of(groups[inexact])
        values[inexact], scales[inexact] = rounded.values[:, 0], rounded.scales[:, 0]
    return Quantized(values.view(rows, -1, GROUP), scales.view(rows, -1), (rows, depth))


def _common_steps(groups: Tensor) -> Tensor:
    """Each group's common divisor, by Euclid's algorithm, unless it is too fine for int8."""
    rests = groups = groups.abs()
    steps, finest = torch.ones_like(groups[:, 0]), groups.amax(1) / 128
    unsolved = torch.arange(len(groups), device=groups.device)
    while len(unsolved):
        step = rests.masked_fill(rests == 0, torch.inf).amin(1, keepdim=True).nan_to_num_(1, 1)
        steps[unsolved] = step[:, 0]
        rests = (groups / step).round_().mul_(step).sub_(groups).abs_()
        left = ((rests.amax(1) > 0) & (step[:, 0] >= finest[unsolved])).nonzero()[:, 0]
        unsolved, groups, rests = unsolved[left], groups[left], rests[left]
    return steps
