"""Sending many requests: on a schedule, or so many at a time."""

import asyncio
import resource
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import quote

import aiohttp

from headway.errors import SetupError
from headway.tools.bench.calling import Endpoint, base_url, discover, now_ms
from headway.tools.outcomes import OK, Outcome
from headway.tools.tiers import asked_tier
from headway.tools.traces.requests import Request

MAX_OPEN, MAX_REQUESTS = 10_000, 10_000_000
NOT_SENT = f"not sent, with {MAX_OPEN:,} open"
REST_AFTER_ERROR_S = 0.05  # or a client would spin on a server that is down


@dataclass(frozen=True)
class Server:
    url: str
    models: Sequence[str]
    task: str | None = None
    key: str | None = None
    keys: Mapping[str, str] = field(default_factory=dict)  # by tenant
    tier: str | None = None
    tiers: Container[str] = ()  # that it is known to have
    voice: str = "alloy"
    timeout_s: float = 600

    def headers(self, request: Request) -> dict[str, str]:
        key = self.keys.get(request.tenant, self.key)
        given = {
            "content-type": "application/json",
            "authorization": key and f"Bearer {key}",
            "x-headway-tenant": request.tenant,
            "x-headway-tier": quote(self.tier or asked_tier(request, self.tiers)),
        }
        return {name: value for name, value in given.items() if value}


class Driver:
    def __init__(self, server: Server, endpoints: Mapping[str, Endpoint]) -> None:
        self.endpoints = endpoints
        self.outcomes: list[Outcome] = []  # of the run that is under way
        self.late_ms: list[float] = []  # by how much each was sent after it was due
        self.errors: dict[str, str] = {}  # the first that the server said, for each status
        self._server = server

    async def on_schedule(self, requests: Iterable[Request]) -> list[Outcome]:
        """An open loop: no request waits for another's answer."""
        self.outcomes, began_ms = [], now_ms()
        underway: set[asyncio.Task[Outcome]] = set()
        async with asyncio.TaskGroup() as tasks:
            for request in requests:
                body, due_ms = self.endpoints[request.model].body(request), began_ms + request.at_ms
                await asyncio.sleep(max(due_ms - now_ms(), 0) / 1000)
                if len(underway) >= MAX_OPEN:
                    self.outcomes.append(Outcome(request, NOT_SENT))
                    continue
                self.late_ms.append(max(now_ms() - due_ms, 0))
                # A timer can fire a little early.
                underway.add(
                    task := tasks.create_task(self._call(request, body, min(due_ms, now_ms())))
                )
                task.add_done_callback(underway.discard)
        return self.outcomes

    async def at_once(
        self, supply: Iterator[Request], clients: int, seconds: float, least: int = 1
    ) -> list[Outcome]:
        """A closed loop, in which each client sends at `least` so many, however long that takes."""

        async def client() -> None:
            for number, request in enumerate(supply, 1):
                body = self.endpoints[request.model].body(request)
                request.at_ms = now_ms() - began_ms
                outcome = await self._call(request, body, began_ms + request.at_ms)
                if number >= least and now_ms() - began_ms >= 1000 * seconds:
                    return
                if outcome.status in self.errors:
                    await asyncio.sleep(REST_AFTER_ERROR_S)

        self.outcomes, began_ms = [], now_ms()
        await asyncio.gather(*(client() for _ in range(clients)))
        return self.outcomes

    async def _call(self, request: Request, body: bytes, due_ms: float) -> Outcome:
        headers = self._server.headers(request)
        outcome, said = await self.endpoints[request.model].call(request, body, headers, due_ms)
        self.outcomes.append(outcome)
        if outcome.status != OK:
            self.errors.setdefault(outcome.status, said)
        return outcome


@asynccontextmanager
async def connected(server: Server) -> AsyncIterator[Driver]:
    url = base_url(server.url)
    if not all(
        key.isascii() and key.isprintable() for key in [server.key or "", *server.keys.values()]
    ):
        raise SetupError("an API key must be printable ASCII")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * MAX_OPEN, hard)), hard))
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(server.timeout_s)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        headers = server.headers(Request(0, (), tenant=next(iter(server.keys), "")))
        endpoints = {
            model: await discover(
                Endpoint(session, url, model, "", server.voice), server.task, headers
            )
            for model in server.models
        }
        yield Driver(server, endpoints)
