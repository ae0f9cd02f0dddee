"""The course of every request: admit it, try it until it has an answer, send that, record it."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from time import monotonic

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Send

from headway.api.encoding import json_response
from headway.api.exchange import ErrorShape, HttpContext, whole_ms
from headway.api.streams import Stream, in_parts
from headway.errors import Cause, RequestError, WorkerLost
from headway.service.service import Gateway

log = logging.getLogger(__name__)

RESTART_WAIT_MS = 120_000  # in a tier with no max_queue_ms
MAX_RETRIES = 5


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Callable[[HttpContext], Awaitable[Response]]
    errors: ErrorShape
    body: type | None = None  # for the OpenAPI description

    async def serve(self, request: Request, send: Send, gateway: Gateway) -> None:
        exchange = HttpContext(request, gateway, self.errors, self.path)
        visit, status = exchange.visit, 500
        try:
            response = await self.respond(exchange)
            status, headers = response.status_code, exchange.all_headers()
            if not isinstance(response, Stream):
                took_ms = whole_ms(monotonic() - visit.began)
                headers["x-total-time"] = headers["x-compute-time"] = took_ms
                response = in_parts(response, gateway.config.server.send_timeout_s)
                visit.interrupt = response.cut if isinstance(response, Stream) else None
            response.raw_headers += [
                (key.encode(), value.encode()) for key, value in headers.items()
            ]
            await response(request.scope, request.receive, send)
            if isinstance(response, Stream):
                visit.interrupt = None
                if response.outlasts:
                    await response.outlasts.wait()
                visit.error = visit.error or response.failure
        finally:
            visit.interrupt = None
            if self.method == "POST":
                gateway.end_visit(visit, status)

    async def respond(self, exchange: HttpContext) -> Response:
        visit = exchange.visit
        try:
            exchange.admit()
            async with asyncio.timeout(None) as scope:
                visit.interrupt = lambda: scope.reschedule(0)
                response = await self._attempt(exchange)
            if not isinstance(response, Stream):
                visit.note_answered(len(response.body))
            return response
        except RequestError as refusal:
            error = refusal
        except ClientDisconnect:
            error = RequestError(Cause.HUNG_UP, "The client hung up.")
        except asyncio.CancelledError:  # the time to drain has run out
            error = RequestError(Cause.UNAVAILABLE, "The server is stopping.", retry_after_ms=1000)
        except Exception as other:
            message = "The server failed. Its log has the details, under this request's id."
            if isinstance(other, TimeoutError) and visit.aborted:
                error = visit.aborted
            else:
                log.exception("request %s hit a bug", visit.record.id)
                error = RequestError(Cause.INTERNAL, message)
        finally:
            visit.interrupt = None
        visit.error = error.with_traceback(None)
        return error_response(error, exchange.errors)

    async def _attempt(self, exchange: HttpContext) -> Response:
        """Nothing has been sent until the handler returns, so it can simply be called again.

        A request that was running may be what stopped the worker. Its second try is in batches of
        its own, and if that leaves several suspects, they have a third one at a time.
        """
        strikes, last_tries = 0, exchange.gateway.last_tries
        while True:
            try:
                async with last_tries if strikes == 2 else nullcontext():
                    if exchange.visit.record.retries:
                        await exchange.unless_hung_up(_restart(exchange))
                    return await self.handler(exchange)
            except WorkerLost as lost:
                strikes += lost.suspects > 0
                if strikes == 3 or (strikes == 2 and lost.suspects == 1):
                    message = "The worker process stopped each time that it ran this request."
                    raise RequestError(Cause.MODEL_FAILED, message) from None
                if exchange.visit.record.retries >= MAX_RETRIES:
                    raise
                exchange.runs_alone = strikes > 0
                exchange.visit.record.retries += 1
                exchange.visit.start_over()


async def _restart(exchange: HttpContext) -> None:
    route = exchange.visit.route
    wait_ms = route.tier.max_queue_ms or RESTART_WAIT_MS
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_ms / 1000):
            await exchange.gateway.pool.ready_for(route.model, route.tier.name)
            return
    message = "The worker process is being started again."
    raise RequestError(Cause.UNAVAILABLE, message, retry_after_ms=5000)


def error_response(error: RequestError, shape: ErrorShape) -> Response:
    status, body = shape(error)
    response = json_response(body, status)
    if error.retry_after_ms is not None:
        response.headers["retry-after"] = str(math.ceil(error.retry_after_ms / 1000))
        response.headers["retry-after-ms"] = str(math.ceil(error.retry_after_ms))
    if error.cause is Cause.UNAUTHORIZED:
        response.headers["www-authenticate"] = "Bearer"
    if error.cause in (Cause.MODEL_FAILED, Cause.CONFLICT, Cause.STORAGE):
        response.headers["x-should-retry"] = "false"  # OpenAI's clients would, at 409 and any 5xx
    if error.cause is Cause.SLOW_CLIENT:
        response.headers["connection"] = "close"
    return response
