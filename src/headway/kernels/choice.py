"""Whether to use the C kernels. They cannot be tuned for every processor, so they are tried."""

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

# On full batches ours is about level with a good BLAS, and it is far ahead on small ones.
TOLERATED_SLOWDOWN = 1.3


@cache
def for_decoders() -> InstructionSet | None:
    """A step is bound by reading weights, and torch would read them in twice the bytes."""
    if not cpu.SETS:
        return _refuse("were not built, for want of a C compiler with OpenMP")
    ours, theirs, x = _rivals(cpu.SETS[0])
    case = (x.view(256, 3, 4, 64), np.array([0, 7, 256]), None)
    pairs = [(ours(x), theirs(x)), (cpu.attention(*case, cpu.SETS[0]), plain.attention(*case))]
    if not all(torch.allclose(a, b, atol=1e-3) for a, b in pairs):
        return _refuse("give wrong results here")
    return cpu.SETS[0]


@cache
def for_encoders() -> InstructionSet | None:
    using = for_decoders()
    if using is None:
        return None
    ours, theirs, x = _rivals(using)
    ours_s, theirs_s = np.min([(_time_s(ours, x), _time_s(theirs, x)) for _ in range(10)], axis=0)
    return _refuse("are slower for encoders") if ours_s > TOLERATED_SLOWDOWN * theirs_s else using


def int8_gains() -> bool:
    """For an encoder. It is not timed, or two workers might differ, and their vectors with them."""
    using = for_decoders()
    return using is not None and using.name.endswith("vnni")


def _rivals(using: InstructionSet) -> tuple[cpu.Linear, plain.Linear, Tensor]:
    projection = Projection(torch.randn(768, 768), torch.randn(768))
    return cpu.Linear(projection, using), plain.Linear(projection), torch.randn(256, 768)


def _refuse(problem: str) -> InstructionSet | None:
    log.info("running on plain torch: the CPU kernels %s", problem)
    return None


def _time_s(linear: Callable[[Tensor], Tensor], x: Tensor) -> float:
    started = time.perf_counter()
    linear(x)
    return time.perf_counter() - started
