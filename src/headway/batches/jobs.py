"""Creates, finds and cancels batch jobs, and runs a limited number of them at once."""

import asyncio
import logging
from collections import Counter
from contextlib import suppress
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
SWEEP_S = 2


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
        own, total = await self._count_unfinished(tenant)
        if own >= MAX_UNFINISHED or total >= MAX_ALL_UNFINISHED:
            limits = f"{MAX_UNFINISHED:,} for a tenant, {MAX_ALL_UNFINISHED:,} in all"
            raise overloaded(f"Too many batches are unfinished ({limits}).", 60_000)
        await self._disk.recount(tenant)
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
        batch = await self._cancel(await self.find(tenant, id_))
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

    async def _count_unfinished(self, tenant: str) -> tuple[int, int]:
        return self._counts[tenant], self._counts.total()

    async def _cancel(self, batch: BatchRecord) -> BatchRecord:
        if job := self._unfinished.get(batch.id):
            await asyncio.shield(job.cancel())
            return job.batch
        return batch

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
