"""The folder of batch jobs: an index in SQLite, and a file for each upload and each result.

Every method blocks, and all but `unlink` are called on one thread.
"""

import fcntl
import os
import sqlite3
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path

from msgspec import json, structs

from headway.errors import Cause, RequestError, SetupError
from headway.store.records import KEPT_S, BatchRecord, FileRecord, now

VERSION = b"1"
MAX_KEPT_BATCHES = 10_000  # ended batches of one tenant
SWEPT_ROWS = 64  # in one call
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
    CREATE TABLE IF NOT EXISTS checksums (file_id TEXT PRIMARY KEY, crc32 INTEGER NOT NULL);
    CREATE INDEX IF NOT EXISTS files_by_tenant ON files (tenant, id);
    CREATE INDEX IF NOT EXISTS files_by_purpose ON files (tenant, purpose, id);
    CREATE INDEX IF NOT EXISTS files_by_expiry ON files (expires_at);
    CREATE INDEX IF NOT EXISTS batches_by_tenant ON batches (tenant, id);
    CREATE INDEX IF NOT EXISTS batches_by_end ON batches (ended_at);
"""
INSERT_FILE = "INSERT INTO files VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
UNUSED = "id NOT IN (SELECT input_file_id FROM batches WHERE ended_at IS NULL)"
LAST_ID = "~"  # sorts after every id


class BatchStore:
    upload_prefix = "upload_"

    def __init__(self, folder: Path) -> None:
        self.blobs, index = folder / "files", folder / "index.sqlite3"
        self._removing: set[str] = set()  # files whose content is being deleted
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with ExitStack() as opened:
            lock = os.open(folder / "format", os.O_RDWR | os.O_CREAT, 0o600)
            opened.callback(os.close, lock)
            self._lock(lock)
            self.blobs.mkdir(exist_ok=True)
            if any(self.blobs.iterdir()) and not (index.exists() and index.stat().st_size):
                raise SetupError(f"its {index.name} is missing or empty")
            self._database = sqlite3.connect(index)
            opened.callback(self._database.close)
            self._database.executescript(SCHEMA)
            self._recover()
            self.close = opened.pop_all().close

    def file(self, tenant: str, id_: str) -> FileRecord | None:
        found = self._files("tenant = ? AND id = ? AND expires_at > ?", tenant, id_, now())
        return next(iter(found), None)

    def files(
        self, tenant: str, purpose: str | None, after: str | None, count: int, ascending: bool
    ) -> list[FileRecord]:
        order = "id > ? ORDER BY id" if ascending else "id < ? ORDER BY id DESC"
        of_purpose = "purpose = ?" if purpose else "? IS NULL"
        where = f"tenant = ? AND expires_at > ? AND {of_purpose} AND {order}"
        start = after or ("" if ascending else LAST_ID)
        return self._files(f"{where} LIMIT ?", tenant, now(), purpose, start, count)

    def count_files(self, tenant: str) -> int:
        query = "SELECT count(*) FROM files WHERE tenant = ?"
        return int(self._database.execute(query, (tenant,)).fetchone()[0])

    def uploaded(self, batch: BatchRecord) -> tuple[int, int | None]:
        """The size and checksum of a batch's input at its upload. 0.1.0 kept no checksum."""
        query = "SELECT bytes, crc32 FROM files LEFT JOIN checksums ON file_id = id WHERE id = ?"
        return self._database.execute(query, (batch.input_file_id,)).fetchone() or (0, None)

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
        if batch.input_file_id in self._removing or not self._files("id = ?", batch.input_file_id):
            raise RequestError(Cause.NOT_FOUND, f"There is no file {batch.input_file_id}.")
        self.save([], batch)

    def add_upload(self, file: FileRecord, crc32: int) -> None:
        """Its content must be on disk already."""
        sync(self.blobs)
        with self._database as database:
            database.execute(INSERT_FILE, structs.astuple(file))
            database.execute("INSERT INTO checksums VALUES (?, ?)", (file.id, crc32))

    def save(self, files: Iterable[FileRecord], batch: BatchRecord) -> None:
        """One transaction. The files' contents must be on disk already."""
        sync(self.blobs)
        with self._database as database:
            ended_at = batch.reached[batch.status] if batch.has_ended else None
            row = (batch.id, batch.tenant, batch.input_file_id, ended_at, json.encode(batch))
            # A commit that was reported as failed may have stored the results under other ids.
            for stored in self._batches("id = ?", batch.id):
                ids = (stored.output_file_id, stored.error_file_id)
                database.execute("DELETE FROM files WHERE id IN (?, ?)", ids)
            database.executemany(INSERT_FILE, map(structs.astuple, files))
            database.execute("REPLACE INTO batches VALUES (?, ?, ?, ?, ?)", row)
            if batch.has_ended:
                database.execute(
                    "DELETE FROM batches WHERE id IN (SELECT id FROM batches WHERE tenant = ? "
                    "AND ended_at IS NOT NULL ORDER BY id DESC LIMIT -1 OFFSET ?)",
                    (batch.tenant, MAX_KEPT_BATCHES),
                )

    def start_deleting(self, file: FileRecord) -> list[FileRecord]:
        """Returns the files to unlink. A running batch's input is only hidden, until that ends."""
        if unused := self._start_removing(f"id = ? AND {UNUSED}", file.id):
            return unused
        with self._database as database:
            database.execute("UPDATE files SET expires_at = 0 WHERE id = ?", (file.id,))
        return []

    def start_sweeping(self) -> list[FileRecord]:
        """Returns some expired files to unlink."""
        return self._start_removing(f"expires_at <= ? AND {UNUSED} LIMIT ?", now(), SWEPT_ROWS)

    def unlink(self, files: Iterable[FileRecord]) -> None:
        """Comes before `forget`, since on a full disk SQLite needs the space."""
        for file in files:
            (self.blobs / file.blob).unlink(missing_ok=True)

    def forget(self, files: Sequence[FileRecord]) -> list[FileRecord]:
        """Returns those files that no other call has forgotten first."""
        ids = [(file.id,) for file in files]
        with self._database as database:
            database.executemany("DELETE FROM checksums WHERE file_id = ?", ids)
            database.executemany("DELETE FROM files WHERE id = ?", ids)
        removed = [file for file in files if file.id in self._removing]
        self._removing -= {file.id for file in files}
        return removed

    def forget_old_batches(self) -> int:
        """Forgets some, and returns how many."""
        old = "SELECT id FROM batches WHERE ended_at < ? LIMIT ?"
        with self._database as database:
            values = (now() - KEPT_S, SWEPT_ROWS)
            return database.execute(f"DELETE FROM batches WHERE id IN ({old})", values).rowcount

    def _start_removing(self, where: str, *values: object) -> list[FileRecord]:
        files = self._files(where, *values)
        self._removing |= {file.id for file in files}
        return files

    def _lock(self, descriptor: int) -> None:
        lock_folder(descriptor, fcntl.LOCK_EX)

    def _recover(self) -> None:
        """Deletes the partial uploads and the indexes that a crash left behind."""
        known = {blob for (blob,) in self._database.execute("SELECT blob FROM files")}
        for batch in self.unfinished():
            known.update(batch.result_blobs, [batch.index_blob])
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


def over_quota(quota: int) -> RequestError:
    message = f"This tenant's storage quota is {quota:,} bytes. Delete some files."
    return RequestError(Cause.QUOTA, message)


def lock_folder(descriptor: int, mode: int) -> None:
    """Locks the folder and checks its format. The lock is released when the process ends."""
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        raise SetupError("another server owns its jobs") from None
    version = os.read(descriptor, 20).strip()
    if not version:
        os.pwrite(descriptor, VERSION + b"\n", 0)
        os.fsync(descriptor)
    elif version != VERSION:
        raise SetupError(f"it has format {version.decode(errors='replace')}, from a newer Headway")
