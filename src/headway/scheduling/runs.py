"""A batch on the device, and what may pause it."""

from dataclasses import dataclass, field

from headway.scheduling.backlog import Queue, Ticket
from headway.scheduling.jobs import Batch, Tier
from headway.scheduling.realtime import CAUTION, GUARD_MS

MUCH_SMALLER = 2  # size classes: what it takes to interrupt a batch that is itself light
NEARLY_DONE = 0.2  # of a batch


@dataclass(slots=True)
class Run:
    batch: Batch
    tickets: list[Ticket]
    charges_ms: list[float]
    started_ms: float
    due_ms: float  # of its streams
    dry_ms: float  # when the first of its listeners has nothing left to play
    tier_weight: float  # of its highest tier
    size: int  # of the class that it was formed for
    light: bool
    instead_of: "Run | None"
    paid_ms: float = 0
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

    def gives_way_to_listener(self, now: float, ticket: Ticket) -> bool:
        return self.left_ms(now) > GUARD_MS / 3 and self._can_spare(now, ticket)

    def _can_spare(self, now: float, ticket: Ticket) -> bool:
        return now + CAUTION * (self.left_ms(now) + ticket.request_ms) + GUARD_MS < self.dry_ms

    def gives_way_to(self, now: float, queue: Queue) -> bool:
        tier, head, left_ms = queue.flow.tier, queue.tickets.first(), self.left_ms(now)
        size, both_done_ms = queue.size_class.size, now + left_ms + head.request_ms
        if tier.weight < self.tier_weight or not self.has_patience_for(tier, size):
            return False
        if not self._can_spare(now, head):
            return False
        if queue.size_class.streams:  # its own model's next step comes soon enough
            # A lower tier's batch that seems nearly done may overrun by most of a gap.
            is_worth_it = tier.weight > self.tier_weight or head.request_ms < left_ms
            return is_worth_it and head.job.model != self.batch.model
        if tier.weight > self.tier_weight and both_done_ms > head.job.due_ms:
            return True  # waiting would cost it its target
        is_smaller = not self.light or size <= self.size - MUCH_SMALLER
        # A chunk's prompt has more left than its batch does, so it gives way until nearly done.
        is_chunk = self.batch.slices[-1].tokens < self.batch.slices[-1].job.pending
        is_quicker = left_ms > (
            NEARLY_DONE * self.batch.predicted_ms if is_chunk else head.request_ms
        )
        return is_quicker and is_smaller and both_done_ms <= self.due_ms
