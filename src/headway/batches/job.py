"""One batch, from its survey to its result files."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, closing
from functools import partial
from typing import Any, Protocol

from msgspec import structs

from headway.batches import lines
from headway.batches.disk import ENDINGS_LEAVE, RESULTS_LEAVE, Disk
from headway.batches.feeder import MAX_BYTES, MAX_WIDTH, Feeder, LineOutcome
from headway.batches.journal import Journal, LineResult, Reason
from headway.batches.lines import Place, RequestLine
from headway.errors import RequestError
from headway.store.batches import BatchStore
from headway.store.records import BatchRecord, FileRecord, Problem, Status, Tally, new_id, now

log = logging.getLogger(__name__)

RETRY_S = 1
RETRY_SCANS = 20  # a batch that is held up reads its input again, but not for most of the time
ERROR_BYTES = 250  # of a line that was given up, beside its custom_id
CANCELLED = Problem("batch_cancelled", "The batch was cancelled before every request was answered.")
EXPIRED = Problem("batch_expired", "The batch expired before every request was answered.")
BUG = Problem("server_error", "The server failed. Its log has the details, under the batch's id.")
PAST_QUOTA = "storage_quota_exceeded"
FOLLOWING: dict[Status, tuple[Status, ...]] = {
    "validating": ("in_progress", "cancelling", "finalizing", "failed"),
    "in_progress": ("cancelling", "finalizing"),
    "cancelling": ("cancelled", "failed"),
    "finalizing": ("completed", "expired", "failed"),
}


Turn = Callable[[], AbstractAsyncContextManager[object]]


class LineExecutor(Protocol):
    """What a job needs of the server that it runs in."""

    most_bytes: int  # of one request

    def resolve(self, tenant: str, model: str) -> str: ...
    async def answer(self, batch: BatchRecord, line: RequestLine) -> LineOutcome: ...


class BatchJob:
    def __init__(self, batch: BatchRecord, store: BatchStore, disk: Disk) -> None:
        self._batch, self._store, self._disk = batch, store, disk
        self._input = store.blobs / batch.input_blob
        self.journal = Journal(*(store.blobs / blob for blob in batch.result_blobs))
        self._fault: RequestError | None = None  # of the disk, while it lasts
        self._obstacle: RequestError | None = None  # to its lines
        self._deadline: asyncio.Timeout | None = None
        self._charged, self._reserved_bytes = 0, batch.reserved_bytes
        self._changing = asyncio.Lock()

    @property
    def batch(self) -> BatchRecord:
        """As it stands, with whatever holds it up."""
        batch, obstacle = self._batch, self._fault or self._obstacle
        tally = structs.replace(self.journal.tally, total=batch.tally.total)
        waits = [Problem("waiting", f"{obstacle.message} The batch waits.")] if obstacle else []
        return structs.replace(batch, tally=tally, problems=batch.problems + waits)

    async def cancel(self) -> None:
        await self._become("cancelling")
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def run(self, server: LineExecutor, turn: Turn) -> None:
        """Returns once it is over. If it is cancelled, the next server carries on."""
        try:
            if not self._batch.tally.total:
                await self._survey(server)
            if self._batch.status == "in_progress":
                await self._compute_in_time(server, turn)
            if not self._batch.is_over:
                await self._give_up_the_rest()
        except Exception:
            log.exception("%s hit a bug, or cannot read its input", self._batch.id)
            await self._finalize(BUG)
        if not self._batch.is_over:
            await self._finish()
        self.charge()

    def charge(self) -> None:
        size = self.journal.size + (0 if self._batch.is_over else self._reserved_bytes)
        self._disk.used[self._batch.tenant] += size - self._charged
        self._charged = size

    async def _survey(self, server: LineExecutor) -> None:
        batch = self._batch
        asked = (batch.endpoint, server.most_bytes, partial(server.resolve, batch.tenant))
        found = await self._disk.scan(batch.tenant, lines.survey, self._input, *asked)
        reserved_bytes = found.id_bytes + found.total * ERROR_BYTES
        try:
            self._disk.check_quota(batch.tenant, reserved_bytes)
        except RequestError as error:
            found.problems.append(Problem(PAST_QUOTA, error.message))
        if found.problems:
            await self._persist(partial(self._become, "failed", problems=found.problems))
            return
        self._reserved_bytes = reserved_bytes
        self.charge()
        known: dict[str, Any] = {"tally": Tally(found.total), "reserved_bytes": reserved_bytes}
        known["model"] = found.models.pop() if len(found.models) == 1 else None
        await self._persist(partial(self._become, "in_progress", **known))

    async def _compute_in_time(self, server: LineExecutor, turn: Turn) -> None:
        problem = None
        try:
            async with asyncio.timeout(self._batch.expires_at - time.time()) as deadline:
                self._deadline = deadline
                while wait_s := await self._take_turn(server, turn):
                    await asyncio.sleep(wait_s)
        except TimeoutError:
            problem = EXPIRED
        except RequestError as error:
            problem = Problem(PAST_QUOTA, error.message)
        finally:
            self._deadline = self._obstacle = None
        await self._finalize(problem if len(self.journal.done) < self._batch.tally.total else None)

    async def _take_turn(self, server: LineExecutor, turn: Turn) -> float:
        """If it is held up it gives way to other batches, and says when to try again."""
        async with turn():
            began, places = time.monotonic(), await self._left()
            wait_s = max(RETRY_SCANS * (time.monotonic() - began), RETRY_S)
            feeder = Feeder(places, self._read, partial(server.answer, self._batch))
            with closing(feeder):
                while feeder:
                    self._disk.check_quota(self._batch.tenant)
                    results, self._obstacle = await feeder.next(), feeder.obstacle
                    await self._append(results, RESULTS_LEAVE)
        return wait_s if self._obstacle else 0

    async def _finalize(self, problem: Problem | None) -> None:
        """Why it stops is stored first, so that a restart ends it the same way."""
        problems = [problem] if problem and not _is_cancelling(self._batch) else []
        await self._persist(partial(self._become, "finalizing", problems=problems))

    async def _give_up_the_rest(self) -> None:
        if len(self.journal.done) == self._batch.tally.total:
            return
        problem = next(iter(self._batch.problems), CANCELLED)
        reason = Reason(problem.code, problem.message)
        for part in _parts(await self._left()):
            results = [LineResult.of(line, error=reason) for line in await self._read(part)]
            await self._append(results, ENDINGS_LEAVE)

    async def _finish(self) -> None:
        await self._persist(partial(self._disk, self.journal.seal))
        batch, made = self._batch, now()
        kept = (made, made + batch.output_kept_s)
        files = [
            FileRecord(
                new_id("file-"), batch.tenant, "batch_output", path.name, size, *kept, path.name
            )
            for path, size in self.journal.sizes.items()
        ]
        output, errors = (file.id if file.bytes else None for file in files)
        changes: dict[str, Any] = {"output_file_id": output, "error_file_id": errors}
        changes |= {"tally": self.batch.tally, "files": [file for file in files if file.bytes]}
        await self._persist(partial(self._become, _ending(batch), **changes))

    async def _left(self) -> list[Place]:
        places = await self._disk.scan(self._batch.tenant, lines.places, self._input)
        return [place for place in places if place.number not in self.journal.done]

    async def _read(self, places: list[Place]) -> list[RequestLine]:
        return await asyncio.to_thread(lines.read, self._input, places)

    async def _append(self, results: list[LineResult], leave_bytes: int) -> None:
        await self._persist(partial(self._disk, self.journal.append, results, leave_bytes))
        self.charge()

    async def _become(
        self, status: Status, files: Sequence[FileRecord] = (), **changes: Any
    ) -> None:
        """Stored before anyone is told. If the status cannot follow, only the changes are made."""
        async with self._changing:
            batch = self._batch
            if status in FOLLOWING.get(batch.status, ()):
                changes |= {"status": status, "reached": batch.reached | {status: now()}}
            if changes:
                batch = structs.replace(batch, **changes)
                await self._disk(self._store.save, files, batch)
                self._batch = batch

    async def _persist(self, work: Callable[[], Awaitable[None]]) -> None:
        """Waits out a disk that is full or failing."""
        while True:
            try:
                await work()
            except RequestError as fault:
                if not self._fault:
                    log.error("%s waits: %s", self._batch.id, fault.message)
                self._fault = fault
                await asyncio.sleep(RETRY_S)
            else:
                self._fault = None
                return


def _is_cancelling(batch: BatchRecord) -> bool:
    return batch.status == "cancelling"


def _ending(batch: BatchRecord) -> Status:
    if _is_cancelling(batch):
        return "cancelled"
    return "expired" if batch.problems == [EXPIRED] else "failed" if batch.problems else "completed"


def _parts(places: list[Place]) -> Iterator[list[Place]]:
    start = size = 0
    for end, place in enumerate(places, 1):
        size += place.size
        if size >= MAX_BYTES or end - start == MAX_WIDTH or end == len(places):
            yield places[start:end]
            start, size = end, 0
