"""Who may hold a model's KV cache. A job is batched only while it has a seat there."""

from collections import Counter
from dataclasses import dataclass, field

from headway.scheduling.backlog import Ticket
from headway.scheduling.blocks import BLOCK, BlockPool, blocks_for
from headway.scheduling.jobs import Job
from headway.scheduling.ranking import Ranking
from headway.scheduling.shares import Flow

# A flow gives way to one that would then hold this many times less, for its weight. Any closer,
# and two jobs that do not both fit would take turns undoing each other's work.
MARGIN = 2


@dataclass(slots=True)
class Seat:
    """A claim on enough blocks for a job's known tokens. They are taken as they are computed."""

    claim: int
    table: list[int] = field(default_factory=list)
    published: int = 0


class Memory:
    def __init__(self, blocks: int) -> None:
        self.pool = BlockPool(blocks)
        self._seats: dict[Ticket, Seat] = {}
        self._claims: Counter[Flow] = Counter()
        self._untaken = 0  # claimed, and still in the pool
        self._standing: dict[Flow, Ranking[Ticket]] = {}

    def cached_tokens(self, job: Job) -> int:
        return BLOCK * len(self._prefix(job))

    def enter(self, ticket: Ticket) -> None:
        self._standing.setdefault(ticket.flow, Ranking()).put(ticket, (ticket.job.id,))

    def leave(self, ticket: Ticket) -> None:
        if seat := self._seats.pop(ticket, None):
            self.pool.release(seat.table)
            self._untaken -= seat.claim - len(seat.table)
            self._claims -= Counter({ticket.flow: seat.claim})
        else:
            self._standing[ticket.flow].discard(ticket)
            if not self._standing[ticket.flow]:
                del self._standing[ticket.flow]

    def skip_cached(self, ticket: Ticket) -> None:
        """Left until a job is about to start, so that it finds what others computed meanwhile."""
        seat = self._seats[ticket]
        if not seat.table:
            seat.table = self._prefix(ticket.job)
            for block in seat.table:
                self.pool.hold(block)
            seat.published = len(seat.table)
            self._untaken -= len(seat.table)
            ticket.job.done = BLOCK * len(seat.table)

    def table(self, ticket: Ticket, tokens: int) -> tuple[int, ...]:
        """The blocks of a job's first `tokens`."""
        table = self._seats[ticket].table
        while len(table) < blocks_for(tokens):
            table.append(self.pool.take())
            self._untaken -= 1
        return tuple(table)

    def advance(self, ticket: Ticket) -> None:
        """Publishes what a job has computed, and claims room for what it has grown by."""
        seat, job = self._seats[ticket], ticket.job
        while seat.published < min(job.done // BLOCK, len(job.digests)):
            self.pool.publish(seat.table[seat.published], job.digests[seat.published])
            seat.published += 1
        if blocks_for(job.tokens) > seat.claim:
            self._claim(ticket, blocks_for(job.tokens) - seat.claim)

    def settle(self) -> list[Ticket]:
        """Makes the claims fit, then seats whom it can. Returns those who lost or got a seat."""
        moved: list[Ticket] = []
        while self._untaken > self.pool.available:
            moved.append(self._unseat(self._least_urgent(self._claims)[0]))
        while self._standing and self._seat_next(moved):
            pass
        return list(dict.fromkeys(moved))

    def is_seated(self, ticket: Ticket) -> bool:
        return ticket in self._seats

    def _seat_next(self, moved: list[Ticket]) -> bool:
        """The flow that holds least goes first. If it must wait, only those far below it pass."""
        bar = float("inf")
        for flow in sorted(self._standing, key=self._turn):
            ticket = self._standing[flow].first()
            need = blocks_for(ticket.job.tokens)
            load = (self._claims[flow] + need) / flow.weight
            victims = self._room_for(need, load) if load * MARGIN <= bar else None
            if victims is None:
                bar = min(bar, load)
                continue
            moved += [*map(self._unseat, victims), ticket]
            self.leave(ticket)
            self._seats[ticket] = Seat(0)
            self._claim(ticket, need)
            return True
        return False

    def _room_for(self, need: int, load: float) -> list[Ticket] | None:
        """Who must go, if that is enough. A block stays spare for each seated job to grow into."""
        room = self.pool.available - self._untaken - len(self._seats)
        if room >= need:
            return []
        claims, released = Counter(self._claims), Counter[int]()
        victims: list[Ticket] = []
        while room < need:
            over = Counter({f: n for f, n in claims.items() if n / f.weight >= MARGIN * load})
            found = [ticket for ticket in self._least_urgent(over) if ticket not in victims]
            if not found:
                return None
            victims.append(found[0])
            seat = self._seats[found[0]]
            claims[found[0].flow] -= seat.claim
            released.update(seat.table)
            shared = sum(released[block] < self.pool.holders(block) for block in seat.table)
            room += 1 + seat.claim - shared
        return victims

    def _least_urgent(self, claims: Counter[Flow]) -> list[Ticket]:
        """First the newest job of the flow that holds most for its weight. None that is running."""
        idle = [t for t in self._seats if t.flow in claims and not t.running] if claims else []
        return sorted(idle, key=lambda t: (claims[t.flow] / t.flow.weight, t.job.id), reverse=True)

    def _turn(self, flow: Flow) -> tuple[float, int]:
        return self._claims[flow] / flow.weight, self._standing[flow].first().job.id

    def _unseat(self, ticket: Ticket) -> Ticket:
        self.leave(ticket)
        self.enter(ticket)
        ticket.job.done = 0
        return ticket

    def _claim(self, ticket: Ticket, blocks: int) -> None:
        self._seats[ticket].claim += blocks
        self._claims[ticket.flow] += blocks
        self._untaken += blocks

    def _prefix(self, job: Job) -> list[int]:
        """Never the last token, whose logits are needed."""
        return self.pool.find(job.digests[: (job.tokens - 1) // BLOCK])
