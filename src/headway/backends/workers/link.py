"""The link that carries messages to one worker. On one machine it is a Unix socket."""

import asyncio
import os
import secrets
import signal
import socket
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import Protocol, Self

from headway.errors import WorkerLost
from headway.protocol.messages import HEADER, Attach, Command, Report, decode_reports, frame

PROGRAM = ("-m", "headway.worker.process")
EXIT_WAIT_S = 2
MAX_GATHER_S = 0.015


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
    async def launch(cls, end: socket.socket, *arguments: str) -> Self:
        with end:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", *PROGRAM, str(end.fileno()), *arguments),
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
    address: str | None = None  # where other fronts can link to the same worker, once it is open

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

    def gather(self, command: Command, expects_more: Callable[[], bool]) -> None:
        """As `send`, but the command may be held briefly for others to join it."""
        self.send(command)

    def reports(self) -> AsyncIterator[list[Report]]:
        """Yields the worker's messages until the worker is gone."""

    async def stop(self, wait_s: float = EXIT_WAIT_S) -> int | None:
        """Returns an exit status, if there is one."""

    def release(self) -> None:
        """Gives up the worker's place in a cluster, for good."""
        return


class StreamLink(Link):
    """The commands of one pass of the event loop are written together."""

    async def _connect(self, ours: socket.socket) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours, limit=1 << 20)
        self._frames: list[bytes] = []
        self._frame_bytes, self._held_until = 0, 0.0
        self._senders: list[Callable[[], bool]] = []  # whether each expects more

    @property
    def is_open(self) -> bool:
        return not self._writer.is_closing()

    @property
    def unsent_bytes(self) -> int:
        return self._frame_bytes + self._writer.transport.get_write_buffer_size()

    def send(self, command: Command) -> None:
        self._add(frame(command))
        self._held_until = 0

    def gather(self, command: Command, expects_more: Callable[[], bool]) -> None:
        self._add(frame(command))
        self._senders.append(expects_more)

    async def reports(self) -> AsyncIterator[list[Report]]:
        try:
            while True:
                (size,) = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                yield decode_reports(await self._reader.readexactly(size))
        except (asyncio.IncompleteReadError, ConnectionError):
            self._writer.close()

    def _add(self, data: bytes) -> None:
        if not self._frames:
            self._held_until = monotonic() + MAX_GATHER_S
            asyncio.get_running_loop().call_soon(self._flush)
        self._frames.append(data)
        self._frame_bytes += len(data)

    def _flush(self) -> None:
        # Every sender must agree, or a lone request would wait for another tenant's flood.
        if monotonic() < self._held_until and all(expects() for expects in self._senders):
            asyncio.get_running_loop().call_soon(self._flush)
            return
        frames, self._frames, self._frame_bytes, self._senders = self._frames, [], 0, []
        if self.is_open:
            self._writer.write(b"".join(frames))


class SocketLink(StreamLink):
    """Starts a worker, and links to it."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    async def open(self) -> None:
        ours, theirs = socket.socketpair()
        self._host = await self._launch(theirs)
        await self._connect(ours)

    @property
    def has_exited(self) -> bool:
        """The worker's socket may still be open, in a process that the worker forked."""
        return self._host.has_exited

    async def stop(self, wait_s: float = EXIT_WAIT_S) -> int:
        self._writer.transport.abort()
        return await self._host.end(wait_s)


class OwningSocketLink(SocketLink):
    """Starts a worker that fronts can link to. Each process has a new address."""

    def __init__(self, run_dir: Path) -> None:
        super().__init__(self._launch_listening)
        self._run_dir = run_dir

    async def _launch_listening(self, end: socket.socket) -> WorkerHost:
        if self.address:
            Path(self.address).unlink(missing_ok=True)
        self.address = str(self._run_dir / f"worker-{secrets.token_hex(4)}")
        return await WorkerProcess.launch(end, self.address)


class AttachedSocketLink(StreamLink):
    """Links to the worker at `address`, which a supervisor has started."""

    def __init__(self, front: int) -> None:
        self._front = front

    async def open(self) -> None:
        ours = socket.socket(socket.AF_UNIX)
        ours.setblocking(False)
        try:
            ours.connect(self.address or "")  # a Unix socket connects at once, or fails
        except OSError:
            ours.close()
            raise WorkerLost from None
        await self._connect(ours)
        self.send(Attach(self._front))

    @property
    def has_exited(self) -> bool:
        return not self.is_open

    async def stop(self, wait_s: float = EXIT_WAIT_S) -> None:
        self._writer.transport.abort()
