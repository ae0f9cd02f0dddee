"""A batch as one run of tokens with no padding."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.checkpoints.encoder import EncoderSpec
from headway.models.cuda_stream import upload
from headway.protocol.inputs import Input, Integers


class PackedBatch:
    """Concatenated inputs: each runs from one of `bounds` to the next."""

    def __init__(self, inputs: Sequence[Input], device: torch.device) -> None:
        self.inputs = inputs
        self.device = device
        self.lengths = [item.tokens for item in inputs]
        self.ids = np.frombuffer(bytearray().join([item.ids for item in inputs]), np.int32)
        self.bounds: NDArray[np.int64] = np.array([0, *accumulate(self.lengths)])

    def tensor(self, array: Integers) -> Tensor:
        return upload(array, self.device, np.int64)

    def pooled_alone(self, spec: EncoderSpec) -> Integers | None:
        """Each input's one token that the output is made from, if there is only one."""
        if any(item.per_token for item in self.inputs):
            return None
        if spec.score_tokens or spec.pooling == ["lasttoken"]:
            return self.bounds[1:] - 1
        if spec.pooling == ["cls"]:
            return self.bounds[:-1] + np.array([item.unpooled for item in self.inputs], np.int64)
        return None

    def filled(self) -> NDArray[np.bool_]:
        """With a row for each input, which places hold a token."""
        return np.arange(max(self.lengths)) < np.array(self.lengths)[:, None]

    def pad(self, values: Integers, filler: int = 0) -> Tensor:
        """A value for each token, with a row for each input."""
        filled = self.filled()
        padded = np.full(filled.shape, filler)
        padded[filled] = values
        return self.tensor(padded)

    def segments(self) -> Integers:
        if not any(item.second_segment for item in self.inputs):
            return np.zeros(len(self.ids), np.int64)
        runs = [(item.tokens - item.second_segment, item.second_segment) for item in self.inputs]
        return np.repeat(np.tile([0, 1], len(runs)), np.ravel(runs))

    def positions(self, first: int) -> Integers:
        """Counted from `first`. RoBERTa's start after its padding id, and skip that token."""
        if not first:
            return np.arange(len(self.ids)) - self.bounds[:-1].repeat(self.lengths)
        counted = self.ids != first - 1
        seen = np.cumsum(counted)
        before = np.repeat((seen - counted)[self.bounds[:-1]], self.lengths)
        positions: Integers = (seen - before) * counted + first - 1
        return positions
