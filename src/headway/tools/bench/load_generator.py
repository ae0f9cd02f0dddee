"""Open-loop and closed-loop load generation."""

import asyncio
import resource
from collections.abc import AsyncIterator, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from urllib.parse import quote

import aiohttp

from headway.errors import SetupError
from headway.tools.bench.client import ModelClient, base_url, discover, now_ms
from headway.tools.outcomes import OK, Outcome
from headway.tools.traces.requests import Request
from headway.tools.traces.workloads import asked_tier

MAX_OPEN, MAX_REQUESTS = 10_000, 10_000_000
NOT_SENT = f"not sent, with {MAX_OPEN:,} open"
ERROR_BACKOFF_S = 0.05  # or a client would spin on a server that is down


@dataclass(frozen=True)
class BenchServer:
    url: str
    models: Sequence[str]
    task: str | None = None
    key: str | None = None
    keys: Mapping[str, str] = field(default_factory=dict)  # by tenant
    tier: str | None = None
    tiers: Container[str] = ()  # the tiers that the server is known to have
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


class LoadGenerator:
    def __init__(self, server: BenchServer, clients: Mapping[str, ModelClient]) -> None:
        self.clients = clients
        self.outcomes: list[Outcome] = []  # of the current run
        self.late_ms: list[float] = []  # how late each request was sent
        self.errors: dict[str, str] = {}  # the first error message for each status
        self._server = server

    async def open_loop(self, requests: Iterable[Request]) -> list[Outcome]:
        """Sends each request at its scheduled time, without waiting for earlier answers."""
        self.outcomes, began_ms = [], now_ms()
        in_flight: set[asyncio.Task[Outcome]] = set()
        async with asyncio.TaskGroup() as tasks:
            for request in requests:
                body, due_ms = self.clients[request.model].body(request), began_ms + request.at_ms
                await asyncio.sleep(max(due_ms - now_ms(), 0) / 1000)
                if len(in_flight) >= MAX_OPEN:
                    self.outcomes.append(Outcome(request, NOT_SENT))
                    continue
                self.late_ms.append(max(now_ms() - due_ms, 0))
                # A timer can fire a little early.
                task = tasks.create_task(self._call(request, body, min(due_ms, now_ms())))
                in_flight.add(task)
                task.add_done_callback(in_flight.discard)
        return self.outcomes

    async def closed_loop(
        self, source: Iterator[Request], concurrency: int, seconds: float, min_requests: int = 1
    ) -> list[Outcome]:
        """Each client sends requests in turn, for `seconds` and at least `min_requests`."""

        async def client() -> None:
            for number, request in enumerate(source, 1):
                body = self.clients[request.model].body(request)
                request.at_ms = now_ms() - began_ms
                outcome = await self._call(request, body, began_ms + request.at_ms)
                if number >= min_requests and now_ms() - began_ms >= 1000 * seconds:
                    return
                if outcome.status in self.errors:
                    await asyncio.sleep(ERROR_BACKOFF_S)

        self.outcomes, began_ms = [], now_ms()
        await asyncio.gather(*(client() for _ in range(concurrency)))
        return self.outcomes

    async def _call(self, request: Request, body: bytes, due_ms: float) -> Outcome:
        headers = self._server.headers(request)
        outcome, message = await self.clients[request.model].call(request, body, headers, due_ms)
        self.outcomes.append(outcome)
        if outcome.status != OK:
            self.errors.setdefault(outcome.status, message)
        return outcome


@asynccontextmanager
async def connect(server: BenchServer) -> AsyncIterator[LoadGenerator]:
    url = base_url(server.url)
    keys = [server.key or "", *server.keys.values()]
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise SetupError("an API key must be printable ASCII")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * MAX_OPEN, hard)), hard))
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(server.timeout_s)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        headers = server.headers(Request(0, (), tenant=next(iter(server.keys), "")))
        clients = {
            model: await discover(
                ModelClient(session, url, model, "", server.voice), server.task, headers
            )
            for model in server.models
        }
        yield LoadGenerator(server, clients)
