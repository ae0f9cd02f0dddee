"""Admission control: a request's predicted queue wait, and the limit on it."""

from headway.scheduling.jobs import Tier
from headway.scheduling.shares import LOAD_MEMORY_MS, FairShares, Flow, SizeClass, decay

# With no limit set, a request may wait in proportion to its size, so bulk ingestion is queued, not
# rejected. Sixteen requests of one class fit, even if the last is half the size of the others.
WAIT_FACTOR = 32
MIN_WAIT_MS, MAX_WAIT_MS = 5_000, 300_000
FORECAST_MS = 5_000  # how long the recent arrival rate is expected to last
MAX_LIGHT_LOAD = 0.5
TIMEOUT_USED = 0.85
MAX_JOBS = 250_000  # bounds memory on a device so fast that the wait limit does not


def wait_limit_ms(tier: Tier, alone_ms: float) -> float:
    """The longest predicted wait for a request that takes `alone_ms` on an idle device."""
    if tier.max_queue_ms is not None:
        return tier.max_queue_ms
    return min(max(WAIT_FACTOR * alone_ms, MIN_WAIT_MS), MAX_WAIT_MS)


def queue_timeout_ms(tier: Tier, alone_ms: float) -> float:
    """How long an admitted request may wait to start before it times out.

    A configured limit is strict. The default allows for a wrong prediction, since a rejection after
    a long wait is the worst outcome.
    """
    return wait_limit_ms(tier, alone_ms) * (2 if tier.max_queue_ms is None else 1)


def excess_ms(
    shares: FairShares,
    flow: Flow,
    size_class: SizeClass,
    total_ms: float,
    alone_ms: float,
    now: float,
) -> float:
    """How far a new request's wait would exceed its limit, for queued or for forecast work.

    The forecast is a guess, so it is compared only with the time-out, which by default is longer.
    """
    queued_ms = _work_ahead_ms(flow, size_class, shares.total_weight, total_ms, 0)
    forecast = FORECAST_MS / LOAD_MEMORY_MS * decay(flow.load_at_ms, now)
    forecast_ms = _work_ahead_ms(flow, size_class, shares.total_weight, total_ms, forecast)
    # Light work has no backlog to count, since it goes first.
    forecast_ms /= 1 - min(shares.light_load_beside(flow, now), MAX_LIGHT_LOAD)
    limit_ms, timeout_ms = wait_limit_ms(flow.tier, alone_ms), queue_timeout_ms(flow.tier, alone_ms)
    forecast_limit_ms = max(TIMEOUT_USED * timeout_ms, limit_ms)
    return max(queued_ms / shares.lanes - limit_ms, forecast_ms / shares.lanes - forecast_limit_ms)


def _work_ahead_ms(
    flow: Flow, size_class: SizeClass, total_weight: float, total_ms: float, forecast: float
) -> float:
    """The wait for a class's last job, if its siblings add `forecast` times their recent load."""
    # Each sibling class gets as much time as this one, for as long as it has work.
    classes, backlog_ms = [*flow.classes.values(), *flow.streams.values()], size_class.backlog_ms
    own_ms = sum([min(each.backlog_ms + forecast * each.load_ms, backlog_ms) for each in classes])
    others_ms = total_ms - sum([other.backlog_ms for other in flow.waiting])
    return min(own_ms * total_weight / flow.weight, own_ms + others_ms)


def is_over_job_limit(flow: Flow, total_weight: float, total_jobs: int) -> bool:
    """Past `MAX_JOBS`, flows that hold more than their share are rejected; at twice that, all."""
    if total_jobs < MAX_JOBS:
        return False
    return total_jobs >= 2 * MAX_JOBS or flow.unfinished > MAX_JOBS * flow.weight / total_weight / 2
