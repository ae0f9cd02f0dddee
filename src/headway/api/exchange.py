"""What every route needs: its caller, its body, its model, and to notice a hang-up."""

import asyncio
import re
import secrets
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import TypeVar
from urllib.parse import quote

from fastapi import Request
from msgspec import Raw
from starlette.requests import ClientDisconnect

from headway.api import bodies
from headway.backends.handle import RequestHandle
from headway.backends.upstream.backend import Upstream
from headway.checkpoints.encoder import ModelKind
from headway.errors import Cause, RequestError
from headway.protocol import messages
from headway.scheduling import Tier
from headway.service import routing
from headway.service.cache.store import Use
from headway.service.models import Generator, Model, Ready
from headway.service.service import Gateway
from headway.store.limits import TokenBucket
from headway.store.tenants import SERVICE_TIERS
from headway.tasks.speak import voices
from headway.telemetry.record import RequestRecord

T = TypeVar("T")

MAX_FIELDS = 256
PATH_MODEL = "headway.model"  # in the scope of a request under /models/NAME/
REQUEST_ID = re.compile(r"[\w.:/=+-]{1,200}", re.ASCII)
TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")

ErrorShape = Callable[[RequestError], tuple[int, Mapping[str, object]]]  # its status and body


class HttpContext:
    """One request, and the headers that its response has earned so far."""

    def __init__(self, request: Request, gateway: Gateway, errors: ErrorShape, path: str) -> None:
        self.request, self.gateway, self.errors = request, gateway, errors
        record = RequestRecord(time=round(time.time(), 6), id=request_id(request), route=path)
        self.visit, self.headers = gateway.visit(record), {"x-request-id": record.id}
        if TRACEPARENT.fullmatch(parent := request.headers.get("traceparent", "")):
            record.traceparent = self.headers["traceparent"] = parent
        self.runs_alone = False
        self.chosen: str | None = None  # by a route, or as a fallback
        self._allowances: Mapping[str, TokenBucket] = {}
        self._content: bytes | None = None

    def admit(self) -> None:
        """Before the body is read, so that a refusal is quick. Only a POST counts."""
        gateway, header = self.gateway, self.request.headers.get
        key = credentials(self.request, "bearer")
        self.caller = caller = gateway.tenants.identify(
            key, _as_typed(header("x-headway-tenant", ""))
        )
        self.catalog = gateway.catalog.seen_by(caller)
        self._allowances = gateway.limits.allowances(caller)
        if self.request.method == "POST":
            gateway.begin_visit(self.visit, caller, caller.tier(header("x-headway-tier")))

    @property
    def tenant(self) -> str:
        return self.caller.tenant.name

    def all_headers(self) -> dict[str, str]:
        for kind, allowance in self._allowances.items():
            full_s = allowance.seconds_until(allowance.per_minute)
            self.headers[f"x-ratelimit-limit-{kind}"] = str(allowance.per_minute)
            self.headers[f"x-ratelimit-remaining-{kind}"] = str(max(int(allowance.left), 0))
            self.headers[f"x-ratelimit-reset-{kind}"] = _duration(full_s)
        return self.headers

    async def read(self, shape: type[T]) -> T:
        """The body, whatever its content type says: curl's default is a form."""
        if self._content is None:
            self._content = await bodies.receive(
                self.request, self.gateway.config.server, self.visit
            )
            self.visit.note_read()
        return bodies.decode(self._content, shape)

    async def fields(self) -> dict[str, Raw]:
        fields = await self.read(dict[str, Raw])
        if len(fields) > MAX_FIELDS:
            raise RequestError(Cause.INVALID, f"A request may have {MAX_FIELDS} parameters.")
        return fields

    @property
    def body_size(self) -> int:
        return len(self._content or b"")

    def asked(self, in_body: str | None) -> str | None:
        """A model named in the path wins over one named in the body."""
        return self.chosen or self.request.scope.get(PATH_MODEL) or in_body

    def upstream(self, task: ModelKind) -> Upstream | None:
        """The chosen model, if it is one."""
        upstream = self.catalog.upstreams.get(self.chosen or "")
        if upstream:
            self.plan = upstream.queue.plans[task]
            self.name(upstream.name, task)
        return upstream

    def model(self, asked: str | None, *tasks: ModelKind) -> Model:
        model = self.catalog.find(self.asked(asked), *tasks)
        self._name(model)
        return model

    def generator(self, asked: str | None) -> Generator:
        model = self.catalog.find_generator(self.asked(asked))
        self._name(model)
        return model

    def voice(self, asked: str | None, voice: str | None) -> voices.Choice:
        choice = voices.choose(self.catalog, self.asked(asked), voice)
        self._name(choice.model)
        return choice

    def tier(self, service_tier: str | None) -> Tier:
        asked = self.request.headers.get("x-headway-tier") or SERVICE_TIERS.get(service_tier or "")
        return self.caller.tier(asked)

    def route(self, model: str, service_tier: str | None) -> messages.Routing:
        tier = self.tier(service_tier)
        self.headers["x-headway-tier"] = tier.name
        tier = routing.impatient(tier) if self.visit.has_fallback else tier
        tenant = self.caller.tenant
        tenant = replace(tenant, isolation="request") if self.runs_alone else tenant
        self.visit.direct(messages.Routing(tenant, tier, model))
        return self.visit.route

    def note_times(self, call: RequestHandle) -> None:
        """Queue time ends as its first job starts."""
        started = call.started or call.ended
        self.headers["x-queue-time"] = whole_ms(started - call.submitted)
        self.headers["x-inference-time"] = whole_ms(call.ended - started)

    def name(self, model: str, task: str) -> None:
        self.visit.record.model, self.visit.record.task = model, task
        self.headers["x-headway-model"] = quote(model, safe="/@:")

    def cache_use(self) -> Use:
        asked = self.request.headers.get("cache-control", "").lower()
        return Use(reads=not re.search("no-cache|no-store", asked), writes="no-store" not in asked)

    def note_cache(self, result: str) -> None:
        self.visit.record.cache = self.headers["x-headway-cache"] = result
        if result == "hit":
            self.visit.note_output(time.monotonic())

    def _name(self, model: Ready) -> None:
        self.plan = model.loaded.plan
        self.name(model.name, model.spec.task)

    async def unless_hung_up(self, work: Awaitable[T]) -> T:
        """Once the body is read, all that a connection can still say is that it has closed."""
        task, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(self.request.receive())
        hang_up.add_done_callback(lambda _: task.cancel())
        try:
            return await task
        except asyncio.CancelledError:
            if hang_up.done():
                raise ClientDisconnect from None
            raise
        finally:
            hang_up.cancel()


def credentials(request: Request, scheme: str) -> str | None:
    given, _, secret = request.headers.get("authorization", "").partition(" ")
    return secret.strip() if given.lower() == scheme else None


def request_id(request: Request) -> str:
    given = request.headers.get("x-request-id", "")
    return given if REQUEST_ID.fullmatch(given) else f"req_{secrets.token_hex(12)}"


def _as_typed(header: str) -> str:
    """Headers are read as Latin-1, and most clients write UTF-8."""
    try:
        return header.encode("latin-1").decode()
    except UnicodeError:
        return header


def _duration(seconds: float) -> str:
    """As OpenAI writes it: 20ms, 1.5s, 6m0s."""
    minutes, ms = divmod(round(1000 * seconds), 60_000)
    return f"{minutes}m{ms / 1000:g}s" if minutes else f"{ms}ms" if ms < 1000 else f"{ms / 1000:g}s"


def whole_ms(seconds: float) -> str:
    return str(round(seconds * 1000))
