"""Each workload's latency target, and the share of its requests that met it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

import numpy as np
from msgspec import structs

from headway.tools.advise.facts import INTERACTIVE, WorkloadFacts
from headway.tools.advise.verdicts import Workload
from headway.tools.number_formats import duration
from headway.tools.outcomes import OK, Outcome, grouped
from headway.tools.simulate.fleet import simulate
from headway.tools.simulate.scenario import Scenario
from headway.tools.traces.requests import Request

ATTAINMENT = 0.95  # of a workload's requests
MARGIN = 0.01  # beyond that, for the simulator's own error
RELAX_FACTOR = 2  # times the latency on an idle worker
MAX_SAMPLED, SPACING_MS = 300, 10**8


@dataclass(frozen=True)
class Target:
    facts: WorkloadFacts
    may_wait: bool  # for a batching window
    ms: float  # for the first output of a stream, and else for the whole answer
    gap_ms: float
    relaxed: str = ""  # the reason, if no number of workers could meet the original target

    def latency_ms(self, outcome: Outcome) -> float:
        if outcome.status != OK:
            return inf
        return outcome.first_ms if self.facts.streaming else outcome.total_ms

    def is_met(self, outcome: Outcome) -> bool:
        return self.latency_ms(outcome) <= self.ms and (outcome.gap_ms or 0) <= self.gap_ms


def target_of(workload: Workload, requests: Sequence[Request], scenario: Scenario) -> Target:
    """Relaxes a target that the device cannot meet, so that the search can still size it."""
    facts, may_wait = workload.facts, workload.verdict == "batch-ready"
    max_gap_ms = INTERACTIVE.gap_ms if facts.streaming else inf
    target = Target(facts, may_wait, facts.target_ms, max_gap_ms)
    sampled = requests[:: len(requests) // MAX_SAMPLED + 1]
    apart = [structs.replace(each, at_ms=SPACING_MS * n) for n, each in enumerate(sampled)]
    alone = simulate(scenario, apart).outcomes
    times = [(target.latency_ms(each), each.gap_ms or 0) for each in alone]
    own_ms, gap_ms = np.quantile(times, ATTAINMENT + MARGIN, axis=0, method="higher").tolist()
    if own_ms > target.ms:
        why = f"on an idle worker, the slowest requests take {duration(own_ms)}"
        ms = RELAX_FACTOR * own_ms
        target = replace(target, ms=ms, relaxed=f"{why}. The target is now {duration(ms)}")
    if gap_ms > target.gap_ms:
        why = f"on an idle worker, tokens are {duration(gap_ms)} apart. The target is twice that"
        target = replace(target, gap_ms=RELAX_FACTOR * gap_ms, relaxed=target.relaxed or why)
    return target


def attainment(outcomes: Iterable[Outcome], targets: Mapping[str, Target]) -> dict[str, float]:
    """The share of each workload's requests that met its target."""
    groups = grouped(outcomes).items()
    return {name: sum(map(targets[name].is_met, own)) / len(own) for name, own in groups}
