"""Whether to batch a workload, and why."""

from typing import Literal, NamedTuple

from headway.tools.advise.facts import INTERACTIVE, WorkloadFacts
from headway.tools.advise.stats import SLICES, WorkloadStats
from headway.tools.number_formats import counted, duration, figure, percent

VerdictName = Literal["batch-ready", "batch-later", "do-not-batch-by-default"]

WINDOW_SHARE, MAX_WINDOW_MS = 0.1, 1000  # of its budget
EXTREME_SPREAD = 32  # p99 over the median
MAX_PADDING = 0.5
MIN_REQUESTS, MIN_SLICES, MIN_TRACE_MS = 100, 3, 60_000
MIN_FILL = 4
MAX_URGENCY_MIX = 0.05


class Verdict(NamedTuple):
    name: VerdictName
    reasons: list[str]
    needs: list[str]  # what the workload lacks to be batch-ready


def window_for(facts: WorkloadFacts) -> float:
    return min(WINDOW_SHARE * facts.target_ms, MAX_WINDOW_MS)


def judge(facts: WorkloadFacts, measures: WorkloadStats, span_ms: float) -> Verdict:
    if blockers := _blockers(facts, measures):
        return Verdict("do-not-batch-by-default", blockers, [])
    if needs := _needs(facts, measures, span_ms):
        return Verdict("batch-later", list(needs.values()), list(needs))
    reasons = [
        f"Requests can wait: their budget is {duration(facts.target_ms)}.",
        f"Traffic recurs: it appears in {measures.active_slices} of {SLICES} time slices.",
        f"Input lengths are similar: padding would be {percent(measures.padding)}.",
        f"There is enough volume: {_fill(measures)}.",
    ]
    return Verdict("batch-ready", reasons, [])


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
