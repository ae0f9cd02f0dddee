"""Runs a request again after its worker has stopped."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

from headway.errors import Cause, RequestError, WorkerLost
from headway.service.context import RequestContext

T = TypeVar("T")

RESTART_WAIT_MS = 120_000  # in a tier with no max_queue_ms
MAX_RETRIES = 5


async def with_retries(context: RequestContext, attempt: Callable[[], Awaitable[T]]) -> T:
    """The quarantine ends the retries of a request that is itself what stops the worker."""
    while True:
        try:
            return await attempt()
        except WorkerLost:
            if context.record.retries >= MAX_RETRIES:
                raise
        context.record.retries += 1
        context.reset()
        await _wait_for_restart(context)


async def _wait_for_restart(context: RequestContext) -> None:
    assert context.model
    try:
        async with asyncio.timeout((context.tier.max_queue_ms or RESTART_WAIT_MS) / 1000):
            await context.model.backend.wait_until_ready(context.tier.name)
    except TimeoutError:
        message = "The worker process is being started again."
        raise RequestError(Cause.UNAVAILABLE, message, retry_after_ms=5000) from None
