"""Opens the folder of batch jobs."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from headway.batches.disk import DiskManager
from headway.batches.files import SERVER
from headway.batches.job import BatchJob, LineExecutor
from headway.batches.jobs import BatchJobs
from headway.batches.leased_jobs import LeasedBatchJobs
from headway.errors import Cause, RequestError
from headway.front import Front
from headway.store.batch_leases import SharedBatchStore
from headway.store.batches import BatchStore

log = logging.getLogger(__name__)

OPEN_RETRY_S = 1


class BatchService:
    """Creates the folder at first use. If the folder is unusable, only batch requests fail."""

    def __init__(
        self, folder: Path, quota_of: Callable[[str], int], front: Front | None = None
    ) -> None:
        self._folder, self._quota_of, self._front = folder, quota_of, front or Front()
        self._disk = DiskManager(quota_of)
        self._jobs: BatchJobs | None = None
        self._opening: asyncio.Task[BatchJobs] | None = None
        self._opened = asyncio.Event()
        self._last_error: str | None = None

    async def jobs(self) -> BatchJobs:
        if self._jobs is not None:
            return self._jobs
        if self._opening is None or self._opening.done():
            self._opening = asyncio.create_task(self._open())
        return await asyncio.shield(self._opening)

    async def run(self, executor: LineExecutor) -> None:
        """Runs the folder's jobs, as soon as no other server holds its lock."""
        while self._jobs is None:
            with suppress(RequestError, OSError):
                if self._folder.exists():
                    await self.jobs()
            with suppress(TimeoutError):
                await asyncio.wait_for(self._opened.wait(), OPEN_RETRY_S)
        await self._jobs.run(executor)

    async def _open(self) -> BatchJobs:
        try:
            is_shared = self._front.is_one_of_several
            self._jobs = await (self._open_shared() if is_shared else self._open_alone())
        except Exception as error:
            problem = str(error).removesuffix(".")
            if problem != self._last_error:
                log.error("no batch jobs can run from %s: %s", self._folder, problem)
            self._last_error = problem
            message = f"This server cannot use its state folder for batches: {problem}."
            raise RequestError(Cause.UNAVAILABLE, message) from None
        self._opened.set()
        return self._jobs

    async def _open_alone(self) -> BatchJobs:
        store, unfinished, self._disk.used = await self._disk.query(SERVER, self._load)
        if unfinished or self._last_error:
            log.info("resuming %d unfinished batches in %s", len(unfinished), self._folder)
        return BatchJobs(store, self._disk, unfinished)

    async def _open_shared(self) -> BatchJobs:
        arguments = (self._folder, self._front, self._quota_of)
        store = await self._disk.query(SERVER, SharedBatchStore, *arguments)
        return LeasedBatchJobs(store, self._disk)

    def _load(self) -> tuple[BatchStore, list[BatchJob], Counter[str]]:
        store = BatchStore(self._folder)
        try:
            jobs = [BatchJob(batch, store, self._disk) for batch in store.unfinished()]
            return store, jobs, store.bytes_by_tenant()
        except BaseException:
            store.close()
            raise
