"""What each workload must get, and whether a run gave it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

import numpy as np
from msgspec import structs

from headway.tools.advise.facts import INTERACTIVE, Facts
from headway.tools.outcomes import OK, Outcome, grouped
from headway.tools.simulate.fleet import simulate
from headway.tools.simulate.setting import Setting
from headway.tools.traces.requests import Request
from headway.tools.words import duration

WITHIN = 0.95  # of a workload's requests
MARGIN = 0.01  # beyond that, for the simulator's own error
EASED = 2  # times what it takes alone
MAX_SAMPLED, APART_MS = 300, 10**8


@dataclass(frozen=True)
class Target:
    ms: float
    streams: bool  # so that it is for the first output
    gap_ms: float = inf
    eased: str = ""  # why, if no number of workers could meet it as it was asked

    def latency_ms(self, outcome: Outcome) -> float:
        if outcome.status != OK:
            return inf
        return outcome.first_ms if self.streams else outcome.total_ms

    def is_met(self, outcome: Outcome) -> bool:
        return self.latency_ms(outcome) <= self.ms and (outcome.gap_ms or 0) <= self.gap_ms


def target_of(facts: Facts, requests: Sequence[Request], setting: Setting) -> Target:
    """One that this device cannot meet is eased, so that there is still something to size for."""
    target = Target(
        facts.target_ms, facts.streaming, INTERACTIVE.gap_ms if facts.streaming else inf
    )
    sampled = requests[:: len(requests) // MAX_SAMPLED + 1]
    apart = [structs.replace(each, at_ms=APART_MS * n) for n, each in enumerate(sampled)]
    alone = simulate(setting, apart).outcomes
    times = [(target.latency_ms(each), each.gap_ms or 0) for each in alone]
    own_ms, gap_ms = np.quantile(times, WITHIN + MARGIN, axis=0, method="higher").tolist()
    if own_ms > target.ms:
        why = f"even alone, its slowest requests take {duration(own_ms)}"
        target = replace(
            target, ms=EASED * own_ms, eased=f"{why}. It is sized for {duration(EASED * own_ms)}"
        )
    if gap_ms > target.gap_ms:
        why = f"even alone, it has {duration(gap_ms)} between tokens. It is sized for twice that"
        target = replace(target, gap_ms=EASED * gap_ms, eased=target.eased or why)
    return target


def attainment(outcomes: Iterable[Outcome], targets: Mapping[str, Target]) -> dict[str, float]:
    """By workload."""
    return {
        name: sum(map(targets[name].is_met, own)) / len(own)
        for name, own in grouped(outcomes, lambda request: request.workload).items()
    }
