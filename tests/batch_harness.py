"""Runs batch jobs in this process: on one thread, on a virtual clock, with no model."""

import asyncio
import json
import os
import selectors
import sqlite3
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

from msgspec import Raw

from headway.batches import disk, job
from headway.batches.feeder import LineOutcome
from headway.batches.journal import LineResponse, LineResult
from headway.batches.service import BatchService
from headway.store.records import KEPT_S, BatchRecord, new_id, now

WINDOW_S = 3600


class VirtualSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits for another"
        self.now += timeout
        assert self.now < 2 * WINDOW_S, "gave up waiting"
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """A call on a thread takes one iteration, and a sleep takes none."""

    def __init__(self):
        super().__init__(selector := VirtualSelector())
        self.time = lambda: selector.now

    def run_in_executor(self, executor, function, *arguments):
        def call():
            if not future.cancelled():
                try:
                    future.set_result(function(*arguments))
                except Exception as error:
                    future.set_exception(error)

        future = self.create_future()
        self.call_soon(call)
        return future


def run(coroutine):
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(coroutine)


def make_repeatable(monkeypatch):
    """Jobs go by the loop's clock, a turn is one step, and nothing waits for the real disk."""

    def clock():
        return began + asyncio.get_running_loop().time()

    def connect(path):
        database = real_connect(path)
        database.execute("PRAGMA synchronous = OFF")
        return database

    real_connect, began = sqlite3.connect, now()
    monkeypatch.setattr(job, "time", SimpleNamespace(time=clock, monotonic=clock))
    monkeypatch.setattr(job, "now", lambda: int(clock()))
    monkeypatch.setattr(sqlite3, "connect", connect)
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.setattr(disk, "TURN_S", 0)


class EchoExecutor:
    """Answers a line with its own body, indented. An empty input gets 400."""

    max_request_bytes = 2**20

    def __init__(self):
        self.started = Counter()  # by custom_id

    def resolve(self, tenant, model):
        return model

    async def run_line(self, batch, line):
        self.started[line.custom_id] += 1
        await asyncio.sleep(1 + line.number % 3)
        body = json.loads(line.body) | {"usage": {"prompt_tokens": 1}}
        text = Raw(json.dumps(body, indent=1).encode())
        response = LineResponse(200 if body["input"] else 400, "request", text)
        return LineOutcome(LineResult.of(line.custom_id, line.number, response))


@asynccontextmanager
async def serving(folder, executor=None):
    """Leaving the block is as a kill. With no executor, jobs do not start."""
    service = BatchService(folder, lambda _: 2**30)
    jobs, before = await service.jobs(), asyncio.all_tasks()
    running = executor and asyncio.create_task(service.run(executor))
    try:
        yield jobs
        assert not (running and running.done()), running.exception()
    finally:
        for task in (tasks := asyncio.all_tasks() - before):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await service._disk.query("", jobs._store.close)


async def upload(jobs, content, tenant="a"):
    with jobs.files.upload(tenant) as file:
        await file.write(content)
        return await file.keep("in.jsonl", KEPT_S)


async def submit(jobs, content, endpoint="/v1/embeddings", tenant="a", window_s=WINDOW_S):
    file = await upload(jobs, content, tenant)
    batch = BatchRecord(
        id=new_id("batch_"),
        tenant=tenant,
        endpoint=endpoint,
        input_file_id=file.id,
        input_blob=file.blob,
        completion_window=f"{window_s}s",
        output_kept_s=KEPT_S,
        metadata=None,
        created_at=job.now(),
        expires_at=job.now() + window_s,
    )
    await jobs.create(batch)
    return batch


async def until(jobs, batch, condition=lambda batch: batch.has_ended, every_s=0.5):
    while not condition(batch := await jobs.find(batch.tenant, batch.id)):
        await asyncio.sleep(every_s)
    return batch


async def results(jobs, batch, total=None):
    """The output and error rows by custom_id. Checks that each is one line, and appears once."""
    files = []
    for id_ in (batch.output_file_id, batch.error_file_id):
        content = b""
        if id_:
            download = await jobs.files.open(await jobs.files.find(batch.tenant, id_))
            content = b"".join([part async for part in download.parts()])
            download.close()
        files.append([json.loads(line) for line in content.decode().splitlines()])
    ids = sorted(int(row["custom_id"]) for rows in files for row in rows)
    assert ids == [*range(batch.tally.total if total is None else total)]
    assert [*map(len, files)] == [batch.tally.completed, batch.tally.failed]
    return [{int(row["custom_id"]): row for row in rows} for rows in files]
