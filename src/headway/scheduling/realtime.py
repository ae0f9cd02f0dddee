"""Streams that are played as they are made: which may start, and when one is about to run dry."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import exp, inf

from headway.scheduling.admission import wait_limit_ms
from headway.scheduling.backlog import Ticket
from headway.scheduling.jobs import Batch, Job, Playback, Result
from headway.scheduling.resource import Resource

BOOKABLE = 0.85  # of the device; the rest lets streams build a lead, and others run
RESERVE = 0.1  # of the device, beyond that: for prompts, which should not wait out an audiobook
BRIEF_MS = 10_000
BRIEF_COST = 1.3  # a prompt ends before its windows grow wide
GUARD_MS = 150  # for a lane to come free, and for the output to reach its listener
CAUTION = 1.25  # predicted times are taken to be this much longer
HURRIED_OUTPUT_MS = 750  # about what a step makes for a stream that has little lead
HORIZON_MS = 5_000
COST_MEMORY_MS = 200_000  # of playing


@dataclass(slots=True)
class Booking:
    playback: Playback
    tenant: str
    in_reserve: bool


class RealtimeAdmission(Resource):
    """A live stream starts only once the device time that it takes to keep playing is booked."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._costs: dict[str, float] = {}  # by model: ms on a lane for each ms played
        self._bookings: dict[int, Booking] = {}
        self._waiting: list[Ticket] = []
        self._playing: set[Ticket] = set()
        self._changed = False
        self._pressed: tuple[float, Ticket | None] | None = None  # from when, and by which

    def add_model(self, model: str, play_cost: float) -> None:
        self._costs[model] = play_cost

    def is_underway(self, job: Job) -> bool:
        return job.at_ms > 0

    def retry_after_ms(self, job: Job) -> float | None:
        if not job.is_live:
            return None
        excess_ms = self._wait_ms(job) - wait_limit_ms(job.tier, self.alone_ms(job))
        return excess_ms if excess_ms > 0 else None

    def _wait_ms(self, job: Job) -> float:
        """About how long a new stream would wait for its booking."""
        playback = _playback(job)
        own = [_playback(t.job) for t in self._waiting if t.job.tenant.name == job.tenant.name]
        ahead = [each for each in own if _is_brief(each) >= _is_brief(playback)]
        if not ahead and self._place(playback, blocked=False) is not None:
            return 0
        booked = [booking.playback for booking in self._bookings.values()]
        soonest_ms = min((each.length_ms - each.made_ms for each in booked), default=0)
        queued_ms = sum(self._load(each) * each.length_ms for each in ahead)
        return max(soonest_ms * BOOKABLE, queued_ms)

    def alone_ms(self, job: Job) -> float:
        """How long the device would take over its whole playback."""
        return self._load(_playback(job)) * _playback(job).length_ms

    def acquire(self, ticket: Ticket, now: float) -> bool:
        if ticket.job.at_ms or not ticket.job.is_live:
            self.advance(ticket, Result(), now)
            return True
        self._waiting.append(ticket)
        self._changed = True
        return False

    def release(self, ticket: Ticket) -> None:
        self._playing.discard(ticket)
        self._pressed = None
        if not ticket.job.at_ms and ticket in self._waiting:
            self._waiting.remove(ticket)
            self._changed = True

    def cancel(self, ids: Sequence[int]) -> None:
        for id_ in self._bookings.keys() & ids:
            del self._bookings[id_]
            self._changed = True

    def settle(self, now: float) -> Iterator[tuple[Ticket, bool]]:
        """Books those that now fit, the tenant with the fewest streams for its weight first."""
        if not self._changed:
            return
        self._changed, blocked = False, False
        held = Counter(booking.tenant for booking in self._bookings.values())
        left = list(self._waiting)
        while left:
            ticket = min(left, key=lambda t: held[t.job.tenant.name] / _weight(t.job))
            playback, tenant = _playback(ticket.job), ticket.job.tenant.name
            in_reserve = self._place(playback, blocked=blocked)
            if in_reserve is None:
                if _is_brief(playback):
                    return
                blocked = True
                left = [t for t in left if _is_brief(_playback(t.job))]
                continue
            self._bookings[playback.id] = Booking(playback, tenant, in_reserve)
            held[tenant] += 1
            left.remove(ticket)
            self._waiting.remove(ticket)
            yield ticket, True

    def advance(self, ticket: Ticket, result: Result, now: float) -> None:
        """Takes note of an output, and sets when the job's next is due."""
        job, playback, plays_ms = ticket.job, ticket.job.playback, result.plays_ms
        if playback is None:
            return
        if plays_ms:  # a listener starts with the first output, and waits for a late one
            playback.origin_ms = max(playback.origin_ms, now - job.at_ms)
        playback.made_ms += plays_ms
        job.at_ms += plays_ms
        if job.at_ms and job.is_live:
            job.due_ms = playback.origin_ms + job.at_ms
            self._playing.add(ticket)
            self._pressed = None

    def next_due_ms(self, job: Job, now: float) -> float:
        return job.due_ms  # `advance` has set it

    def learn(self, job: Job, used_ms: float, result: Result) -> None:
        if playback := job.playback:
            kept = exp(-result.plays_ms * playback.pace / COST_MEMORY_MS)
            self._costs[playback.model] *= kept
            self._costs[playback.model] += used_ms / COST_MEMORY_MS

    def on_dispatch(self, batch: Batch) -> float:
        self._pressed = None
        return min([job.due_ms for job, _, _ in batch.slices if job.at_ms], default=inf)

    def urgent_job(self, now: float) -> Ticket | None:
        """The stream that is due first, if any would run dry should other work go before it."""
        if self._pressed is None:
            self._pressed = self._last_start()
        from_ms, ticket = self._pressed
        return ticket if now >= from_ms else None

    def _last_start(self) -> tuple[float, Ticket | None]:
        """Each needs its next output by when that is due, and its load from then on."""
        start_ms, first, work_ms, load, at_ms = inf, None, 0.0, 0.0, 0.0
        counted = set()
        for ticket in sorted(self._playing, key=lambda t: (t.job.due_ms, t.job.id)):
            job, playback = ticket.job, _playback(ticket.job)
            if first and job.due_ms > first.job.due_ms + HORIZON_MS:
                break
            work_ms += load * (job.due_ms - at_ms)
            at_ms = job.due_ms
            if playback not in counted:
                counted.add(playback)
                load += self._load(playback)
            own_ms = 0 if ticket.running else ticket.request_ms
            if job.model == playback.model:  # its first stage gives nothing to play
                own_ms += self._lanes * self._load(playback) * HURRIED_OUTPUT_MS
            work_ms += own_ms / self._lanes
            first = first if first or ticket.running else ticket
            if first:
                start_ms = min(start_ms, at_ms - CAUTION * max(work_ms, own_ms))
        return start_ms - GUARD_MS, first

    def _place(self, playback: Playback, *, blocked: bool) -> bool | None:
        """Whether it would be in the reserve; None if there is no room.

        However slow the device, the reserve holds one prompt, and the rest holds one stream.
        """
        reserve = max(RESERVE, self._costs[playback.model] / self._lanes)
        for in_reserve, room in ((False, BOOKABLE + RESERVE - reserve), (True, reserve)):
            there = [b.playback for b in self._bookings.values() if b.in_reserve == in_reserve]
            is_open = _is_brief(playback) if in_reserve else not blocked
            if is_open and (sum(map(self._load, (*there, playback))) <= room or not there):
                return in_reserve
        return None

    def _load(self, playback: Playback) -> float:
        pace = playback.pace * (BRIEF_COST if _is_brief(playback) else 1)
        return self._costs[playback.model] * pace / self._lanes


def _playback(job: Job) -> Playback:
    assert job.playback is not None
    return job.playback


def _is_brief(playback: Playback) -> bool:
    return playback.length_ms <= BRIEF_MS


def _weight(job: Job) -> float:
    return job.tenant.weight * job.tier.weight
