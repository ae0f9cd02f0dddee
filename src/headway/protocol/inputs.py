"""An encoder's input, as the front sends it to a worker."""

from array import array
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.integer]

CHARS_PER_TOKEN = 4  # typical of prose


class Input(Struct, frozen=True, array_like=True, gc=False):
    """One job's payload: token ids, or for a runner with no tokenizer, text."""

    tokens: int
    ids: bytes = b""  # int32, which takes a tenth of the memory of a list while it waits
    second_segment: int = 0  # how many trailing tokens belong to a pair's second text
    unpooled: int = 0  # how many leading tokens pooling leaves out
    per_token: bool = False  # whether to return every token's hidden state
    text: str | tuple[str, str] = ""

    def array(self) -> NDArray[np.int32]:
        return np.frombuffer(self.ids, np.int32)


def pack_ids(ids: Sequence[int]) -> bytes:
    return array("i", ids).tobytes()
