"""The jobs that wait, and the order in which they deserve the device."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from math import inf

from headway.scheduling.jobs import Job, Tier
from headway.scheduling.plan import ModelPlan
from headway.scheduling.ranking import Key, Ranking
from headway.scheduling.shares import LEAD_MS, Flow, Shares, SizeClass

# The first part of a rank, best first.
LIGHT = 0  # a small load, with a target to meet: in fair order
DUE = 1  # its target can still be met: by deadline
PATIENT = 2  # it has no target, or has lost it: in fair order
AHEAD = 3  # past its share: it runs only if nothing else can

PRESSING = 2 / 3  # of its gap: with so little left, a stream counts as light
TIGHT_GAP_MS = 250  # too short to outlast a burst of other light work, so it goes before that
LOOKAHEAD = 8  # flows passed over before a search gives up, which keeps decisions quick


@dataclass(eq=False, slots=True)
class Ticket:
    """The scheduler's record of an unfinished job."""

    job: Job
    flow: Flow
    size_class: SizeClass
    request_ms: float
    window_end_ms: float
    first_model: str  # whose resource the job uses, in later stages too
    pending: int = 0  # as it was queued; the prefix cache may have lessened it since
    cost_ms: float = 0  # predicted, for that
    used_ms: float = 0
    padding: int = 0
    queue: "Queue | None" = None  # None while it runs, or waits for memory
    safe_ms: float = 0  # from preemption, when it was last given memory
    running: bool = False
    cancelled: bool = False


@dataclass(eq=False, slots=True)
class Pool:
    """Waiting jobs that may share a batch: one model's, in one length bucket."""

    plan: ModelPlan
    bucket: int
    tokens: int = 0
    tickets: set[Ticket] = field(default_factory=set)
    flows: Ranking[Flow] = field(default_factory=Ranking)

    def ready_ms(self) -> float:
        """When a batch may leave: at once if it is full, or else as the first window ends."""
        rows = len(self.tickets)
        if self.tokens >= self.plan.max_tokens or rows >= self.plan.max_rows:
            return -inf
        return min(
            -inf if rows >= ticket.job.tier.max_batch_size else ticket.window_end_ms
            for ticket in self.tickets
        )


@dataclass(eq=False, slots=True)
class Queue:
    """One size class's jobs in one pool, earliest due first."""

    pool: Pool
    flow: Flow
    size_class: SizeClass
    tickets: Ranking[Ticket] = field(default_factory=Ranking)
    rank: Key = ()


class Backlog:
    """After `add` or `remove`, `rerank` the flows concerned before asking for an order."""

    def __init__(self, shares: Shares) -> None:
        self.total_ms = 0.0
        self._shares = shares
        self._pools: dict[tuple[str, int], Pool] = {}
        self._queues: dict[Flow, dict[Pool, dict[SizeClass, Queue]]] = {}
        self._resting: Ranking[Flow] = Ranking()  # in a long window, by when it ends
        self._streaming: Ranking[Flow] = Ranking()  # by when one of its streams becomes pressing

    def add(self, ticket: Ticket, plan: ModelPlan) -> None:
        job, flow, size_class = ticket.job, ticket.flow, ticket.size_class
        bucket = plan.bucket(job.pending)
        pool = self._pools.get((plan.name, bucket))
        if pool is None:
            pool = self._pools[plan.name, bucket] = Pool(plan, bucket)
        queues = self._queues.setdefault(flow, {}).setdefault(pool, {})
        if size_class not in queues:
            queues[size_class] = Queue(pool, flow, size_class)
        ticket.queue = queues[size_class]
        ticket.queue.tickets.put(ticket, (job.due_ms, job.id))
        ticket.cost_ms = plan.price_ms(job.pending, job.done)
        pool.tickets.add(ticket)
        ticket.pending = job.pending
        pool.tokens += job.pending
        self.total_ms += ticket.cost_ms
        self._shares.enter(flow, size_class, ticket.cost_ms)

    def remove(self, ticket: Ticket) -> None:
        queue, ticket.queue = ticket.queue, None
        assert queue is not None
        pool = queue.pool
        queue.tickets.discard(ticket)
        pool.tickets.remove(ticket)
        pool.tokens -= ticket.pending
        self.total_ms -= ticket.cost_ms
        self._shares.leave(ticket.flow, ticket.size_class, ticket.cost_ms)
        if not queue.tickets:
            self._close(queue)

    def rerank(self, flows: Iterable[Flow], now: float) -> None:
        changed = list(dict.fromkeys(flows))
        for flow in changed:
            if flow.tier.window_ms > LEAD_MS or flow in self._resting:
                self._note_rest(flow, now)
            if flow.streams:
                self._note_streams(flow, now)
        for flow in changed + self._shares.update(changed, self._resting):
            if not flow.waiting:
                continue
            excess_ms = self._shares.excess_ms(flow)
            for pool, queues in self._queues[flow].items():
                for queue in queues.values():
                    queue.rank = rank(queue, excess_ms, now)
                pool.flows.put(flow, min([queue.rank for queue in queues.values()]))

    def ready_ms(self) -> float:
        return min((pool.ready_ms() for pool in self._pools.values()), default=inf)

    def leader(self, now: float, accept: Callable[[Queue], bool] | None = None) -> Queue | None:
        """The best queue whose pool is ready; with `accept`, the best light one that it takes."""
        for timers in (self._resting, self._streaming):
            while timers and timers.first_key()[0] <= now:
                self.rerank([timers.first()], now)
        found: list[Queue] = []
        for pool in self._pools.values():
            if (accept and pool.flows.first_key()[0] != LIGHT) or pool.ready_ms() > now:
                continue
            self._demote_late(pool, now)
            if accept is None:
                found.append(self.queues(pool, pool.flows.first())[0])
            else:
                found += islice(filter(accept, self._light_queues(pool)), 1)
        return min(found, key=lambda queue: queue.rank, default=None)

    def leader_among(self, tiers: Callable[[Tier], bool], now: float) -> Queue | None:
        """As `leader`, of the flows in these tiers alone."""
        found: list[Queue] = []
        for pool in self._pools.values():
            if pool.ready_ms() <= now:
                self._demote_late(pool, now)
                flows = (flow for flow in pool.flows if tiers(flow.tier))
                found += [self.queues(pool, flow)[0] for flow in islice(flows, 1)]
        return min(found, key=lambda queue: queue.rank, default=None)

    def queues(self, pool: Pool, flow: Flow) -> list[Queue]:
        return sorted(self._queues[flow][pool].values(), key=lambda queue: queue.rank)

    def _light_queues(self, pool: Pool) -> Iterator[Queue]:
        for flow in islice(pool.flows, LOOKAHEAD):
            queues = self.queues(pool, flow)
            if queues[0].rank[0] != LIGHT:
                return
            yield from (queue for queue in queues if queue.rank[0] == LIGHT)

    def _note_rest(self, flow: Flow, now: float) -> None:
        self._resting.discard(flow)
        ready_ms = min((pool.ready_ms() for pool in self._queues.get(flow, ())), default=now)
        if ready_ms > now:
            self._resting.put(flow, (ready_ms, flow.serial))

    def _note_streams(self, flow: Flow, now: float) -> None:
        self._streaming.discard(flow)
        queues = [q for pool in self._queues.get(flow, {}).values() for q in pool.values()]
        coming = [ms for ms in map(_pressing_ms, queues) if now < ms < inf]
        if coming:
            self._streaming.put(flow, (min(coming), flow.serial))

    def _demote_late(self, pool: Pool, now: float) -> None:
        """Ranks age as deadlines pass. Only the first matters, so only it is kept fresh."""
        while pool.flows.first_key()[0] == DUE:
            first = self.queues(pool, pool.flows.first())[0]
            if first.tickets.first().job.due_ms >= now:
                return
            self.rerank([first.flow], now)

    def _close(self, queue: Queue) -> None:
        pool, flow = queue.pool, queue.flow
        pools = self._queues[flow]
        del pools[pool][queue.size_class]
        if not pools[pool]:
            del pools[pool]
            pool.flows.discard(flow)
        if not pools:
            del self._queues[flow]
        if not pool.tickets:
            del self._pools[pool.plan.name, pool.bucket]
        if not self._pools:
            self.total_ms = 0  # sheds rounding errors


def _pressing_ms(queue: Queue) -> float:
    gap_ms = queue.flow.tier.gap_ms
    if not queue.size_class.streams or gap_ms == inf:
        return inf
    return queue.tickets.first().job.due_ms - PRESSING * gap_ms


def rank(queue: Queue, flow_excess_ms: float, now: float) -> Key:
    """The policy."""
    flow, size_class, head = queue.flow, queue.size_class, queue.tickets.first()
    job, served_ms = head.job, size_class.served_ms
    excess_ms = max(flow_excess_ms, served_ms - flow.class_clock_ms - LEAD_MS)
    # A stream that is further ahead than a newcomer's target is in no hurry.
    is_light = size_class.light and job.due_ms <= now + flow.tier.first_output_ms < inf
    # Light work may lead by one more request, or one of several batches would stall halfway.
    if is_light and excess_ms <= head.request_ms:
        return (LIGHT, flow.served + head.request_ms / flow.weight, served_ms, job.id)
    # A stream runs flat out until it is past its share. A second lead then keeps its gap.
    if size_class.streams and now >= _pressing_ms(queue) and excess_ms <= LEAD_MS:
        if now <= job.due_ms and flow.tier.gap_ms <= TIGHT_GAP_MS:
            return (LIGHT, -inf, job.due_ms, job.id)
        return (LIGHT, flow.served + flow.tier.gap_ms / flow.weight, served_ms, job.id)
    if excess_ms > 0:
        return (AHEAD, flow.served, served_ms, job.id)
    # A lost deadline counts for nothing, or a flood's arrears would outrank everyone.
    if now <= job.due_ms < inf:
        return (DUE, job.due_ms, served_ms, job.id)
    return (PATIENT, flow.served, served_ms, job.id)
