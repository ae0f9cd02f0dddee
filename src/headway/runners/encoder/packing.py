"""A batch as one run of tokens with no padding."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headway.runners import Input


class Packed:
    """Inputs end to end: each runs from one of `bounds` to the next."""

    def __init__(self, inputs: Sequence[Input], device: torch.device) -> None:
        self.inputs = inputs
        self.device = device
        self.lengths = [item.tokens for item in inputs]
        self.ids = np.concatenate([item.array() for item in inputs])
        self.bounds = np.cumsum([0, *self.lengths])

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
