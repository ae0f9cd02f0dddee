"""A running batch, and the rules for pausing it."""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from headway.scheduling.backlog import JobEntry, JobQueue
from headway.scheduling.jobs import Batch, Tier
from headway.scheduling.realtime import GUARD_MS, SAFETY_FACTOR
from headway.scheduling.shares import FairShares, Flow, SizeClass

MUCH_SMALLER = 2  # size classes: how much smaller a request must be to pause a light batch
NEARLY_DONE = 0.2  # of a batch
FREQUENT_PAUSES = 0.2  # of the device, in other flows' light work
LONGEST_PAUSED_MS = 200


def longest_ms(shares: FairShares, flow: Flow, now: float) -> float:
    """Beside much light work, a long batch would use up its pause budget, and then block it all."""
    is_bulk = flow.tier.first_output_ms == inf
    is_paused_often = is_bulk and shares.light_load_beside(flow, now) > FREQUENT_PAUSES
    return LONGEST_PAUSED_MS if is_paused_often else inf


class BatchPart(NamedTuple):
    """Adjacent rows of a batch that came from one queue."""

    flow: Flow
    size_class: SizeClass
    rows: range
    charge_ms: float


@dataclass(slots=True)
class RunningBatch:
    batch: Batch
    entries: list[JobEntry]
    charges_ms: list[float]
    parts: list[BatchPart]
    started_ms: float
    due_ms: float  # the earliest deadline among the batch's streams
    underrun_ms: float  # when the first of the batch's listeners has nothing left to play
    tier_weight: float  # of the highest tier in the batch
    size: int  # of the size class that the batch was formed for
    light: bool
    instead_of: "RunningBatch | None"
    paid_ms: float = 0
    paused_ms: float = 0
    pauses: list[tuple[float, int, float]] = field(default_factory=list)  # tier weight, size, ms
    # The jobs that were advanced when the batch was launched, and whether each owes an output.
    ahead: dict[JobEntry, bool] = field(default_factory=dict)

    def flows(self) -> list[Flow]:
        return [part.flow for part in self.parts]

    def ran_ms(self, now: float) -> float:
        return now - self.started_ms - self.paused_ms

    def left_ms(self, now: float) -> float:
        return max(self.batch.predicted_ms - self.ran_ms(now), 0)

    def has_pause_budget(self, tier: Tier, size: int) -> bool:
        """Whether such work may still pause the batch. The limit keeps the batch from starving.

        The limit is the batch's predicted time, or a higher tier's target if that is longer. Each
        size class has its own, and lower tiers do not count, or they could use up a query's budget.
        """
        used = [ms for weight, other, ms in self.pauses if weight >= tier.weight and other == size]
        target_ms = tier.first_output_ms if tier.weight > self.tier_weight else 0
        return sum(used) < max(self.batch.predicted_ms, target_ms)

    def yields_to_urgent(self, now: float, entry: JobEntry) -> bool:
        return self.left_ms(now) > GUARD_MS / 3 and self._can_spare(now, entry)

    def _can_spare(self, now: float, entry: JobEntry) -> bool:
        """A running batch needs no guard against waiting for a lane, so a step may use that."""
        both_ms = self.left_ms(now) + entry.request_ms
        guard_ms = GUARD_MS / 3 if entry.size_class.streams and not entry.job.at_ms else GUARD_MS
        return now + SAFETY_FACTOR * both_ms + guard_ms < self.underrun_ms

    def yields_to(self, now: float, queue: JobQueue) -> bool:
        tier, head, left_ms = queue.flow.tier, queue.entries.first(), self.left_ms(now)
        size, both_done_ms = queue.size_class.size, now + left_ms + head.request_ms
        if tier.weight < self.tier_weight or not self.has_pause_budget(tier, size):
            return False
        if not self._can_spare(now, head):
            return False
        if queue.size_class.streams:  # the running model's next step comes soon enough
            # A lower tier's batch that seems nearly done may overrun by most of a gap.
            is_worth_it = tier.weight > self.tier_weight or head.request_ms < left_ms
            return is_worth_it and head.job.model != self.batch.model
        if tier.weight > self.tier_weight and both_done_ms > head.job.due_ms:
            return True  # by waiting, the request would miss its target
        is_smaller = not self.light or size <= self.size - MUCH_SMALLER
        # A chunked prompt has more work left than its batch, so it yields until nearly done.
        is_chunk = self.batch.slices[-1].tokens < self.batch.slices[-1].job.pending
        min_left_ms = NEARLY_DONE * self.batch.predicted_ms if is_chunk else head.request_ms
        return left_ms > min_left_ms and is_smaller and both_done_ms <= self.due_ms
