"""The scheduler: admits jobs, batches them, pauses batches and completes them."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from math import inf

from headway.scheduling.admission import Admission, Demand
from headway.scheduling.backlog import LIGHT, Backlog, JobEntry, JobQueue
from headway.scheduling.batch_builder import BatchBuilder
from headway.scheduling.events import Cancelled, Event, Failed, Finished, Output, Rejected
from headway.scheduling.jobs import Batch, Job, Lead, Result, Tenant, Tier
from headway.scheduling.kv_cache import KVCacheManager
from headway.scheduling.kv_wait import KVWaits
from headway.scheduling.plan import ModelPlan
from headway.scheduling.realtime import RealtimeAdmission
from headway.scheduling.resource import Resource
from headway.scheduling.running_batch import RunningBatch, longest_ms
from headway.scheduling.shares import FairShares, Flow, SizeClass
from headway.scheduling.steps import StepBuilder


class Scheduler:
    """Schedules one device, which runs up to `lanes` batches at a time. Times are in ms.

    A batch is charged its predicted time at dispatch, up to `advance_ms`, and the rest later.
    """

    def __init__(self, lanes: int = 1, advance_ms: float = inf) -> None:
        self.lanes, self._advance_ms = lanes, advance_ms
        self._plans: dict[str, ModelPlan] = {}
        self._shares = FairShares(lanes)
        self._backlog = Backlog(self._shares)
        self._entries: dict[int, JobEntry] = {}
        self._arrivals = count()
        self._runs: dict[Batch, RunningBatch] = {}
        self._resource_of: dict[str, Resource] = {}  # by model
        self._resources: list[Resource] = []  # those that can make a job wait
        self._kv_caches: dict[str, KVCacheManager] = {}
        self._kv_waits: dict[str, KVWaits] = {}
        self._realtime = RealtimeAdmission(lanes)  # shared by all models
        self._admission = Admission(self._shares, self._backlog, self._entries, self._kv_waits)

    def __len__(self) -> int:
        """The number of unfinished jobs."""
        return len(self._entries)

    def open_ids(self) -> list[int]:
        """The unfinished jobs, and the tickets."""
        return [*self._entries, *self._admission.tickets]

    def add_model(self, plan: ModelPlan) -> None:
        self._plans[plan.name], self._resource_of[plan.name] = plan, Resource()
        if plan.blocks:
            cache = KVCacheManager(plan.blocks, plan.state_blocks)
            self._resource_of[plan.name] = self._kv_caches[plan.name] = cache
            self._kv_waits[plan.name] = KVWaits(self._kv_caches[plan.name], plan)
        elif plan.play_cost:
            self._realtime.add_model(plan.name, plan.play_cost)
            self._resource_of[plan.name] = self._realtime
        distinct = dict.fromkeys(self._resource_of.values())
        self._resources = [each for each in distinct if type(each) is not Resource]

    def admit(
        self,
        ticket: int,
        tenant: Tenant,
        tier: Tier,
        model: str,
        lengths: Sequence[int],
        now: float,
        max_new_tokens: int = 0,
    ) -> float | None:
        """Admits a request from estimated lengths, or returns how long to wait before a retry.

        The request counts as queued until it is submitted with its ticket, or that is cancelled.
        """
        flow = self._shares.flow(tenant, tier, now)
        estimate = Demand(flow, self._plans[model], lengths, max_new_tokens)
        return self._admission.admit(ticket, estimate, now)

    def submit(
        self, jobs: Sequence[Job], now: float, lead: Lead | None = None, ticket: int | None = None
    ) -> list[Event]:
        """Queues one request's jobs. Without a ticket it may reject them all instead."""
        head, tenant, tier = jobs[0], jobs[0].tenant, jobs[0].tier
        plan, resource = self._plans[head.model], self._resource_of[head.model]
        request = head.playback or head  # a playback's sentences come separately, as one request
        groups: dict[str, str | int] = {"tenant": tenant.name, "request": request.id}
        for job in jobs:
            if tenant.isolation in groups:
                job.group = (job.group, groups[tenant.isolation])
            job.prompt_tokens = job.tokens
        resource.count_cached(jobs)
        if resource.is_underway(head):
            return self._continue_stream(jobs, now)
        flow, lengths = self._shares.flow(tenant, tier, now), [job.pending for job in jobs]
        demand = Demand(flow, plan, lengths, head.max_new_tokens, head.done)
        if ticket is None:
            retry_ms = self._admission.retry_after_ms(demand, now) or resource.retry_after_ms(head)
            if retry_ms is not None:
                return [Rejected(job.id, retry_ms) for job in jobs]
        cost_ms = plan.request_ms(lengths)
        size_class = self._shares.classify(flow, plan, cost_ms, now)
        if ticket is not None:
            self._admission.redeem(ticket, demand, size_class.size, jobs[-1].id)
        self._shares.begin(flow, len(jobs))
        if lead:
            self._shares.apply_lead(flow, lead)
        for job in jobs:
            job.due_ms = now + tier.first_output_ms
            self._enqueue(job, flow, size_class, cost_ms, now, now + tier.window_ms)
        self._settle([flow], now)
        return []

    def cancel(self, ids: Sequence[int], now: float) -> list[Event]:
        """Ends tickets, playbacks and waiting jobs at once, and running jobs with their batch."""
        for id_ in ids:
            self._admission.release(id_)
        for resource in self._resources:
            resource.cancel(ids)
        dropped = []
        for entry in filter(None, map(self._entries.get, ids)):
            entry.cancelled = True
            if entry.queue is not None:
                self._backlog.remove(entry)
            if not entry.running:
                self._end(entry, now)
                dropped.append(entry)
        self._settle([entry.flow for entry in dropped], now)
        return [Cancelled(entry.job.id) for entry in dropped]

    def resume(self, ids: Sequence[int], now: float, result: Result | None = None) -> list[Event]:
        """Queues parked jobs again, or ends them with `result`. It is harmless for other jobs."""
        entries = list(filter(None, map(self._entries.get, ids)))
        events: list[Event] = []
        parked = [entry for entry in entries if entry.parked]
        for entry in entries:
            entry.parked, entry.resumed = False, entry.running
        for entry in parked:
            if result is not None:
                events.append(self._finish(entry, result, now))
            elif entry.has_asked:
                self._backlog.add(entry, self._plans[entry.job.model])
            else:
                self._acquire(entry, now)
        if parked:
            self._settle([entry.flow for entry in parked], now)
        return events

    def next_batch(self, now: float, instead_of: Batch | None = None) -> Batch | None:
        """The next batch for a free lane, or for a lane that has paused the batch `instead_of`."""
        paused = self._runs[instead_of] if instead_of else None
        leader = self._interrupting_queue(paused, now) if paused else self._leader(now)
        return None if leader is None else self._dispatch(leader, paused, now)

    def next_batch_among(self, tiers: Callable[[Tier], bool], now: float) -> Batch | None:
        """The next batch for a lane that is reserved for these tiers."""
        leader = self._backlog.leader_among(tiers, now)
        return None if leader is None else self._dispatch(leader, None, now)

    def put_back(self, batch: Batch, now: float) -> None:
        """Requeues a batch that its back end rejected. Its jobs pay for the time that it took."""
        run = self._runs.pop(batch)
        self._charge(run, run.ran_ms(now))
        for entry in run.entries:
            entry.running = False
            if entry.cancelled:
                self._end(entry, now)
            else:
                self._backlog.add(entry, self._plans[batch.model])
        self._settle([entry.flow for entry in run.entries], now)

    def accrue(self, now: float) -> None:
        """Charges running batches for their time so far, where that is more than they have paid."""
        due = [run for run in self._runs.values() if run.ran_ms(now) > run.paid_ms]
        for run in due:
            self._charge(run, run.ran_ms(now))
        self._backlog.rerank([entry.flow for run in due for entry in run.entries], now)

    def wakeup_ms(self) -> float:
        """When `next_batch` will have something, if nothing arrives before."""
        return self._backlog.ready_ms()

    def should_pause(self, batch: Batch, now: float) -> bool:
        return self._interrupting_queue(self._runs[batch], now) is not None

    def retime(self, batch: Batch, took_ms: float, now: float) -> None:
        """Sets the elapsed time, pauses included, of a batch dispatched to a busy device."""
        self._runs[batch].started_ms = now - took_ms

    def charges_ms(self, batch: Batch, now: float) -> list[float]:
        """Each slice's part of the time that a batch has run for, on its lane."""
        run = self._runs[batch]
        scale = run.ran_ms(now) / batch.predicted_ms
        return [charge_ms * scale for charge_ms in run.charges_ms]

    def waiting(self) -> dict[str, int]:
        """Jobs that are in no batch, by tenant."""
        counts = self._shares.unfinished()
        counts.subtract(t.flow.tenant.name for run in self._runs.values() for t in run.entries)
        return dict(+counts)

    def import_blocks(self, model: str, digests: Sequence[bytes], first: int) -> dict[int, int]:
        """Caches blocks from another worker. The caller must write them before its next call."""
        return self._kv_caches[model].pool.import_blocks(digests, first)

    def kv_use(self) -> dict[str, float]:
        """The fraction of each model's KV blocks that jobs hold."""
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
            modeled = 1 - batch.sampling_ms / batch.predicted_ms
            plan.cost.learn(batch.tokens, batch.attention, modeled * measured_ms)
        self._charge(run, measured_ms)
        scale = measured_ms / batch.predicted_ms
        resource = self._resource_of[run.entries[0].first_model]
        for entry, charge_ms, result in zip(run.entries, run.charges_ms, results, strict=True):
            entry.running = False
            if was_full:  # a lane is faster while the others are idle
                resource.learn(entry.job, charge_ms * scale, result)
        row = batch.tokens // len(batch.slices) if plan.padded else None
        events = [
            self._advance(entry, size, row or size, result, now)
            for entry, (_, _, size), result in zip(run.entries, batch.slices, results, strict=True)
        ]
        self._settle([entry.flow for entry in run.entries], now)
        return [event for event in events if event is not None]

    def _dispatch(self, leader: JobQueue, paused: RunningBatch | None, now: float) -> Batch:
        # An interruption cannot itself be interrupted, so it is kept as short as is efficient.
        limit_ms = 0 if paused else self._lane_share_ms(now)
        limit_ms = min(limit_ms, longest_ms(self._shares, leader.flow, now))
        plan, resource = leader.pool.plan, self._resource_of[leader.entries.first().first_model]
        kind = StepBuilder if plan.divisible else BatchBuilder
        builder = kind(plan, resource, limit_ms, now, interrupts=paused is not None)
        builder.fill(self._backlog, leader)
        batch, entries = builder.build(), builder.entries
        charges_ms = self._split_cost(batch)
        due_ms, weight = builder.due_ms, max([entry.flow.tier.weight for entry in entries])
        size, light = leader.size_class.size, leader.rank[0] == LIGHT and leader.size_class.light
        underrun_ms = min([each.on_dispatch(batch) for each in self._resources], default=inf)
        self._runs[batch] = run = RunningBatch(
            batch, entries, charges_ms, now, due_ms, underrun_ms, weight, size, light, paused
        )
        for entry in entries:
            entry.running = True
            self._backlog.remove(entry)
        self._charge(run, min(batch.predicted_ms, self._advance_ms))
        self._backlog.rerank([entry.flow for entry in entries], now)
        return batch

    def _charge(self, run: RunningBatch, total_ms: float) -> None:
        part, run.paid_ms = (total_ms - run.paid_ms) / run.batch.predicted_ms, total_ms
        for entry, charge_ms in zip(run.entries, run.charges_ms, strict=True):
            self._shares.charge(entry.flow, entry.size_class, charge_ms * part)

    def _advance(
        self, entry: JobEntry, tokens: int, padded: int, result: Result, now: float
    ) -> Event | None:
        job, plan = entry.job, self._plans[entry.job.model]
        if result.error is not None:  # its KV blocks may hold bad values, so they are not cached
            return self._finish(entry, result, now)
        job.done += tokens - result.parks
        entry.padding += padded - tokens
        caught_up = not job.pending
        job.tokens += result.new_tokens if caught_up else 0
        if result.stage:
            job.model, job.tokens, job.done = result.stage, result.new_tokens, 0
        job.sampling_ms = result.sampling_ms or job.sampling_ms
        if result.digest:
            job.digests = [*job.digests, result.digest]
        resource = self._resource_of[entry.first_model]
        resource.advance(entry, result, now)
        if entry.cancelled or not job.pending:
            return self._finish(entry, result, now)
        entry.window_end_ms = now
        entry.parked, entry.resumed = result.parks and not entry.resumed, False
        if entry.parked:
            return None
        if caught_up:
            job.due_ms = resource.next_due_ms(job, now)
            self._reclassify(entry, now, streams=plan.divisible or resource.is_underway(job))
        self._backlog.add(entry, self._plans[job.model])
        return Output(job.id, result.output) if caught_up and not result.is_silent else None

    def _finish(self, entry: JobEntry, result: Result, now: float) -> Event:
        self._end(entry, now)
        if entry.cancelled:
            return Cancelled(entry.job.id)
        if result.error is not None:
            return Failed(entry.job.id, result.error)
        return Finished(entry.job.id, result.output, entry.padding)

    def _continue_stream(self, jobs: Sequence[Job], now: float) -> list[Event]:
        """Queues more jobs of a stream that has begun. They are never rejected."""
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
        job.arrival = next(self._arrivals)
        entry = self._entries[job.id] = JobEntry(job, flow, size_class, ms, until_ms, job.model)
        entry.parked = job.starts_parked
        if not entry.parked:
            self._acquire(entry, now)

    def _acquire(self, entry: JobEntry, now: float) -> None:
        entry.has_asked = True
        if self._resource_of[entry.job.model].acquire(entry, now):
            self._backlog.add(entry, self._plans[entry.job.model])

    def _reclassify(self, entry: JobEntry, now: float, *, streams: bool) -> None:
        """Classifies the work for a job's next output as if it were a new request."""
        job, plan = entry.job, self._plans[entry.job.model]
        entry.request_ms = plan.cost.fixed_ms + plan.price_ms(job.pending, job.done)
        if streams:
            entry.size_class = self._shares.stream_class(entry.flow, plan)
        else:
            entry.size_class = self._shares.classify(entry.flow, plan, entry.request_ms, now)

    def _settle(self, changed: list[Flow], now: float) -> None:
        """Updates the backlog for the jobs that gained or lost a resource, and reranks it."""
        for resource in self._resources:
            for entry, is_held in resource.settle(now):
                changed.append(entry.flow)
                entry.parked = False  # a preempted job has work to do before it needs to wait
                if entry.queue is not None:
                    self._backlog.remove(entry)
                if is_held:
                    if entry.size_class.streams:  # after preemption, a stream is a prompt again
                        self._reclassify(entry, now, streams=False)
                    self._backlog.add(entry, self._plans[entry.job.model])
        self._backlog.rerank(changed, now)

    def _end(self, entry: JobEntry, now: float) -> None:
        del self._entries[entry.job.id]
        if kv_waits := self._kv_waits.get(entry.first_model):
            kv_waits.learn(entry)
        if entry.has_asked:
            self._resource_of[entry.first_model].release(entry)
        self._shares.end(entry.flow, now)

    def _is_full(self) -> bool:
        return sum(run.instead_of is None for run in self._runs.values()) >= self.lanes

    def _urgent_job(self, now: float) -> JobEntry | None:
        for resource in self._resources:
            if entry := resource.urgent_job(now):
                return entry
        return None

    def _leader(self, now: float) -> JobQueue | None:
        urgent = self._urgent_job(now)
        return urgent.queue if urgent else self._backlog.leader(now)

    def _interrupting_queue(self, run: RunningBatch, now: float) -> JobQueue | None:
        if run.instead_of is not None or not self._is_full():
            return None
        if urgent := self._urgent_job(now):
            return urgent.queue if run.yields_to_urgent(now, urgent) else None
        return self._backlog.leader(now, partial(run.yields_to, now))

    def _lane_share_ms(self, now: float) -> float:
        """Limits a lane to its even share of the known work, so that all lanes end together."""
        if self.lanes == 1:
            return inf
        running_ms = sum(run.left_ms(now) for run in self._runs.values())
        return (self._backlog.total_ms + running_ms) / self.lanes

    def _split_cost(self, batch: Batch) -> list[float]:
        """Each slice pays for its own work, and in proportion for padding and the fixed cost."""
        cost = self._plans[batch.model].cost
        own_ms = [cost.marginal_ms(size, size * (start + size)) for _, start, size in batch.slices]
        scale = (batch.predicted_ms - batch.sampling_ms) / sum(own_ms)
        pairs = zip(own_ms, batch.slices, strict=True)
        return [ms * scale + piece.job.sampling_ms for ms, piece in pairs]
