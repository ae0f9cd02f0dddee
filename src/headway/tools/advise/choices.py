"""A setting that the search can try, as the configuration that it stands for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headway.config import BUILT_IN_TIERS, WorkerConfig, build_config
from headway.scheduling.admission import MIN_WAIT_MS
from headway.telemetry.profile import Profile
from headway.tools.advise.facts import INTERACTIVE, LONGEST_MS, Facts
from headway.tools.advise.targets import Target
from headway.tools.advise.verdicts import window_for
from headway.tools.simulate.setting import Setting
from headway.tools.tiers import tier_name

BULK_MS = 60_000  # a budget from which work ranks last


@dataclass(frozen=True)
class Choice:
    workers: int
    window: float = 0  # the part of its window that a batch-ready workload waits
    budget: float = 1  # times the model's usual token budget
    prefill: int = 0  # how many of the workers do nothing else
    is_ranked: bool = True  # tiers weigh more as they are more urgent, and not all alike


@dataclass(frozen=True)
class Aim:
    facts: Facts
    target: Target
    may_wait: bool


def configuration(choice: Choice, aims: Mapping[str, Aim], profile: Profile) -> dict[str, Any]:
    models: dict[str, dict[str, Any]] = {}
    for name, model in profile.models.items():
        budget = max(round(choice.budget * model.max_batch_tokens), 1)
        models[name] = {"source": model.source, "max_batch_tokens": budget}
        models[name]["max_batch_size"] = model.max_batch_size
        models[name] |= {"quantization": "int8"} if model.dtype == "int8" else {}
    tiers = {tier_name(name): _tier(choice, aim) for name, aim in aims.items()}
    return {"models": models, "tiers": tiers, "workers": {"main": {"lanes": profile.lanes}}}


def setting_of(choice: Choice, aims: Mapping[str, Aim], profile: Profile) -> Setting:
    config = build_config(configuration(choice, aims, profile))
    split = pools(choice, profile).values() if choice.prefill else ()
    own = tuple(WorkerConfig.model_construct(**pool) for pool in split)
    return Setting(profile, config, choice.workers, pools=own)


def pools(choice: Choice, profile: Profile) -> dict[str, dict[str, Any]]:
    """Its `[workers]`."""
    counts = {"prefill": choice.prefill, "decode": choice.workers - choice.prefill}
    split = {role: {"role": role, "replicas": count} for role, count in counts.items()}
    tables = split if choice.prefill else {"main": {"replicas": choice.workers}}
    return {name: {"lanes": profile.lanes, **table} for name, table in tables.items()}


def _tier(choice: Choice, aim: Aim) -> dict[str, Any]:
    facts, target_ms = aim.facts, min(round(aim.target.ms), LONGEST_MS)
    is_live = facts.streaming or facts.urgent or facts.target_ms <= INTERACTIVE.first_output_ms
    rank = "interactive" if is_live else "bulk" if facts.target_ms >= BULK_MS else "standard"
    tier: dict[str, Any] = {
        "weight": BUILT_IN_TIERS[rank if choice.is_ranked else "standard"].weight,
        "window_ms": round(choice.window * window_for(facts)) if aim.may_wait else 0,
        "first_output_ms": max(target_ms, 1),
    }
    if facts.streaming:
        tier["gap_ms"] = min(round(aim.target.gap_ms), LONGEST_MS)
    if target_ms > MIN_WAIT_MS:  # it would rather wait than be refused
        tier["max_queue_ms"] = target_ms
    return tier | ({"max_batch_size": 1} if facts.isolated else {})
