"""How long a request would wait, and how long it may."""

from headway.scheduling.jobs import Tier
from headway.scheduling.shares import LOAD_MEMORY_MS, Flow, Shares, SizeClass, decay

# With no limit set, a request may wait in proportion to its size: ingestion queues, it is not
# refused. Sixteen requests of one class fit, even if the last is half the size of the others.
PATIENCE = 32
MIN_WAIT_MS, MAX_WAIT_MS = 5_000, 300_000
FORESIGHT_MS = 5_000  # for how long recent arrivals are expected to go on
MAX_LIGHT_LOAD = 0.5
TIMEOUT_USED = 0.85
MAX_JOBS = 250_000  # bounds memory on a device so fast that waits do not


def wait_limit_ms(tier: Tier, alone_ms: float) -> float:
    """The longest predicted wait for a request that takes `alone_ms` on an idle device."""
    if tier.max_queue_ms is not None:
        return tier.max_queue_ms
    return min(max(PATIENCE * alone_ms, MIN_WAIT_MS), MAX_WAIT_MS)


def queue_timeout_ms(tier: Tier, alone_ms: float) -> float:
    """When an admitted request that has not started is given up.

    A set limit is strict. The default leaves room for a wrong prediction, since a refusal after a
    long wait is the worst of answers.
    """
    return wait_limit_ms(tier, alone_ms) * (2 if tier.max_queue_ms is None else 1)


def excess_ms(
    shares: Shares, flow: Flow, size_class: SizeClass, total_ms: float, alone_ms: float, now: float
) -> float:
    """By how much a new request would wait too long: for what is queued, or with what may come.

    What may come is a guess, so it is held only to the time-out, which by default is laxer.
    """
    queued_ms = _work_ahead_ms(flow, size_class, shares.total_weight, total_ms, 0)
    coming = FORESIGHT_MS / LOAD_MEMORY_MS * decay(flow.load_at_ms, now)
    foreseen_ms = _work_ahead_ms(flow, size_class, shares.total_weight, total_ms, coming)
    # Light work has no backlog to count, since it goes first.
    foreseen_ms /= 1 - min(shares.light_load_beside(flow, now), MAX_LIGHT_LOAD)
    limit_ms, timeout_ms = wait_limit_ms(flow.tier, alone_ms), queue_timeout_ms(flow.tier, alone_ms)
    laxer_ms = max(TIMEOUT_USED * timeout_ms, limit_ms)
    return max(queued_ms / shares.lanes - limit_ms, foreseen_ms / shares.lanes - laxer_ms)


def _work_ahead_ms(
    flow: Flow, size_class: SizeClass, total_weight: float, total_ms: float, coming: float
) -> float:
    """Until a class's last job is served, if its siblings get `coming` times their recent load."""
    # They get as much time as it does, for as long as they have work.
    classes, backlog_ms = [*flow.classes.values(), *flow.streams.values()], size_class.backlog_ms
    own_ms = sum([min(other.backlog_ms + coming * other.load_ms, backlog_ms) for other in classes])
    others_ms = total_ms - sum([other.backlog_ms for other in flow.waiting])
    return min(own_ms * total_weight / flow.weight, own_ms + others_ms)


def is_crowded(flow: Flow, total_weight: float, total_jobs: int) -> bool:
    """Past `MAX_JOBS`, flows that hold more than their share are refused; at twice that, all."""
    if total_jobs < MAX_JOBS:
        return False
    return total_jobs >= 2 * MAX_JOBS or flow.unfinished > MAX_JOBS * flow.weight / total_weight / 2
