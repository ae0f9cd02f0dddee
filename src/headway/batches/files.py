"""OpenAI's Files API: uploading, listing and deleting a tenant's files."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from io import FileIO
from zlib import crc32

from headway.batches.disk import (
    PIECE_BYTES,
    UPLOAD_RESERVE,
    DiskManager,
    Steps,
    check_free,
    fault,
)
from headway.errors import Cause, RequestError, quoted
from headway.store.batches import BatchStore, sync
from headway.store.records import FileRecord, new_id

MAX_FILE_BYTES = 200 * 2**20
MAX_FILES = 100_000  # of one tenant
SERVER = ""  # takes turns on the disk as a tenant does


class Files:
    def __init__(self, store: BatchStore, disk: DiskManager) -> None:
        self._store, self._disk = store, disk

    async def find(self, tenant: str, id_: str) -> FileRecord:
        if file := await self._disk.query(tenant, self._store.file, tenant, id_):
            return file
        raise RequestError(Cause.NOT_FOUND, f"There is no file {quoted(id_)}.")

    async def page(
        self, tenant: str, purpose: str | None, after: str | None, count: int, *, rising: bool
    ) -> list[FileRecord]:
        query = self._store.files
        return await self._disk.query(tenant, query, tenant, purpose, after, count, rising)

    async def open(self, file: FileRecord) -> "Download":
        content = await self._disk.run(file.tenant, self._open, file)
        return Download(file, content, self._disk)

    async def delete(self, file: FileRecord) -> None:
        unused = await self._disk.query(file.tenant, self._store.start_deleting, file)
        await self._remove(file.tenant, unused)

    async def sweep(self) -> None:
        """Deletes the files that have expired."""
        while expired := await self._disk.query(SERVER, self._store.start_sweeping):
            await self._remove(SERVER, expired)

    def _open(self, file: FileRecord) -> FileIO:
        if not (path := self._store.blobs / file.blob).exists():  # a delete that failed halfway
            raise RequestError(Cause.NOT_FOUND, f"The content of {file.id} is gone.")
        if path.stat().st_size != file.bytes:
            raise RequestError(Cause.STORAGE, f"The server's copy of {file.id} is damaged.")
        return FileIO(path)

    async def _remove(self, tenant: str, files: list[FileRecord]) -> None:
        await self._disk.wait(tenant, self._store.unlink, files)
        self._disk.note_removed(await self._disk.query(tenant, self._store.forget, files))

    @contextmanager
    def upload(self, tenant: str) -> Iterator["Upload"]:
        upload = Upload(tenant, self._store, self._disk)
        try:
            yield upload
        except OSError as error:
            raise fault(error) from None
        finally:
            upload.close()


class Download:
    def __init__(self, file: FileRecord, content: FileIO, disk: DiskManager) -> None:
        self._tenant, self._size, self._content, self._disk = file.tenant, file.bytes, content, disk

    async def parts(self) -> AsyncIterator[bytes]:
        for _ in range(0, self._size, PIECE_BYTES):
            yield await self._disk.run(self._tenant, self._content.read, PIECE_BYTES)

    def close(self) -> None:
        """It queues behind any read that a disconnect has left running."""
        self._disk.free_later(self._tenant, self._content.close)


class Upload:
    """A file that is arriving. Its bytes count against the quota, and only `keep` saves it."""

    def __init__(self, tenant: str, store: BatchStore, disk: DiskManager) -> None:
        self._tenant, self._store, self._disk = tenant, store, disk
        self._path, self._size = store.blobs / new_id(store.upload_prefix), 0
        self._is_kept, self._crc32 = False, 0

    async def expect(self, size: int) -> None:
        """Refuses at once a file that will not fit."""
        await self._disk.recount(self._tenant)
        self._check_room(size)

    def _check_room(self, more_bytes: int) -> None:
        if self._size + more_bytes > MAX_FILE_BYTES:
            raise RequestError(Cause.TOO_LARGE, f"The file is over {MAX_FILE_BYTES:,} bytes.")
        self._disk.check_quota(self._tenant, more_bytes)
        check_free(self._store.blobs, more_bytes + UPLOAD_RESERVE)

    async def parse(self, steps: Steps[None]) -> None:
        await self._disk.run_steps(self._tenant, steps)

    async def write(self, data: bytes) -> None:
        self._check_room(len(data))
        self._size += len(data)
        self._disk.charge(self._tenant, len(data))
        await self._disk.run(self._tenant, self._append, data)

    async def keep(self, filename: str, kept_s: int) -> FileRecord:
        if not self._size:
            raise RequestError(Cause.EMPTY, "The file is empty.", param="file")
        if await self._disk.query(self._tenant, self._store.count_files, self._tenant) >= MAX_FILES:
            message = f"A tenant may have at most {MAX_FILES:,} files. Delete some files."
            raise RequestError(Cause.QUOTA, message)
        await self._disk.wait(self._tenant, sync, self._path)
        file = FileRecord.new(self._tenant, "batch", filename, self._size, kept_s, self._path.name)
        await self._disk.query(self._tenant, self._save, file, asyncio.get_running_loop())
        return file

    def close(self) -> None:
        """The cleanup queues behind any write or save that a disconnect has left running."""
        self._disk.free_later(self._tenant, self._discard_unless_kept)

    def _append(self, data: bytes) -> None:
        with self._path.open("ab") as file:
            file.write(data)
        self._crc32 = crc32(data, self._crc32)

    def _save(self, file: FileRecord, loop: asyncio.AbstractEventLoop) -> None:
        """It finishes even if the client has disconnected."""
        self._store.add_upload(file, self._crc32)
        self._is_kept = True
        loop.call_soon_threadsafe(self._disk.note_stored, self._tenant, file.bytes)

    def _discard_unless_kept(self) -> int:
        if self._is_kept:
            return 0
        self._path.unlink(missing_ok=True)
        return self._size
