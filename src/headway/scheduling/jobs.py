"""Who asks, how urgently, and for how much work. No text and no tensors."""

import sys
from collections.abc import Hashable
from dataclasses import dataclass, field
from math import inf
from typing import Literal, NamedTuple

Isolation = Literal["shared", "tenant", "request"]  # whom its jobs may be batched with


@dataclass(frozen=True, slots=True)
class Tier:
    name: str
    weight: float = 1
    window_ms: float = 0  # longest wait for batchmates
    first_output_ms: float = inf
    gap_ms: float = inf
    max_queue_ms: float | None = None  # None: it grows with the request
    max_batch_size: int = sys.maxsize
    timeout_ms: float = inf


@dataclass(frozen=True, slots=True)
class Tenant:
    name: str
    weight: float = 1
    isolation: Isolation = "shared"


class Lead(NamedTuple):
    """How far a request's flow is ahead, by what it has had at every worker."""

    ms: float = 0
    most_ms: float = 0  # that this request may put it back by


@dataclass(eq=False, slots=True)
class Playback:
    """Output that is played as it is made, by one job or by many. It lasts until cancelled."""

    id: int  # from the same series as jobs'
    model: str
    length_ms: float  # an estimate
    pace: float = 1  # its work for each ms played, as a multiple of the model's usual
    made_ms: float = 0
    origin_ms: float = -inf  # when it began to play, or would have if it had never stalled


@dataclass(eq=False, slots=True)
class Job:
    """One input of a request. It gives an output whenever `done` catches up with `tokens`."""

    id: int
    tenant: Tenant
    tier: Tier
    model: str
    tokens: int
    done: int = 0
    due_ms: float = inf  # of its next output; the scheduler sets it
    may_grow: int = 0  # the most tokens that it will add
    digests: list[bytes] = field(default_factory=list)  # of its full blocks, for the prefix cache
    playback: Playback | None = None
    at_ms: float = 0  # where in that its next output belongs
    group: Hashable = None  # a batch holds only one; the scheduler narrows it for isolation

    @property
    def is_live(self) -> bool:
        """Whether someone listens as it is made."""
        return self.playback is not None and self.tier.first_output_ms < inf

    @property
    def request_id(self) -> int:
        """The sentences of one playback are submitted separately, but are one request."""
        return (self.playback or self).id

    @property
    def pending(self) -> int:
        return self.tokens - self.done


class Slice(NamedTuple):
    """The tokens of one job that a batch computes."""

    job: Job
    start: int
    tokens: int


@dataclass(frozen=True, eq=False, slots=True)
class Batch:
    model: str
    slices: tuple[Slice, ...]
    tokens: int  # padding included
    attention: int  # pairs of a token and one that it attends to
    predicted_ms: float
    tables: tuple[tuple[int, ...], ...] = ()  # each slice's KV blocks, if the model keeps any

    @property
    def context(self) -> int:
        """The tokens that its rows read, their own among them."""
        return sum([start + size for _, start, size in self.slices])


class Result(NamedTuple):
    """What running one slice gave."""

    output: bytes = b""
    error: str | None = None
    grown: int = 0  # tokens added to the job, which then goes on
    stage: str | None = None  # a model in which it goes on afresh, with only those tokens
    plays_ms: float = 0  # how long the output lasts its listener
    digest: bytes | None = None  # of a block that it has grown to fill
