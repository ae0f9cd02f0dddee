"""Runs tokenizers, templates and grammars off the event loop."""

import asyncio
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

T = TypeVar("T")

INLINE_CHARS = 2_000  # tokenizing this much takes less time than handing it to a thread
UNKNOWN_SIZE = INLINE_CHARS + 1  # for work whose time does not follow from its length


class Preprocessor:
    """One thread. Owners take turns on it, a step at a time, however many requests each has."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "headway-tokenizer")
        self._turns: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()

    async def run_in_thread(self, owner: Hashable, steps: Sequence[Callable[[], T]]) -> list[T]:
        loop, results = asyncio.get_running_loop(), []
        turn = self._turns.setdefault(owner, asyncio.Lock())
        for step in steps:
            async with turn:
                results.append(await loop.run_in_executor(self._thread, step))
        return results

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
