"""A worker's links to the fronts on its machine, which are Unix sockets."""

import selectors
import socket
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

from headway.protocol import messages
from headway.protocol.messages import HEADER, Command, KVBlocks, Report
from headway.worker.switchboard import Arrival, FrontLink

READ_BYTES = 2**18
DROP_BLOCKS_BYTES = 2**28  # unsent; the decode worker recomputes blocks that do not arrive
MAX_UNSENT_BYTES = 2**30


class CommandReader:
    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._unread = connection, bytearray()
        self._buffer = memoryview(bytearray(READ_BYTES))

    def read(self) -> list[Command] | None:
        """Waits for bytes, and returns the commands that they complete. None at the end."""
        try:
            count = self._socket.recv_into(self._buffer)
        except ConnectionError:
            return None
        self._unread += self._buffer[:count]
        commands, start = [], 0
        with memoryview(self._unread) as unread:
            while (body := start + HEADER.size) <= len(unread):
                if (end := body + HEADER.unpack_from(unread, start)[0]) > len(unread):
                    break
                commands.append(messages.decode_command(unread[body:end]))
                start = end
        del self._unread[:start]
        return commands if count else None


class FrontSocket(FrontLink):
    """What the socket does not take at once is left to a thread."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self.socket, self.reader = connection, CommandReader(connection)
        self._lock, self._unsent_bytes = threading.Lock(), 0
        self._unsent: deque[memoryview] = deque()

    def send(self, reports: Sequence[Report]) -> None:
        if self._unsent_bytes > DROP_BLOCKS_BYTES:
            reports = [each for each in reports if not isinstance(each, KVBlocks)]
        data = messages.frame(reports)
        with self._lock:
            try:
                sent = 0 if self._unsent else self.socket.send(data, socket.MSG_DONTWAIT)
            except BlockingIOError:
                sent = 0
            except OSError:  # the reader notices
                return
            if sent < len(data):
                self._send_later(memoryview(data)[sent:])

    def close(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self.socket.close()  # no sooner, or a lane could write to a descriptor that is used again

    def _send_later(self, data: memoryview) -> None:
        if self._unsent_bytes > MAX_UNSENT_BYTES:
            self.close()
            return
        self._unsent.append(data)
        self._unsent_bytes += len(data)
        if len(self._unsent) == 1:
            threading.Thread(target=self._send_unsent, name="headway-link", daemon=True).start()

    def _send_unsent(self) -> None:
        while True:
            with suppress(OSError):
                self.socket.sendall(self._unsent[0])
            with self._lock:
                self._unsent_bytes -= len(self._unsent.popleft())
                if not self._unsent:
                    return


def arrivals(owner: FrontSocket, listener: socket.socket) -> Iterator[Arrival]:
    """Accepts fronts, and reads their links in turn."""
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        selector.register(owner.socket, selectors.EVENT_READ, owner)
        while True:
            for key, _ in selector.select():
                if (link := key.data) is None:
                    link = FrontSocket(listener.accept()[0])
                    selector.register(link.socket, selectors.EVENT_READ, link)
                    continue
                yield link, (commands := link.reader.read())
                if commands is None:
                    selector.unregister(link.socket)
