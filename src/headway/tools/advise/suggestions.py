"""Suggestions other than batching: caching, routing, quantization and fallback."""

from collections.abc import Iterator, Sequence

import numpy as np

from headway.tools.advise.search import Trial
from headway.tools.advise.verdicts import Workload
from headway.tools.number_formats import counted, percent
from headway.tools.simulate.fleet import least_ms
from headway.tools.simulate.scenario import Scenario
from headway.tools.traces.requests import Request

NOTABLE = 0.2
TAIL_INPUTS, TAIL_WORK = 0.05, 0.3
NEAR_SHARE = 0.8


def caching(workloads: Sequence[Workload], best: Trial) -> Iterator[str]:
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


def routing(scenario: Scenario, requests: Sequence[Request]) -> Iterator[str]:
    costs = np.sort([least_ms(scenario, each) / len(each.lengths) for each in requests])
    longest = costs[len(costs) - int(TAIL_INPUTS * len(costs)) :].sum() / max(costs.sum(), 1e-9)
    if longest >= TAIL_WORK:
        yield (
            f"The costliest {percent(TAIL_INPUTS)} of inputs take {percent(longest)} of the work. "
            "Routing them to workers of their own, or to a smaller model, would free the rest."
        )


def quantization(scenario: Scenario, best: Trial) -> Iterator[str]:
    work_ms = sum([least_ms(scenario, each.request) for each in best.served])
    fixed = 1 - work_ms / max(best.run.busy_ms, 1e-9)
    for name, model in scenario.profile.models.items():
        if model.generates and model.dtype != "int8" and fixed >= 2 * NOTABLE:
            yield (
                f"{percent(fixed)} of device time is the fixed cost of a step, which is mostly "
                f"reading weights. In int8, {name} has fewer bytes to read: profile it that way."
            )


def fallback(best: Trial, trials: Sequence[Trial]) -> Iterator[str]:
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
