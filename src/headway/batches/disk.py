"""Runs blocking work off the event loop, a tenant at a time, and tracks the storage quotas."""

import asyncio
import errno
import shutil
import sqlite3
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from headway.errors import Cause, RequestError
from headway.store.batches import over_quota
from headway.store.records import FileRecord

T = TypeVar("T")
Steps = Generator[None, None, T]  # long work, which yields after each piece of it
Fence = Callable[[], AbstractContextManager[None]]  # only a job's owner gets inside it

DISK_ERRORS = (OSError, sqlite3.Error)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Bytes that each kind of write leaves free, so that a batch can still end on a full disk.
UPLOAD_RESERVE, RESULT_RESERVE, ENDING_RESERVE = 64 * 2**20, 32 * 2**20, 2 * 2**20
PIECE_ROWS, PIECE_BYTES, TURN_S = 64, 256 * 1024, 0.001
MAX_SCANS = 16  # each holds a file open, and a validation holds its custom_ids in memory


class TenantSlots:
    """A semaphore that tenants get in turn, since each may hold or await only `each` slots."""

    def __init__(self, each: int, total: int) -> None:
        self._each, self._all = each, asyncio.Semaphore(total)
        self._own: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._held: Counter[str] = Counter()

    @asynccontextmanager
    async def hold(self, tenant: str) -> AsyncIterator[None]:
        async with self._own.setdefault(tenant, asyncio.Semaphore(self._each)), self._all:
            self._held[tenant] += 1
            try:
                yield
            finally:
                self._held[tenant] -= 1
                if not self._held[tenant]:
                    del self._held[tenant]

    def share(self, tenant: str) -> float:
        """A holder's part of something that is divided by tenant, and then by slot."""
        return 1 / (len(self._held) * self._held[tenant])


class _Threads:
    """Calls queue on the event loop. A thread that ran them back to back would keep the GIL."""

    def __init__(self, count: int, name: str) -> None:
        self._pool, self._free = ThreadPoolExecutor(count, name), asyncio.Semaphore(count)

    async def run(self, work: Callable[[], T]) -> T:
        async with self._free:
            return await asyncio.get_running_loop().run_in_executor(self._pool, work)


class DiskManager:
    """A tenant's calls run one at a time, in order, and finish even if the caller is cancelled.

    So a tenant waits for at most one call of each other tenant, and every call must be short.
    """

    def __init__(self, quota_of: Callable[[str], int]) -> None:
        self.used: Counter[str] = Counter()  # bytes: files, uploads under way, results so far
        # With several fronts, the store has the sum of all but what is open in this one.
        self.count_stored: Callable[[str], int] | None = None
        self._open_bytes: Counter[str] = Counter()
        self._counted_at: dict[str, float] = {}
        self._quota_of = quota_of
        self._store, self._files = _Threads(1, "store"), _Threads(1, "files")
        self._syncs = _Threads(8, "sync")
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._scans = TenantSlots(1, MAX_SCANS)
        self._calls: set[asyncio.Task[Any]] = set()

    def query(self, tenant: str, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        """For the store's database."""
        return self._call(self._store, tenant, partial(work, *arguments))

    def run(self, tenant: str, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        """For a piece of a file."""
        return self._call(self._files, tenant, partial(work, *arguments))

    def wait(self, tenant: str, work: Callable[..., T], *arguments: object) -> Awaitable[T]:
        """For syncing or deleting files, which may take long but does not hold the GIL."""
        return self._call(self._syncs, tenant, partial(work, *arguments))

    async def run_steps(self, tenant: str, steps: Steps[T]) -> T:
        result: tuple[T] | None = None
        while result is None:
            result = await self.run(tenant, _advance, steps)
        return result[0]

    async def scan(self, tenant: str, steps: Steps[T]) -> T:
        """For a pass over a whole file."""
        async with self._scans.hold(tenant):
            return await self.run_steps(tenant, steps)

    def free_later(self, tenant: str, free: Callable[[], int | None]) -> None:
        """Queues `free`, which returns how many of the tenant's open bytes it has deleted."""

        def refund(call: asyncio.Task[int | None]) -> None:
            if not (call.cancelled() or call.exception()):
                self.charge(tenant, -(call.result() or 0))

        self._start(self._syncs, tenant, free).add_done_callback(refund)

    def charge(self, tenant: str, size: int) -> None:
        """For open bytes: those of an upload or a job that has not ended."""
        self.used[tenant] += size
        self._open_bytes[tenant] += size

    def note_stored(self, tenant: str, size: int) -> None:
        """So many open bytes now belong to a stored file."""
        self._open_bytes[tenant] -= size

    async def recount(self, tenant: str, max_age_s: float = 0) -> None:
        """Learns what the other fronts have stored and deleted."""
        if self.count_stored and monotonic() >= self._counted_at.get(tenant, 0) + max_age_s:
            stored = await self.query(tenant, self.count_stored, tenant)
            self.used[tenant] = stored + self._open_bytes[tenant]
            self._counted_at[tenant] = monotonic()

    def check_quota(self, tenant: str, more_bytes: int = 0) -> None:
        if self.used[tenant] + more_bytes > (quota := self._quota_of(tenant)):
            raise over_quota(quota)

    def note_removed(self, files: Iterable[FileRecord]) -> None:
        for file in files:
            self.used[file.tenant] -= file.bytes

    async def _call(self, threads: _Threads, tenant: str, work: Callable[[], T]) -> T:
        try:
            return await asyncio.shield(self._start(threads, tenant, work))
        except DISK_ERRORS as error:
            raise fault(error) from None

    def _start(self, threads: _Threads, tenant: str, work: Callable[[], T]) -> asyncio.Task[T]:
        async def in_turn() -> T:
            async with self._turns.setdefault(tenant, asyncio.Lock()):
                return await threads.run(work)

        self._calls.add(call := asyncio.create_task(in_turn()))
        call.add_done_callback(self._calls.discard)
        call.add_done_callback(ignore_error)
        return call


def _advance(steps: Steps[T]) -> tuple[T] | None:
    """Runs steps for one turn, and returns their result if they have ended."""
    turn_ends = monotonic() + TURN_S
    try:
        next(steps)
        while monotonic() < turn_ends:
            next(steps)
    except StopIteration as end:
        return (end.value,)
    return None


def pieces(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """Groups items into about as much as one turn can handle."""
    piece, size = [], 0
    for item in items:
        piece.append(item)
        size += size_of(item)
        if len(piece) == PIECE_ROWS or size >= PIECE_BYTES:
            yield piece
            piece, size = [], 0
    if piece:
        yield piece


def ignore_error(task: asyncio.Future[Any]) -> None:
    """Retrieving the exception of an abandoned task keeps asyncio from logging it."""
    if not task.cancelled():
        task.exception()


def check_free(folder: Path, needed_bytes: int) -> None:
    if shutil.disk_usage(folder).free < needed_bytes:
        raise OSError(errno.ENOSPC, "not enough free space")


def fault(error: BaseException) -> RequestError:
    """The error for a client. Its message names no path, since tenants read it."""
    is_full = getattr(error, "sqlite_errorname", "") == "SQLITE_FULL"
    if is_full or getattr(error, "errno", 0) in DISK_FULL:
        return RequestError(Cause.STORAGE, "The server's disk is full.")
    reason = getattr(error, "strerror", None) or error
    return RequestError(Cause.STORAGE, f"The server's storage failed: {reason}.")
