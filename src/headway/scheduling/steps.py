"""Filling one step of a divisible model: a token for each stream, and a chunk of the prompts."""

from collections import deque
from itertools import islice
from math import inf

from headway.scheduling.backlog import AHEAD, LIGHT, LOOKAHEAD, Backlog, Queue, Ticket
from headway.scheduling.batch_builder import BatchBuilder, is_as_light
from headway.scheduling.plan import GAP_USED

MIN_STEP_COST = 3  # in fixed costs: no gap makes a step shorter, or throughput collapses
STREAMS_PART = 2 / 3  # of a step, while prompts wait


class Step(BatchBuilder):
    def _time_limits(self, limit_ms: float) -> tuple[float, float]:
        floor_ms = MIN_STEP_COST * self._plan.cost.fixed_ms
        limit_ms = min(self._plan.step_ms, inf if self._interrupts else limit_ms)
        return floor_ms, max(limit_ms, floor_ms)

    def fill(self, backlog: Backlog, leader: Queue) -> None:
        self._group = leader.tickets.first().job.group
        queues = self._candidates(backlog, leader)
        streams = self._stream_tickets([queue for queue in queues if queue.size_class.streams])
        prompts = sorted((q for q in queues if not q.size_class.streams), key=lambda q: q.rank)
        if self._interrupts or (prompts and prompts[0].rank[0] == LIGHT):
            # A short prompt is not made to wait for a long one's chunk.
            prompts = [queue for queue in prompts if is_as_light(queue, prompts[0])]
        if leader.size_class.streams:
            self._take_one(streams.popleft())
        if prompts:
            self._take_streams(streams, STREAMS_PART)
            self._take_prompts(prompts)
        self._take_streams(streams, 1)

    def _candidates(self, backlog: Backlog, leader: Queue) -> list[Queue]:
        """Those within their shares, if any are."""
        pool = leader.pool
        flows = dict.fromkeys([leader.flow, *islice(pool.flows, self._max_rows + LOOKAHEAD)])
        queues = [queue for flow in flows for queue in backlog.queues(pool, flow)]
        queues = [queue for queue in queues if queue.tickets.first().job.group == self._group]
        return [queue for queue in queues if queue.rank[0] < AHEAD or leader.rank[0] == AHEAD]

    def _stream_tickets(self, queues: list[Queue]) -> deque[Ticket]:
        """In fair order, so that a few streams never wait behind another flow's hundreds."""
        queues.sort(key=lambda q: q.flow.served + q.size_class.backlog_ms / q.flow.weight)
        tickets = (t for queue in queues for t in queue.tickets if t.job.group == self._group)
        return deque(islice(tickets, self._max_rows))

    def _take_streams(self, streams: deque[Ticket], part: float) -> None:
        while streams and self._ms < part * self._limit_ms:
            rows = min(self._max_rows, self._plan.max_tokens, streams[0].job.tier.max_batch_size)
            if part < 1 and len(self.tickets) + 1 > part * rows:
                return
            self._take_one(streams.popleft())

    def _take_prompts(self, queues: list[Queue]) -> None:
        """As much as the streams have time for, and at least half as much as they took."""
        whole_ms, head = self._limit_ms, queues[0].tickets.first().job
        least_ms = self._ms + max(self._ms / 2, 2 * self._plan.cost.marginal_ms(1, head.tokens))
        in_time_ms = max(GAP_USED * (self.due_ms - self._now), self._floor_ms)
        self._limit_ms = max(min(whole_ms, in_time_ms), least_ms)
        for queue in queues:
            for ticket in queue.tickets:
                self._resource.skip_cached(ticket)
                if not self._take_one(ticket):
                    break
        self._limit_ms = whole_ms

    def _take_one(self, ticket: Ticket) -> bool:
        if not self._add(ticket.job):
            return False
        self.tickets.append(ticket)
        if ticket.size_class.streams and self._now + self._ms <= ticket.job.due_ms:
            self.due_ms = min(self.due_ms, ticket.job.due_ms)
        return True

    def _heed(self, due_ms: float) -> None:
        """Deadlines limit only the prompts: streams that run late need deep batches the most."""
