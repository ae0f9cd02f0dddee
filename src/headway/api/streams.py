"""Responses that are sent as they are made."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress

from fastapi import Response
from starlette.types import Receive, Scope, Send

from headway.api.encoding import dumps
from headway.errors import RequestError

EVENTS = "text/event-stream; charset=utf-8"


def event(content: object) -> bytes:
    return b"data: %b\n\n" % dumps(content)


class Stream(Response):
    """Sends what `more` gives until that is empty, or the client hangs up or stops reading.

    If `more` fails, the body is left unfinished, which is how HTTP says that it is not whole.
    """

    def __init__(
        self,
        media_type: str,
        first: bytes,
        more: Callable[[], Awaitable[bytes]],
        close: Callable[[], None],
        send_timeout_s: Callable[[], float],
    ) -> None:
        self.status_code = 200
        self.raw_headers = [
            (b"content-type", media_type.encode()),
            (b"cache-control", b"no-cache"),
            (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
        ]
        self._first, self._more, self._close = first, more, close
        self._send_timeout_s = send_timeout_s

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        sending, hang_up = asyncio.ensure_future(self._send(send)), asyncio.ensure_future(receive())
        hang_up.add_done_callback(lambda _: sending.cancel())
        try:
            with suppress(asyncio.CancelledError, TimeoutError, RequestError):
                await sending
        finally:
            hang_up.cancel()
            self._close()

    async def _send(self, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        body = self._first
        while body:
            async with asyncio.timeout(self._send_timeout_s()):
                await send({"type": "http.response.body", "body": body, "more_body": True})
            body = await self._more()
        await send({"type": "http.response.body"})
