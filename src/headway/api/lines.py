"""Answering a batch's lines by the routes' own handlers, so that the answers are the same."""

from collections.abc import Awaitable
from typing import TypeVar

from fastapi import Request
from msgspec import Raw

from headway.api.app import ROUTES
from headway.api.exchange import HttpContext
from headway.api.routes import Route
from headway.batches.feeder import LineOutcome
from headway.batches.journal import LineResponse, LineResult
from headway.batches.lines import RequestLine
from headway.errors import Cause, RequestError
from headway.scheduling import ModelPlan, Tier
from headway.service.service import Gateway
from headway.store.records import BatchRecord
from headway.telemetry.record import RequestRecord

T = TypeVar("T")

BATCHES_AHEAD = 4  # for each lane: one runs, and the others are spread over length buckets
STEPS_AHEAD, FEWEST = 2, 4
# Not a line's fault. Even its model or its tenant may be back after the next restart or reload.
PASSING = {Cause.OVERLOADED, Cause.QUEUE_TIMEOUT, Cause.PAUSED, Cause.UNAVAILABLE}
PASSING |= {Cause.UNKNOWN_MODEL, Cause.UNAUTHORIZED}


class LineServer:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway, self.most_bytes = gateway, gateway.config.server.max_body_bytes
        self._routes = {route.path: route for family in ROUTES.values() for route in family}

    def resolve(self, tenant: str, model: str) -> str:
        gateway = self._gateway
        return gateway.catalog.seen_by(gateway.tenants.named(tenant)).resolve(model)

    async def answer(self, batch: BatchRecord, line: RequestLine) -> LineOutcome:
        gateway, route = self._gateway, self._routes[batch.endpoint]
        exchange = _LineExchange(gateway, route, batch, line)
        response = await route.respond(exchange)
        error, record = exchange.visit.error, exchange.visit.record
        gateway.end_visit(exchange.visit, response.status_code)
        if error and (error.cause in PASSING or exchange.was_cut_by_pause(error)):
            raise error
        answer = LineResponse(response.status_code, record.id, Raw(bytes(response.body)))
        width = _width(exchange.plan, self._lanes(record), record) if record.lengths else None
        return LineOutcome(LineResult.of(line, answer), width)

    def _lanes(self, record: RequestRecord) -> int:
        upstream = self._gateway.catalog.upstreams.get(record.model)
        return (
            upstream.queue.lanes if upstream else self._gateway.pool.lanes_for(record.model, "bulk")
        )


class _LineExchange(HttpContext):
    """It has no connection, is always in the bulk tier, and is outside the tenant's rate limits."""

    def __init__(
        self, gateway: Gateway, route: Route, batch: BatchRecord, line: RequestLine
    ) -> None:
        headers = [(b"x-request-id", f"{batch.id}:{line.number}".encode())]
        request = Request({"type": "http", "path": route.path, "headers": headers})
        super().__init__(request, gateway, route.errors, route.path)
        self._tenant, self._content = batch.tenant, line.body

    def admit(self) -> None:
        gateway = self.gateway
        if not gateway.tenants.exists(self._tenant):
            raise RequestError(Cause.UNAUTHORIZED, "The tenant is no longer configured.")
        self.caller = caller = gateway.tenants.named(self._tenant)
        self.catalog = gateway.catalog.seen_by(caller)
        gateway.begin_visit(self.visit, caller, self.tier(None), is_limited=False)
        gateway.limits.check(caller)
        self.visit.note_read()

    def tier(self, service_tier: str | None) -> Tier:
        return self.gateway.tenants.batch_tier

    async def unless_hung_up(self, work: Awaitable[T]) -> T:
        return await work

    def was_cut_by_pause(self, error: RequestError) -> bool:
        return error.cause is Cause.CANCELLED and self._tenant in self.gateway.limits.paused


def _width(plan: ModelPlan, lanes: int, record: RequestRecord) -> int:
    """How many requests like this one keep the device full."""
    rows = len(record.lengths)
    if plan.divisible:
        fit = STEPS_AHEAD * lanes * min(plan.cost.tokens_within(plan.step_ms), plan.max_rows) / rows
    else:
        a_batch = min(plan.max_tokens / sum(record.lengths), plan.max_rows / rows)
        fit = BATCHES_AHEAD * lanes * a_batch
    return max(round(fit), FEWEST)
