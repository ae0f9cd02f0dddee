"""`headway advise`: a verdict for each workload, a capacity plan, and other ways to save."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np
import tomli_w
from msgspec import Struct, structs

from headway.scheduling.blocks import BLOCK
from headway.telemetry.profile import Profile
from headway.tools.advise.facts import FactsByWorkload, facts_of
from headway.tools.advise.search import (
    Candidate,
    ConfigSearch,
    Target,
    Trial,
    configuration,
    pools,
    scenario_of,
    target_of,
)
from headway.tools.advise.verdicts import Workload, judge, measure, window_for
from headway.tools.number_formats import counted, percent
from headway.tools.simulate.baselines import NO_BATCHING
from headway.tools.simulate.fleet import least_ms
from headway.tools.simulate.scenario import Scenario, assign_models
from headway.tools.traces.requests import Request, Trace, group_by

HOUR_S = 3600
NOTABLE = 0.2
TAIL_INPUTS, TAIL_WORK = 0.05, 0.3
NEAR_SHARE = 0.8


class TraceCost(Struct):
    workers: int
    is_enough: bool  # whether the workers meet the targets, which may have been relaxed
    per_million_tokens: float  # with every worker paid for the whole time
    per_million_tokens_if_full: float  # paying only for the time that they compute


@dataclass(frozen=True)
class CapacityPlan:
    targets: dict[str, Target]
    best: Trial
    unbatched: Trial  # with as many workers as `best`
    cost: TraceCost
    unbatched_cost: TraceCost  # with as many workers as it needs to meet the targets
    config: dict[str, Any]
    suggestions: list[str]
    growth: Callable[[], dict[float, Trial]]  # lazy, since only the HTML report needs it
    profile: Profile

    def toml(self) -> str:
        lines = [
            "Each workload has a tier, which its requests name in the x-headway-tier header.",
            "A tenant that you add must list the tiers that it uses in allowed_tiers.",
            f"This configuration was simulated on {self.profile.device!r}, with:",
        ]
        for name, model in self.profile.models.items():
            cache = f", a KV cache of {model.kv_blocks * BLOCK:,}" if model.generates else ""
            lines.append(f"  {name!r} in {model.dtype!r}: up to {model.max_length:,} tokens{cache}")
        text = f"{_comment(lines)}\n{tomli_w.dumps(self.config)}"
        if (workers := self.best.candidate.workers) == 1:
            return text
        tables = {"cluster": {"ray": "auto"}, "workers": pools(self.best.candidate, self.profile)}
        head = f"This file starts one worker. For all {workers}, replace [workers.main] with:"
        return f"{text}\n{_comment([head, *tomli_w.dumps(tables).splitlines()])}"


@dataclass
class Advice:
    trace: Trace
    price: float  # of a worker-hour
    workloads: list[Workload]
    notes: list[str]
    plan: CapacityPlan | None = None  # None if no request can be simulated
    left_out: dict[str, int] = field(default_factory=dict)  # requests, by the reason


def advise(
    trace: Trace, given: FactsByWorkload, profile: Profile, window_ms: float | None, price: float
) -> Advice:
    groups, span_ms = group_by(trace.requests, attrgetter("workload")), 1000 * trace.span_s
    advice = Advice(trace, price, [], list(trace.notes))
    for name, requests in groups.items():
        facts = facts_of(name, requests, given)
        measures = measure(requests, span_ms, window_for(facts) if window_ms is None else window_ms)
        advice.workloads.append(judge(name, facts, measures, span_ms))
    baseline = scenario_of(Candidate(1), {}, profile)
    requests = assign_models(trace.requests, baseline, advice.notes)
    servable = [request for request in requests if baseline.lengths(request)]
    advice.left_out["too long for the model"] = len(requests) - len(servable)
    advice.left_out["of a kind that was not simulated"] = len(trace.requests) - len(requests)
    advice.plan = _plan(servable, advice, profile) if servable else None
    return advice


def _plan(requests: list[Request], advice: Advice, profile: Profile) -> CapacityPlan:
    used = {request.model for request in requests}
    models = {name: model for name, model in profile.models.items() if name in used}
    profile = structs.replace(profile, models=models)
    baseline = scenario_of(Candidate(1), {}, profile)
    groups = group_by(requests, attrgetter("workload"))
    simulated = [each for each in advice.workloads if each.name in groups]
    targets = {each.name: target_of(each, groups[each.name], baseline) for each in simulated}
    search = ConfigSearch(requests, targets, profile)
    best = search.best()
    return CapacityPlan(
        targets,
        best,
        search.check(best.candidate, NO_BATCHING),
        _cost(best, advice),
        _cost(search.unbatched(best.candidate), advice),
        configuration(best.candidate, targets, profile),
        [
            *_suggest_caching(advice.workloads, best),
            *_suggest_routing(baseline, requests),
            *_suggest_quantization(baseline, best),
            *_suggest_fallback(best, search.trials),
        ],
        partial(search.growth, best.candidate),
        profile,
    )


def _cost(trial: Trial, advice: Advice) -> TraceCost:
    ended_s = max((each.request.at_ms + each.total_ms for each in trial.served), default=0) / 1000
    paid_s = trial.workers * max(advice.trace.span_s, ended_s) * trial.share
    per_second = advice.price / HOUR_S * 1e6 / trial.tokens
    computed_s = trial.run.busy_ms / 1000
    return TraceCost(trial.workers, trial.meets, paid_s * per_second, computed_s * per_second)


def _comment(lines: list[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def _suggest_caching(workloads: Sequence[Workload], best: Trial) -> Iterator[str]:
    prompts = [each.measures for each in workloads if each.measures.task == "generate"]
    reused = sum((each.prefix_reuse or 0) * each.input_tokens for each in prompts)
    served = [each for each in best.served if each.output]
    hits = sum([each.cached for each in served]) / max(sum([each.tokens for each in served]), 1)
    if not reused and served:
        yield "The trace does not show shared prefixes. If prompts have them, the cost is lower."
    elif reused and (reuse := reused / sum(each.input_tokens for each in prompts)) >= NOTABLE:
        fix = "A larger KV cache would hit more."
        if best.workers > 1:
            fix = "Sending each conversation to one worker would hit more."
        found = f"{percent(reuse)} of prompt tokens repeat; the prefix cache hits {percent(hits)}."
        yield f"{found} {fix}" if hits < NEAR_SHARE * reuse else f"{found} Keep the cache on."


def _suggest_routing(scenario: Scenario, requests: Sequence[Request]) -> Iterator[str]:
    costs = np.sort([least_ms(scenario, each) / len(each.lengths) for each in requests])
    longest = costs[len(costs) - int(TAIL_INPUTS * len(costs)) :].sum() / max(costs.sum(), 1e-9)
    if longest >= TAIL_WORK:
        yield (
            f"The costliest {percent(TAIL_INPUTS)} of inputs take {percent(longest)} of the work. "
            "Routing them to workers of their own, or to a smaller model, would free the rest."
        )


def _suggest_quantization(scenario: Scenario, best: Trial) -> Iterator[str]:
    work_ms = sum([least_ms(scenario, each.request) for each in best.served])
    fixed = 1 - work_ms / max(best.run.busy_ms, 1e-9)
    for name, model in scenario.profile.models.items():
        if model.generates and model.dtype != "int8" and fixed >= 2 * NOTABLE:
            yield (
                f"{percent(fixed)} of device time is the fixed cost of a step, which is mostly "
                f"reading weights. In int8, {name} has fewer bytes to read: profile it that way."
            )


def _suggest_fallback(best: Trial, trials: Sequence[Trial]) -> Iterator[str]:
    near = [
        (trial.workers, trial.worst)
        for trial in trials
        if trial.workers < best.workers and trial.worst >= NEAR_SHARE and not trial.meets
    ]
    if near:
        workers, worst = min(near)
        spared = counted(best.workers - workers, "worker")
        yield (
            f"With {counted(workers, 'worker')}, {percent(worst)} of the worst workload meets its "
            f"target at the peak. A fallback for the rest could replace {spared}."
        )
