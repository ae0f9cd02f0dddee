"""The life of a job: admitted, batched, perhaps paused, completed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import inf

from headway.scheduling import admission
from headway.scheduling.backlog import LIGHT, Backlog, Queue, Ticket
from headway.scheduling.events import Cancelled, Event, Failed, Finished, Output, Rejected
from headway.scheduling.forming import Draft
from headway.scheduling.jobs import Batch, Job, Result, Tenant, Tier
from headway.scheduling.plan import ModelPlan
from headway.scheduling.shares import Shares, size_of

CROWDED_RETRY_MS = 1000
MUCH_SMALLER = 2  # size classes: what it takes to interrupt a batch that is itself light


@dataclass(slots=True)
class _Run:
    """A batch on the device."""

    batch: Batch
    tickets: list[Ticket]
    charges_ms: list[float]
    started_ms: float
    tier_weight: float  # of its highest tier
    size: int  # of the class that it was formed for
    light: bool
    instead_of: "_Run | None"
    paused_ms: float = 0
    pauses: list[tuple[float, int, float]] = field(default_factory=list)  # tier weight, size, ms

    def ran_ms(self, now: float) -> float:
        return now - self.started_ms - self.paused_ms

    def left_ms(self, now: float) -> float:
        return max(self.batch.predicted_ms - self.ran_ms(now), 0)

    def has_patience_for(self, tier: Tier, size: int) -> bool:
        """So that it cannot starve, work this urgent may set it aside for as long as it runs.

        A higher tier may for as long as its target, too. Lower tiers and larger requests do not
        count, or they could use up a query's right to pass.
        """
        used = [ms for weight, other, ms in self.pauses if weight >= tier.weight and other <= size]
        target_ms = tier.first_output_ms if tier.weight > self.tier_weight else 0
        return sum(used) < max(self.batch.predicted_ms, target_ms)


class Scheduler:
    """Schedules one device, which runs up to `lanes` batches at a time. Times are in ms."""

    def __init__(self, lanes: int = 1) -> None:
        self.lanes = lanes
        self._plans: dict[str, ModelPlan] = {}
        self._shares = Shares(lanes)
        self._backlog = Backlog(self._shares)
        self._tickets: dict[int, Ticket] = {}
        self._runs: dict[Batch, _Run] = {}

    def __len__(self) -> int:
        """The number of unfinished jobs."""
        return len(self._tickets)

    def add_model(self, plan: ModelPlan) -> None:
        self._plans[plan.name] = plan

    def retry_after_ms(
        self, tenant: Tenant, tier: Tier, model: str, lengths: Sequence[int], now: float
    ) -> float | None:
        """None if a request of these lengths would be admitted, or else how soon it will be."""
        plan, shares = self._plans[model], self._shares
        flow, cost_ms = shares.flow(tenant, tier, now), plan.request_ms(lengths)
        if admission.is_crowded(flow, shares.total_weight, len(self)):
            return CROWDED_RETRY_MS
        size_class = flow.classes.get((size_of(plan, cost_ms), model))
        if size_class is None or not size_class.waiting:
            return None
        work_ms = admission.work_ahead_ms(
            flow, size_class, shares.total_weight, self._backlog.total_ms
        )
        excess_ms = work_ms / self.lanes - admission.wait_limit_ms(tier, cost_ms / self.lanes)
        return excess_ms if excess_ms > 0 else None

    def submit(self, jobs: Sequence[Job], now: float) -> list[Event]:
        """Queues one request's jobs, or rejects them all. Ids must rise with arrival."""
        tenant, tier, plan = jobs[0].tenant, jobs[0].tier, self._plans[jobs[0].model]
        lengths = [job.tokens for job in jobs]
        retry_ms = self.retry_after_ms(tenant, tier, plan.name, lengths, now)
        if retry_ms is not None:
            return [Rejected(job.id, retry_ms) for job in jobs]
        flow, cost_ms = self._shares.flow(tenant, tier, now), plan.request_ms(lengths)
        size_class = self._shares.classify(flow, plan, cost_ms, now)
        self._shares.begin(flow, len(jobs))
        for job in jobs:
            job.due_ms = now + tier.first_output_ms
            self._tickets[job.id] = Ticket(job, flow, size_class, cost_ms, now + tier.window_ms)
            self._backlog.add(self._tickets[job.id], plan)
        self._backlog.rerank([flow], now)
        return []

    def cancel(self, ids: Iterable[int], now: float) -> list[Event]:
        """Ends waiting jobs at once, and running ones when their batch completes."""
        dropped = []
        for ticket in filter(None, map(self._tickets.get, ids)):
            ticket.cancelled = True
            if ticket.queue is not None:
                self._backlog.remove(ticket)
                self._end(ticket, now)
                dropped.append(ticket)
        self._backlog.rerank((ticket.flow for ticket in dropped), now)
        return [Cancelled(ticket.job.id) for ticket in dropped]

    def next_batch(self, now: float, instead_of: Batch | None = None) -> Batch | None:
        """What a free lane should run, or a lane that has set the batch `instead_of` aside."""
        paused = self._runs[instead_of] if instead_of else None
        leader = self._interrupter(paused, now) if paused else self._backlog.leader(now)
        if leader is None:
            return None
        # An interruption cannot itself be interrupted, so it is kept as short as is efficient.
        limit_ms = 0 if paused else self._even_part_ms(now)
        draft = Draft(leader.pool.plan, limit_ms, now)
        draft.fill(self._backlog, leader)
        batch, tickets = draft.freeze(), draft.tickets
        charges_ms = self._apportion(batch)
        tier_weight = max([ticket.flow.tier.weight for ticket in tickets])
        size, light = leader.size_class.size, leader.rank[0] == LIGHT
        self._runs[batch] = _Run(batch, tickets, charges_ms, now, tier_weight, size, light, paused)
        for ticket, charge_ms in zip(tickets, charges_ms, strict=True):
            self._backlog.remove(ticket)
            self._shares.charge(ticket.flow, ticket.size_class, charge_ms)
        self._backlog.rerank([ticket.flow for ticket in tickets], now)
        return batch

    def wakeup_ms(self) -> float:
        """When `next_batch` will have something, if nothing arrives before."""
        return self._backlog.ready_ms()

    def should_pause(self, batch: Batch, now: float) -> bool:
        return self._interrupter(self._runs[batch], now) is not None

    def complete(self, batch: Batch, results: Sequence[Result], now: float) -> list[Event]:
        """Takes one result for each slice, and corrects the charges and the cost model."""
        run, plan = self._runs.pop(batch), self._plans[batch.model]
        measured_ms = run.ran_ms(now)
        if run.instead_of:
            run.instead_of.paused_ms += measured_ms
            run.instead_of.pauses.append((run.tier_weight, run.size, measured_ms))
        if all(result.error is None for result in results):
            plan.cost.learn(batch.tokens, batch.attention, measured_ms)
        error = measured_ms / batch.predicted_ms - 1
        for ticket, charge_ms in zip(run.tickets, run.charges_ms, strict=True):
            self._shares.charge(ticket.flow, ticket.size_class, charge_ms * error)
            ticket.used_ms += charge_ms * (1 + error)
        row = batch.tokens // len(batch.slices) if plan.padded else None
        events = [
            self._advance(ticket, piece.tokens, row or piece.tokens, result, now)
            for ticket, piece, result in zip(run.tickets, batch.slices, results, strict=True)
        ]
        self._backlog.rerank([ticket.flow for ticket in run.tickets], now)
        return [event for event in events if event is not None]

    def _advance(
        self, ticket: Ticket, tokens: int, padded: int, result: Result, now: float
    ) -> Event | None:
        job, plan = ticket.job, self._plans[ticket.job.model]
        job.done += tokens
        ticket.padding += padded - tokens
        if ticket.cancelled:
            self._end(ticket, now)
            return Cancelled(job.id)
        if result.error is not None:
            self._end(ticket, now)
            return Failed(job.id, result.error)
        if not job.pending and not result.grown:
            self._end(ticket, now)
            return Finished(job.id, result.output, ticket.used_ms / self.lanes, ticket.padding)
        ticket.window_end_ms = now
        if job.pending:
            self._backlog.add(ticket, plan)
            return None
        # The work for its next output arrives like a request of its own.
        job.tokens += result.grown
        job.due_ms = now + job.tier.gap_ms if result.due_ms is None else result.due_ms
        ticket.request_ms = plan.cost.fixed_ms + plan.price_ms(job.pending, job.done)
        ticket.size_class = self._shares.classify(ticket.flow, plan, ticket.request_ms, now)
        self._backlog.add(ticket, plan)
        return Output(job.id, result.output)

    def _end(self, ticket: Ticket, now: float) -> None:
        del self._tickets[ticket.job.id]
        self._shares.end(ticket.flow, now)

    def _interrupter(self, run: _Run, now: float) -> Queue | None:
        busy_lanes = sum(other.instead_of is None for other in self._runs.values())
        if run.instead_of is not None or busy_lanes < self.lanes:
            return None
        return self._backlog.leader(now, partial(_may_interrupt, run, now))

    def _even_part_ms(self, now: float) -> float:
        """A lane takes no more than its part of the work in sight, so that all end together."""
        if self.lanes == 1:
            return inf
        running_ms = sum(run.left_ms(now) for run in self._runs.values())
        return (self._backlog.total_ms + running_ms) / self.lanes

    def _apportion(self, batch: Batch) -> list[float]:
        """Each slice pays for its own work, and in proportion for padding and the fixed cost."""
        cost = self._plans[batch.model].cost
        own_ms = [cost.marginal_ms(size, size * (start + size)) for _, start, size in batch.slices]
        scale = batch.predicted_ms / sum(own_ms)
        return [ms * scale for ms in own_ms]


def _may_interrupt(run: _Run, now: float, queue: Queue) -> bool:
    tier, head, left_ms = queue.flow.tier, queue.tickets.first(), run.left_ms(now)
    size = queue.size_class.size
    if tier.weight < run.tier_weight or not run.has_patience_for(tier, size):
        return False
    if tier.weight > run.tier_weight and now + left_ms + head.request_ms > head.job.due_ms:
        return True  # waiting would cost it its target
    return head.request_ms < left_ms and (not run.light or size <= run.size - MUCH_SMALLER)
