"""A batch as one run of tokens with no padding."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from headway.runners import Input


class Packed:
    """Inputs end to end. Neighbors of one length form a group, which one kernel call can take."""

    def __init__(self, inputs: Sequence[Input], device: torch.device) -> None:
        self.inputs = inputs
        self.device = device
        self.lengths = [item.tokens for item in inputs]
        self.ids = np.concatenate([item.array() for item in inputs])
        self.starts = np.cumsum([0, *self.lengths[:-1]])
        self._groups = [(len(list(same)), length) for length, same in groupby(self.lengths)]
        self._group_tokens = [rows * length for rows, length in self._groups]

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)

    def groups(self, x: Tensor) -> Iterator[Tensor]:
        """Views of (tokens, width) as (rows, length, width), one for each group."""
        parts = x.split_with_sizes(self._group_tokens)
        for part, (rows, length) in zip(parts, self._groups, strict=True):
            yield part.view(rows, length, -1)
