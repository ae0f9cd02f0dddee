"""Runners execute batches. This module holds only their interface, and imports no torch."""

from collections.abc import Generator, Sequence
from typing import Protocol, TypeVar

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

T = TypeVar("T")
Floats = NDArray[np.float32]
Steps = Generator[None, None, T]  # a computation that yields wherever it may be paused


class Input(Struct, frozen=True, array_like=True, gc=False):
    """One job's payload."""

    ids: bytes  # int32, which takes a tenth of the memory of a list while it waits
    unpooled: int = 0  # leading tokens that pooling leaves out

    @property
    def tokens(self) -> int:
        return len(self.ids) // 4

    def array(self) -> NDArray[np.int32]:
        return np.frombuffer(self.ids, np.int32)


def pack_ids(ids: Sequence[int]) -> bytes:
    return np.array(ids, np.int32).tobytes()


class Runner(Protocol):
    padded: bool
    max_length: int

    def run(self, inputs: Sequence[Input]) -> Steps[Sequence[Floats]]:
        """One output for each input. Runs may overlap, so they must share no scratch space."""
