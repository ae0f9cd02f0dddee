"""A request in a scheduler's hands, as the front follows it. Times are `time.monotonic()`."""

import asyncio
from collections.abc import Callable, Iterable
from math import inf
from time import monotonic

from headway.errors import Cause, RequestError, overloaded
from headway.scheduling import Event, Failed, Finished, Output, Rejected


class RequestHandle:
    """It must be closed."""

    def __init__(
        self, jobs: range, drop: Callable[[Iterable[int]], None], *, streams: bool
    ) -> None:
        self.jobs, self.drop = jobs, drop
        self.on_close: list[Callable[[], object]] = []
        self.submitted, self.ended = monotonic(), 0.0
        self.started: float | None = None
        self.device_ms, self.padding = 0.0, 0
        self._ran_s = self._ran_until = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._streams = streams
        self._missing = len(jobs)
        self._outputs: list[tuple[int, bytes]] = []
        self._error: RequestError | None = None
        self._news = asyncio.Event()

    @property
    def is_finished(self) -> bool:
        return not self._missing

    async def take(self) -> list[tuple[int, bytes]]:
        """Outputs with their jobs' indices: all at the end, or if it streams, those that came."""
        await self._news.wait()
        if self._error:
            raise self._error
        self._news.clear()
        outputs, self._outputs = self._outputs, []
        return outputs

    def split(self) -> tuple[float, float]:
        """The seconds since it started: in a batch, and waiting for its next."""
        span_s = (monotonic() if self._missing else self.ended) - (self.started or inf)
        ran_s = max(min(self._ran_s or span_s, span_s), 0)
        return ran_s, max(span_s - ran_s, 0)

    def note_batch(self, ran_s: float, ended: float) -> None:
        """Batches that run side by side count once."""
        self._ran_s += min(ran_s, ended - self._ran_until)
        self._ran_until = ended

    def record(self, event: Event) -> None:
        index = event.job - self.jobs.start
        if isinstance(event, Finished):
            self.device_ms += event.device_ms
            self.padding += event.padding
            self._missing -= 1
        if isinstance(event, Output | Finished):
            self._outputs.append((index, event.output))
            if self._streams or not self._missing:
                self.ended = monotonic()
                self._news.set()
        elif isinstance(event, Rejected):
            self.fail(queue_full(event.retry_after_ms))
        elif isinstance(event, Failed):
            message = f"The model failed on input {index}: {event.error}"
            self.fail(RequestError(Cause.MODEL_FAILED, message))

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self._news.set()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.drop(self.jobs)
        while self.on_close:
            self.on_close.pop()()

    def absorb(self, other: "RequestHandle") -> None:
        """The work that was done for it elsewhere."""
        self.started = self.started or other.started
        self.device_ms += other.device_ms
        self._ran_s += other._ran_s

    def must_start_within(self, timeout_ms: float) -> None:
        """The timer is in the front, so that it is on time whatever the device does."""
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(timeout_ms / 1000, self._expire, timeout_ms)

    def _expire(self, timeout_ms: float) -> None:
        if self.started is None:
            self.fail(not_started(timeout_ms))


def not_started(timeout_ms: float) -> RequestError:
    return overloaded(
        f"The request did not start within {timeout_ms:,.0f} ms.", timeout_ms, Cause.QUEUE_TIMEOUT
    )


def queue_full(retry_after_ms: float) -> RequestError:
    return overloaded("The queue for requests like this one is full.", retry_after_ms)
