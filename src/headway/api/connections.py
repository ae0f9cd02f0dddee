"""Limits on a connection, which apply before a request reaches its endpoint and afterwards."""

import asyncio
from collections.abc import Iterable
from typing import NoReturn, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_CONNECTIONS = 20_000
MAX_HEAD_BYTES = 64 * 1024
KEEP_ALIVE_S = 75  # longer than load balancers' usual 60, so that they are the ones to close
LINGER_S = 600  # for the last few kilobytes of audio, which a listener reads as it plays
MAX_PIPELINED = 256


class CoalescingTransport:
    """Sends the head of a response of known length together with its body.

    Sent apart, they cost two system calls, and wake the client twice.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head, self._is_first = transport, b"", True
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        is_first, self._is_first = self._is_first, False
        if is_first and b"\r\ncontent-length: " in data:
            self._head = data
        elif self._head:
            self._transport.writelines([self._head, data])
            self._head = b""
        else:
            self._transport.write(data)


class Connection(HttpToolsProtocol):
    """Seconds are counted by `sweep`, which costs a request nothing."""

    _head_bytes: int | None = None  # None unless a head is arriving
    _is_expecting = True  # a first request, or the rest of one
    _waited_s = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > MAX_CONNECTIONS:
            transport.abort()

    def data_received(self, data: bytes) -> None:
        was_in_head = self._head_bytes is not None
        super().data_received(data)
        if self._head_bytes is not None and was_in_head:  # the parser keeps an unfinished header
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's head is too large.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes, self._is_expecting, self._waited_s = 0, True, 0

    def on_message_complete(self) -> None:
        super().on_message_complete()
        self._is_expecting = False

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        size = len(self.url) + sum([len(name) + len(value) for name, value in self.headers])
        if size > MAX_HEAD_BYTES or len(self.pipeline) >= MAX_PIPELINED:
            raise ValueError("too much")  # the parser stops, and responds with 400
        super().on_headers_complete()
        if self.cycle and self.scope["method"] != "HEAD":  # its response has no body to wait for
            self.cycle.transport = cast(asyncio.Transport, CoalescingTransport(self.transport))

    def count_second(self, receive_timeout_s: int) -> None:
        in_request = self.cycle is not None and not self.cycle.response_complete
        if in_request and not self.transport.is_closing():
            self._waited_s = 0
            return
        self._waited_s += 1
        if in_request:  # its response was abandoned, and closing waits for a reader
            limit_s = 1
        elif self._is_expecting:
            limit_s = receive_timeout_s
        else:
            limit_s = LINGER_S
        if self._waited_s > limit_s:
            self.transport.abort()


async def sweep(connections: Iterable[object], receive_timeout_s: int) -> NoReturn:
    while True:
        await asyncio.sleep(1)
        for connection in list(connections):
            if isinstance(connection, Connection):
                connection.count_second(receive_timeout_s)
