"""The interface between a worker and a model. It imports no torch."""

from collections.abc import Callable, Generator, Sequence
from typing import Generic, NamedTuple, Protocol, TypeVar

from headway.checkpoints.encoder import EncoderSpec
from headway.protocol.inputs import Floats, Input
from headway.scheduling import Result

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
T_contra = TypeVar("T_contra", contravariant=True)


class Launched(NamedTuple):
    """A last pause point: the device has all of the work, and resuming waits for it."""

    device_ms: Callable[[], float]  # from its first launch to its end, once it has been waited for


Steps = Generator[None, None, T]  # a computation that yields wherever it may be paused
BatchSteps = Generator[Launched | None, None, T]


class Piece(NamedTuple, Generic[T_co]):
    """A slice of a batch, with its job's payload."""

    payload: T_co
    start: int
    tokens: int
    table: tuple[int, ...]  # its KV blocks


class Runner(Protocol[T_contra]):
    """What a worker drives. Runs may overlap, so they must share no scratch space."""

    max_length: int

    def run(self, pieces: Sequence[Piece[T_contra]]) -> BatchSteps[list[Result]]:
        """One result for each piece."""

    def dummy_run(self, rows: int, length: int, context: int) -> BatchSteps[object]:
        """Computes a batch of this shape, to be measured before any real one."""


class Encoder(Protocol):
    spec: EncoderSpec
    padded: bool

    def run(self, inputs: Sequence[Input]) -> BatchSteps[Sequence[Floats]]:
        """One output for each input."""

    def sample(self, tokens: int) -> Input:
        """Some input of this length, to measure with."""

    def tokenizer(self) -> str | None:
        """A `tokenizers` description for the front, or None to be sent text."""


def finish(steps: BatchSteps[T]) -> T:
    """Runs a computation without pausing."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
