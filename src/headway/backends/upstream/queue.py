"""An upstream's queue: the scheduler, with a lane for each call that may be out."""

import asyncio
import logging
import secrets
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf
from time import monotonic

from headway.backends.upstream import costs, errors
from headway.backends.upstream.errors import ErrorKind, UpstreamError
from headway.backends.upstream.request import Order, Part, Trip
from headway.backends.upstream.server import TRIAL_S, Server
from headway.config import ModelConfig
from headway.errors import Cause, RequestError
from headway.scheduling import Batch, Event, Job, Result, Scheduler, Tier
from headway.scheduling.admission import queue_timeout_ms

log = logging.getLogger(__name__)

MAX_TRIES, MAX_FAILURES = 8, 2  # of a job: turned away; and failed in a call of its request alone
DOWN_RETRY_MS = 2000
# An answer's length cannot be foreseen, so a call pays a little as it leaves, and more with time.
ADVANCE_MS, ACCRUE_EVERY_S = 100, 0.05


@dataclass(eq=False, slots=True)
class Flight:
    """A batch that is out."""

    batch: Batch
    parts: list[Part]
    server: Server
    is_interactive: bool
    began: float
    wanted: int  # jobs that someone still waits for
    task: "asyncio.Task[list[bytes]]"


class Queue:
    def __init__(self, name: str, config: ModelConfig, servers: Sequence[Server]) -> None:
        self.plans, self.lanes = costs.plans(config), config.max_in_flight * len(servers)
        self.interactive_weight = inf  # tiers of this weight may use the reserved room
        self._name, self._config, self._servers = name, config, servers
        most, reserved = config.max_in_flight, config.reserved_in_flight
        self._unreserved = most - (min(-(-most // 4), most - 1) if reserved is None else reserved)
        self._scheduler = Scheduler(self.lanes, ADVANCE_MS)
        for plan in self.plans.values():
            self._scheduler.add_model(plan)
        self._parts: dict[int, Part] = {}  # by job, while someone waits for it
        self._flights: dict[int, Flight] = {}  # by job
        self._others_out: Counter[Server] = Counter()  # calls that are not interactive
        self._answered: Counter[str] = Counter()
        self._next_id, self._accrued_at = 0, 0.0

    def waiting(self) -> dict[str, int]:
        return self._scheduler.waiting()

    def limit_inputs(self, most: int) -> None:
        for name, plan in self.plans.items():
            self.plans[name] = replace(plan, max_rows=min(plan.max_rows, most))
            self._scheduler.add_model(self.plans[name])

    def submit(self, order: Order, headers: Mapping[str, str]) -> Trip:
        route, errands, items, _, sizes, _ = order
        tier, plan = route.tier, self.plans[errands[0].task]
        timeout_ms = queue_timeout_ms(tier, plan.request_ms(sizes))
        ids = range(self._next_id, self._next_id + len(items))
        self._next_id, trip = ids.stop, Trip(ids, self._drop, order, headers, timeout_ms)
        if obstacle := self._obstacle(trip):
            raise obstacle
        jobs = []
        for index, (id_, errand) in enumerate(zip(ids, errands, strict=True)):
            self._parts[id_] = Part(trip, errand, index, items[index])
            jobs.append(Job(id_, route.tenant, tier, plan.name, sizes[index], group=errand))
        self._report(self._scheduler.submit(jobs, _now_ms()))
        trip.must_start_within(timeout_ms)
        self._pump_in(tier.window_ms / 1000)
        return trip

    def review(self) -> None:
        """After a server has come, gone or been rested."""
        if not any(server.is_up and server.rests_until <= monotonic() for server in self._servers):
            waiting = {p.trip for id_, p in self._parts.items() if id_ not in self._flights}
            for trip in waiting:
                if obstacle := self._obstacle(trip):
                    trip.fail(obstacle)
                    trip.close()
        self._pump()

    def _obstacle(self, trip: Trip) -> RequestError | None:
        """Why it is no use for this request to wait."""
        now, up = monotonic(), [server for server in self._servers if server.is_up]
        if not up:
            return self._error(errors.unreachable(), DOWN_RETRY_MS)
        soonest = min(up, key=lambda server: server.rests_until)
        can_wait = not trip.has_fallback and (trip.sent or soonest.rests_until < trip.deadline)
        if soonest.rests_until <= now or can_wait:
            return None
        what = "is overloaded." if soonest.rests_for is Cause.OVERLOADED else "is failing."
        fault = UpstreamError(ErrorKind.BUSY, soonest.rests_for, what)
        return self._error(fault, 1000 * (soonest.rests_until - now))

    def _pump_in(self, seconds: float) -> None:
        if seconds > 0:
            # The loop's clock counts whole ms, so a timer may be early by one.
            asyncio.get_running_loop().call_later(seconds + 0.002, self._pump)
        self._pump()

    def _pump(self) -> None:
        if (now := monotonic()) > self._accrued_at + ACCRUE_EVERY_S:
            self._scheduler.accrue(1000 * now)
            self._accrued_at = now
        while len(self._scheduler) > len(self._flights):
            free = sorted((s for s in self._servers if s.room(now)), key=lambda s: s.in_flight)
            open_to_all = [s for s in free if self._others_out[s] < self._unreserved]
            if open_to_all:
                batch = self._scheduler.next_batch(1000 * now)
            elif free:
                batch = self._scheduler.next_batch_among(self._is_interactive, 1000 * now)
            if not free or batch is None:
                return
            is_interactive = self._is_interactive(batch.slices[0].job.tier)
            self._send(batch, (free if is_interactive else open_to_all)[0], is_interactive)

    def _is_interactive(self, tier: Tier) -> bool:
        return tier.weight >= self.interactive_weight

    def _send(self, batch: Batch, server: Server, is_interactive: bool) -> None:
        jobs = [job for job, _, _ in batch.slices]
        parts = [self._parts[job.id] for job in jobs]
        trips = Counter(part.trip for part in parts)
        for trip, count in trips.items():
            trip.note_sent(count)
        own = parts[0].trip.headers if len(trips) == 1 else {}
        # vLLM knows a call by this, and a request may have several out.
        id_ = f"{own.get('x-request-id', 'merged')}-{secrets.token_hex(6)}"
        headers = {**own, "x-request-id": id_, "x-headway-tier": jobs[0].tier.name}
        task = asyncio.create_task(parts[0].errand.run(server, parts, headers))
        flight = Flight(batch, parts, server, is_interactive, monotonic(), len(jobs), task)
        self._flights |= {job.id: flight for job in jobs}
        server.in_flight, server.sent_at = server.in_flight + 1, flight.began
        self._others_out[server] += not is_interactive
        task.add_done_callback(lambda _: self._land(flight))

    def _land(self, flight: Flight) -> None:
        batch, server, now = flight.batch, flight.server, monotonic()
        server.in_flight -= 1
        self._others_out[server] -= not flight.is_interactive
        for job, _, _ in batch.slices:
            del self._flights[job.id]
        tenant = batch.slices[0].job.tenant.name
        if flight.task.cancelled():
            self._scheduler.put_back(batch, 1000 * now)
        elif (error := flight.task.exception()) is None:
            server.note(None, tenant)
            self._finish(flight, now)
        else:
            if not isinstance(error, UpstreamError):
                log.error("a call to the upstream of %s hit a bug", self._name, exc_info=error)
                error = errors.failed("could not be called")
            server.note(error, tenant)
            self._retry_or_fail(flight, error)
            self._scheduler.put_back(batch, 1000 * now)
            self.review()
        self._pump_in(server.rests_until - now)
        if server.rests_until > now:
            self._pump_in(server.rests_until + TRIAL_S - now)

    def _finish(self, flight: Flight, now: float) -> None:
        batch, took_s = flight.batch, now - flight.began
        self._answered[batch.model] += 1
        cost = self.plans[batch.model].cost
        costs.rescale(cost, batch, 1000 * took_s, self._answered[batch.model])
        for trip in {part.trip for part in flight.parts}:
            trip.note_batch(took_s, now)
        results = list(map(Result, flight.task.result()))
        self._report(self._scheduler.complete(batch, results, 1000 * now))

    def _retry_or_fail(self, flight: Flight, fault: UpstreamError) -> None:
        """No request is blamed, or told the server's words, for a call that it shared."""
        parts, trouble = flight.parts, fault.trouble
        is_shared = len({part.trip for part in parts}) > 1
        is_halved = trouble is ErrorKind.TOO_LARGE and len(parts) > 1 and not is_shared
        hopeless = set()
        for at, (part, (job, _, _)) in enumerate(zip(parts, flight.batch.slices, strict=True)):
            part.trip.note_sent(-1)
            if trouble in (ErrorKind.BUSY, ErrorKind.DOWN):
                part.tries += 1
            elif is_shared or is_halved:
                half = (parts[0], 2 * at // len(parts))
                job.group = (part.errand, half if is_halved else part.trip)
            else:
                part.failures += 1 if trouble is ErrorKind.FAILED else MAX_FAILURES
            trip = part.trip
            if trip.has_output or part.tries >= MAX_TRIES or part.failures >= MAX_FAILURES:
                hopeless.add(trip)
        is_passing = trouble in (ErrorKind.BUSY, ErrorKind.DOWN)
        retry_ms = 1000 * max(flight.server.rests_until - monotonic(), 1) if is_passing else None
        for trip in hopeless:
            if trouble in (ErrorKind.FAILED, ErrorKind.STALLED):  # a refusal costs no tokens
                trip.started = trip.started or flight.began
            trip.fail(self._error(fault, retry_ms))
            trip.close()

    def _error(self, fault: UpstreamError, retry_after_ms: float | None) -> RequestError:
        message = f"The upstream of {self._name} {fault}"
        if key := self._config.upstream_key:
            message = message.replace(key, "(hidden)")
        return RequestError(fault.cause, message, param=fault.param, retry_after_ms=retry_after_ms)

    def _report(self, events: Iterable[Event]) -> None:
        for event in events:
            if part := self._parts.pop(event.job, None):
                part.trip.record(event)

    def _drop(self, jobs: Iterable[int]) -> None:
        if dropped := [job for job in jobs if self._parts.pop(job, None)]:
            self._scheduler.cancel(dropped, _now_ms())
        for flight in filter(None, map(self._flights.get, dropped)):
            flight.wanted -= 1
            if not flight.wanted:
                flight.task.cancel()


def _now_ms() -> float:
    return 1000 * monotonic()
