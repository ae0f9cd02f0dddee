"""Fast-forwards through decode steps without calling the scheduler.

While all of a worker's jobs are streams in one batch, each step repeats that batch without the
finished streams. Most of a chat trace is such steps, so many are timed at once.
"""

from collections.abc import Sequence
from math import ceil, floor
from typing import NamedTuple

from headway.telemetry.profile import Timing


class DecodingStream(NamedTuple):
    left: int  # tokens
    context: int


class SkippedSteps(NamedTuple):
    ended_ms: float
    steps: int
    finished_ms: dict[int, float]  # by how many tokens were left


def fast_forward(
    streams: Sequence[DecodingStream],
    timing: Timing,
    now: float,
    until_ms: float,
    *,
    may_overrun: bool,
    most_steps: int,
    longest_ms: float,
) -> SkippedSteps:
    """Skips steps up to `until_ms`, or with `may_overrun`, to the end of the step then running."""
    waiting = sorted([stream for stream in streams if stream.left], reverse=True)
    steps, finished_ms = 0, {0: now}
    context = sum([stream.context + 1 for stream in waiting])
    while waiting and now < until_ms and steps < most_steps:
        rows = len(waiting)
        ms = timing.ms(rows, context, rows, context)
        count = min(waiting[-1].left, most_steps) - steps
        if now + count * ms > until_ms:
            count = ceil((until_ms - now) / ms) if may_overrun else floor((until_ms - now) / ms)
        if ms > longest_ms or not count:
            break
        midway = context + rows * (count - 1) // 2
        now += count * timing.ms(rows, midway, rows, midway)
        steps, context = steps + count, context + rows * count
        while waiting and waiting[-1].left == steps:
            context -= waiting.pop().context + 1 + steps
            finished_ms[steps] = now
    return SkippedSteps(now, steps, finished_ms)
