"""Decides whether to use the C kernels, by testing them against torch on this processor."""

import logging
import time
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

from headway.kernels import cpu, plain
from headway.kernels.cpu import InstructionSet
from headway.kernels.operands import Projection

log = logging.getLogger(__name__)

# On full batches the C kernel is about level with a good BLAS, and on small ones far ahead.
TOLERATED_SLOWDOWN = 1.3


@cache
def for_decoders() -> InstructionSet | None:
    """Checks results only: a step is bound by reading weights, and torch reads twice the bytes."""
    if not cpu.SETS:
        return _fall_back("were not built: there was no C compiler with OpenMP")
    ours, theirs, x = _test_layers(cpu.SETS[0])
    case = (x.view(256, 3, 4, 64), np.array([0, 7, 256]), None)
    pairs = [(ours(x), theirs(x)), (cpu.attention(*case, cpu.SETS[0]), plain.attention(*case))]
    if not all(torch.allclose(a, b, atol=1e-3) for a, b in pairs):
        return _fall_back("give wrong results here")
    return cpu.SETS[0]


@cache
def for_encoders() -> InstructionSet | None:
    isa = for_decoders()
    if isa is None:
        return None
    ours, theirs, x = _test_layers(isa)
    ours_s, theirs_s = np.min([(_time_s(ours, x), _time_s(theirs, x)) for _ in range(10)], axis=0)
    return _fall_back("are slower for encoders") if ours_s > TOLERATED_SLOWDOWN * theirs_s else isa


def int8_gains() -> bool:
    """Whether int8 speeds up an encoder. Not timed, so that all workers give the same vectors."""
    isa = for_decoders()
    return isa is not None and isa.name.endswith("vnni")


def _test_layers(isa: InstructionSet) -> tuple[cpu.CpuLinear, plain.TorchLinear, Tensor]:
    projection = Projection(torch.randn(768, 768), torch.randn(768))
    return (cpu.CpuLinear(projection, isa), plain.TorchLinear(projection), torch.randn(256, 768))


def _fall_back(problem: str) -> InstructionSet | None:
    log.info("running on plain torch: the CPU kernels %s", problem)
    return None


def _time_s(linear: Callable[[Tensor], Tensor], x: Tensor) -> float:
    started = time.perf_counter()
    linear(x)
    return time.perf_counter() - started
