"""A run of `headway advise`."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import tomli_w
from msgspec import structs

from headway.scheduling.blocks import BLOCK
from headway.telemetry.profile import Profile
from headway.tools.advise import levers
from headway.tools.advise.choices import Aim, Choice, configuration, pools, setting_of
from headway.tools.advise.facts import Facts, Given, facts_of
from headway.tools.advise.measures import Measures, measure
from headway.tools.advise.search import Search, Trial
from headway.tools.advise.targets import target_of
from headway.tools.advise.verdicts import Verdict, judge, window_for
from headway.tools.simulate.plain import NO_BATCHING
from headway.tools.simulate.setting import Setting, placed
from headway.tools.traces.requests import Request, Trace


@dataclass(frozen=True)
class Workload:
    name: str
    facts: Facts
    measures: Measures
    verdict: Verdict


@dataclass(frozen=True)
class Plan:
    aims: dict[str, Aim]
    best: Trial
    unbatched: Trial  # with as many workers as that needs
    unbatched_alike: Trial  # with as many as the best has
    trials: list[Trial]
    config: dict[str, Any]
    levers: list[str]
    growth: Callable[[], dict[float, Trial]]  # it is simulated only if asked for
    profile: Profile

    def toml(self) -> str:
        lines = [
            "Each workload has a tier, which its requests name in the x-headway-tier header.",
            "A tenant that you add must list those that it uses in allowed_tiers.",
            f"It was simulated on {self.profile.device!r}, with:",
        ]
        for name, model in self.profile.models.items():
            cache = f", a KV cache of {model.kv_blocks * BLOCK:,}" if model.generates else ""
            lines.append(f"  {name!r} in {model.dtype!r}: up to {model.max_length:,} tokens{cache}")
        text = f"{_comment(lines)}\n{tomli_w.dumps(self.config)}"
        if (workers := self.best.choice.workers) == 1:
            return text
        tables = {"cluster": {"ray": "auto"}, "workers": pools(self.best.choice, self.profile)}
        head = f"That is one worker. For all {workers}, put these in place of [workers.main]:"
        return f"{text}\n{_comment([head, *tomli_w.dumps(tables).splitlines()])}"


@dataclass
class Advice:
    trace: Trace
    workloads: list[Workload]
    notes: list[str] = field(default_factory=list)
    plan: Plan | None = None  # if any of it can be simulated
    too_long: int = 0  # requests
    unplaced: int = 0  # that the profile has no model for


def advise(
    trace: Trace, given: Mapping[str, Given], profile: Profile, window_ms: float | None
) -> Advice:
    groups, span_ms = _by_workload(trace.requests), 1000 * trace.span_s
    advice = Advice(trace, [], list(trace.notes))
    for name, requests in groups.items():
        facts = facts_of(name, requests, given)
        measures = measure(requests, span_ms, window_for(facts) if window_ms is None else window_ms)
        advice.workloads.append(Workload(name, facts, measures, judge(facts, measures, span_ms)))
    bare = setting_of(Choice(1), {}, profile)
    requests = placed(trace.requests, bare, advice.notes)
    servable = [request for request in requests if bare.lengths(request)]
    advice.unplaced = len(trace.requests) - len(requests)
    advice.too_long = len(requests) - len(servable)
    advice.plan = _plan(servable, advice.workloads, bare) if servable else None
    return advice


def _plan(requests: list[Request], workloads: list[Workload], bare: Setting) -> Plan:
    groups, profile = _by_workload(requests), bare.profile
    used = {request.model for request in requests}
    profile = structs.replace(
        profile, models={n: m for n, m in profile.models.items() if n in used}
    )
    aims = {
        each.name: Aim(
            each.facts,
            target_of(each.facts, groups[each.name], bare),
            may_wait=each.verdict.name == "batch-ready",
        )
        for each in workloads
        if each.name in groups
    }
    search = Search(requests, aims, profile)
    best = search.best()
    prompts = [each.measures for each in workloads if each.measures.task == "generate"]
    reused = sum((each.prefix_reuse or 0) * each.input_tokens for each in prompts)
    reuse = reused / sum(each.input_tokens for each in prompts) if reused else None
    return Plan(
        aims,
        best,
        search.unbatched(best.choice),
        search.check(best.choice, NO_BATCHING),
        search.trials,
        configuration(best.choice, aims, profile),
        [
            *levers.caching(reuse, best),
            *levers.routing(bare, requests),
            *levers.quantization(bare, requests, best),
            *levers.fallback(best, search.trials),
        ],
        partial(search.growth, best.choice),
        profile,
    )


def _comment(lines: list[str]) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in lines)


def _by_workload(requests: list[Request]) -> dict[str, list[Request]]:
    """The largest first."""
    groups = defaultdict(list)
    for request in requests:
        groups[request.workload].append(request)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))
