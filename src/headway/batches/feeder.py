"""Keeps just enough of a batch's lines in flight to fill the device."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from heapq import heappop, heappush
from typing import NamedTuple

from headway.batches.disk import PIECE_ROWS, ignore_error, pieces
from headway.batches.index import IndexEntry, LineSpan
from headway.batches.journal import LineResult
from headway.batches.lines import RequestLine
from headway.errors import RequestError

INITIAL_IN_FLIGHT, MAX_IN_FLIGHT = 8, 1024  # lines
MAX_BYTES = 16 * 2**20  # of the lines in flight
MAX_STRIKES = 5
CANCELS_AT_ONCE = 8


class LineOutcome(NamedTuple):
    result: LineResult
    concurrency: int | None = None  # lines of this size that would fill the device, if known
    is_strike: bool = False  # the line failed on a server that works, which may be chance


# Gives None for a line that is damaged.
ReadLines = Callable[[list[LineSpan]], Awaitable[list[RequestLine | None]]]
# Raises RequestError for a temporary failure, after which the line can be retried.
RunLine = Callable[[RequestLine], Awaitable[LineOutcome]]


class Setbacks:
    """What earlier passes over a batch found, by line number."""

    def __init__(self) -> None:
        self.deferrals: Counter[int] = Counter()  # for any reason
        self.strikes: Counter[int] = Counter()


class LineFeeder:
    """One pass over a batch's remaining lines. A line that gives no result is left for the next.

    Each model's lines run in order of length, so each result predicts the cost of the next lines.
    Lines that have been deferred go last, so that they cannot hold up the others.
    """

    def __init__(self, read: ReadLines, run_line: RunLine, setbacks: Setbacks) -> None:
        self.blocked_by: RequestError | None = None  # why some model's lines no longer start
        self.strikes = 0  # the most of any line that this pass has deferred
        self._read, self._run_line, self._setbacks = read, run_line, setbacks
        self._waiting: dict[str, list[tuple[int, LineSpan]]] = {}  # heaps, which sort as they go
        self._in_flight: dict[asyncio.Future[LineOutcome], tuple[str, LineSpan]] = {}
        self._ended: asyncio.Queue[asyncio.Future[LineOutcome]] = asyncio.Queue()
        self._concurrency, self._bytes = INITIAL_IN_FLIGHT, 0

    def __bool__(self) -> bool:
        return bool(self._waiting or self._in_flight)

    def add(self, entry: IndexEntry) -> None:
        deferrals = self._setbacks.deferrals.get(entry.span.number, 0)
        heappush(self._waiting.setdefault(entry.model, []), (deferrals, entry.span))

    async def next_results(self) -> list[LineResult]:
        """Starts some lines or waits for one to end, and returns the new results, if any."""
        is_full = not await self._start_some()
        ended = [await self._ended.get()] if is_full and self._in_flight else []
        ended += [self._ended.get_nowait() for _ in range(min(self._ended.qsize(), PIECE_ROWS))]
        return list(filter(None, map(self._take, ended)))

    async def aclose(self) -> None:
        """A cancelled line cleans up on the event loop, so only a few are cancelled at once."""
        tasks = [*reversed(self._in_flight)]  # the newest are the least likely to have begun
        try:
            for count, task in enumerate(tasks, 1):
                task.cancel()
                if count % CANCELS_AT_ONCE == 0:
                    await asyncio.sleep(0)
        except asyncio.CancelledError:
            for task in tasks:
                task.cancel()
            raise

    async def _start_some(self) -> bool:
        taken = next(pieces(self._startable(), lambda each: each[1].size), [])
        lines = await self._read([span for _, span in taken]) if taken else []
        for (model, span), line in zip(taken, lines, strict=True):
            if line:
                task = asyncio.ensure_future(self._run_line(line))
                task.add_done_callback(self._ended.put_nowait)
                task.add_done_callback(ignore_error)
                self._in_flight[task] = (model, span)
                self._bytes += span.size
        return bool(taken)

    def _startable(self) -> Iterator[tuple[str, LineSpan]]:
        count, size = len(self._in_flight), self._bytes
        while self._waiting and count < self._concurrency and size < MAX_BYTES:
            model, heap = next(iter(self._waiting.items()))
            if count and self._is_last_try(heap[0][1]):
                return  # it runs alone, in case the batch's own load made the server refuse it
            _, span = heappop(heap)
            if not heap:
                del self._waiting[model]
            count, size = count + 1, size + span.size
            yield model, span

    def _is_last_try(self, span: LineSpan) -> bool:
        return self._setbacks.strikes.get(span.number, 0) >= MAX_STRIKES - 1

    def _take(self, task: asyncio.Future[LineOutcome]) -> LineResult | None:
        model, span = self._in_flight.pop(task)
        self._bytes -= span.size
        if task.cancelled():  # raising CancelledError here would stop the job without a word
            raise RuntimeError(f"line {span.number} was cancelled")
        try:
            result, concurrency, is_strike = task.result()
        except RequestError as error:
            self.blocked_by = error
            self._waiting.pop(model, None)
        else:
            self._concurrency = min(concurrency or self._concurrency, MAX_IN_FLIGHT)
            if not is_strike or self._is_last_try(span):
                return result
            self._setbacks.strikes[span.number] += 1
            self.strikes = max(self.strikes, self._setbacks.strikes[span.number])
        self._setbacks.deferrals[span.number] += 1
        return None
