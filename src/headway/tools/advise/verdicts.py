"""Whether to batch a workload and why, from the statistics of its requests."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct

from headway.scheduling import CostModel, ModelPlan
from headway.tools.advise.facts import INTERACTIVE, WorkloadFacts
from headway.tools.number_formats import counted, duration, figure, percent
from headway.tools.simulate.baselines import USUAL_SIZE
from headway.tools.traces.requests import PREFIX_BLOCK, Request, group_by

SLICES = 60  # the trace is cut into equal time slices, to find peaks and idle periods
MAX_FILL = 256
PADDING = ModelPlan("any", CostModel(1, 1, 1), 1, padded=True)
WINDOW_SHARE, MAX_WINDOW_MS = 0.1, 1000  # of its budget
EXTREME_SPREAD = 32  # p99 over the median
MAX_PADDING = 0.5
MIN_REQUESTS, MIN_SLICES, MIN_TRACE_MS = 100, 3, 60_000
MIN_FILL = 4
MAX_URGENCY_MIX = 0.05


class WorkloadStats(Struct, kw_only=True):
    task: str
    requests: int
    inputs: int
    input_tokens: int
    output_tokens: int
    requests_per_second: float
    peak_to_mean: float  # the busiest slice's request rate over the mean rate
    burstiness: float  # coefficient of variation of inter-arrival times; 1 for Poisson
    active_slices: int
    window_ms: float
    batch_fill: float  # the mean batch size that an input would see with that window
    length_p50: float
    length_p95: float
    length_p99: float
    padding: float  # the share of work wasted in FIFO batches of the usual size
    padding_with_buckets: float
    prefix_reuse: float | None  # a share of input tokens; None if the trace does not say
    urgency_mix: float  # the share of requests with an unusual tier, budget or streaming


def measure(requests: Sequence[Request], span_ms: float, window_ms: float) -> WorkloadStats:
    times = np.array([request.at_ms for request in requests])
    lengths = np.array([length for request in requests for length in request.lengths])
    counts = np.histogram(times, SLICES, (0, max(span_ms, 1)))[0]
    gaps, (p50, p95, p99) = np.diff(times), np.percentile(lengths, [50, 95, 99]).tolist()
    return WorkloadStats(
        task=requests[0].task,
        requests=len(requests),
        inputs=len(lengths),
        input_tokens=int(lengths.sum()),
        output_tokens=sum([request.output for request in requests]),
        requests_per_second=1000 * len(requests) / max(span_ms, 1),
        peak_to_mean=float(counts.max() / counts.mean()),
        burstiness=float(gaps.std() / gaps.mean()) if gaps.any() else 0,
        active_slices=int(np.count_nonzero(counts)),
        window_ms=window_ms,
        batch_fill=batch_fill(requests, window_ms),
        length_p50=p50,
        length_p95=p95,
        length_p99=p99,
        padding=_padding([lengths.tolist()]),
        padding_with_buckets=_padding(group_by(lengths.tolist(), PADDING.bucket).values()),
        prefix_reuse=_prefix_reuse(requests),
        urgency_mix=_urgency_mix(requests),
    )


def batch_fill(requests: Sequence[Request], window_ms: float) -> float:
    """A window opens with its first request."""
    sizes, closes_ms = [0], -1.0
    for request in requests:
        if request.at_ms > closes_ms or sizes[-1] >= MAX_FILL:
            sizes.append(0)
            closes_ms = request.at_ms + window_ms
        sizes[-1] += len(request.lengths)
    return sum([size * min(size, MAX_FILL) for size in sizes]) / sum(sizes)


def _padding(queues: Iterable[list[int]]) -> float:
    batches = [own[at : at + USUAL_SIZE] for own in queues for at in range(0, len(own), USUAL_SIZE)]
    return 1 - sum(map(sum, batches)) / sum([len(batch) * max(batch) for batch in batches])


def _prefix_reuse(requests: Sequence[Request]) -> float | None:
    """Assumes an unbounded prefix cache for each tenant."""
    if not any(request.prefix or request.cached for request in requests):
        return None
    seen, reused = set[tuple[str, int]](), 0
    for request in requests:
        blocks = {(request.tenant, id_) for id_ in request.prefix}
        reused += min(PREFIX_BLOCK * len(blocks & seen) or request.cached, request.tokens)
        seen |= blocks
    return reused / sum([request.tokens for request in requests])


def _urgency_mix(requests: Sequence[Request]) -> float:
    """Budgets within a factor of four of the median count as equal."""
    budgets = [request.budget_ms for request in requests if request.budget_ms]
    usual_ms = float(np.median(budgets)) if budgets else 1
    kinds = Counter(
        (each.tier, bool(each.streams), 1 / 4 <= (each.budget_ms or usual_ms) / usual_ms <= 4)
        for each in requests
    )
    return 1 - max(kinds.values()) / len(requests)


class Workload(NamedTuple):
    name: str
    facts: WorkloadFacts
    measures: WorkloadStats
    verdict: Literal["batch-ready", "batch-later", "do-not-batch-by-default"]
    reasons: list[str]
    needs: list[str]  # what the workload lacks to be batch-ready


def window_for(facts: WorkloadFacts) -> float:
    return min(WINDOW_SHARE * facts.target_ms, MAX_WINDOW_MS)


def judge(name: str, facts: WorkloadFacts, measures: WorkloadStats, span_ms: float) -> Workload:
    if blockers := _blockers(facts, measures):
        return Workload(name, facts, measures, "do-not-batch-by-default", blockers, [])
    if needs := _needs(facts, measures, span_ms):
        return Workload(name, facts, measures, "batch-later", list(needs.values()), list(needs))
    reasons = [
        f"Requests can wait: their budget is {duration(facts.target_ms)}.",
        f"Traffic recurs: it appears in {measures.active_slices} of {SLICES} time slices.",
        f"Input lengths are similar: padding would be {percent(measures.padding)}.",
        f"There is enough volume: {_fill(measures)}.",
    ]
    return Workload(name, facts, measures, "batch-ready", reasons, [])


def _blockers(facts: WorkloadFacts, measures: WorkloadStats) -> list[str]:
    spread = measures.length_p99 / measures.length_p50
    is_strict = facts.budget_ms is not None and facts.budget_ms <= INTERACTIVE.first_output_ms
    blockers = {
        "Each request must be kept apart from every other.": facts.isolated,
        "The workload is urgent: its steps run in sequence, so delays add up.": facts.urgent,
        "The workload streams: a user is waiting for the first output.": facts.streaming,
        f"A budget of {duration(facts.target_ms)} leaves no time to wait for a batch.": is_strict,
        f"Input lengths are too far apart: 1% of inputs are over {figure(spread)} times the "
        "median, and would hold up the rest.": spread >= EXTREME_SPREAD,
    }
    return [reason for reason, holds in blockers.items() if holds]


def _needs(facts: WorkloadFacts, measures: WorkloadStats, span_ms: float) -> dict[str, str]:
    needs = {}
    is_brief = span_ms < MIN_TRACE_MS or measures.active_slices < MIN_SLICES
    if is_brief or measures.requests < MIN_REQUESTS:
        needs["more data"] = (
            f"More data is needed: {counted(measures.requests, 'request')}, in "
            f"{counted(measures.active_slices, 'slice')} of a trace of {duration(span_ms)}, do not "
            "show that the traffic recurs."
        )
    if facts.budget_ms is None:
        needs["a budget"] = "A latency budget is needed: nothing says how long requests may wait."
    if measures.urgency_mix > MAX_URGENCY_MIX:
        needs["priorities"] = (
            f"Priorities are needed: {percent(measures.urgency_mix)} of requests differ from the "
            "rest in tier, budget or streaming, and would share their wait."
        )
    if measures.padding > MAX_PADDING:
        needs["splitting by length"] = (
            f"Splitting by length is needed: padding would be {percent(measures.padding)} in order "
            f"of arrival, and {percent(measures.padding_with_buckets)} in Headway's length buckets."
        )
    if measures.batch_fill < MIN_FILL:
        needs["more volume"] = f"Waiting would not help at this volume: {_fill(measures)}."
    return needs


def _fill(measures: WorkloadStats) -> str:
    fill = figure(round(measures.batch_fill, 1))
    return f"a window of {duration(measures.window_ms)} would gather batches of {fill}"
