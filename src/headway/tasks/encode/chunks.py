"""Divides a tokenizer's work into chunks, so that tenants take turns at it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from headway.service.context import RequestContext
from headway.service.executor import INLINE_CHARS
from headway.tasks.encode.inputs import Item, length_of

T = TypeVar("T")
ItemT = TypeVar("ItemT", bound=Item)

CHUNK_CHARS = 16_000
THREAD_CHARS = 64_000  # a tokenizer takes hundreds of bytes of memory for each character
ITEM_CHARS = 50  # the overhead of one input, in characters that would take as long


def work_chars(items: Sequence[Item], added_chars: int = 0) -> int:
    return sum(map(length_of, items)) + (ITEM_CHARS + added_chars) * len(items)


async def map_chunks(
    context: RequestContext,
    work: Callable[[Sequence[ItemT]], Sequence[T]],
    items: Sequence[ItemT],
    *,
    in_helper: bool = False,
) -> list[T]:
    """`work` must be picklable."""
    results, is_long = list[T](), in_helper or work_chars(items) > INLINE_CHARS
    for chunk in _chunks(items):
        is_huge = length_of(chunk[-1]) > THREAD_CHARS
        run = context.in_helper if in_helper or is_huge else context.in_thread
        results += await run(partial(work, chunk), is_long)
    return results


def _chunks(items: Sequence[ItemT]) -> Iterator[Sequence[ItemT]]:
    start = size = 0
    for end, item in enumerate(items, 1):
        size += length_of(item) + ITEM_CHARS
        if size >= CHUNK_CHARS or end == len(items):
            yield items[start:end]
            start, size = end, 0
