"""One worker: the real scheduler, on a virtual clock and a profiled device."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from math import inf

from headway.scheduling import Batch, Job, ModelPlan, Result, Scheduler
from headway.scheduling.blocks import BLOCK
from headway.scheduling.placement import Assignment
from headway.scheduling.steps import MIN_STEP_COST
from headway.scheduling.worker_load import PlacementRequest
from headway.tools.outcomes import Outcome
from headway.tools.simulate.agenda import Agenda
from headway.tools.simulate.fast_forward import Coast, Stream, coast
from headway.tools.simulate.setting import Setting
from headway.tools.traces.requests import Request

PAUSE_POINTS, PAUSE_CHECK_MS = 24, 1  # in a batch; and the least time between looks
ENDS, GOES_ON = Result(), Result(grown=1)


@dataclass
class Run:
    """What a worker, or several, made of a trace."""

    outcomes: list[Outcome] = field(default_factory=list)
    busy_ms: float = 0  # of a whole device
    batches: int = 0
    rows: int = 0
    padding: int = 0  # tokens


@dataclass(slots=True, eq=False)
class Part:
    """A request's jobs at one worker, and whom to tell how they get on."""

    ask: PlacementRequest
    digests: list[bytes]
    booking: Assignment | None
    on_start: Callable[[float, int], None]  # with the tokens that were cached
    on_token: Callable[[float], None]  # a job's first
    on_finish: Callable[[float], None]  # for each job
    jobs: list[int] = field(default_factory=list)
    has_started: bool = False


@dataclass(slots=True, eq=False)
class Turn:
    """A batch on a lane."""

    batch: Batch
    ms: float
    ends_ms: float
    instead_of: "Turn | None"
    coast: Coast | None = None
    is_set_aside: bool = False
    is_cut: bool = False  # its coast, by an arrival


class Replay:
    def __init__(
        self,
        setting: Setting,
        plans: dict[str, ModelPlan],
        agenda: Agenda,
        run: Run,
        seed: int,
        *,
        coasts: bool = True,
    ) -> None:
        self.plans, self.agenda, self.is_mixed = plans, agenda, False
        self._models, self._run, self._coasts = setting.profile.models, run, coasts
        self._scheduler = Scheduler(setting.profile.lanes)
        for plan in plans.values():
            self._scheduler.add_model(plan)
        self._random, self._ids = random.Random(seed), count()
        self._parts: dict[int, Part] = {}  # by job
        self._left: dict[int, int] = {}  # tokens that a job has yet to give
        self._turns: list[Turn] = []  # one for each busy lane
        self._look_ms = inf
        self._following: Request | None = None
        self._foresees = False

    def foresee(self, following: Request | None) -> None:
        """A worker that gets every request knows how far it may coast."""
        self._foresees, self._following = True, following

    def submit(self, part: Part) -> bool:
        """Whether it is admitted."""
        self._stop_coasting()
        ask, lead = part.ask, part.booking.lead if part.booking else None
        route = (ask.tenant, ask.tier, ask.model)
        jobs = [Job(next(self._ids), *route, n, may_grow=ask.growth) for n in ask.lengths]
        jobs[0].digests = part.digests
        is_admitted = not self._scheduler.submit(jobs, self.agenda.now, lead)
        for job in jobs if is_admitted else ():
            part.jobs.append(job.id)
            self._parts[job.id], self._left[job.id] = part, ask.growth or 1
        self._dispatch()
        return is_admitted

    def adopt(self, model: str, digests: list[bytes], first: int) -> None:
        self._scheduler.adopt(model, digests, first)

    def cancel(self, part: Part) -> None:
        if not part.jobs:
            return
        part.on_token = part.on_finish = lambda _: None  # for those that are running
        for event in self._scheduler.cancel(part.jobs, self.agenda.now):
            del self._parts[event.job], self._left[event.job]
        self._dispatch()

    def _stop_coasting(self) -> None:
        for turn in () if self._foresees else self._turns:
            if turn.coast and not turn.is_cut:
                turn.coast, turn.is_cut = self._coast(turn, self.agenda.now), True
                ends_ms = turn.coast.ended_ms if turn.coast else turn.ends_ms
                self.agenda.at(max(ends_ms, self.agenda.now), self._end, turn)

    def _dispatch(self) -> None:
        """Fills the free lanes, and says when to look again."""
        scheduler, turns = self._scheduler, self._turns
        while len(turns) < scheduler.lanes and (batch := scheduler.next_batch(self.agenda.now)):
            turns.append(self._begin(batch, None))
        if len(scheduler) == sum([len(turn.batch.slices) for turn in turns]):
            return
        look_ms = scheduler.wakeup_ms()
        if len(turns) == scheduler.lanes:
            pausable = [turn.ms for turn in turns if not turn.instead_of and not turn.coast]
            pause_ms = max(min(pausable, default=inf) / PAUSE_POINTS, PAUSE_CHECK_MS)
            look_ms = max(look_ms, self.agenda.now + pause_ms / 2)
        self._look_at(look_ms)

    def _look_at(self, when: float) -> None:
        if self.agenda.now < when < self._look_ms:
            self._look_ms = when
            self.agenda.at(when, self._look)

    def _look(self, _: None) -> None:
        if self.agenda.now != self._look_ms:
            return
        self._look_ms = inf
        if len(self._turns) < self._scheduler.lanes:
            self._dispatch()
            return
        for turn in self._turns:
            self._pause_if_due(turn)
        if self.is_mixed:  # only another model's stream comes to be urgent by waiting
            self._look_at(
                self.agenda.now + max(max([t.ms for t in self._turns]) / 4, PAUSE_CHECK_MS)
            )

    def _pause_if_due(self, turn: Turn) -> None:
        scheduler = self._scheduler
        if not turn.coast and scheduler.should_pause(turn.batch, self.agenda.now):
            batch = scheduler.next_batch(self.agenda.now, turn.batch)
            assert batch is not None
            urgent = self._turns[self._turns.index(turn)] = self._begin(batch, turn)
            turn.is_set_aside, turn.ends_ms = True, turn.ends_ms + urgent.ms

    def _begin(self, batch: Batch, instead_of: Turn | None) -> Turn:
        timing, slices = self._models[batch.model].timing, batch.slices
        ms = timing.ms(batch.tokens, batch.attention, len(slices), batch.context)
        ms *= self._random.lognormvariate(-(timing.noise**2) / 2, timing.noise)
        for job, start, _ in slices:
            if not (part := self._parts[job.id]).has_started:
                part.has_started = True
                part.on_start(self.agenda.now, start)
                if part.booking:
                    part.booking.start()
        turn = Turn(batch, ms, self.agenda.now + ms, instead_of)
        if self._coasts and batch.tables and len(slices) == len(self._scheduler):
            turn.coast = self._coast(turn, self._following.at_ms if self._following else inf)
        for job, _, _ in slices if turn.coast else ():  # placement must not wait to hear of it
            self._give(job, turn.ends_ms)
        self.agenda.at(turn.coast.ended_ms if turn.coast else turn.ends_ms, self._end, turn)
        return turn

    def _coast(self, turn: Turn, until_ms: float) -> Coast | None:
        batch, following = turn.batch, self._following
        if until_ms <= turn.ends_ms or any(size < job.pending for job, _, size in batch.slices):
            return None
        plan, rows = self.plans[batch.model], len(batch.slices)
        free_blocks = plan.blocks * (1 - self._scheduler.kv_use()[plan.name]) - 2 * rows
        streams = [Stream(self._left[job.id] - 1, job.tokens) for job, _, _ in batch.slices]
        most_steps = int(free_blocks * BLOCK / rows)
        if not self._foresees:  # placement must hear of each end as it comes
            most_steps = min(most_steps, min(streams).left)
        found = coast(
            streams,
            self._models[plan.name].timing,
            turn.ends_ms,
            until_ms,
            # Only another model's request is ever quick enough to pause a step of streams.
            may_overrun=following is None or following.model == plan.name,
            most_steps=most_steps,
            longest_ms=max(plan.step_ms, MIN_STEP_COST * plan.cost.fixed_ms),
        )
        return found if found.steps else None

    def _end(self, turn: Turn) -> None:
        if turn.is_set_aside or self.agenda.now < turn.ends_ms or turn not in self._turns:
            return  # it was paused, and has a later entry
        self._complete(turn)
        if paused := turn.instead_of:
            self._turns[self._turns.index(turn)], paused.is_set_aside = paused, False
            paused.ends_ms = max(paused.ends_ms, self.agenda.now)
            self.agenda.at(paused.ends_ms, self._end, paused)
            self._pause_if_due(paused)
        else:
            self._turns.remove(turn)
        self._dispatch()

    def _complete(self, turn: Turn) -> None:
        batch, run, cost = turn.batch, self._run, self.plans[turn.batch.model].cost
        steps, finished_ms = (turn.coast[1:]) if turn.coast else (0, {0: self.agenda.now})
        results, finished = [], []
        if not self._foresees:
            self._charge(batch)
        for job, _, size in batch.slices:
            if size < job.pending:
                results.append(ENDS)
                continue
            self._give(job, turn.ends_ms)
            left = self._left[job.id] - 1
            coasted = min(left, steps)
            job.tokens, job.done, run.rows = (
                job.tokens + coasted,
                job.done + coasted,
                run.rows + coasted,
            )
            self._left[job.id] = left - coasted
            results.append(GOES_ON if left > steps else ENDS)
            if left <= steps:
                finished.append((job.id, finished_ms[left]))
        known = (cost.fixed_ms, cost.token_ms, cost.pair_ms)
        self._scheduler.complete(batch, results, self.agenda.now)
        if turn.coast:  # it has taken all those steps for one slow batch
            cost.fixed_ms, cost.token_ms, cost.pair_ms = known
            cost.learn(batch.tokens, batch.attention, turn.ms)
        run.busy_ms += (turn.ms + self.agenda.now - turn.ends_ms) / self._scheduler.lanes
        run.batches, run.rows = run.batches + 1 + steps, run.rows + len(results)
        if self.plans[batch.model].padded:
            run.padding += batch.tokens - sum([piece.tokens for piece in batch.slices])
        for id_, at_ms in finished:
            part, _ = self._parts.pop(id_), self._left.pop(id_)
            if part.booking and not part.ask.growth and not part.booking.jobs:
                part.booking.release()
            part.on_finish(at_ms)

    def _give(self, job: Job, at_ms: float) -> None:
        """If this is its first output."""
        part = self._parts[job.id]
        if self._left[job.id] == (part.ask.growth or 1):
            if part.ask.growth:
                part.on_token(at_ms)
            if part.booking:
                part.booking.give_output()

    def _charge(self, batch: Batch) -> None:
        charges_ms = self._scheduler.charges_ms(batch, self.agenda.now)
        for (job, _, _), ms in zip(batch.slices, charges_ms, strict=True):
            if booking := self._parts[job.id].booking:
                booking.standings.charge(booking.ask.flow, ms / self._scheduler.lanes)
