"""A run of `headway bench`: an open loop, a closed loop, or a sweep of concurrency."""

import asyncio
import logging
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle, islice
from math import inf
from statistics import fmean

import numpy as np
from msgspec import Struct, structs

from headway.errors import SetupError, quoted
from headway.tools.bench import traffic
from headway.tools.bench.client import BenchServer
from headway.tools.bench.load_generator import MAX_REQUESTS, LoadGenerator, connect
from headway.tools.outcomes import OK, Outcome, Summary, summarize
from headway.tools.traces.requests import TASK_WORDS, Request, Trace

log = logging.getLogger(__name__)

LATE_MS = 20
MAX_SENT_TOKENS = 2_000_000  # of one request
LEVELS = (1, 4, 8, 16, 32, 64)
PRECISION = 0.06  # of the knee
ATTAINMENT = 0.95
LATENCIES = ("first_output_ms", "gap_ms", "total_ms")

RequestSource = Callable[[], Iterator[Request]]


@dataclass(frozen=True)
class BenchPlan:
    shapes: traffic.RequestShapes
    seconds: float
    max_requests: int = MAX_REQUESTS
    trace: Trace | None = None
    speed: float = 1
    rate: float | None = None
    burst: int = 1
    concurrency: int | None = None
    sweep_target_ms: float | None = None
    seed: int = 0

    def __str__(self) -> str:
        sizes = f", sized as in {self.trace.name}" if self.trace else ""
        if self.sweep_target_ms:
            return f"a sweep of concurrency{sizes}"
        if self.rate:
            bursts = f" in bursts of {self.burst}" if self.burst > 1 else ""
            return f"{self.rate:g} requests a second at random{bursts}{sizes}"
        if self.trace and not self.concurrency:
            return f"{self.trace.name} at {self.speed:g}× its speed"
        return f"{self.concurrency or 1} at once{sizes}"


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


@dataclass
class Benchmark:
    plan: BenchPlan
    models: dict[str, str]  # model name to task
    outcomes: list[Outcome] = field(default_factory=list)  # for a sweep, those at the knee
    sweep: Sweep | None = None
    notes: list[str] = field(default_factory=list)


async def bench(server: BenchServer, plan: BenchPlan) -> Benchmark:
    async with connect(server) as generator:
        result = Benchmark(plan, {name: each.task for name, each in generator.clients.items()})
        try:
            await _run_plan(generator, plan, result)
        except asyncio.CancelledError:
            if not generator.outcomes:
                raise
            result.outcomes = generator.outcomes
            result.notes.append("The run was interrupted; requests in flight are left out.")
        result.notes += _notes(generator)
        return result


async def _run_plan(generator: LoadGenerator, plan: BenchPlan, result: Benchmark) -> None:
    def source() -> Iterator[Request]:
        copies = map(structs.replace, cycle(recorded))
        synthetic = traffic.requests(plan.shapes, result.models, plan.seed)
        return islice(copies if recorded else synthetic, plan.max_requests)

    recorded = _assign_models(plan, result) if plan.trace else []
    if plan.sweep_target_ms:
        await _sweep(generator, source, plan.sweep_target_ms, result)
    elif plan.rate:
        arrivals = traffic.poisson(source(), plan.rate, plan.burst, plan.seed)
        result.outcomes = await generator.open_loop(arrivals, plan.seconds)
    elif recorded and not plan.concurrency:
        result.outcomes = await generator.open_loop(recorded[: plan.max_requests], plan.seconds)
    else:
        result.outcomes = await generator.closed_loop(source(), plan.concurrency or 1, plan.seconds)


def _assign_models(plan: BenchPlan, result: Benchmark) -> list[Request]:
    """Gives each request the model that it names, or else the first model for its task."""
    assert plan.trace
    models, skipped, requests = result.models, Counter[str](), []
    by_task = {task: model for model, task in reversed(models.items())}
    for request in plan.trace.requests:
        is_served = models.get(request.model) == request.task
        model = request.model if is_served else by_task.get(request.task)
        if model is None:
            skipped[f"no --model supports {TASK_WORDS[request.task]}"] += 1
        elif request.tokens > MAX_SENT_TOKENS:
            skipped[f"they have over {MAX_SENT_TOKENS:,} tokens"] += 1
        else:
            # A chat has one prompt, so several are sent as one.
            lengths = request.lengths if request.task == "embed" else (request.tokens,)
            at_ms = request.at_ms / plan.speed
            requests.append(structs.replace(request, at_ms=at_ms, model=model, lengths=lengths))
    if (tenants := plan.shapes.tenants) and not any(request.tenant for request in requests):
        drawn = random.Random(plan.seed).choices([*tenants], [*tenants.values()], k=len(requests))
        for request, tenant in zip(requests, drawn, strict=True):
            request.tenant, request.workload = tenant, f"{tenant}/{request.workload}"
    result.notes += plan.trace.notes
    result.notes += [f"{count:,} requests are not sent: {why}." for why, count in skipped.items()]
    if not requests:
        raise SetupError(result.notes[-1])
    return requests


def _notes(generator: LoadGenerator) -> list[str]:
    notes = [
        f"The first {quoted(kind)} said: {quoted(message)}"
        for kind, message in generator.errors.items()
        if message
    ]
    if generator.late_ms and (late_ms := np.percentile(generator.late_ms, 99)) > LATE_MS:
        notes.append(
            f"The load generator sent 1% of the requests over {late_ms:,.0f} ms late. "
            "Their latency includes that delay."
        )
    for name, client in generator.clients.items():
        if not client.supports_ignore_eos:
            notes.append(f"{name} does not accept ignore_eos, so its answers may end early.")
    return notes


async def _sweep(
    generator: LoadGenerator, source: RequestSource, target_ms: float, result: Benchmark
) -> None:
    """Finds the highest concurrency that meets the latency target."""

    async def measure(concurrency: int) -> None:
        log.info("measuring concurrency %d", concurrency)
        run = generator.closed_loop(source(), concurrency, result.plan.seconds, min_requests=3)
        runs[concurrency] = outcomes = sorted(await run, key=lambda each: each.request.at_ms)
        # The clients' first requests all arrive together, so they count for rates, not latency.
        steady = outcomes[concurrency:] or outcomes
        rates, times = summarize(outcomes), summarize(steady)
        summary = structs.replace(rates, **{name: getattr(times, name) for name in LATENCIES})
        good = fmean(each.status == OK and each.first_ms <= target_ms for each in steady)
        goodput = good * rates.requests / rates.seconds
        levels[concurrency] = SweepLevel(concurrency, good >= ATTAINMENT, goodput, summary)

    runs: dict[int, list[Outcome]] = {}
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
    result.sweep = Sweep(target_ms, ordered, levels.get(low), high < inf, is_whole)
    result.outcomes = runs[low or 1]
    result.notes += [] if is_whole else ["The sweep was interrupted before its end."]


def _bracket(levels: dict[int, SweepLevel]) -> tuple[int, float]:
    high = min((n for n, level in levels.items() if not level.meets_target), default=inf)
    return max((n for n in levels if n < high), default=0), high
