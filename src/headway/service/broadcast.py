"""One stream that several requests read, each from the start and at its own pace."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Generic

from headway.errors import Cause, RequestError
from headway.service.context import RequestContext
from headway.service.request import ItemT, OutputStream

MAX_BYTES = 128 * 2**20


class Broadcast(Generic[ItemT]):
    """The work belongs to the first request, whose context stays open while anyone reads."""

    def __init__(
        self,
        first: ItemT,
        rest: AsyncIterator[ItemT],
        owner: RequestContext,
        on_end: Callable[[list[ItemT] | None], None],  # given the items, if they are complete
    ) -> None:
        self.is_open, self.model = True, owner.model
        self._items, self._size, self._rest = [first], first.size, rest
        self._owner, self._on_end = owner, on_end
        self._error: RequestError | None = None
        self._reading: asyncio.Task[None] | None = None
        self._readers = 0
        self._close_owner: Callable[[], None] | None = None

    def subscribe(self, context: RequestContext) -> OutputStream[ItemT]:
        def unsubscribe(close: Callable[[], None]) -> None:
            self._readers -= 1
            if context is self._owner and self.is_open:
                self._close_owner = close
            else:
                close()
            if not self._readers and self.is_open:
                if self._reading:
                    self._reading.cancel()
                self._end(RequestError(Cause.HUNG_UP, "Every listener has gone."))

        self._readers += 1
        context.on_close = unsubscribe
        return OutputStream(self._items[0], self._after_first())

    async def _after_first(self) -> AsyncIterator[ItemT]:
        index = 1
        while index < len(self._items) or self.is_open:
            if index < len(self._items):
                yield self._items[index]
                index += 1
            else:
                self._reading = self._reading or asyncio.create_task(self._read())
                await asyncio.wait([self._reading])  # so one reader's hang-up does not cancel it
        if self._error:
            raise self._error

    async def _read(self) -> None:
        try:
            if (item := await anext(self._rest, None)) is None:
                return self._end(None)
            self._size += item.size
            if self._size > MAX_BYTES:
                message = f"An answer that is cached may have {MAX_BYTES:,} bytes."
                raise RequestError(Cause.UPSTREAM_FAILED, message)
            self._owner.hold(item.size, may_refuse=False)
            self._items.append(item)
        except RequestError as error:
            self._end(error)
        except Exception:
            self._end(RequestError(Cause.INTERNAL, "The server failed."))
            raise
        finally:
            self._reading = None
        return None

    def _end(self, error: RequestError | None) -> None:
        self._error, self.is_open = error, False
        self._on_end(None if error else self._items)
        self._owner.finish_work()
        if self._close_owner:
            self._close_owner()
