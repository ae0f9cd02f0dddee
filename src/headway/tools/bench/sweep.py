"""A concurrency sweep: finds the highest concurrency that meets a latency target."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from math import inf
from statistics import fmean

from msgspec import Struct, structs

from headway.tools.outcomes import OK, Outcome, Summary, summarize

log = logging.getLogger(__name__)

LEVELS = (1, 4, 8, 16, 32, 64)
PRECISION = 0.06  # of the knee
ATTAINMENT = 0.95
LATENCIES = ("first_output_ms", "gap_ms", "total_ms")


class SweepLevel(Struct):
    concurrency: int
    meets_target: bool  # at p95, where a request that failed counts as late
    goodput: float  # requests a second that were answered within the target
    summary: Summary


class Sweep(Struct):
    target_ms: float
    levels: list[SweepLevel]
    knee: SweepLevel | None  # the highest that meets the target, below the first that does not
    is_bounded: bool  # whether any level missed the target
    is_whole: bool


async def sweep(run: Callable[[int], Awaitable[list[Outcome]]], target_ms: float) -> Sweep:
    async def measure(concurrency: int) -> SweepLevel:
        log.info("measuring concurrency %d", concurrency)
        outcomes = sorted(await run(concurrency), key=lambda outcome: outcome.request.at_ms)
        # The clients' first requests all arrive together, so they count for rates, not latency.
        steady = outcomes[concurrency:] or outcomes
        rates, times = summarize(outcomes), summarize(steady)
        summary = structs.replace(rates, **{name: getattr(times, name) for name in LATENCIES})
        good = fmean(each.status == OK and each.first_ms <= target_ms for each in steady)
        goodput = good * rates.requests / rates.seconds
        levels[concurrency] = level = SweepLevel(concurrency, good >= ATTAINMENT, goodput, summary)
        return level

    levels: dict[int, SweepLevel] = {}
    is_whole = False
    with suppress(asyncio.CancelledError):  # after Ctrl-C, the levels that are done still count
        for concurrency in LEVELS:
            await measure(concurrency)
        while (span := _bracket(levels)) and max(PRECISION * span[0], 1) < span[1] - span[0] < inf:
            await measure(int(sum(span)) // 2)
        is_whole = True
    if not levels:
        raise asyncio.CancelledError
    low, high = _bracket(levels)
    ordered = [levels[n] for n in sorted(levels)]
    return Sweep(target_ms, ordered, levels.get(low), high < inf, is_whole)


def _bracket(levels: dict[int, SweepLevel]) -> tuple[int, float]:
    high = min((n for n, level in levels.items() if not level.meets_target), default=inf)
    return max((n for n in levels if n < high), default=0), high
