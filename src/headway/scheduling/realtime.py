"""Admission control for real-time streams, and detection of a stream that is about to underrun."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import exp, inf

from headway.scheduling.admission import wait_limit_ms
from headway.scheduling.backlog import JobEntry
from headway.scheduling.jobs import Batch, Job, Playback, Result
from headway.scheduling.resource import Resource

MAX_LOAD = 0.85  # of the device; the rest lets streams build a lead, and others run
RESERVE = 0.1  # of the device, beyond that: for short streams, so none waits for a long one
SHORT_STREAM_MS = 10_000
SHORT_STREAM_COST = 1.3  # a short stream ends before its windows grow wide and efficient
GUARD_MS = 150  # for a lane to come free, and for the output to reach its listener
SAFETY_FACTOR = 1.25  # predicted times are multiplied by this
URGENT_OUTPUT_MS = 750  # about what one step makes for a stream with little buffered
HORIZON_MS = 5_000
COST_MEMORY_MS = 200_000  # of playing time


@dataclass(slots=True)
class Reservation:
    playback: Playback
    tenant: str
    in_reserve: bool


class RealtimeAdmission(Resource):
    """A live stream starts only after reserving the device time that it needs to keep playing."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._costs: dict[str, float] = {}  # by model: ms on a lane for each ms played
        self._reservations: dict[int, Reservation] = {}
        self._waiting: list[JobEntry] = []
        self._playing: set[JobEntry] = set()
        self._changed = False
        self._urgent: tuple[float, JobEntry | None] | None = None  # caches `_latest_start`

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
        """About how long a new stream would wait for its reservation."""
        playback = _playback(job)
        own = [_playback(t.job) for t in self._waiting if t.job.tenant.name == job.tenant.name]
        ahead = [each for each in own if _is_short(each) >= _is_short(playback)]
        if not ahead and self._place(playback, blocked=False) is not None:
            return 0
        reserved = [reservation.playback for reservation in self._reservations.values()]
        soonest_ms = min((each.length_ms - each.made_ms for each in reserved), default=0)
        queued_ms = sum(self._load(each) * each.length_ms for each in ahead)
        return max(soonest_ms * MAX_LOAD, queued_ms)

    def alone_ms(self, job: Job) -> float:
        """The device time that a job's whole playback takes."""
        return self._load(_playback(job)) * _playback(job).length_ms

    def acquire(self, entry: JobEntry, now: float) -> bool:
        if entry.job.at_ms or not entry.job.is_live:
            self.advance(entry, Result(), now)
            return True
        self._waiting.append(entry)
        self._changed = True
        return False

    def release(self, entry: JobEntry) -> None:
        self._playing.discard(entry)
        self._urgent = None
        if not entry.job.at_ms and entry in self._waiting:
            self._waiting.remove(entry)
            self._changed = True

    def cancel(self, ids: Sequence[int]) -> None:
        for id_ in self._reservations.keys() & ids:
            del self._reservations[id_]
            self._changed = True

    def settle(self, now: float) -> Iterator[tuple[JobEntry, bool]]:
        """Reserves for the streams that now fit. The tenant with fewest for its weight is first."""
        if not self._changed:
            return
        self._changed, blocked = False, False
        held = Counter(reservation.tenant for reservation in self._reservations.values())
        left = list(self._waiting)
        while left:
            entry = min(left, key=lambda t: held[t.job.tenant.name] / _weight(t.job))
            playback, tenant = _playback(entry.job), entry.job.tenant.name
            in_reserve = self._place(playback, blocked=blocked)
            if in_reserve is None:
                if _is_short(playback):
                    return
                blocked = True
                left = [t for t in left if _is_short(_playback(t.job))]
                continue
            self._reservations[playback.id] = Reservation(playback, tenant, in_reserve)
            held[tenant] += 1
            left.remove(entry)
            self._waiting.remove(entry)
            yield entry, True

    def advance(self, entry: JobEntry, result: Result, now: float) -> None:
        """Records an output, and sets the deadline of the job's next one."""
        job, playback, plays_ms = entry.job, entry.job.playback, result.plays_ms
        if playback is None:
            return
        if plays_ms:  # a listener starts with the first output, and waits for a late one
            playback.origin_ms = max(playback.origin_ms, now - job.at_ms)
        playback.made_ms += plays_ms
        job.at_ms += plays_ms
        if job.at_ms and job.is_live:
            job.due_ms = playback.origin_ms + job.at_ms
            self._playing.add(entry)
            self._urgent = None

    def next_due_ms(self, job: Job, now: float) -> float:
        return job.due_ms  # `advance` has set it

    def learn(self, job: Job, used_ms: float, result: Result) -> None:
        if playback := job.playback:
            kept = exp(-result.plays_ms * playback.pace / COST_MEMORY_MS)
            self._costs[playback.model] *= kept
            self._costs[playback.model] += used_ms / COST_MEMORY_MS

    def on_dispatch(self, batch: Batch) -> float:
        self._urgent = None
        return min([job.due_ms for job, _, _ in batch.slices if job.at_ms], default=inf)

    def urgent_job(self, now: float) -> JobEntry | None:
        """The stream that is due first, if running other work before it would cause an underrun."""
        if self._urgent is None:
            self._urgent = self._latest_start()
        from_ms, entry = self._urgent
        return entry if now >= from_ms else None

    def _latest_start(self) -> tuple[float, JobEntry | None]:
        """The latest start that avoids an underrun, and its job. A stream adds load once due."""
        start_ms, first, work_ms, load, at_ms = inf, None, 0.0, 0.0, 0.0
        counted = set()
        for entry in sorted(self._playing, key=lambda t: (t.job.due_ms, t.job.id)):
            job, playback = entry.job, _playback(entry.job)
            if first and job.due_ms > first.job.due_ms + HORIZON_MS:
                break
            work_ms += load * (job.due_ms - at_ms)
            at_ms = job.due_ms
            if playback not in counted:
                counted.add(playback)
                load += self._load(playback)
            own_ms = 0 if entry.running else entry.request_ms
            if job.model == playback.model:  # the first stage gives nothing to play
                own_ms += self._lanes * self._load(playback) * URGENT_OUTPUT_MS
            work_ms += own_ms / self._lanes
            first = first if first or entry.running else entry
            if first:
                start_ms = min(start_ms, at_ms - SAFETY_FACTOR * max(work_ms, own_ms))
        return start_ms - GUARD_MS, first

    def _place(self, playback: Playback, *, blocked: bool) -> bool | None:
        """Whether a stream would use the short streams' reserve; None if there is no room for it.

        However slow the device is, the reserve holds one short stream, and the rest one stream.
        """
        reserve = max(RESERVE, self._costs[playback.model] / self._lanes)
        for in_reserve, room in ((False, MAX_LOAD + RESERVE - reserve), (True, reserve)):
            there = [b.playback for b in self._reservations.values() if b.in_reserve == in_reserve]
            is_open = _is_short(playback) if in_reserve else not blocked
            if is_open and (sum(map(self._load, (*there, playback))) <= room or not there):
                return in_reserve
        return None

    def _load(self, playback: Playback) -> float:
        pace = playback.pace * (SHORT_STREAM_COST if _is_short(playback) else 1)
        return self._costs[playback.model] * pace / self._lanes


def _playback(job: Job) -> Playback:
    assert job.playback is not None
    return job.playback


def _is_short(playback: Playback) -> bool:
    return playback.length_ms <= SHORT_STREAM_MS


def _weight(job: Job) -> float:
    return job.tenant.weight * job.tier.weight
