"""Who may hold a model's KV cache. A job is batched only while it has a seat there."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import inf

from headway.scheduling.backlog import Ticket
from headway.scheduling.blocks import BLOCK, BlockPool, blocks_for
from headway.scheduling.jobs import Job, Result, Slice
from headway.scheduling.ranking import Ranking
from headway.scheduling.resource import Resource
from headway.scheduling.shares import Flow

# A flow gives way to one that would then hold this many times less, for its weight. Any closer,
# and two jobs that do not both fit would take turns undoing each other's work.
MARGIN = 2
# A flow that holds nothing may be passed for this long, times the ratio of the weights. Then the
# room that comes free is kept for it, and it keeps its seat for as long as it waited.
PASSED_MS = 1000


@dataclass(slots=True)
class Allocation:
    """A claim on enough blocks for a job's known tokens. They are taken as they are computed."""

    claim: int
    safe_until_ms: float
    table: list[int] = field(default_factory=list)
    published: int = 0


@dataclass(slots=True)
class Line:
    """One flow's jobs that have no seat."""

    oldest: Ranking[Ticket] = field(default_factory=Ranking)
    smallest: Ranking[Ticket] = field(default_factory=Ranking)
    shut_out_ms: float = inf  # since when its flow has held nothing


class KVCacheManager(Resource):
    def __init__(self, blocks: int) -> None:
        self.pool = BlockPool(blocks)
        self._seats: dict[Ticket, Allocation] = {}
        self._claims: Counter[Flow] = Counter()
        self._untaken = 0  # claimed, and still in the pool
        self._standing: dict[Flow, Line] = {}

    def cached_tokens(self, job: Job) -> int:
        return BLOCK * len(self._prefix(job))

    def acquire(self, ticket: Ticket, now: float) -> bool:
        line = self._standing.setdefault(ticket.flow, Line())
        line.oldest.put(ticket, (ticket.job.id,))
        line.smallest.put(ticket, (ticket.job.tokens, ticket.job.id))
        return False

    def release(self, ticket: Ticket) -> None:
        if seat := self._seats.pop(ticket, None):
            self.pool.release(seat.table)
            self._untaken -= seat.claim - len(seat.table)
            self._claims -= Counter({ticket.flow: seat.claim})
        else:
            line = self._standing[ticket.flow]
            line.oldest.discard(ticket)
            line.smallest.discard(ticket)
            if not line.oldest:
                del self._standing[ticket.flow]

    def skip_cached(self, ticket: Ticket) -> None:
        seat, job = self._seats[ticket], ticket.job
        if not seat.table:
            job.done = 0  # what was cached as it arrived may have gone since
        following = job.digests[job.done // BLOCK : (job.tokens - 1) // BLOCK][:1]
        found = self._prefix(job) if self.pool.find(following) else []
        if BLOCK * len(found) > job.done:
            for block in found:
                self.pool.hold(block)
            self.pool.release(seat.table)
            self._untaken -= len(found) - len(seat.table)
            seat.table, seat.published, job.done = found, len(found), BLOCK * len(found)

    def block_tables(
        self, tickets: Sequence[Ticket], slices: Sequence[Slice]
    ) -> tuple[tuple[int, ...], ...]:
        tables = [self._seats[ticket].table for ticket in tickets]
        for table, (_, start, size) in zip(tables, slices, strict=True):
            while len(table) < blocks_for(start + size):
                table.append(self.pool.take())
                self._untaken -= 1
        return tuple(map(tuple, tables))

    def advance(self, ticket: Ticket, result: Result, now: float) -> None:
        """Publishes what a job has computed, and claims room for what it has grown by."""
        seat, job = self._seats[ticket], ticket.job
        while seat.published < min(job.done // BLOCK, len(job.digests)):
            self.pool.publish(seat.table[seat.published], job.digests[seat.published])
            seat.published += 1
        if blocks_for(job.tokens) > seat.claim:
            self._claim(ticket, blocks_for(job.tokens) - seat.claim)

    def settle(self, now: float) -> list[tuple[Ticket, bool]]:
        """Makes the claims fit, then seats whom it can. Returns those who lost or got a seat."""
        moved: list[Ticket] = []
        while self._untaken > self.pool.available:
            idle = self._least_urgent(self._claims)
            victim = min(idle, key=lambda t: self._seats[t].safe_until_ms > now)
            moved.append(self._unseat(victim, now))
        while self._standing and self._seat_next(moved, now):
            pass
        return [(ticket, ticket in self._seats) for ticket in dict.fromkeys(moved)]

    def _seat_next(self, moved: list[Ticket], now: float) -> bool:
        """The flow that holds least goes first. If it must wait, only those far below it pass."""
        most_load, least_weight = inf, 0.0  # of a flow that may pass those before it
        for flow in sorted(self._standing, key=self._turn):
            line = self._standing[flow]
            line.shut_out_ms = inf if self._claims[flow] else min(line.shut_out_ms, now)
            waited_ms = max(now - line.shut_out_ms, 0)
            for ticket in self._contenders(line):
                need, load = blocks_for(ticket.job.tokens), self._load(ticket)
                may_pass = load <= most_load and flow.weight > least_weight
                victims = self._room_for(need, load, now) if may_pass else None
                if victims is not None:
                    moved += [*(self._unseat(victim, now) for victim in victims), ticket]
                    self.release(ticket)
                    # If its last stay was too short to give an output, this one is longer.
                    again_ms = 0 if ticket.size_class.streams else 2 * ticket.safe_ms
                    ticket.safe_ms = max(waited_ms, again_ms)
                    self._seats[ticket] = Allocation(0, now + ticket.safe_ms)
                    self._claim(ticket, need)
                    return True
            most_load = min(most_load, self._load(line.oldest.first()) / MARGIN)
            least_weight = max(least_weight, flow.weight * waited_ms / PASSED_MS)
        return False

    def _contenders(self, line: Line) -> Iterator[Ticket]:
        """The oldest; then the smallest, while those who pass the oldest leave it room."""
        oldest, smallest = line.oldest.first(), line.smallest.first()
        yield oldest
        need, small = blocks_for(oldest.job.tokens), blocks_for(smallest.job.tokens)
        room = min(need // MARGIN, self.pool.size - need) - small - 1
        if room >= 0:
            passed = (t for t in self._seats if t.flow is oldest.flow and t.job.id > oldest.job.id)
            if sum(self._seats[ticket].claim + 1 for ticket in passed) <= room:
                yield smallest

    def _room_for(self, need: int, load: float, now: float) -> list[Ticket] | None:
        """Who must go, if that is enough. A block stays spare for each seated job to grow into."""
        room = self.pool.available - self._untaken - len(self._seats)
        claims, released = Counter(self._claims), Counter[int]()
        victims: list[Ticket] = []
        while room < need:
            over = Counter({f: n for f, n in claims.items() if n / f.weight >= MARGIN * load})
            unsafe = (t for t in self._least_urgent(over) if self._seats[t].safe_until_ms <= now)
            victim = next((ticket for ticket in unsafe if ticket not in victims), None)
            if victim is None:
                return None
            victims.append(victim)
            seat = self._seats[victim]
            claims[victim.flow] -= seat.claim
            released.update(seat.table)
            shared = sum(released[block] < self.pool.holders(block) for block in seat.table)
            room += 1 + seat.claim - shared
        return victims

    def _least_urgent(self, claims: Counter[Flow]) -> list[Ticket]:
        """First the newest job of the flow that holds most for its weight. None that is running."""
        idle = [t for t in self._seats if t.flow in claims and not t.running] if claims else []
        return sorted(idle, key=lambda t: (claims[t.flow] / t.flow.weight, t.job.id), reverse=True)

    def _load(self, ticket: Ticket) -> float:
        """What its flow would hold with it, for its weight."""
        return (self._claims[ticket.flow] + blocks_for(ticket.job.tokens)) / ticket.flow.weight

    def _turn(self, flow: Flow) -> tuple[float, int]:
        return self._claims[flow] / flow.weight, self._standing[flow].oldest.first().job.id

    def _unseat(self, ticket: Ticket, now: float) -> Ticket:
        self.release(ticket)
        self.acquire(ticket, now)
        ticket.job.done = 0
        return ticket

    def _claim(self, ticket: Ticket, blocks: int) -> None:
        self._seats[ticket].claim += blocks
        self._claims[ticket.flow] += blocks
        self._untaken += blocks

    def _prefix(self, job: Job) -> list[int]:
        """Never the last token, whose logits are needed."""
        return self.pool.find(job.digests[: (job.tokens - 1) // BLOCK])
