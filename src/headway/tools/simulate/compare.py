"""`headway simulate`: compares Headway's scheduler with baseline policies on a trace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from msgspec import structs

from headway.errors import SetupError, quoted
from headway.tools.number_formats import duration
from headway.tools.outcomes import Summary, by_workload, summarize
from headway.tools.simulate.baselines import NO_BATCHING, Policy
from headway.tools.simulate.fleet import simulate
from headway.tools.simulate.scenario import Scenario, assign_models
from headway.tools.traces.requests import Request, Trace, asked_tier

HEADWAY = "Headway"
CAPS = (1, 4, 8, 16, 32, 64, 128, 256)
SWEPT_REQUESTS, MAX_NOTED = 1000, 8


class PolicySummary(Summary, kw_only=True):
    busy: float  # the fraction of the time that the devices computed
    mean_batch: float
    padding: float  # as a fraction of the input tokens computed
    workloads: dict[str, Summary]


@dataclass(frozen=True)
class PolicyComparison:
    trace: Trace
    scenario: Scenario
    requests: list[Request]
    policies: dict[str, PolicySummary]
    caps: dict[int, PolicySummary]
    notes: list[str]


def compare(
    trace: Trace, scenario: Scenario, baseline: Policy, speed: float, *, sweeps: bool
) -> PolicyComparison:
    notes = list(trace.notes)
    requests = assign_models(trace.requests, scenario, notes)
    if not requests:
        raise SetupError(f"{notes[-1]} Give a --model or a --profile that suits the trace.")
    notes += _demotions(requests, scenario)
    for request in requests:
        request.at_ms /= speed
    policies = {
        HEADWAY: None,
        "No batching": NO_BATCHING,
        f"Static batches of {baseline.size}": Policy(baseline.size, inf),
        f"FIFO window of {duration(baseline.window_ms)}": baseline,
    }
    results = {name: _summary(scenario, requests, policy) for name, policy in policies.items()}
    caps = {}
    if sweeps:
        period = _densest(requests, SWEPT_REQUESTS * scenario.workers)
        if len(period) < len(requests):
            notes.append(f"The sweep of the cap uses the densest {len(period):,} requests.")
        caps = {cap: _summary(replace(scenario, batch_cap=cap), period, None) for cap in CAPS}
    return PolicyComparison(trace, scenario, requests, results, caps, notes)


def _demotions(requests: Sequence[Request], scenario: Scenario) -> list[str]:
    tiers = ((asked_tier(r, scenario.config.tiers), scenario.flow(r)[1].name) for r in requests)
    counts = Counter((asked, given) for asked, given in tiers if asked not in ("", given))
    return [
        f"{count:,} requests ask for the tier {quoted(asked)} and get {given}: it is not "
        "configured, or not among their tenant's allowed_tiers."
        for (asked, given), count in counts.most_common(MAX_NOTED)
    ]


def _summary(
    scenario: Scenario, requests: Sequence[Request], policy: Policy | None
) -> PolicySummary:
    run = simulate(scenario, requests, policy)
    summary = summarize(run.outcomes)
    return PolicySummary(
        **structs.asdict(summary),
        busy=min(run.busy_ms / 1000 / summary.seconds / scenario.workers, 1),
        mean_batch=run.rows / max(run.batches, 1),
        padding=run.padding / max(run.padding + sum([each.tokens for each in run.outcomes]), 1),
        workloads=by_workload(run.outcomes),
    )


def _densest(requests: Sequence[Request], count: int) -> Sequence[Request]:
    starts = range(len(requests) - count + 1)
    start = min(starts, key=lambda n: requests[n + count - 1].at_ms - requests[n].at_ms, default=0)
    return requests[start : start + count]
