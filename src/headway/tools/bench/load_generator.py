"""Open-loop and closed-loop load generation."""

import asyncio
import resource
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from itertools import takewhile

import aiohttp

from headway.errors import SetupError
from headway.tools.bench.client import BenchServer, ModelClient, base_url, discover, now_ms
from headway.tools.outcomes import OK, Outcome
from headway.tools.traces.requests import Request

MAX_OPEN, MAX_REQUESTS = 10_000, 10_000_000
NOT_SENT = f"not sent, with {MAX_OPEN:,} open"
ERROR_BACKOFF_S = 0.05  # or a client would spin on a server that is down


class LoadGenerator:
    def __init__(self, clients: Mapping[str, ModelClient]) -> None:
        self.clients = clients
        self.outcomes: list[Outcome] = []  # of the current run
        self.late_ms: list[float] = []  # how late each request was sent
        self.errors: dict[str, str] = {}  # the first error message for each status

    async def open_loop(self, requests: Iterable[Request], seconds: float) -> list[Outcome]:
        """Sends each request at its scheduled time, without waiting for earlier answers."""
        self.outcomes, began_ms = [], now_ms()
        in_flight: set[asyncio.Task[Outcome]] = set()
        async with asyncio.TaskGroup() as tasks:
            for request in takewhile(lambda request: request.at_ms < 1000 * seconds, requests):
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
        outcome, message = await self.clients[request.model].call(request, body, due_ms)
        self.outcomes.append(outcome)
        if outcome.status != OK:
            self.errors.setdefault(outcome.status, message)
        return outcome


@asynccontextmanager
async def connect(server: BenchServer) -> AsyncIterator[LoadGenerator]:
    server = replace(server, url=base_url(server.url))
    keys = [server.key or "", *server.keys.values()]
    if not all(key.isascii() and key.isprintable() for key in keys):
        raise SetupError("an API key must be printable ASCII")
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(2 * MAX_OPEN, hard)), hard))
    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(server.timeout_s)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        yield LoadGenerator({name: await discover(session, server, name) for name in server.models})
