"""Searching the simulator for the cheapest setting that meets each workload's latency target."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import accumulate
from math import ceil, inf

import numpy as np
from msgspec import structs

from headway.config import BUILT_IN_TIERS, WorkerConfig, build_config
from headway.config.validation import Table
from headway.scheduling.admission import MIN_WAIT_MS
from headway.telemetry.profile import Profile
from headway.tools.advise.facts import INTERACTIVE, MAX_BUDGET_MS, WorkloadFacts
from headway.tools.advise.verdicts import Workload, window_for
from headway.tools.number_formats import counted, duration
from headway.tools.outcomes import OK, Outcome, grouped
from headway.tools.simulate import fleet
from headway.tools.simulate.baselines import NO_BATCHING, Policy, prompt_ms
from headway.tools.simulate.replay import Run
from headway.tools.simulate.scenario import Scenario
from headway.tools.traces.requests import Request, tier_name

log = logging.getLogger(__name__)

ATTAINMENT = 0.95  # of a workload's requests
MARGIN = 0.01  # beyond that, for the simulator's own error
RELAX_FACTOR = 2  # times the latency on an idle worker
MAX_SAMPLED, SPACING_MS = 300, 10**8
BULK_MS = 60_000  # a budget at least this long gets the bulk tier's weight

MAX_WORKERS, MAX_SPLIT_WORKERS = 4096, 256
# Effort is counted in scheduler decisions, each about a quarter of a millisecond.
TRIAL_EFFORT, CHECK_EFFORT, INPUTS_PER_DECISION = 5000, 50_000, 6
MAX_CHECKS, GROWTH = 4, 1.25
PEAK_FLOOR = 0.8  # below this, quiet hours cannot make up for the peak
REQUIRED_SAVING = 0.97  # a variant must use less than this share of the best's device time
MULTIPLES = (0.5, 1, 1.5, 2, 3, 4, 6, 8)
VARIANTS = ({"window": 0.25}, {"window": 1}, {"budget": 0.5}, {"budget": 2}, {"is_ranked": False})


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
    alone = fleet.simulate(scenario, apart).outcomes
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


@dataclass(frozen=True)
class Candidate:
    workers: int
    window: float = 0  # the fraction of its window that a batch-ready workload waits
    budget: float = 1  # times the model's usual token budget
    prefill: int = 0  # how many of the workers are prefill-only
    is_ranked: bool = True  # urgent tiers get higher weights; if False, weights are equal


def configuration(candidate: Candidate, targets: Mapping[str, Target], profile: Profile) -> Table:
    models: dict[str, Table] = {}
    for name, model in profile.models.items():
        budget = max(round(candidate.budget * model.max_batch_tokens), 1)
        models[name] = {"source": model.source, "max_batch_tokens": budget}
        models[name]["max_batch_size"] = model.max_batch_size
        models[name] |= {"quantization": "int8"} if model.dtype == "int8" else {}
    tiers = {tier_name(name): _tier(candidate, target) for name, target in targets.items()}
    return {"models": models, "tiers": tiers, "workers": {"main": {"lanes": profile.lanes}}}


def scenario_of(candidate: Candidate, targets: Mapping[str, Target], profile: Profile) -> Scenario:
    config = build_config(configuration(candidate, targets, profile))
    split = pools(candidate, profile).values() if candidate.prefill else ()
    own = tuple(WorkerConfig.model_construct(**pool) for pool in split)
    return Scenario(profile, config, candidate.workers, pools=own)


def pools(candidate: Candidate, profile: Profile) -> dict[str, Table]:
    """The candidate's `[workers]` tables."""
    counts = {"prefill": candidate.prefill, "decode": candidate.workers - candidate.prefill}
    split = {role: {"role": role, "replicas": count} for role, count in counts.items()}
    tables = split if candidate.prefill else {"main": {"replicas": candidate.workers}}
    return {name: {"lanes": profile.lanes, **table} for name, table in tables.items()}


def _tier(candidate: Candidate, target: Target) -> Table:
    facts, target_ms = target.facts, min(round(target.ms), MAX_BUDGET_MS)
    is_live = facts.streaming or facts.urgent or facts.target_ms <= INTERACTIVE.first_output_ms
    rank = "interactive" if is_live else "bulk" if facts.target_ms >= BULK_MS else "standard"
    tier: Table = {
        "weight": BUILT_IN_TIERS[rank if candidate.is_ranked else "standard"].weight,
        "window_ms": round(candidate.window * window_for(facts)) if target.may_wait else 0,
        "first_output_ms": max(target_ms, 1),
    }
    if facts.streaming:
        tier["gap_ms"] = min(round(target.gap_ms), MAX_BUDGET_MS)
    if target_ms > MIN_WAIT_MS:  # queue for the whole budget before refusing
        tier["max_queue_ms"] = target_ms
    return tier | ({"max_batch_size": 1} if facts.isolated else {})


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    workers: int
    run: Run
    attainment: dict[str, float]  # by workload
    share: float  # the share of the trace's requests that was simulated

    @property
    def worst(self) -> float:
        return min(self.attainment.values(), default=1)

    @property
    def meets(self) -> bool:
        return self.worst >= ATTAINMENT

    @property
    def passes(self) -> bool:
        return self.worst >= ATTAINMENT + MARGIN

    @property
    def served(self) -> list[Outcome]:
        return [each for each in self.run.outcomes if each.status == OK]

    @property
    def tokens(self) -> int:
        return max(sum([each.tokens + each.output for each in self.served]), 1)


class ConfigSearch:
    """Tries candidates on the busiest period, then checks the best on the whole trace."""

    def __init__(
        self, requests: list[Request], targets: dict[str, Target], profile: Profile
    ) -> None:
        self._requests, self._targets = requests, targets
        self._scenario = partial(scenario_of, targets=targets, profile=profile)
        self.trials: list[Trial] = []
        scenario = self._scenario(Candidate(1))
        self._work_ms = [0.0, *accumulate(fleet.least_ms(scenario, each) for each in requests)]
        self._efforts = [0.0, *accumulate(_efforts(scenario, requests))]
        self._try = cache(self._trial)

    def best(self) -> Trial:
        """If the returned trial does not pass, no number of workers would."""
        longest_ms = self._requests[-1].at_ms + max(target.ms for target in self._targets.values())
        fewest = min(max(ceil(self._work_ms[-1] / longest_ms), 1), MAX_WORKERS)
        best = _fewest_workers(lambda workers: self._try(Candidate(workers)), fewest)
        for changes in VARIANTS:
            best = self._better(best, replace(best.candidate, **changes), fewest)
        return self._try_split_pools(self._confirmed(best, fewest), fewest)

    def check(self, candidate: Candidate, policy: Policy | None = None) -> Trial:
        if policy is None:
            log.info("checking %s on the whole trace", counted(candidate.workers, "worker"))
        return self._run(candidate, self._requests, self._efforts[-1] / CHECK_EFFORT, policy)

    def unbatched(self, best: Candidate) -> Trial:
        """The fewest workers that meet the targets with no batching."""
        return _fewest_workers(
            lambda workers: self.check(replace(best, workers=workers), NO_BATCHING), 1, best.workers
        )

    def growth(self, candidate: Candidate) -> dict[float, Trial]:
        """Simulates the busiest period at multiples of its request rate."""
        peak, excess = self._busiest(candidate)
        trials = {}
        for times in MULTIPLES:
            requests = [structs.replace(r, at_ms=r.at_ms / times) for r in peak]
            trials[times] = self._run(candidate, requests, excess)
            if trials[times].worst < PEAK_FLOOR:
                break
        return trials

    def _confirmed(self, best: Trial, fewest: int) -> Trial:
        """A backlog may outlast the period and need more workers; a brief peak may need fewer."""
        too_few = [each.workers for each in self.trials if each.worst < PEAK_FLOOR]
        low = max([n for n in too_few if n < best.workers], default=fewest - 1)
        checked = self.check(best.candidate)
        for _ in range(MAX_CHECKS - 1 if best.passes else 0):
            workers = checked.workers
            if not checked.meets:
                low = workers
                checked = self.check(replace(best.candidate, workers=ceil(GROWTH * workers)))
            elif workers - low > 1:
                middle = (low + workers) // 2
                fewer = self.check(replace(best.candidate, workers=middle))
                low, checked = (low, fewer) if fewer.passes else (middle, checked)
        return checked

    def _try_split_pools(self, best: Trial, fewest: int) -> Trial:
        """Tries prefill and decode pools with fewer workers. This must simulate every worker."""
        workers = best.workers - best.meets
        scenario = self._scenario(best.candidate)
        answered = [each for each in self._requests if each.output]
        if not answered or not max(fewest, 2) <= workers <= MAX_SPLIT_WORKERS or best.share < 1:
            return best
        prompts_ms = sum(fleet.least_ms(scenario, structs.replace(r, output=0)) for r in answered)
        prefill = min(max(round(workers * prompts_ms / self._work_ms[-1]), 1), workers - 1)
        log.info("trying %d prefill and %d decode workers", prefill, workers - prefill)
        split = self.check(replace(best.candidate, workers=workers, prefill=prefill))
        return split if split.passes else best

    def _better(self, best: Trial, candidate: Candidate, fewest: int) -> Trial:
        """Prefers fewer workers, and then less device time."""
        if self._scenario(candidate) == self._scenario(best.candidate):
            return best
        trial = self._try(candidate)
        if not trial.passes:
            return best
        fewer = candidate.workers - max(candidate.workers // 20, 1)
        if fewer >= fewest and (cheaper := self._try(replace(candidate, workers=fewer))).passes:
            return cheaper
        trial_ms, best_ms = (each.run.busy_ms / each.tokens for each in (trial, best))
        return trial if not best.passes or trial_ms < REQUIRED_SAVING * best_ms else best

    def _trial(self, candidate: Candidate) -> Trial:
        self.trials.append(self._run(candidate, *self._busiest(candidate)))
        return self.trials[-1]

    def _run(
        self, candidate: Candidate, part: list[Request], excess: float, policy: Policy | None = None
    ) -> Trial:
        """Workers are identical, so for a large trace only one in every `excess` is simulated."""
        stride = 1 if policy or candidate.prefill else max(round(excess), 1)
        run = fleet.simulate(self._scenario(candidate), part, policy, stride)
        share = len(run.outcomes) / len(self._requests)
        attained = attainment(run.outcomes, self._targets)
        return Trial(candidate, candidate.workers, run, attained, share)

    def _busiest(self, candidate: Candidate) -> tuple[list[Request], float]:
        """The requests of the busiest period, and their effort as a multiple of a trial's."""

        def load(period: slice) -> float:
            first, last = self._requests[period.start], self._requests[period.stop - 1]
            work_ms: float = self._work_ms[period.stop] - self._work_ms[period.start]
            return work_ms / max(last.at_ms - first.at_ms, 1)

        efforts, count = self._efforts, len(self._requests)
        effort = TRIAL_EFFORT * candidate.workers
        last_start = max(bisect_right(efforts, efforts[-1] - effort) - 1, 0)
        starts = range(0, last_start + 1, count // 1000 + 1)
        stops = (min(bisect_right(efforts, efforts[start] + effort), count) for start in starts)
        peak = max(map(slice, starts, stops), key=load)
        return self._requests[peak], (efforts[peak.stop] - efforts[peak.start]) / TRIAL_EFFORT


def _fewest_workers(trial: Callable[[int], Trial], least: int, guess: int = 1) -> Trial:
    """Doubles the workers until a trial passes, then bisects to within 5%."""
    low, best = least - 1, trial(max(least, guess))
    while not best.passes and best.workers < MAX_WORKERS:
        low = best.workers
        more = trial(min(2 * low, MAX_WORKERS))
        if not more.passes and best.workers >= len(best.run.outcomes) / best.share:
            return best  # with a worker for each request, more cannot help
        best = more
    while best.passes and (high := best.workers) - low > max(high // 20, 1):
        middle = trial((low + high) // 2)
        low, best = (low, middle) if middle.passes else (middle.workers, best)
    return best


def _efforts(scenario: Scenario, requests: Sequence[Request]) -> list[float]:
    plans, efforts = scenario.plans(), []
    for request in requests:
        lengths, plan = scenario.lengths(request) or [], plans[request.model]
        timing = scenario.profile.models[request.model].timing
        chunks = sum([prompt_ms(timing, 1, n) for n in lengths if request.output]) / plan.step_ms
        efforts.append(1 + 2 * chunks + bool(request.output) + len(lengths) / INPUTS_PER_DECISION)
    return efforts
