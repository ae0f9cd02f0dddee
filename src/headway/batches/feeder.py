"""Keeping just enough of a batch's lines under way to fill the device."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from headway.batches.journal import LineResult
from headway.batches.lines import Place, RequestLine
from headway.errors import RequestError

FIRST_WIDTH, MAX_WIDTH = 8, 1024  # lines under way
MAX_BYTES = 16 * 2**20  # of their text


class LineOutcome(NamedTuple):
    result: LineResult
    width: int | None  # how many lines like it would fill the device, if it reached that


Read = Callable[[list[Place]], Awaitable[list[RequestLine]]]
# It raises where the line is not to blame, and may yet be answered.
Answer = Callable[[RequestLine], Awaitable[LineOutcome]]


class Feeder:
    """Lines come sorted by length, so each answer tells what the next ones will cost."""

    def __init__(self, places: Iterable[Place], read: Read, answer: Answer) -> None:
        self.obstacle: RequestError | None = None  # after which it starts no more
        self._waiting, self._read, self._answer = deque(places), read, answer
        self._underway: dict[asyncio.Future[LineOutcome], Place] = {}
        self._ended: asyncio.Queue[asyncio.Future[LineOutcome]] = asyncio.Queue()
        self._width, self._bytes = FIRST_WIDTH, 0

    def __bool__(self) -> bool:
        return bool(self._waiting or self._underway)

    async def next(self) -> list[LineResult]:
        """Those that have come since it was last asked, which may be none."""
        await self._fill()
        ended = [await self._ended.get()]
        ended += [self._ended.get_nowait() for _ in range(self._ended.qsize())]
        return list(filter(None, map(self._take, ended)))

    def close(self) -> None:
        for task in self._underway:
            task.cancel()
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # unwanted

    async def _fill(self) -> None:
        taken: list[Place] = []
        room = self._width - len(self._underway)
        while self._waiting and len(taken) < room and self._bytes < MAX_BYTES:
            taken.append(self._waiting.popleft())
            self._bytes += taken[-1].size
        for place, line in zip(taken, await self._read(taken) if taken else (), strict=True):
            task = asyncio.ensure_future(self._answer(line))
            task.add_done_callback(self._ended.put_nowait)
            self._underway[task] = place

    def _take(self, task: asyncio.Future[LineOutcome]) -> LineResult | None:
        self._bytes -= self._underway.pop(task).size
        try:
            result, width = task.result()
        except RequestError as obstacle:
            self.obstacle = obstacle
            self._waiting.clear()
            return None
        self._width = min(width or self._width, MAX_WIDTH)
        return result
