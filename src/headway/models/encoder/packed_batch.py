"""A batch as one run of tokens with no padding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headway.models.cuda_stream import upload
from headway.protocol.inputs import Input, Integers


class PackedBatch:
    """Concatenated inputs: each runs from one of `bounds` to the next."""

    def __init__(self, inputs: Sequence[Input], device: torch.device) -> None:
        self.inputs = inputs
        self.device = device
        self.lengths = [item.tokens for item in inputs]
        self.ids = np.concatenate([item.array() for item in inputs])
        self.bounds = np.cumsum([0, *self.lengths])

    def tensor(self, array: Integers) -> Tensor:
        return upload(array, self.device, np.int64)

    def segments(self) -> Integers:
        runs = [(item.tokens - item.second_segment, item.second_segment) for item in self.inputs]
        return np.repeat(np.tile([0, 1], len(runs)), np.ravel(runs))

    def positions(self, first: int) -> Integers:
        """Counted from `first`. RoBERTa's start after its padding id, and skip that token."""
        counted = self.ids != first - 1
        seen = np.cumsum(counted)
        before = np.repeat((seen - counted)[self.bounds[:-1]], self.lengths)
        positions: Integers = (seen - before) * counted + first - 1
        return positions
