"""The life of a job: admitted, batched, perhaps paused, completed."""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf

from headway.scheduling import admission
from headway.scheduling.backlog import LIGHT, Backlog, Queue, Ticket
from headway.scheduling.batch_builder import BatchBuilder
from headway.scheduling.events import Cancelled, Event, Failed, Finished, Output, Rejected
from headway.scheduling.jobs import Batch, Job, Lead, Result, Tenant, Tier
from headway.scheduling.kv_cache import KVCacheManager
from headway.scheduling.plan import ModelPlan
from headway.scheduling.realtime import RealtimeAdmission
from headway.scheduling.resource import Resource
from headway.scheduling.runs import Run
from headway.scheduling.shares import Flow, Shares, SizeClass, size_of
from headway.scheduling.steps import Step

CROWDED_RETRY_MS = 1000


class Scheduler:
    """Schedules one device, which runs up to `lanes` batches at a time. Times are in ms.

    A batch pays its predicted time as it leaves, up to `advance_ms`, and the rest later.
    """

    def __init__(self, lanes: int = 1, advance_ms: float = inf) -> None:
        self.lanes, self._advance_ms = lanes, advance_ms
        self._plans: dict[str, ModelPlan] = {}
        self._shares = Shares(lanes)
        self._backlog = Backlog(self._shares)
        self._tickets: dict[int, Ticket] = {}
        self._runs: dict[Batch, Run] = {}
        self._resource_of: dict[str, Resource] = {}  # by model
        self._resources: list[Resource] = []  # those that can make a job wait
        self._kv_caches: dict[str, KVCacheManager] = {}
        self._realtime = RealtimeAdmission(lanes)  # shared by all models

    def __len__(self) -> int:
        """The number of unfinished jobs."""
        return len(self._tickets)

    def add_model(self, plan: ModelPlan) -> None:
        self._plans[plan.name], self._resource_of[plan.name] = plan, Resource()
        if plan.blocks:
            self._resource_of[plan.name] = self._kv_caches[plan.name] = KVCacheManager(plan.blocks)
        elif plan.play_cost:
            self._realtime.add_model(plan.name, plan.play_cost)
            self._resource_of[plan.name] = self._realtime
        distinct = dict.fromkeys(self._resource_of.values())
        self._resources = [each for each in distinct if type(each) is not Resource]

    def retry_after_ms(
        self,
        tenant: Tenant,
        tier: Tier,
        model: str,
        lengths: Sequence[int],
        now: float,
        growth: int = 0,
    ) -> float | None:
        """None if a request of these lengths would be admitted, or else how soon it will be."""
        plan, shares = self._plans[model], self._shares
        flow, cost_ms = shares.flow(tenant, tier, now), plan.request_ms(lengths)
        if admission.is_crowded(flow, shares.total_weight, len(self)):
            return CROWDED_RETRY_MS
        size_class = flow.classes.get((size_of(plan, cost_ms), model))
        if size_class is None or not size_class.waiting:
            return None
        alone_ms = cost_ms / self.lanes + plan.growth_ms(growth)
        total_ms = self._backlog.total_ms
        excess_ms = admission.excess_ms(shares, flow, size_class, total_ms, alone_ms, now)
        return excess_ms if excess_ms > 0 else None

    def submit(self, jobs: Sequence[Job], now: float, lead: Lead | None = None) -> list[Event]:
        """Queues one request's jobs, or rejects them all. Ids must rise with arrival."""
        tenant, tier, plan = jobs[0].tenant, jobs[0].tier, self._plans[jobs[0].model]
        resource = self._resource_of[plan.name]
        groups: dict[str, str | int] = {"tenant": tenant.name, "request": jobs[0].request_id}
        for job in jobs:
            if tenant.isolation in groups:
                job.group = (job.group, groups[tenant.isolation])
            job.done = resource.cached_tokens(job)
        if resource.is_underway(jobs[0]):
            return self._continue_stream(jobs, now)
        lengths = [job.pending for job in jobs]
        retry_ms = self.retry_after_ms(tenant, tier, plan.name, lengths, now, jobs[0].may_grow)
        retry_ms = retry_ms or resource.retry_after_ms(jobs[0])
        if retry_ms is not None:
            return [Rejected(job.id, retry_ms) for job in jobs]
        flow, cost_ms = self._shares.flow(tenant, tier, now), plan.request_ms(lengths)
        size_class = self._shares.classify(flow, plan, cost_ms, now)
        self._shares.begin(flow, len(jobs))
        if lead:
            self._shares.apply_lead(flow, lead)
        for job in jobs:
            job.due_ms = now + tier.first_output_ms
            self._enqueue(job, flow, size_class, cost_ms, now, now + tier.window_ms)
        self._settle([flow], now)
        return []

    def cancel(self, ids: Sequence[int], now: float) -> list[Event]:
        """Ends playbacks and waiting jobs at once, and running jobs when their batch completes."""
        for resource in self._resources:
            resource.cancel(ids)
        dropped = []
        for ticket in filter(None, map(self._tickets.get, ids)):
            ticket.cancelled = True
            if ticket.queue is not None:
                self._backlog.remove(ticket)
            if not ticket.running:
                self._end(ticket, now)
                dropped.append(ticket)
        self._settle([ticket.flow for ticket in dropped], now)
        return [Cancelled(ticket.job.id) for ticket in dropped]

    def next_batch(self, now: float, instead_of: Batch | None = None) -> Batch | None:
        """What a free lane should run, or a lane that has set the batch `instead_of` aside."""
        paused = self._runs[instead_of] if instead_of else None
        leader = self._interrupter(paused, now) if paused else self._leader(now)
        return None if leader is None else self._dispatch(leader, paused, now)

    def next_batch_among(self, tiers: Callable[[Tier], bool], now: float) -> Batch | None:
        """What a lane should run that is kept for these tiers."""
        leader = self._backlog.leader_among(tiers, now)
        return None if leader is None else self._dispatch(leader, None, now)

    def put_back(self, batch: Batch, now: float) -> None:
        """For a batch that was turned away. Its jobs wait again, and pay for the time it took."""
        run = self._runs.pop(batch)
        self._bill(run, run.ran_ms(now))
        for ticket in run.tickets:
            ticket.running = False
            if ticket.cancelled:
                self._end(ticket, now)
            else:
                self._backlog.add(ticket, self._plans[batch.model])
        self._settle([ticket.flow for ticket in run.tickets], now)

    def accrue(self, now: float) -> None:
        """Charges running batches for their time so far, where that is more than they have paid."""
        due = [run for run in self._runs.values() if run.ran_ms(now) > run.paid_ms]
        for run in due:
            self._bill(run, run.ran_ms(now))
        self._backlog.rerank([ticket.flow for run in due for ticket in run.tickets], now)

    def wakeup_ms(self) -> float:
        """When `next_batch` will have something, if nothing arrives before."""
        return self._backlog.ready_ms()

    def should_pause(self, batch: Batch, now: float) -> bool:
        return self._interrupter(self._runs[batch], now) is not None

    def retime(self, batch: Batch, took_ms: float, now: float) -> None:
        """For a batch that left while the device was busy: what it took there, pauses and all."""
        self._runs[batch].started_ms = now - took_ms

    def charges_ms(self, batch: Batch, now: float) -> list[float]:
        """Each slice's part of the time that a batch has run for, on its lane."""
        run = self._runs[batch]
        scale = run.ran_ms(now) / batch.predicted_ms
        return [charge_ms * scale for charge_ms in run.charges_ms]

    def waiting(self) -> dict[str, int]:
        """Jobs that are in no batch, by tenant."""
        counts = self._shares.unfinished()
        counts.subtract(t.flow.tenant.name for run in self._runs.values() for t in run.tickets)
        return dict(+counts)

    def adopt(self, model: str, digests: Sequence[bytes], first: int) -> dict[int, int]:
        """Caches blocks computed elsewhere. They must be written before anything else is asked."""
        return self._kv_caches[model].pool.adopt(digests, first)

    def kv_use(self) -> dict[str, float]:
        """The part of each model's blocks that jobs hold."""
        pools = {model: cache.pool for model, cache in self._kv_caches.items()}
        return {model: 1 - pool.available / pool.size for model, pool in pools.items()}

    def complete(self, batch: Batch, results: Sequence[Result], now: float) -> list[Event]:
        """Takes one result for each slice, and corrects the charges and the cost model."""
        was_full = self._is_full()
        run, plan = self._runs.pop(batch), self._plans[batch.model]
        measured_ms = run.ran_ms(now)
        if run.instead_of:
            run.instead_of.paused_ms += measured_ms
            run.instead_of.pauses.append((run.tier_weight, run.size, measured_ms))
        if all(result.error is None for result in results):
            plan.cost.learn(batch.tokens, batch.attention, measured_ms)
        self._bill(run, measured_ms)
        scale = measured_ms / batch.predicted_ms
        resource = self._resource_of[run.tickets[0].first_model]
        for ticket, charge_ms, result in zip(run.tickets, run.charges_ms, results, strict=True):
            ticket.running = False
            ticket.used_ms += charge_ms * scale
            if was_full:  # a lane is faster while the others rest
                resource.learn(ticket.job, charge_ms * scale, result)
        row = batch.tokens // len(batch.slices) if plan.padded else None
        events = [
            self._advance(ticket, piece.tokens, row or piece.tokens, result, now)
            for ticket, piece, result in zip(run.tickets, batch.slices, results, strict=True)
        ]
        self._settle([ticket.flow for ticket in run.tickets], now)
        return [event for event in events if event is not None]

    def _dispatch(self, leader: Queue, paused: Run | None, now: float) -> Batch:
        # An interruption cannot itself be interrupted, so it is kept as short as is efficient.
        limit_ms = 0 if paused else self._even_part_ms(now)
        plan, resource = leader.pool.plan, self._resource_of[leader.tickets.first().first_model]
        kind = Step if plan.divisible else BatchBuilder
        draft = kind(plan, resource, limit_ms, now, interrupts=paused is not None)
        draft.fill(self._backlog, leader)
        batch, tickets = draft.freeze(), draft.tickets
        charges_ms = self._apportion(batch)
        tier_weight = max([ticket.flow.tier.weight for ticket in tickets])
        size, light = leader.size_class.size, leader.rank[0] == LIGHT and leader.size_class.light
        dry_ms = min([each.on_dispatch(batch) for each in self._resources], default=inf)
        self._runs[batch] = run = Run(
            batch, tickets, charges_ms, now, draft.due_ms, dry_ms, tier_weight, size, light, paused
        )
        for ticket in tickets:
            ticket.running = True
            self._backlog.remove(ticket)
        self._bill(run, min(batch.predicted_ms, self._advance_ms))
        self._backlog.rerank([ticket.flow for ticket in tickets], now)
        return batch

    def _bill(self, run: Run, total_ms: float) -> None:
        part, run.paid_ms = (total_ms - run.paid_ms) / run.batch.predicted_ms, total_ms
        for ticket, charge_ms in zip(run.tickets, run.charges_ms, strict=True):
            self._shares.charge(ticket.flow, ticket.size_class, charge_ms * part)

    def _advance(
        self, ticket: Ticket, tokens: int, padded: int, result: Result, now: float
    ) -> Event | None:
        job, plan = ticket.job, self._plans[ticket.job.model]
        if result.error is not None:  # what it wrote in its blocks is not to be trusted
            self._end(ticket, now)
            return Cancelled(job.id) if ticket.cancelled else Failed(job.id, result.error)
        job.done += tokens
        ticket.padding += padded - tokens
        caught_up = not job.pending
        job.tokens += result.grown if caught_up else 0
        if result.stage:
            job.model, job.tokens, job.done = result.stage, result.grown, 0
        if result.digest:
            job.digests.append(result.digest)
        resource = self._resource_of[ticket.first_model]
        resource.advance(ticket, result, now)
        if ticket.cancelled:
            self._end(ticket, now)
            return Cancelled(job.id)
        if not job.pending:
            self._end(ticket, now)
            return Finished(job.id, result.output, ticket.used_ms / self.lanes, ticket.padding)
        ticket.window_end_ms = now
        if caught_up:
            job.due_ms = resource.next_due_ms(job, now)
            self._reclassify(ticket, now, streams=plan.divisible or resource.is_underway(job))
        self._backlog.add(ticket, self._plans[job.model])
        return Output(job.id, result.output) if caught_up else None

    def _continue_stream(self, jobs: Sequence[Job], now: float) -> list[Event]:
        """More of a playback that has begun, which is never refused."""
        plan = self._plans[jobs[0].model]
        flow = self._shares.flow(jobs[0].tenant, jobs[0].tier, now)
        size_class = self._shares.stream_class(flow, plan)
        self._shares.begin(flow, len(jobs))
        for job in jobs:
            self._enqueue(job, flow, size_class, plan.request_ms([job.tokens]), now, now)
        self._settle([flow], now)
        return []

    def _enqueue(
        self, job: Job, flow: Flow, size_class: SizeClass, ms: float, now: float, until_ms: float
    ) -> None:
        ticket = self._tickets[job.id] = Ticket(job, flow, size_class, ms, until_ms, job.model)
        if self._resource_of[job.model].acquire(ticket, now):
            self._backlog.add(ticket, self._plans[job.model])

    def _reclassify(self, ticket: Ticket, now: float, *, streams: bool) -> None:
        """The work for its next output arrives like a request of its own."""
        job, plan = ticket.job, self._plans[ticket.job.model]
        ticket.request_ms = plan.cost.fixed_ms + plan.price_ms(job.pending, job.done)
        if streams:
            ticket.size_class = self._shares.stream_class(ticket.flow, plan)
        else:
            ticket.size_class = self._shares.classify(ticket.flow, plan, ticket.request_ms, now)

    def _settle(self, changed: list[Flow], now: float) -> None:
        """Brings the backlog into line with who has memory or airtime, and ranks it anew."""
        for resource in self._resources:
            for ticket, is_held in resource.settle(now):
                changed.append(ticket.flow)
                if ticket.queue is not None:
                    self._backlog.remove(ticket)
                if is_held:
                    if ticket.size_class.streams:  # after preemption, a stream is a prompt again
                        self._reclassify(ticket, now, streams=False)
                    self._backlog.add(ticket, self._plans[ticket.job.model])
        self._backlog.rerank(changed, now)

    def _end(self, ticket: Ticket, now: float) -> None:
        del self._tickets[ticket.job.id]
        self._resource_of[ticket.first_model].release(ticket)
        self._shares.end(ticket.flow, now)

    def _is_full(self) -> bool:
        return sum(run.instead_of is None for run in self._runs.values()) >= self.lanes

    def _urgent_job(self, now: float) -> Ticket | None:
        for resource in self._resources:
            if ticket := resource.urgent_job(now):
                return ticket
        return None

    def _leader(self, now: float) -> Queue | None:
        pressing = self._urgent_job(now)
        return pressing.queue if pressing else self._backlog.leader(now)

    def _interrupter(self, run: Run, now: float) -> Queue | None:
        if run.instead_of is not None or not self._is_full():
            return None
        if pressing := self._urgent_job(now):
            return pressing.queue if run.gives_way_to_listener(now, pressing) else None
        return self._backlog.leader(now, partial(run.gives_way_to, now))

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
