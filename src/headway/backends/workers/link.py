"""The link that carries messages to one worker. On one machine it is a socket pair."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Protocol, Self

from headway.protocol.messages import HEADER, Command, Report, decode_reports, frame

PROGRAM = ("-m", "headway.worker.process")
EXIT_WAIT_S = 2


class WorkerHost(Protocol):
    """The process or thread that a worker runs in."""

    @property
    def has_exited(self) -> bool: ...

    async def end(self, wait_s: float) -> int:
        """Call it after the worker's socket is closed. Returns an exit status."""


Launch = Callable[[socket.socket], Awaitable[WorkerHost]]  # the host owns the socket from then on


class WorkerProcess:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process

    @classmethod
    async def launch(cls, end: socket.socket) -> Self:
        with end:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", *PROGRAM, str(end.fileno())),
                stdin=asyncio.subprocess.PIPE,  # the worker exits when this pipe closes
                pass_fds=[end.fileno()],
                start_new_session=True,  # Ctrl-C is for the front, which drains
            )
        return cls(process)

    @property
    def has_exited(self) -> bool:
        return self._process.returncode is not None

    async def end(self, wait_s: float) -> int:
        """Also kills the processes that the worker started."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._process.wait(), wait_s)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        return await self._process.wait()


class Link(Protocol):
    async def open(self) -> None:
        """Starts the worker, or after `stop`, restarts it."""

    @property
    def is_open(self) -> bool: ...

    @property
    def has_exited(self) -> bool: ...

    @property
    def unsent_bytes(self) -> int: ...

    def send(self, command: Command) -> None:
        """Never waits, so that a worker which has stopped reading holds up no timer."""

    def reports(self) -> AsyncIterator[list[Report]]:
        """Yields the worker's messages until the worker is gone."""

    async def stop(self, wait_s: float = EXIT_WAIT_S) -> int | None:
        """Returns an exit status, if there is one."""

    def release(self) -> None:
        """Gives up the worker's place in a cluster, for good."""
        return


class SocketLink(Link):
    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    async def open(self) -> None:
        ours, theirs = socket.socketpair()
        self._host = await self._launch(theirs)
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 20)

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    @property
    def has_exited(self) -> bool:
        """The worker's socket may still be open, in a process that the worker forked."""
        return self._host.has_exited

    @property
    def unsent_bytes(self) -> int:
        return self._writer.transport.get_write_buffer_size()

    def send(self, command: Command) -> None:
        if self.is_open:
            self._writer.write(frame(command))

    async def reports(self) -> AsyncIterator[list[Report]]:
        try:
            while True:
                (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                yield decode_reports(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            self._writer.close()

    async def stop(self, wait_s: float = EXIT_WAIT_S) -> int:
        self._writer.transport.abort()
        return await self._host.end(wait_s)
