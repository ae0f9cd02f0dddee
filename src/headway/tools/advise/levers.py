"""Where something other than batching would do more."""

from collections.abc import Iterator, Sequence

import numpy as np

from headway.tools.advise.search import Trial
from headway.tools.outcomes import OK
from headway.tools.simulate.fleet import least_ms
from headway.tools.simulate.setting import Setting
from headway.tools.traces.requests import Request
from headway.tools.words import counted, percent

NOTABLE = 0.2
LONGEST_PART, THEIR_TIME = 0.05, 0.3
NEARLY = 0.8


def caching(reuse: float | None, best: Trial) -> Iterator[str]:
    served = [each for each in best.run.outcomes if each.status == OK and each.output]
    hits = sum([each.cached for each in served]) / max(sum([each.tokens for each in served]), 1)
    if reuse is None and served:
        yield "The trace does not show shared prefixes. If prompts have them, it will cost less."
    elif reuse is not None and reuse >= NOTABLE:
        mend = "A larger KV cache would find more."
        if best.choice.workers > 1:
            mend = "Sending each conversation to one worker would find more."
        found = (
            f"{percent(reuse)} of prompt tokens repeat, and the prefix cache finds {percent(hits)}."
        )
        yield f"{found} {mend}" if hits < NEARLY * reuse else f"{found} Keep it on."


def routing(setting: Setting, requests: Sequence[Request]) -> Iterator[str]:
    costs = np.sort([least_ms(setting, each) / len(each.lengths) for each in requests])
    longest = costs[len(costs) - int(LONGEST_PART * len(costs)) :].sum() / max(costs.sum(), 1e-9)
    if longest >= THEIR_TIME:
        yield (
            f"The costliest {percent(LONGEST_PART)} of inputs take {percent(longest)} of the work. "
            "Routing them to workers of their own, or to a smaller model, would free the rest."
        )


def quantization(setting: Setting, requests: Sequence[Request], best: Trial) -> Iterator[str]:
    used = {request.model for request in requests}
    work_ms = sum([least_ms(setting, e.request) for e in best.run.outcomes if e.status == OK])
    fixed = 1 - work_ms / max(best.run.busy_ms, 1e-9)
    for name, model in setting.profile.models.items():
        if name in used and model.generates and model.dtype != "int8" and fixed >= 2 * NOTABLE:
            yield (
                f"{percent(fixed)} of device time is the fixed cost of a step, which is mostly "
                f"reading weights. In int8, {name} has fewer bytes to read: profile it that way."
            )


def fallback(best: Trial, trials: Sequence[Trial]) -> Iterator[str]:
    near = [
        (trial.choice.workers, trial.worst)
        for trial in trials
        if trial.choice.workers < best.choice.workers and trial.worst >= NEARLY and not trial.meets
    ]
    if near:
        workers, worst = min(near)
        spared = counted(best.choice.workers - workers, "worker")
        yield (
            f"With {counted(workers, 'worker')}, {percent(worst)} of the worst-off workload is in "
            f"time at the peak. A fallback for the rest could stand in for {spared}."
        )
