"""Searching the simulator for the cheapest setting that meets the targets."""

import logging
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from math import ceil

from msgspec import structs

from headway.telemetry.profile import Profile
from headway.tools.advise.choices import Aim, Choice, setting_of
from headway.tools.advise.targets import MARGIN, WITHIN, attainment
from headway.tools.outcomes import OK
from headway.tools.simulate import fleet
from headway.tools.simulate.plain import NO_BATCHING, Policy, prompt_ms
from headway.tools.simulate.replay import Run
from headway.tools.simulate.setting import Setting
from headway.tools.traces.requests import Request
from headway.tools.words import counted

log = logging.getLogger(__name__)

MAX_WORKERS, MOST_SPLIT = 4096, 256
# In decisions of the scheduler, each about a quarter of a millisecond.
TRIAL_EFFORT, CHECK_EFFORT, INPUTS_PER_DECISION = 5000, 50_000, 6
MOST_CHECKS, GROWTH = 4, 1.25
HOPELESS = 0.8  # in time at the peak: no quieter hours will make up for less
WORTHWHILE = 0.97  # of the device time: a plainer setting is kept unless another gets under this
MULTIPLES = (0.5, 1, 1.5, 2, 3, 4, 6, 8)
VARIANTS = (
    *({"window": window} for window in (0.25, 1)),
    *({"budget": budget} for budget in (0.5, 2)),
    {"is_ranked": False},
)


@dataclass(frozen=True)
class Trial:
    choice: Choice
    run: Run
    attainment: dict[str, float]  # by workload
    share: float  # of the trace's requests, that were simulated

    @property
    def worst(self) -> float:
        return min(self.attainment.values(), default=1)

    @property
    def meets(self) -> bool:
        return self.worst >= WITHIN

    @property
    def passes(self) -> bool:
        return self.worst >= WITHIN + MARGIN

    @property
    def ms_per_token(self) -> float:
        tokens = sum([each.tokens + each.output for each in self.run.outcomes if each.status == OK])
        return self.run.busy_ms / max(tokens, 1)


class Search:
    """Settings are tried on the busiest stretch, and the best is checked on the whole trace."""

    def __init__(
        self, requests: Sequence[Request], aims: Mapping[str, Aim], profile: Profile
    ) -> None:
        self._requests, self._aims, self._profile = requests, aims, profile
        self._targets = {name: aim.target for name, aim in aims.items()}
        self.trials: list[Trial] = []
        setting = setting_of(Choice(1), aims, profile)
        self._work_ms: list[float] = [
            0.0,
            *accumulate(fleet.least_ms(setting, each) for each in requests),
        ]
        self._efforts = [0.0, *accumulate(_efforts(setting, requests))]
        self._try = cache(self._trial)

    def best(self) -> Trial:
        """If it does not pass, no number of workers would."""
        longest_ms = self._requests[-1].at_ms + max(target.ms for target in self._targets.values())
        fewest = min(max(ceil(self._work_ms[-1] / longest_ms), 1), MAX_WORKERS)
        best = _fewest(lambda workers: self._try(Choice(workers)), fewest)
        for changes in VARIANTS:
            best = self._better(best, replace(best.choice, **changes), fewest)  # type: ignore[arg-type]
        return self._perhaps_split(self._confirmed(best, fewest), fewest)

    def check(self, choice: Choice, policy: Policy | None = None) -> Trial:
        if policy is None:
            log.info("checking %s on the whole trace", counted(choice.workers, "worker"))
        return self._run(choice, self._requests, self._efforts[-1] / CHECK_EFFORT, policy)

    def unbatched(self, best: Choice) -> Trial:
        """The fewest workers that meet the targets with no batching."""
        return _fewest(
            lambda workers: self.check(replace(best, workers=workers), NO_BATCHING), 1, best.workers
        )

    def growth(self, choice: Choice) -> dict[float, Trial]:
        """The busiest stretch, at multiples of its rate."""
        stretch = self._busiest(TRIAL_EFFORT * choice.workers)
        excess = (self._efforts[stretch.stop] - self._efforts[stretch.start]) / TRIAL_EFFORT
        trials = {}
        for times in MULTIPLES:
            requests = [structs.replace(r, at_ms=r.at_ms / times) for r in self._requests[stretch]]
            trials[times] = self._run(choice, requests, excess, None)
            if trials[times].worst < HOPELESS:
                break
        return trials

    def _confirmed(self, best: Trial, fewest: int) -> Trial:
        """A backlog may outlast the stretch and need more workers; a brief peak may need fewer."""
        hopeless = [each.choice.workers for each in self.trials if each.worst < HOPELESS]
        low = max([n for n in hopeless if n < best.choice.workers], default=fewest - 1)
        checked = self.check(best.choice)
        for _ in range(MOST_CHECKS - 1 if best.passes else 0):
            workers = checked.choice.workers
            if not checked.meets:
                low, checked = (
                    workers,
                    self.check(replace(best.choice, workers=ceil(GROWTH * workers))),
                )
            elif workers - low > 1:
                middle = (low + workers) // 2
                fewer = self.check(replace(best.choice, workers=middle))
                low, checked = (low, fewer) if fewer.passes else (middle, checked)
        return checked

    def _perhaps_split(self, best: Trial, fewest: int) -> Trial:
        """With workers apart for prompts, if fewer then do. They must all be simulated."""
        workers = best.choice.workers - best.meets
        setting = setting_of(best.choice, self._aims, self._profile)
        answered = [each for each in self._requests if each.output]
        if not answered or not max(fewest, 2) <= workers <= MOST_SPLIT or best.share < 1:
            return best
        prompts_ms = sum(fleet.least_ms(setting, structs.replace(r, output=0)) for r in answered)
        prefill = min(max(round(workers * prompts_ms / self._work_ms[-1]), 1), workers - 1)
        log.info("trying %d for prompts and %d for streams", prefill, workers - prefill)
        split = self.check(replace(best.choice, workers=workers, prefill=prefill))
        return split if split.passes else best

    def _better(self, best: Trial, choice: Choice, fewest: int) -> Trial:
        """Fewer workers; or else less of their time."""
        if setting_of(choice, self._aims, self._profile) == setting_of(
            best.choice, self._aims, self._profile
        ):
            return best
        trial = self._try(choice)
        if not trial.passes:
            return best
        fewer = choice.workers - max(choice.workers // 20, 1)
        if fewer >= fewest and (cheaper := self._try(replace(choice, workers=fewer))).passes:
            return cheaper
        is_better = not best.passes or trial.ms_per_token < WORTHWHILE * best.ms_per_token
        return trial if is_better else best

    def _trial(self, choice: Choice) -> Trial:
        stretch = self._busiest(TRIAL_EFFORT * choice.workers)
        effort = self._efforts[stretch.stop] - self._efforts[stretch.start]
        self.trials.append(self._run(choice, self._requests[stretch], effort / TRIAL_EFFORT, None))
        return self.trials[-1]

    def _run(
        self, choice: Choice, requests: Sequence[Request], excess: float, policy: Policy | None
    ) -> Trial:
        """Workers are alike, so where there is too much to simulate, some stand for all."""
        setting = setting_of(choice, self._aims, self._profile)
        if policy or choice.prefill or round(excess) <= 1:
            run = fleet.simulate(setting, requests, policy)
        else:
            run = fleet.run_shares(setting, fleet.shares(setting, requests)[:: round(excess)], None)
        share = len(run.outcomes) / len(self._requests)
        return Trial(choice, run, attainment(run.outcomes, self._targets), share)

    def _busiest(self, effort: float) -> slice:
        """The stretch of that effort which brings the most work in the least time."""

        def pressure(stretch: slice) -> float:
            first, last = self._requests[stretch.start], self._requests[stretch.stop - 1]
            work_ms: float = self._work_ms[stretch.stop] - self._work_ms[stretch.start]
            return work_ms / max(last.at_ms - first.at_ms, 1)

        efforts, count = self._efforts, len(self._requests)
        last_start = max(bisect_right(efforts, efforts[-1] - effort) - 1, 0)
        starts = range(0, last_start + 1, count // 1000 + 1)
        stops = (min(bisect_right(efforts, efforts[start] + effort), count) for start in starts)
        return max(map(slice, starts, stops), key=pressure)


def _fewest(trial: Callable[[int], Trial], least: int, guess: int = 1) -> Trial:
    """Doubles until one passes, and then halves the gap, down to a twentieth."""
    low, best = least - 1, trial(max(least, guess))
    while not best.passes and best.choice.workers < MAX_WORKERS:
        low = best.choice.workers
        more = trial(min(2 * low, MAX_WORKERS))
        if not more.passes and _has_idle_workers(best):
            return best
        best = more
    while best.passes and (high := best.choice.workers) - low > max(high // 20, 1):
        middle = trial((low + high) // 2)
        low, best = (low, middle) if middle.passes else (middle.choice.workers, best)
    return best


def _has_idle_workers(trial: Trial) -> bool:
    """With a worker for each request, more cannot help."""
    return trial.choice.workers >= len(trial.run.outcomes) / trial.share


def _efforts(setting: Setting, requests: Sequence[Request]) -> list[float]:
    plans, efforts = setting.plans(), []
    for request in requests:
        lengths, plan = setting.lengths(request) or [], plans[request.model]
        timing = setting.profile.models[request.model].timing
        chunks = (
            sum([prompt_ms(timing, 1, n) for n in lengths]) / plan.step_ms if request.output else 0
        )
        efforts.append(1 + 2 * chunks + bool(request.output) + len(lengths) / INPUTS_PER_DECISION)
    return efforts
