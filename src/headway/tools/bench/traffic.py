"""Synthetic traffic."""

import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from headway.tools.traces.requests import Request

TokenRange = tuple[int, int]


@dataclass(frozen=True)
class RequestShapes:
    tokens: TokenRange
    output: TokenRange
    inputs: int = 1
    tenants: Mapping[str, float] = field(default_factory=dict)  # tenant to traffic weight


def requests(shapes: RequestShapes, models: Mapping[str, str], seed: int) -> Iterator[Request]:
    """Yields requests forever, all at time zero. `models` maps model names to tasks."""
    rng, tenants = random.Random(seed), shapes.tenants or {"": 1}
    while True:
        model, task = rng.choice(list(models.items()))
        [tenant] = rng.choices(list(tenants), list(tenants.values()))
        count = shapes.inputs if task == "embed" else 1
        yield Request(
            0,
            tuple(rng.randint(*shapes.tokens) for _ in range(count)),
            output=rng.randint(*shapes.output) if task == "generate" else 0,
            task=task,
            workload="/".join(filter(None, [tenant, model * (len(models) > 1)])) or "all",
            tenant=tenant,
            model=model,
        )


def poisson(
    source: Iterator[Request], per_second: float, burst: int, seed: int
) -> Iterator[Request]:
    """Bursts arrive at random, each of `burst` requests at once."""
    rng, at_ms = random.Random(seed), 0.0
    for index, request in enumerate(source):
        if index and not index % burst:
            at_ms += rng.expovariate(per_second / burst / 1000)
        request.at_ms = at_ms
        yield request
