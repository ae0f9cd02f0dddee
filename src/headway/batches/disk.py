"""Runs the store's blocking calls off the event loop, and tracks each tenant's storage quota."""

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

DISK_ERRORS = (OSError, sqlite3.Error)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Bytes that each kind of write leaves free, so that a batch can still end on a full disk.
UPLOAD_RESERVE, RESULT_RESERVE, ENDING_RESERVE = 64 * 2**20, 32 * 2**20, 2 * 2**20


class DiskManager:
    def __init__(self, quota_of: Callable[[str], int]) -> None:
        self.used: Counter[str] = Counter()  # bytes: files, uploads under way, results so far
        self._quota_of = quota_of
        self._thread, self._scanner = ThreadPoolExecutor(1, "store"), ThreadPoolExecutor(1, "scan")
        self._scans: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, work: Callable[..., T], *arguments: object) -> T:
        """Calls run in order on one thread, and finish even if the caller is cancelled."""
        loop = asyncio.get_running_loop()
        try:
            return await asyncio.shield(loop.run_in_executor(self._thread, work, *arguments))
        except DISK_ERRORS as error:
            raise fault(error) from None

    async def scan(self, tenant: str, work: Callable[..., T], *arguments: object) -> T:
        """Runs a pass over a whole input file. A tenant queues one at a time, for fairness."""
        async with self._scans.setdefault(tenant, asyncio.Lock()):
            return await asyncio.get_running_loop().run_in_executor(self._scanner, work, *arguments)

    def free_later(self, free: Callable[[], int], tenant: str) -> None:
        """Queues `free`, which returns how many of the tenant's bytes it has deleted."""
        freeing = asyncio.get_running_loop().run_in_executor(self._thread, free)
        freeing.add_done_callback(lambda _: self.used.subtract({tenant: freeing.result()}))

    def check_quota(self, tenant: str, more_bytes: int = 0) -> None:
        if self.used[tenant] + more_bytes > (quota := self._quota_of(tenant)):
            message = f"This tenant's storage quota is {quota:,} bytes. Delete some files."
            raise RequestError(Cause.QUOTA, message)

    def note_removed(self, files: Iterable[FileRecord]) -> None:
        for file in files:
            self.used[file.tenant] -= file.bytes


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
