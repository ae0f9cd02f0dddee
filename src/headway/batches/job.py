"""Runs one batch, from the validation of its input to its result files."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, closing
from functools import partial
from typing import Any, Protocol

from msgspec import structs

from headway.batches import lines
from headway.batches.disk import ENDING_RESERVE, RESULT_RESERVE, DiskManager
from headway.batches.feeder import MAX_BYTES, MAX_IN_FLIGHT, LineFeeder, LineOutcome
from headway.batches.journal import Journal, LineError, LineResult
from headway.batches.lines import LineSpan, RequestLine
from headway.errors import RequestError
from headway.store.batches import BatchStore
from headway.store.records import BatchCounts, BatchError, BatchRecord, FileRecord, Status, now

log = logging.getLogger(__name__)

RETRY_S = 1
RETRY_SCANS = 20  # a retry scans the input again, so it waits this many times as long as a scan
ERROR_BYTES = 250  # of the error row for a line that never ran, without its custom_id
CANCELLED = BatchError(
    "batch_cancelled", "The batch was cancelled before every request was answered."
)
EXPIRED = BatchError("batch_expired", "The batch expired before every request was answered.")
SERVER_ERROR = BatchError(
    "server_error", "The server failed. Its log has the details, under the batch's id."
)
QUOTA_EXCEEDED = "storage_quota_exceeded"
NEXT_STATUSES: dict[Status, tuple[Status, ...]] = {
    "validating": ("in_progress", "cancelling", "finalizing", "failed"),
    "in_progress": ("cancelling", "finalizing"),
    "cancelling": ("cancelled", "failed"),
    "finalizing": ("completed", "expired", "failed"),
}

Slot = Callable[[], AbstractAsyncContextManager[object]]


class LineExecutor(Protocol):
    """What a job needs from the server: resolving model names and running lines."""

    max_request_bytes: int  # of one request

    def resolve(self, tenant: str, model: str) -> str: ...
    async def run_line(self, batch: BatchRecord, line: RequestLine) -> LineOutcome: ...


class BatchJob:
    def __init__(self, batch: BatchRecord, store: BatchStore, disk: DiskManager) -> None:
        self._batch, self._store, self._disk = batch, store, disk
        self._input = store.blobs / batch.input_blob
        self.journal = Journal(*(store.blobs / blob for blob in batch.result_blobs))
        self._disk_error: RequestError | None = None  # cleared by the next successful write
        self._blocked_by: RequestError | None = None  # why its lines cannot run for now
        self._deadline: asyncio.Timeout | None = None
        self._charged_bytes, self._reserved_bytes = 0, batch.reserved_bytes
        self._transition_lock = asyncio.Lock()

    @property
    def batch(self) -> BatchRecord:
        """The current record, with live counts and the reason why the batch waits, if it does."""
        batch, error = self._batch, self._disk_error or self._blocked_by
        tally = structs.replace(self.journal.counts, total=batch.tally.total)
        waits = [BatchError("waiting", f"{error.message} The batch waits.")] if error else []
        return structs.replace(batch, tally=tally, problems=batch.problems + waits)

    async def cancel(self) -> None:
        await self._transition("cancelling")
        if self._deadline and not self._deadline.expired():
            self._deadline.reschedule(0)

    async def run(self, executor: LineExecutor, slot: Slot) -> None:
        """Returns when the batch has ended. If this task is cancelled, a restart resumes it."""
        try:
            if not self._batch.tally.total:
                await self._validate(executor)
            if self._batch.status == "in_progress":
                await self._run_until_deadline(executor, slot)
            if not self._batch.has_ended:
                await self._fail_remaining_lines()
        except Exception:
            log.exception("%s hit a bug, or cannot read its input", self._batch.id)
            await self._finalize(SERVER_ERROR)
        if not self._batch.has_ended:
            await self._finish()
        self.charge_quota()

    def charge_quota(self) -> None:
        size = self.journal.size + (0 if self._batch.has_ended else self._reserved_bytes)
        self._disk.used[self._batch.tenant] += size - self._charged_bytes
        self._charged_bytes = size

    async def _validate(self, executor: LineExecutor) -> None:
        batch = self._batch
        arguments = (
            batch.endpoint,
            executor.max_request_bytes,
            partial(executor.resolve, batch.tenant),
        )
        report = await self._disk.scan(batch.tenant, lines.validate, self._input, *arguments)
        reserved_bytes = report.id_bytes + report.total * ERROR_BYTES
        try:
            self._disk.check_quota(batch.tenant, reserved_bytes)
        except RequestError as error:
            report.problems.append(BatchError(QUOTA_EXCEEDED, error.message))
        if report.problems:
            await self._retry(partial(self._transition, "failed", problems=report.problems))
            return
        self._reserved_bytes = reserved_bytes
        self.charge_quota()
        model = report.models.pop() if len(report.models) == 1 else None
        start = partial(self._transition, "in_progress", model=model, reserved_bytes=reserved_bytes)
        await self._retry(partial(start, tally=BatchCounts(report.total)))

    async def _run_until_deadline(self, executor: LineExecutor, slot: Slot) -> None:
        problem = None
        try:
            async with asyncio.timeout(self._batch.expires_at - time.time()) as deadline:
                self._deadline = deadline
                while wait_s := await self._run_lines(executor, slot):
                    await asyncio.sleep(wait_s)
        except TimeoutError:
            problem = EXPIRED
        except RequestError as error:
            problem = BatchError(QUOTA_EXCEEDED, error.message)
        finally:
            self._deadline = self._blocked_by = None
        await self._finalize(problem if len(self.journal.done) < self._batch.tally.total else None)

    async def _run_lines(self, executor: LineExecutor, slot: Slot) -> float:
        """Runs the remaining lines. If they are blocked, returns the seconds until a retry."""
        async with slot():
            began, spans = time.monotonic(), await self._remaining()
            wait_s = max(RETRY_SCANS * (time.monotonic() - began), RETRY_S)
            feeder = LineFeeder(spans, self._read, partial(executor.run_line, self._batch))
            with closing(feeder):
                while feeder:
                    self._disk.check_quota(self._batch.tenant)
                    results, self._blocked_by = await feeder.next_results(), feeder.blocked_by
                    await self._append(results, RESULT_RESERVE)
        return wait_s if self._blocked_by else 0

    async def _finalize(self, problem: BatchError | None) -> None:
        """Stores the reason for stopping first, so that a restart ends the batch the same way."""
        problems = [problem] if problem and self._batch.status != "cancelling" else []
        await self._retry(partial(self._transition, "finalizing", problems=problems))

    async def _fail_remaining_lines(self) -> None:
        if len(self.journal.done) == self._batch.tally.total:
            return
        problem = next(iter(self._batch.problems), CANCELLED)
        reason = LineError(problem.code, problem.message)
        for chunk in _chunks(await self._remaining()):
            results = [LineResult.of(line, error=reason) for line in await self._read(chunk)]
            await self._append(results, ENDING_RESERVE)

    async def _finish(self) -> None:
        await self._retry(partial(self._disk.run, self.journal.seal))
        tenant, kept_s = self._batch.tenant, self._batch.output_kept_s
        files = [
            FileRecord.new(tenant, "batch_output", path.name, size, kept_s, path.name)
            for path, size in self.journal.sizes.items()
        ]
        output, errors = (file.id if file.bytes else None for file in files)
        changes: dict[str, Any] = {"output_file_id": output, "error_file_id": errors}
        changes |= {"tally": self.batch.tally, "files": [file for file in files if file.bytes]}
        await self._retry(partial(self._transition, _final_status(self._batch), **changes))

    async def _remaining(self) -> list[LineSpan]:
        spans = await self._disk.scan(self._batch.tenant, lines.index, self._input)
        return [span for span in spans if span.number not in self.journal.done]

    async def _read(self, spans: list[LineSpan]) -> list[RequestLine]:
        return await asyncio.to_thread(lines.read, self._input, spans)

    async def _append(self, results: list[LineResult], reserve_bytes: int) -> None:
        await self._retry(partial(self._disk.run, self.journal.append, results, reserve_bytes))
        self.charge_quota()

    async def _transition(
        self, status: Status, files: Sequence[FileRecord] = (), **changes: Any
    ) -> None:
        """Saves first, so clients see only what is stored. An illegal new status is ignored."""
        async with self._transition_lock:
            batch = self._batch
            if status in NEXT_STATUSES.get(batch.status, ()):
                changes |= {"status": status, "reached": batch.reached | {status: now()}}
            if changes:
                batch = structs.replace(batch, **changes)
                await self._disk.run(self._store.save, files, batch)
                self._batch = batch

    async def _retry(self, write: Callable[[], Awaitable[None]]) -> None:
        """Retries a write for as long as the disk is full or failing."""
        while True:
            try:
                await write()
            except RequestError as error:
                if not self._disk_error:
                    log.error("%s waits: %s", self._batch.id, error.message)
                self._disk_error = error
                await asyncio.sleep(RETRY_S)
            else:
                self._disk_error = None
                return


def _final_status(batch: BatchRecord) -> Status:
    if batch.status == "cancelling":
        return "cancelled"
    return "expired" if batch.problems == [EXPIRED] else "failed" if batch.problems else "completed"


def _chunks(spans: list[LineSpan]) -> Iterator[list[LineSpan]]:
    start = size = 0
    for end, span in enumerate(spans, 1):
        size += span.size
        if size >= MAX_BYTES or end - start == MAX_IN_FLIGHT or end == len(spans):
            yield spans[start:end]
            start, size = end, 0
