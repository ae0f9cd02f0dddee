"""Running an encoder, whose every input is computed whole and gives one output."""

from collections.abc import Sequence

import numpy as np

from headway.models.runner import BatchSteps, Encoder, Piece
from headway.protocol.inputs import Floats, Input
from headway.scheduling import Result


class WholeInputs:
    def __init__(self, encoder: Encoder, *, launches: bool = False) -> None:
        self.launches = launches  # it reaches a pause point without waiting for the device
        self._encoder = encoder
        self.max_length = encoder.spec.max_length

    def run(self, pieces: Sequence[Piece[Input]]) -> BatchSteps[list[Result]]:
        outputs = yield from self._encoder.run([piece.payload for piece in pieces])
        return [_result(output) for output, _ in zip(outputs, pieces, strict=True)]

    def dummy_run(self, rows: int, length: int, context: int) -> BatchSteps[object]:
        return self._encoder.run([self._encoder.sample(length)] * rows)


def _result(output: Floats) -> Result:
    if not np.isfinite(output).all():
        return Result(error="its output holds NaN or infinity")
    return Result(output.tobytes())
