"""Opens the folder of batch jobs, and runs a limited number of them at once."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from headway.batches.disk import DiskManager, TenantSlots
from headway.batches.files import SERVER, Files
from headway.batches.job import BatchJob, LineExecutor
from headway.errors import Cause, RequestError, overloaded, quoted
from headway.store.batches import BatchStore
from headway.store.records import BatchRecord

log = logging.getLogger(__name__)

MAX_UNFINISHED, MAX_RUNNING = 1000, 4  # batches of one tenant
MAX_ALL_UNFINISHED, MAX_ALL_RUNNING = 20_000, 64
OPEN_RETRY_S, SWEEP_S = 1, 2


class BatchJobs:
    """The jobs in a folder whose lock this server holds."""

    def __init__(self, store: BatchStore, disk: DiskManager, unfinished: list[BatchJob]) -> None:
        self.files = Files(store, disk)
        self._store, self._disk = store, disk
        self._unfinished = {job.batch.id: job for job in unfinished}
        self._counts = Counter(job.batch.tenant for job in unfinished)
        self._unstarted: asyncio.Queue[BatchJob] = asyncio.Queue()
        self._slots = TenantSlots(MAX_RUNNING, MAX_ALL_RUNNING)
        for job in unfinished:
            job.charge_quota()
            self._unstarted.put_nowait(job)

    async def create(self, batch: BatchRecord) -> None:
        tenant = batch.tenant
        if self._counts[tenant] >= MAX_UNFINISHED or self._counts.total() >= MAX_ALL_UNFINISHED:
            limits = f"{MAX_UNFINISHED:,} for a tenant, {MAX_ALL_UNFINISHED:,} in all"
            raise overloaded(f"Too many batches are unfinished ({limits}).", 60_000)
        self._disk.check_quota(tenant, 1)
        await asyncio.shield(self._create(batch))  # or a disconnect could store it unstarted

    async def find(self, tenant: str, id_: str) -> BatchRecord:
        if batch := await self._disk.query(tenant, self._store.batch, tenant, id_):
            return await self._current(batch)
        raise RequestError(Cause.NOT_FOUND, f"There is no batch {quoted(id_)}.")

    async def page(self, tenant: str, after: str | None, count: int) -> list[BatchRecord]:
        stored = await self._disk.query(tenant, self._store.batches, tenant, after, count)
        return [await self._current(batch) for batch in stored]

    async def cancel(self, tenant: str, id_: str) -> BatchRecord:
        batch = await self.find(tenant, id_)
        if job := self._unfinished.get(id_):
            await asyncio.shield(job.cancel())
            batch = job.batch
        if batch.status not in ("cancelling", "cancelled"):
            message = f"The batch cannot be cancelled: its status is {batch.status}."
            raise RequestError(Cause.CONFLICT, message)
        return batch

    async def run(self, executor: LineExecutor) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._sweep())
            while True:
                tasks.create_task(self._run(await self._unstarted.get(), executor))
                await asyncio.sleep(0)  # a restart may resume thousands

    async def _create(self, batch: BatchRecord) -> None:
        self._counts[batch.tenant] += 1
        try:
            await self._disk.query(batch.tenant, self._store.add, batch)
        except Exception:
            self._counts -= Counter([batch.tenant])
            raise
        job = self._unfinished[batch.id] = BatchJob(batch, self._store, self._disk)
        self._unstarted.put_nowait(job)

    async def _current(self, stored: BatchRecord) -> BatchRecord:
        if job := self._unfinished.get(stored.id):
            with suppress(RequestError):  # the job shows why it waits
                await job.recover()
            return job.batch
        if stored.has_ended:
            return stored
        # The batch has ended since `stored` was read.
        tenant = stored.tenant
        return await self._disk.query(tenant, self._store.batch, tenant, stored.id) or stored

    async def _run(self, job: BatchJob, executor: LineExecutor) -> None:
        batch = job.batch
        await job.run(executor, self._slots)
        del self._unfinished[batch.id]
        self._counts -= Counter([batch.tenant])

    async def _sweep(self) -> NoReturn:
        while True:
            try:
                await self.files.sweep()
                while await self._disk.query(SERVER, self._store.forget_old_batches):
                    pass
            except RequestError:
                pass  # the next request that uses the disk reports it
            except Exception:
                log.exception("deleting expired files hit a bug")
            await asyncio.sleep(SWEEP_S)


class BatchService:
    """Creates the folder at first use. If the folder is unusable, only batch requests fail."""

    def __init__(self, folder: Path, quota_of: Callable[[str], int]) -> None:
        self._folder, self._disk = folder, DiskManager(quota_of)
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
            store, unfinished, self._disk.used = await self._disk.query(SERVER, self._load)
        except Exception as error:
            problem = str(error).removesuffix(".")
            if problem != self._last_error:
                log.error("no batch jobs can run from %s: %s", self._folder, problem)
            self._last_error = problem
            message = f"This server cannot use its state folder for batches: {problem}."
            raise RequestError(Cause.UNAVAILABLE, message) from None
        if unfinished or self._last_error:
            log.info("resuming %d unfinished batches in %s", len(unfinished), self._folder)
        self._jobs = BatchJobs(store, self._disk, unfinished)
        self._opened.set()
        return self._jobs

    def _load(self) -> tuple[BatchStore, list[BatchJob], Counter[str]]:
        store = BatchStore(self._folder)
        try:
            jobs = [BatchJob(batch, store, self._disk) for batch in store.unfinished()]
            return store, jobs, store.bytes_by_tenant()
        except BaseException:
            store.close()
            raise
