"""`headway simulate`: compares Headway's scheduler with baseline policies on a trace."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import inf

from msgspec import structs

from headway.errors import SetupError, quoted
from headway.tools.outcomes import Summary, by_workload, summarize
from headway.tools.simulate.fleet import simulate
from headway.tools.simulate.plain import NO_BATCHING, Policy
from headway.tools.simulate.replay import Run
from headway.tools.simulate.scenario import Setting, placed
from headway.tools.tiers import asked_tier
from headway.tools.traces.requests import Request, Trace
from headway.tools.words import duration

HEADWAY = "Headway"
CAPS = (1, 4, 8, 16, 32, 64, 128, 256)
SWEPT_REQUESTS, MAX_NOTED = 1000, 8


class Result(Summary, kw_only=True):
    busy: float  # the fraction of the time that the devices computed
    mean_batch: float
    padding: float  # as a fraction of the input tokens computed
    workloads: dict[str, Summary]


@dataclass(frozen=True)
class Comparison:
    trace: Trace
    setting: Setting
    requests: list[Request]
    policies: dict[str, Result]
    caps: dict[int, Result]
    notes: list[str]


def compare(
    trace: Trace, setting: Setting, plain: Policy, speed: float, *, sweeps: bool
) -> Comparison:
    notes = list(trace.notes)
    requests = placed(trace.requests, setting, notes)
    if not requests:
        raise SetupError(f"{notes[-1]} Give a --model or a --profile that suits the trace.")
    notes += _demotions(requests, setting)
    for request in requests:
        request.at_ms /= speed
    policies = {
        HEADWAY: None,
        "No batching": NO_BATCHING,
        f"Static batches of {plain.size}": Policy(plain.size, inf),
        f"FIFO window of {duration(plain.window_ms)}": plain,
    }
    results = {
        name: _result(simulate(setting, requests, p), setting) for name, p in policies.items()
    }
    caps = {}
    if sweeps:
        stretch = _densest(requests, SWEPT_REQUESTS * setting.workers)
        if len(stretch) < len(requests):
            notes.append(
                f"The sweep of the cap is on the densest {len(stretch):,} requests in a row."
            )
        caps = {
            cap: _result(simulate(replace(setting, batch_cap=cap), stretch), setting)
            for cap in CAPS
        }
    return Comparison(trace, setting, requests, results, caps, notes)


def _demotions(requests: Sequence[Request], setting: Setting) -> list[str]:
    asks = (
        (asked_tier(each, setting.config.tiers), setting.flow(each)[1].name) for each in requests
    )
    counts = Counter((asked, given) for asked, given in asks if asked not in ("", given))
    return [
        f"{count:,} requests ask for the tier {quoted(asked)} and get {given}: it is not "
        "configured, or not among their tenant's allowed_tiers."
        for (asked, given), count in counts.most_common(MAX_NOTED)
    ]


def _result(run: Run, setting: Setting) -> Result:
    summary = summarize(run.outcomes)
    return Result(
        **structs.asdict(summary),
        busy=min(run.busy_ms / 1000 / summary.seconds / setting.workers, 1),
        mean_batch=run.rows / max(run.batches, 1),
        padding=run.padding / max(run.padding + sum([each.tokens for each in run.outcomes]), 1),
        workloads=by_workload(run.outcomes),
    )


def _densest(requests: Sequence[Request], count: int) -> Sequence[Request]:
    starts = range(len(requests) - count + 1)
    start = min(
        starts, key=lambda at: requests[at + count - 1].at_ms - requests[at].at_ms, default=0
    )
    return requests[start : start + count]
