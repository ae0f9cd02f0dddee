"""A run of `headway bench`."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import cycle, islice, takewhile

import numpy as np
from msgspec import structs

from headway.errors import SetupError, quoted
from headway.tools.bench import traffic
from headway.tools.bench.driving import MAX_REQUESTS, Driver, Server, connected
from headway.tools.bench.sweep import Sweep, sweep
from headway.tools.outcomes import Outcome
from headway.tools.traces.naming import TASK_WORDS
from headway.tools.traces.requests import Request, Trace

LATE_MS = 20
MAX_SENT_TOKENS = 2_000_000  # of one request


@dataclass(frozen=True)
class Plan:
    shapes: traffic.Shapes
    seconds: float
    most: int = MAX_REQUESTS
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


@dataclass
class Benchmark:
    plan: Plan
    models: dict[str, str]  # with their tasks
    outcomes: list[Outcome] = field(default_factory=list)  # of a sweep, those at its knee
    sweep: Sweep | None = None
    notes: list[str] = field(default_factory=list)


async def bench(server: Server, plan: Plan) -> Benchmark:
    async with connected(server) as driver:
        result = Benchmark(plan, {name: each.task for name, each in driver.endpoints.items()})
        try:
            await _drive(driver, plan, result)
        except asyncio.CancelledError:
            if not driver.outcomes:
                raise
            result.outcomes = driver.outcomes
            result.notes.append("It was interrupted; requests that were under way are left out.")
        result.notes += _notes(driver)
        return result


async def _drive(driver: Driver, plan: Plan, result: Benchmark) -> None:
    def supply() -> Iterator[Request]:
        made = map(structs.replace, cycle(recorded)) if recorded else None
        return islice(made or traffic.requests(plan.shapes, result.models, plan.seed), plan.most)

    def in_time(requests: Iterable[Request]) -> Iterator[Request]:
        return takewhile(lambda request: request.at_ms < 1000 * plan.seconds, requests)

    async def level(clients: int) -> list[Outcome]:
        runs[clients] = await driver.at_once(supply(), clients, plan.seconds, least=3)
        return runs[clients]

    recorded = _addressed(plan, result) if plan.trace else []
    runs: dict[int, list[Outcome]] = {}
    if plan.sweep_target_ms:
        result.sweep = found = await sweep(level, plan.sweep_target_ms)
        result.outcomes = runs[found.knee.concurrency if found.knee else 1]
        result.notes += [] if found.is_whole else ["It was interrupted before its last levels."]
    elif plan.rate:
        arrivals = traffic.poisson(supply(), plan.rate, plan.burst, plan.seed)
        result.outcomes = await driver.on_schedule(in_time(arrivals))
    elif recorded and not plan.concurrency:
        result.outcomes = await driver.on_schedule(in_time(recorded[: plan.most]))
    else:
        result.outcomes = await driver.at_once(supply(), plan.concurrency or 1, plan.seconds)


def _addressed(plan: Plan, result: Benchmark) -> list[Request]:
    """Each goes to the model that it names, or else to the first that does its task."""
    assert plan.trace
    models, skipped, requests = result.models, Counter[str](), []
    by_task = {task: model for model, task in reversed(models.items())}
    for request in plan.trace.requests:
        model = (
            request.model
            if models.get(request.model) == request.task
            else by_task.get(request.task)
        )
        if model is None:
            skipped[f"no --model here does {TASK_WORDS[request.task]}"] += 1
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


def _notes(driver: Driver) -> list[str]:
    notes = [
        f"The first {quoted(kind)} said: {quoted(said)}"
        for kind, said in driver.errors.items()
        if said
    ]
    if driver.late_ms and (late_ms := np.percentile(driver.late_ms, 99)) > LATE_MS:
        notes.append(
            f"This machine sent 1% of the requests over {late_ms:,.0f} ms late, and that is "
            "counted in their latency."
        )
    for name, endpoint in driver.endpoints.items():
        if not endpoint.forces_length:
            notes.append(f"{name} does not take ignore_eos, so its answers may end early.")
    return notes
