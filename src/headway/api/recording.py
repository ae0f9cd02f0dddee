"""One stream that several clients hear, each from its start and at its own pace."""

import asyncio
from collections.abc import Callable

from headway.api.streams import Stream
from headway.errors import Cause, RequestError
from headway.service.context import RequestContext

MAX_BYTES = 128 * 2**20


class Recording:
    """It goes on for as long as anyone listens. `on_end` gets its parts, if it is whole."""

    def __init__(
        self, source: Stream, visit: RequestContext, on_end: Callable[[list[bytes] | None], None]
    ) -> None:
        self._source, self._visit, self._on_end = source, visit, on_end
        self._parts, self._size = [source.first], len(source.first)
        self._error: RequestError | None = None
        self._reading: asyncio.Task[None] | None = None
        self._listeners, self._ended = 0, asyncio.Event()

    @property
    def is_open(self) -> bool:
        return not self._ended.is_set()

    def join(self, timeout_s: float, *, is_owner: bool = False) -> Stream:
        heard = 1

        async def more() -> bytes:
            nonlocal heard
            while heard == len(self._parts) and self.is_open:
                self._reading = self._reading or asyncio.create_task(self._read())
                await asyncio.wait([self._reading])  # which a hang-up does not cancel
            if heard == len(self._parts) and self._error:
                raise self._error
            heard += 1
            return b"".join(self._parts[heard - 1 : heard])

        self._listeners += 1
        media_type = self._source.media_type or ""
        stream = Stream(media_type, self._parts[0], more, self._leave, lambda: timeout_s)
        if is_owner:  # the work is its request's, which must stay open
            stream.outlasts = self._ended
        return stream

    async def _read(self) -> None:
        try:
            part = await self._source.more()
            self._size += len(part)
            if self._size > MAX_BYTES:
                message = f"An answer that is cached may have {MAX_BYTES:,} bytes."
                raise RequestError(Cause.UPSTREAM_FAILED, message)
        except RequestError as error:
            self._end(error)
        except Exception:
            self._end(RequestError(Cause.INTERNAL, "The server failed."))
            raise
        else:
            self._visit.hold(len(part), may_refuse=False)
            if part:
                self._parts.append(part)
            else:
                self._end(None)
        finally:
            self._reading = None

    def _leave(self) -> None:
        self._listeners -= 1
        if not self._listeners and self.is_open:
            if self._reading:
                self._reading.cancel()
            self._end(RequestError(Cause.HUNG_UP, "Every listener has gone."))

    def _end(self, error: RequestError | None) -> None:
        self._error = error
        self._source.close()
        self._on_end(None if error else self._parts)
        self._ended.set()
