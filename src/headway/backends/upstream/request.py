"""A request on its way to an upstream, and what it is sent as."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, Protocol

from headway.backends.handle import RequestHandle
from headway.backends.upstream.server import Server
from headway.checkpoints.encoder import ModelKind
from headway.protocol.messages import Routing
from headway.scheduling import Output

MAX_UNREAD_BYTES = 4 * 2**20  # past this, the upstream waits for the client


@dataclass(slots=True)
class Usage:
    """As far as the upstream has told it."""

    lengths: list[int]
    output_tokens: int = 0
    cached_tokens: int = 0


class Order(NamedTuple):
    """A request, with a job for each item."""

    route: Routing
    errands: Sequence["Errand"]
    items: Sequence[object]
    lengths: list[int]  # estimates
    sizes: list[int]  # what they are priced by, which for generation counts the answer too
    has_fallback: bool


class Trip(RequestHandle):
    def __init__(
        self,
        jobs: range,
        drop: Callable[[Iterable[int]], None],
        order: Order,
        headers: Mapping[str, str],
        timeout_ms: float,
    ) -> None:
        super().__init__(jobs, drop, streams=order.errands[0].task in ("generate", "speak"))
        self.usage, self.media_type = Usage(list(order.lengths)), ""
        self.headers = headers  # for a call that it has to itself
        self.has_fallback, self.has_output = order.has_fallback, False
        self.deadline = self.submitted + timeout_ms / 1000  # for its start
        self.sent = 0  # jobs that are out, or done
        self._unread, self._is_read = 0, asyncio.Event()

    async def give(self, output: bytes) -> None:
        self.has_output = True
        self.record(Output(self.jobs.start, output))
        self._unread += len(output)
        if self._unread > MAX_UNREAD_BYTES:
            self._is_read.clear()
            await self._is_read.wait()

    async def take(self) -> list[tuple[int, bytes]]:
        outputs = await super().take()
        self._unread = 0
        self._is_read.set()
        return outputs

    def note_sent(self, jobs: int) -> None:
        """With all of them sent back, it has not started after all."""
        self.sent += jobs
        self.started = (self.started or monotonic()) if self.sent else None


@dataclass(eq=False, slots=True)
class Part:
    """One job's payload."""

    trip: Trip
    errand: "Errand"
    index: int
    item: Any = field(repr=False)
    tries: int = 0
    failures: int = 0


class Errand(Hashable, Protocol):
    """Jobs whose errands are equal may go in one call."""

    @property
    def task(self) -> ModelKind: ...

    async def run(
        self, server: Server, parts: Sequence[Part], headers: Mapping[str, str]
    ) -> list[bytes]:
        """One output for each part."""
