"""Runs a request again after its worker has stopped."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import TypeVar

from headway.errors import Cause, RequestError, WorkerLost
from headway.service.context import RequestContext

T = TypeVar("T")

RESTART_WAIT_MS = 120_000  # in a tier with no max_queue_ms
MAX_RETRIES = 5


class Retrier:
    """A request that was running may be what crashed the worker.

    So its second attempt runs in batches of its own. If several requests are still suspected after
    that, they make a third attempt one at a time.
    """

    def __init__(self) -> None:
        self._one_at_a_time = asyncio.Lock()

    async def run(self, context: RequestContext, attempt: Callable[[], Awaitable[T]]) -> T:
        crashes, record = 0, context.record
        while True:
            try:
                async with self._one_at_a_time if crashes == 2 else nullcontext():
                    if record.retries:
                        await _wait_for_restart(context)
                    return await attempt()
            except WorkerLost as lost:
                crashes += lost.suspects > 0
                if crashes == 3 or (crashes == 2 and lost.suspects == 1):
                    message = "The worker process stopped each time that it ran this request."
                    raise RequestError(Cause.MODEL_FAILED, message) from None
                if record.retries >= MAX_RETRIES:
                    raise
                context.is_isolated = crashes > 0
                record.retries += 1
                context.reset()


async def _wait_for_restart(context: RequestContext) -> None:
    assert context.model
    try:
        async with asyncio.timeout((context.tier.max_queue_ms or RESTART_WAIT_MS) / 1000):
            await context.model.backend.wait_until_ready(context.tier.name)
    except TimeoutError:
        message = "The worker process is being started again."
        raise RequestError(Cause.UNAVAILABLE, message, retry_after_ms=5000) from None
