"""The candidates that the search tries, and the configuration that each one stands for."""

from collections.abc import Mapping
from dataclasses import dataclass

from headway.config import BUILT_IN_TIERS, WorkerConfig, build_config
from headway.config.validation import Table
from headway.scheduling.admission import MIN_WAIT_MS
from headway.telemetry.profile import Profile
from headway.tools.advise.facts import INTERACTIVE, MAX_BUDGET_MS, WorkloadFacts
from headway.tools.advise.targets import Target
from headway.tools.advise.verdicts import window_for
from headway.tools.simulate.scenario import Scenario
from headway.tools.traces.workloads import tier_name

BULK_MS = 60_000  # a budget at least this long gets the bulk tier's weight


@dataclass(frozen=True)
class Candidate:
    workers: int
    window: float = 0  # the fraction of its window that a batch-ready workload waits
    budget: float = 1  # times the model's usual token budget
    prefill: int = 0  # how many of the workers are prefill-only
    is_ranked: bool = True  # urgent tiers get higher weights; if False, weights are equal


@dataclass(frozen=True)
class Goal:
    facts: WorkloadFacts
    target: Target
    may_wait: bool


def configuration(candidate: Candidate, goals: Mapping[str, Goal], profile: Profile) -> Table:
    models: dict[str, Table] = {}
    for name, model in profile.models.items():
        budget = max(round(candidate.budget * model.max_batch_tokens), 1)
        models[name] = {"source": model.source, "max_batch_tokens": budget}
        models[name]["max_batch_size"] = model.max_batch_size
        models[name] |= {"quantization": "int8"} if model.dtype == "int8" else {}
    tiers = {tier_name(name): _tier(candidate, goal) for name, goal in goals.items()}
    return {"models": models, "tiers": tiers, "workers": {"main": {"lanes": profile.lanes}}}


def scenario_of(candidate: Candidate, goals: Mapping[str, Goal], profile: Profile) -> Scenario:
    config = build_config(configuration(candidate, goals, profile))
    split = pools(candidate, profile).values() if candidate.prefill else ()
    own = tuple(WorkerConfig.model_construct(**pool) for pool in split)
    return Scenario(profile, config, candidate.workers, pools=own)


def pools(candidate: Candidate, profile: Profile) -> dict[str, Table]:
    """The candidate's `[workers]` tables."""
    counts = {"prefill": candidate.prefill, "decode": candidate.workers - candidate.prefill}
    split = {role: {"role": role, "replicas": count} for role, count in counts.items()}
    tables = split if candidate.prefill else {"main": {"replicas": candidate.workers}}
    return {name: {"lanes": profile.lanes, **table} for name, table in tables.items()}


def _tier(candidate: Candidate, goal: Goal) -> Table:
    facts, target_ms = goal.facts, min(round(goal.target.ms), MAX_BUDGET_MS)
    is_live = facts.streaming or facts.urgent or facts.target_ms <= INTERACTIVE.first_output_ms
    rank = "interactive" if is_live else "bulk" if facts.target_ms >= BULK_MS else "standard"
    tier: Table = {
        "weight": BUILT_IN_TIERS[rank if candidate.is_ranked else "standard"].weight,
        "window_ms": round(candidate.window * window_for(facts)) if goal.may_wait else 0,
        "first_output_ms": max(target_ms, 1),
    }
    if facts.streaming:
        tier["gap_ms"] = min(round(goal.target.gap_ms), MAX_BUDGET_MS)
    if target_ms > MIN_WAIT_MS:  # queue for the whole budget before refusing
        tier["max_queue_ms"] = target_ms
    return tier | ({"max_batch_size": 1} if facts.isolated else {})
