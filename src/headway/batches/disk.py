"""The store as the event loop uses it, and how much of it each tenant takes."""

import asyncio
import errno
import shutil
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from headway.errors import Cause, RequestError
from headway.store.records import FileRecord

T = TypeVar("T")

FAULTS = (OSError, sqlite3.Error)
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# What each leaves free, so that on a full disk batches can still be ended, and files deleted.
UPLOADS_LEAVE, RESULTS_LEAVE, ENDINGS_LEAVE = 64 * 2**20, 32 * 2**20, 2 * 2**20


class Disk:
    def __init__(self, quota_of: Callable[[str], int]) -> None:
        self.used: Counter[str] = Counter()  # bytes: files, uploads under way, results so far
        self._quota_of = quota_of
        self._thread, self._scanner = ThreadPoolExecutor(1, "store"), ThreadPoolExecutor(1, "scan")
        self._scans: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def __call__(self, work: Callable[..., T], *arguments: object) -> T:
        """Once asked for, it is done whole and in order, even if the asker is cancelled."""
        loop = asyncio.get_running_loop()
        try:
            return await asyncio.shield(loop.run_in_executor(self._thread, work, *arguments))
        except FAULTS as error:
            raise fault(error) from None

    async def scan(self, tenant: str, work: Callable[..., T], *arguments: object) -> T:
        """Reading a whole input, at which tenants take turns."""
        async with self._scans.setdefault(tenant, asyncio.Lock()):
            return await asyncio.get_running_loop().run_in_executor(self._scanner, work, *arguments)

    def later(self, free: Callable[[], int], tenant: str) -> None:
        """`free` returns how many of the tenant's bytes it has freed."""
        freeing = asyncio.get_running_loop().run_in_executor(self._thread, free)
        freeing.add_done_callback(lambda _: self.used.subtract({tenant: freeing.result()}))

    def check_quota(self, tenant: str, more_bytes: int = 0) -> None:
        if self.used[tenant] + more_bytes > (quota := self._quota_of(tenant)):
            message = f"This tenant's files may take {quota:,} bytes in all. Delete some."
            raise RequestError(Cause.QUOTA, message)

    def note_removed(self, files: Iterable[FileRecord]) -> None:
        for file in files:
            self.used[file.tenant] -= file.bytes


def check_free(folder: Path, needed_bytes: int) -> None:
    if shutil.disk_usage(folder).free < needed_bytes:
        raise OSError(errno.ENOSPC, "no room")


def fault(error: BaseException) -> RequestError:
    """It names no path, since tenants read it."""
    is_full = getattr(error, "sqlite_errorname", "") == "SQLITE_FULL"
    if is_full or getattr(error, "errno", 0) in NO_ROOM:
        return RequestError(Cause.STORAGE, "The server's disk is full.")
    reason = getattr(error, "strerror", None) or error
    return RequestError(Cause.STORAGE, f"The server's storage failed: {reason}.")
