"""One simulated worker: the real scheduler, on a virtual clock and a profiled device."""

import heapq
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from math import ceil, floor, inf
from typing import Any, NamedTuple

from headway.scheduling import Batch, Job, ModelPlan, Result, Scheduler
from headway.scheduling.blocks import BLOCK
from headway.scheduling.placement import Assignment
from headway.scheduling.steps import MIN_STEP_COST
from headway.scheduling.worker_load import PlacementRequest
from headway.tools.outcomes import Outcome
from headway.tools.simulate.scenario import Scenario
from headway.tools.traces.requests import Request

PAUSE_POINTS, PAUSE_CHECK_MS = 24, 1  # points in a batch; the least time between checks
NO_NEW_TOKEN, NEW_TOKEN = Result(), Result(new_tokens=1)


class EventQueue:
    """The simulator's events, and its virtual clock."""

    def __init__(self) -> None:
        self.now = 0.0
        self._entries: list[tuple[float, int, Callable[[Any], None], object]] = []
        self._order = count()

    def at(self, when: float, action: Callable[[Any], None], subject: object = None) -> None:
        heapq.heappush(self._entries, (when, next(self._order), action, subject))

    def run(self, until_ms: float = inf) -> None:
        while self._entries and self._entries[0][0] <= until_ms:
            self.now, _, action, subject = heapq.heappop(self._entries)
            action(subject)


@dataclass
class Run:
    """The result of simulating a trace on one worker or several."""

    outcomes: list[Outcome] = field(default_factory=list)
    busy_ms: float = 0  # of a whole device
    batches: int = 0
    rows: int = 0
    padding: int = 0  # tokens


@dataclass(slots=True, eq=False)
class RequestPart:
    """A request's jobs at one worker, and the callbacks for their progress."""

    request: PlacementRequest
    digests: list[bytes]
    assignment: Assignment | None
    on_start: Callable[[float, int], None]  # with the tokens that were cached
    on_token: Callable[[float], None]  # for each job's first token
    on_finish: Callable[[float], None]  # for each job
    jobs: list[int] = field(default_factory=list)
    has_started: bool = False


class DecodingStream(NamedTuple):
    left: int  # tokens
    context: int


class SkippedSteps(NamedTuple):
    ended_ms: float
    steps: int
    finished_ms: dict[int, float]  # by how many tokens were left


@dataclass(slots=True, eq=False)
class SimulatedBatch:
    """A batch on a lane."""

    batch: Batch
    ms: float
    ends_ms: float
    instead_of: "SimulatedBatch | None"
    skipped: SkippedSteps | None = None
    is_paused: bool = False
    is_cut: bool = False  # whether an arrival has cut its fast-forward short


class SimulatedWorker:
    def __init__(
        self,
        scenario: Scenario,
        plans: dict[str, ModelPlan],
        events: EventQueue,
        run: Run,
        seed: int,
        fast_forwards: bool,
    ) -> None:
        self.plans, self.events, self.is_mixed = plans, events, False
        self._models, self._run, self._fast_forwards = scenario.profile.models, run, fast_forwards
        self.scheduler = Scheduler(scenario.profile.lanes)
        for plan in plans.values():
            self.scheduler.add_model(plan)
        self._random, self._ids = random.Random(seed), count()
        self._parts: dict[int, RequestPart] = {}  # by job
        self._left: dict[int, int] = {}  # tokens that a job has yet to give
        self._running: list[SimulatedBatch] = []  # one for each busy lane
        self._check_ms = inf
        self._upcoming: Request | None = None
        self._knows_arrivals = False

    def expect(self, upcoming: Request | None) -> None:
        """Tells a lone worker the next arrival, which bounds how far it may fast-forward."""
        self._knows_arrivals, self._upcoming = True, upcoming

    def admit(self, request: PlacementRequest) -> int | None:
        """A ticket for a request that is submitted later, or None if it is rejected."""
        ticket, flow = next(self._ids), (request.tenant, request.tier, request.model)
        asked = (request.lengths, self.events.now, request.max_new_tokens)
        return None if self.scheduler.admit(ticket, *flow, *asked) else ticket

    def submit(self, part: RequestPart, ticket: int | None = None) -> bool:
        """Returns whether the request is admitted."""
        self._stop_fast_forward()
        request, lead = part.request, part.assignment.lead if part.assignment else None
        flow = (request.tenant, request.tier, request.model)
        most = request.max_new_tokens
        jobs = [Job(next(self._ids), *flow, n, max_new_tokens=most) for n in request.lengths]
        jobs[0].digests = part.digests
        is_admitted = not self.scheduler.submit(jobs, self.events.now, lead, ticket)
        for job in jobs if is_admitted else ():
            part.jobs.append(job.id)
            self._parts[job.id], self._left[job.id] = part, most or 1
        self._dispatch()
        return is_admitted

    def cancel(self, part: RequestPart) -> None:
        if not part.jobs:
            return
        part.on_token = part.on_finish = lambda _: None  # for those that are running
        for event in self.scheduler.cancel(part.jobs, self.events.now):
            del self._parts[event.job], self._left[event.job]
        self._dispatch()

    def _stop_fast_forward(self) -> None:
        for running in () if self._knows_arrivals else self._running:
            if running.skipped and not running.is_cut:
                running.skipped, running.is_cut = self._fast_forward(running, self.events.now), True
                ends_ms = running.skipped.ended_ms if running.skipped else running.ends_ms
                self.events.at(max(ends_ms, self.events.now), self._end, running)

    def _dispatch(self) -> None:
        """Fills the free lanes, and schedules the next check."""
        scheduler, lanes = self.scheduler, self._running
        while len(lanes) < scheduler.lanes and (batch := scheduler.next_batch(self.events.now)):
            lanes.append(self._begin(batch, None))
        if len(scheduler) == sum([len(running.batch.slices) for running in lanes]):
            return
        check_ms = scheduler.wakeup_ms()
        if len(lanes) == scheduler.lanes:
            pausable = [each.ms for each in lanes if not each.instead_of and not each.skipped]
            pause_ms = max(min(pausable, default=inf) / PAUSE_POINTS, PAUSE_CHECK_MS)
            check_ms = max(check_ms, self.events.now + pause_ms / 2)
        self._check_at(check_ms)

    def _check_at(self, when: float) -> None:
        if self.events.now < when < self._check_ms:
            self._check_ms = when
            self.events.at(when, self._check)

    def _check(self, _: None) -> None:
        if self.events.now != self._check_ms:
            return
        self._check_ms = inf
        if len(self._running) < self.scheduler.lanes:
            self._dispatch()
            return
        for running in self._running:
            self._pause_if_due(running)
        if self.is_mixed:  # only another model's stream becomes urgent by waiting
            longest_ms = max([each.ms for each in self._running])
            self._check_at(self.events.now + max(longest_ms / 4, PAUSE_CHECK_MS))

    def _pause_if_due(self, running: SimulatedBatch) -> None:
        scheduler = self.scheduler
        if not running.skipped and scheduler.should_pause(running.batch, self.events.now):
            batch = scheduler.next_batch(self.events.now, running.batch)
            assert batch is not None
            urgent = self._running[self._running.index(running)] = self._begin(batch, running)
            running.is_paused, running.ends_ms = True, running.ends_ms + urgent.ms

    def _begin(self, batch: Batch, instead_of: SimulatedBatch | None) -> SimulatedBatch:
        timing, slices = self._models[batch.model].timing, batch.slices
        ms = timing.ms(batch.tokens, batch.attention, len(slices), batch.context)
        ms *= self._random.lognormvariate(-(timing.noise**2) / 2, timing.noise)
        for job, start, _ in slices:
            if not (part := self._parts[job.id]).has_started:
                part.has_started = True
                part.on_start(self.events.now, start)
                if part.assignment:
                    part.assignment.start()
        running = SimulatedBatch(batch, ms, self.events.now + ms, instead_of)
        if self._fast_forwards and batch.tables and len(slices) == len(self.scheduler):
            until_ms = self._upcoming.at_ms if self._upcoming else inf
            running.skipped = self._fast_forward(running, until_ms)
        for job, _, _ in slices if running.skipped else ():  # placement must be told at once
            self._report_output(job, running.ends_ms)
        ends_ms = running.skipped.ended_ms if running.skipped else running.ends_ms
        self.events.at(ends_ms, self._end, running)
        return running

    def _fast_forward(self, running: SimulatedBatch, until_ms: float) -> SkippedSteps | None:
        """Times the decode steps up to `until_ms` without calling the scheduler.

        While all of a worker's jobs are streams in one batch, each step repeats that batch without
        the finished streams. Most of a chat trace is such steps, so many are timed at once.
        """
        batch, upcoming = running.batch, self._upcoming
        if until_ms <= running.ends_ms or any(size < job.pending for job, _, size in batch.slices):
            return None
        plan, rows = self.plans[batch.model], len(batch.slices)
        free_blocks = plan.blocks * (1 - self.scheduler.kv_use()[plan.name]) - 2 * rows
        streams = [DecodingStream(self._left[job.id] - 1, job.tokens) for job, _, _ in batch.slices]
        most_steps = int(free_blocks * BLOCK / rows)
        if not self._knows_arrivals:  # placement must be told of each end as it happens
            most_steps = min(most_steps, min(streams).left)
        # Only another model's request is ever quick enough to pause a step of streams.
        may_overrun = upcoming is None or upcoming.model == plan.name
        timing = self._models[plan.name].timing
        longest_ms = max(plan.step_ms, MIN_STEP_COST * plan.cost.fixed_ms)

        waiting = sorted([stream for stream in streams if stream.left], reverse=True)
        now, steps, finished_ms = running.ends_ms, 0, {0: running.ends_ms}
        context = sum([stream.context + 1 for stream in waiting])
        while waiting and now < until_ms and steps < most_steps:
            rows = len(waiting)
            ms = timing.ms(rows, context, rows, context)
            count = min(waiting[-1].left, most_steps) - steps
            if now + count * ms > until_ms:
                count = ceil((until_ms - now) / ms) if may_overrun else floor((until_ms - now) / ms)
            if ms > longest_ms or not count:
                break
            midway = context + rows * (count - 1) // 2
            now += count * timing.ms(rows, midway, rows, midway)
            steps, context = steps + count, context + rows * count
            while waiting and waiting[-1].left == steps:
                context -= waiting.pop().context + 1 + steps
                finished_ms[steps] = now
        return SkippedSteps(now, steps, finished_ms) if steps else None

    def _end(self, running: SimulatedBatch) -> None:
        if running.is_paused or self.events.now < running.ends_ms or running not in self._running:
            return  # the batch was paused, and has a later event
        self._complete(running)
        if paused := running.instead_of:
            self._running[self._running.index(running)], paused.is_paused = paused, False
            paused.ends_ms = max(paused.ends_ms, self.events.now)
            self.events.at(paused.ends_ms, self._end, paused)
            self._pause_if_due(paused)
        else:
            self._running.remove(running)
        self._dispatch()

    def _complete(self, running: SimulatedBatch) -> None:
        batch, run, cost = running.batch, self._run, self.plans[running.batch.model].cost
        steps, finished_ms = (running.skipped[1:]) if running.skipped else (0, {0: self.events.now})
        results, finished = [], []
        if not self._knows_arrivals:
            self._charge(batch)
        for job, _, size in batch.slices:
            if size < job.pending:
                results.append(NO_NEW_TOKEN)
                continue
            self._report_output(job, running.ends_ms)
            left = self._left[job.id] - 1
            skipped = min(left, steps)
            job.tokens, job.done = job.tokens + skipped, job.done + skipped
            run.rows += skipped
            self._left[job.id] = left - skipped
            results.append(NEW_TOKEN if left > steps else NO_NEW_TOKEN)
            if left <= steps:
                finished.append((job.id, finished_ms[left]))
        known = (cost.fixed_ms, cost.token_ms, cost.pair_ms, cost.context_ms)
        self.scheduler.complete(batch, results, self.events.now)
        if running.skipped:  # the scheduler mistook the skipped steps for one slow batch
            cost.fixed_ms, cost.token_ms, cost.pair_ms, cost.context_ms = known
            cost.learn(batch.tokens, batch.attention, running.ms, batch.stream_context)
        run.busy_ms += (running.ms + self.events.now - running.ends_ms) / self.scheduler.lanes
        run.batches, run.rows = run.batches + 1 + steps, run.rows + len(results)
        if self.plans[batch.model].padded:
            run.padding += batch.tokens - sum([size for _, _, size in batch.slices])
        for id_, at_ms in finished:
            part, _ = self._parts.pop(id_), self._left.pop(id_)
            if part.assignment and not part.request.max_new_tokens and not part.assignment.jobs:
                part.assignment.release()
            part.on_finish(at_ms)

    def _report_output(self, job: Job, at_ms: float) -> None:
        """Reports a job's output, if it is the first."""
        part = self._parts[job.id]
        if self._left[job.id] == (part.request.max_new_tokens or 1):
            if part.request.max_new_tokens:
                part.on_token(at_ms)
            if part.assignment:
                part.assignment.count_output()

    def _charge(self, batch: Batch) -> None:
        charges_ms = self.scheduler.charges_ms(batch, self.events.now)
        for (job, _, _), ms in zip(batch.slices, charges_ms, strict=True):
            if assignment := self._parts[job.id].assignment:
                assignment.virtual_time.charge(assignment.request.flow, ms / self.scheduler.lanes)
