"""The folder of batch jobs: an index in SQLite, and a file for each upload and each result.

Every method blocks, and all are called on one thread.
"""

import fcntl
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

from msgspec import json, structs

from headway.errors import Cause, RequestError, SetupError
from headway.store.records import KEPT_S, BatchRecord, FileRecord, now

VERSION = b"1"
MAX_KEPT_BATCHES = 10_000  # ended batches of one tenant
SCHEMA = """
    CREATE TABLE IF NOT EXISTS files (
        id TEXT PRIMARY KEY, tenant TEXT NOT NULL, purpose TEXT NOT NULL, filename TEXT NOT NULL,
        bytes INTEGER NOT NULL, created_at INTEGER NOT NULL, expires_at INTEGER NOT NULL,
        blob TEXT NOT NULL
    );
    CREATE TABLE IF NOT EXISTS batches (
        id TEXT PRIMARY KEY, tenant TEXT NOT NULL, input_file_id TEXT NOT NULL,
        ended_at INTEGER, record BLOB NOT NULL
    );
    CREATE INDEX IF NOT EXISTS files_by_tenant ON files (tenant, id);
    CREATE INDEX IF NOT EXISTS files_by_expiry ON files (expires_at);
    CREATE INDEX IF NOT EXISTS batches_by_tenant ON batches (tenant, id);
    CREATE INDEX IF NOT EXISTS batches_by_end ON batches (ended_at);
"""
UNUSED = "id NOT IN (SELECT input_file_id FROM batches WHERE ended_at IS NULL)"
LAST_ID = "~"  # sorts after every id


class BatchStore:
    def __init__(self, folder: Path) -> None:
        self.blobs, index = folder / "files", folder / "index.sqlite3"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as opened:
            lock = os.open(folder / "format", os.O_RDWR | os.O_CREAT, 0o600)
            opened.callback(os.close, lock)
            _lock_folder(lock)
            self.blobs.mkdir(exist_ok=True)
            if any(self.blobs.iterdir()) and not (index.exists() and index.stat().st_size):
                raise SetupError(f"its {index.name} is missing or empty")
            self._database = sqlite3.connect(index)
            opened.callback(self._database.close)
            self._database.executescript(SCHEMA)
            self._remove_orphans()
            self.close = opened.pop_all().close

    def file(self, tenant: str, id_: str) -> FileRecord | None:
        found = self._files("tenant = ? AND id = ? AND expires_at > ?", tenant, id_, now())
        return next(iter(found), None)

    def files(
        self, tenant: str, purpose: str | None, after: str | None, count: int, ascending: bool
    ) -> list[FileRecord]:
        order = "id > ? ORDER BY id" if ascending else "id < ? ORDER BY id DESC"
        where = f"tenant = ? AND expires_at > ? AND purpose = coalesce(?, purpose) AND {order}"
        start = after or ("" if ascending else LAST_ID)
        return self._files(f"{where} LIMIT ?", tenant, now(), purpose, start, count)

    def count_files(self, tenant: str) -> int:
        query = "SELECT count(*) FROM files WHERE tenant = ?"
        return int(self._database.execute(query, (tenant,)).fetchone()[0])

    def bytes_by_tenant(self) -> Counter[str]:
        query = "SELECT tenant, sum(bytes) FROM files GROUP BY tenant"
        return Counter(dict(self._database.execute(query).fetchall()))

    def batch(self, tenant: str, id_: str) -> BatchRecord | None:
        return next(iter(self._batches("tenant = ? AND id = ?", tenant, id_)), None)

    def batches(self, tenant: str, after: str | None, count: int) -> list[BatchRecord]:
        where = "tenant = ? AND id < ? ORDER BY id DESC LIMIT ?"
        return self._batches(where, tenant, after or LAST_ID, count)

    def unfinished(self) -> list[BatchRecord]:
        return self._batches("ended_at IS NULL ORDER BY id")

    def add(self, batch: BatchRecord) -> None:
        """Checks the input file again, since a client may have deleted it meanwhile."""
        if not self._files("id = ?", batch.input_file_id):
            raise RequestError(Cause.NOT_FOUND, f"There is no file {batch.input_file_id}.")
        self.save([], batch)

    def save(self, files: Iterable[FileRecord], batch: BatchRecord | None = None) -> None:
        """One transaction. The files' contents must be on disk already."""
        sync(self.blobs)
        with self._database as database:
            rows = map(structs.astuple, files)
            database.executemany("INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)", rows)
            if batch:
                ended_at = batch.reached[batch.status] if batch.has_ended else None
                row = (batch.id, batch.tenant, batch.input_file_id, ended_at, json.encode(batch))
                database.execute("REPLACE INTO batches VALUES (?, ?, ?, ?, ?)", row)
                database.execute(
                    "DELETE FROM batches WHERE id IN (SELECT id FROM batches WHERE tenant = ? "
                    "AND ended_at IS NOT NULL ORDER BY id DESC LIMIT -1 OFFSET ?)",
                    (batch.tenant, MAX_KEPT_BATCHES),
                )

    def delete(self, file: FileRecord) -> list[FileRecord]:
        """Returns the removed files. A running batch's input is only hidden, until that ends."""
        if removed := self._remove(f"id = ? AND {UNUSED}", file.id):
            return removed
        with self._database as database:
            database.execute("UPDATE files SET expires_at = 0 WHERE id = ?", (file.id,))
        return []

    def sweep(self) -> list[FileRecord]:
        with self._database as database:
            database.execute("DELETE FROM batches WHERE ended_at < ?", (now() - KEPT_S,))
        return self._remove(f"expires_at <= ? AND {UNUSED}", now())

    def _remove(self, where: str, *values: object) -> list[FileRecord]:
        files = self._files(where, *values)
        for file in files:  # before the rows, since on a full disk SQLite needs the space
            (self.blobs / file.blob).unlink(missing_ok=True)
        with self._database as database:
            database.executemany("DELETE FROM files WHERE id = ?", [(f.id,) for f in files])
        return files

    def _remove_orphans(self) -> None:
        """Deletes the partial uploads that a crash left behind."""
        known = {blob for (blob,) in self._database.execute("SELECT blob FROM files")}
        known.update(blob for batch in self.unfinished() for blob in batch.result_blobs)
        for path in self.blobs.iterdir():
            if path.name not in known and path.is_file():
                path.unlink()

    def _files(self, where: str, *values: object) -> list[FileRecord]:
        rows = self._database.execute(f"SELECT * FROM files WHERE {where}", values)
        return [FileRecord(*row) for row in rows]

    def _batches(self, where: str, *values: object) -> list[BatchRecord]:
        rows = self._database.execute(f"SELECT record FROM batches WHERE {where}", values)
        return [json.decode(record, type=BatchRecord) for (record,) in rows]


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _lock_folder(descriptor: int) -> None:
    """Locks the folder and checks its format. The lock is released when the process ends."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError("another server owns its jobs") from None
    version = os.read(descriptor, 20).strip()
    if not version:
        os.pwrite(descriptor, VERSION + b"\n", 0)
        os.fsync(descriptor)
    elif version != VERSION:
        raise SetupError(f"it has format {version.decode(errors='replace')}, from a newer Headway")
