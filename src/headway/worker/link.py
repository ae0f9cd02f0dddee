"""One worker process, and the socket to it."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Self

from headway.worker.messages import HEADER, Order, Report, decode_reports, frame

PROGRAM = ("-m", "headway.worker.process")
EXIT_WAIT_S = 2


class Link:
    def __init__(
        self,
        process: asyncio.subprocess.Process,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        self._process, self._reader, self._writer = process, reader, writer

    @classmethod
    async def start(cls) -> Self:
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", *PROGRAM, str(theirs.fileno())),
                stdin=asyncio.subprocess.PIPE,  # it closes when this process ends
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the front, which drains
            )
        return cls(process, *await asyncio.open_unix_connection(sock=ours, limit=1 << 20))

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    @property
    def has_exited(self) -> bool:
        """Its socket may still be open, in a process that it forked."""
        return self._process.returncode is not None

    @property
    def unsent_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    def send(self, order: Order) -> None:
        """Never waits, so that a worker which has stopped reading holds up no timer."""
        if self.is_open:
            self._writer.write(frame(order))

    async def reports(self) -> AsyncIterator[list[Report]]:
        try:
            while True:
                (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                yield decode_reports(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            self._writer.close()

    async def stop(self, wait_s: float = EXIT_WAIT_S) -> int:
        """Ends it and all that it has started. Returns its exit status."""
        self._writer.transport.abort()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), wait_s)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return await self._process.wait()
