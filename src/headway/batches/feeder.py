"""Keeps just enough of a batch's lines in flight to fill the device."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from headway.batches.journal import LineResult
from headway.batches.lines import LineSpan, RequestLine
from headway.errors import RequestError

INITIAL_IN_FLIGHT, MAX_IN_FLIGHT = 8, 1024  # lines
MAX_BYTES = 16 * 2**20  # of the lines in flight


class LineOutcome(NamedTuple):
    result: LineResult
    concurrency: int | None  # lines of this size that would fill the device; None if not known


ReadLines = Callable[[list[LineSpan]], Awaitable[list[RequestLine]]]
# Raises RequestError for a temporary failure, after which the line can be retried.
RunLine = Callable[[RequestLine], Awaitable[LineOutcome]]


class LineFeeder:
    """Lines are sorted by length, so each result predicts the cost of the next lines."""

    def __init__(self, spans: Iterable[LineSpan], read: ReadLines, run_line: RunLine) -> None:
        self.blocked_by: RequestError | None = None  # once set, no more lines are started
        self._waiting, self._read, self._run_line = deque(spans), read, run_line
        self._in_flight: dict[asyncio.Future[LineOutcome], LineSpan] = {}
        self._ended: asyncio.Queue[asyncio.Future[LineOutcome]] = asyncio.Queue()
        self._concurrency, self._bytes = INITIAL_IN_FLIGHT, 0

    def __bool__(self) -> bool:
        return bool(self._waiting or self._in_flight)

    async def next_results(self) -> list[LineResult]:
        """Waits for a line to end, and returns the new results, of which there may be none."""
        await self._fill()
        ended = [await self._ended.get()]
        ended += [self._ended.get_nowait() for _ in range(self._ended.qsize())]
        return list(filter(None, map(self._take, ended)))

    def close(self) -> None:
        for task in self._in_flight:
            task.cancel()
            # Retrieving the exception keeps asyncio from logging it.
            task.add_done_callback(lambda done: done.cancelled() or done.exception())

    async def _fill(self) -> None:
        taken: list[LineSpan] = []
        slots = self._concurrency - len(self._in_flight)
        while self._waiting and len(taken) < slots and self._bytes < MAX_BYTES:
            taken.append(self._waiting.popleft())
            self._bytes += taken[-1].size
        for span, line in zip(taken, await self._read(taken) if taken else (), strict=True):
            task = asyncio.ensure_future(self._run_line(line))
            task.add_done_callback(self._ended.put_nowait)
            self._in_flight[task] = span

    def _take(self, task: asyncio.Future[LineOutcome]) -> LineResult | None:
        self._bytes -= self._in_flight.pop(task).size
        try:
            result, concurrency = task.result()
        except RequestError as error:
            self.blocked_by = error
            self._waiting.clear()
            return None
        self._concurrency = min(concurrency or self._concurrency, MAX_IN_FLIGHT)
        return result
