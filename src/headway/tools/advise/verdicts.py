"""Whether to batch a workload, and why."""

from typing import Literal, NamedTuple

from headway.tools.advise.facts import INTERACTIVE, Facts
from headway.tools.advise.measures import SLICES, Measures
from headway.tools.words import counted, duration, figure, percent

Name = Literal["batch-ready", "batch-later", "do-not-batch-by-default"]

WINDOW_PART, LONGEST_WINDOW_MS = 0.1, 1000  # of its budget
EXTREME_SPREAD = 32  # p99 over the median
MOST_PADDING = 0.5
FEWEST_REQUESTS, FEWEST_SLICES, SHORTEST_TRACE_MS = 100, 3, 60_000
LEAST_FILL = 4
MOST_MIX = 0.05


class Verdict(NamedTuple):
    name: Name
    reasons: list[str]
    needs: list[str]  # before it would be ready


def window_for(facts: Facts) -> float:
    return min(WINDOW_PART * facts.target_ms, LONGEST_WINDOW_MS)


def judge(facts: Facts, measures: Measures, span_ms: float) -> Verdict:
    if bars := _bars(facts, measures):
        return Verdict("do-not-batch-by-default", bars, [])
    if needs := _needs(facts, measures, span_ms):
        return Verdict("batch-later", list(needs.values()), list(needs))
    reasons = [
        f"It can wait: its budget is {duration(facts.target_ms)}.",
        f"It repeats: it is there in {measures.active_slices} of the trace's {SLICES} slices.",
        f"Its shapes are similar: padding would be {percent(measures.padding)}.",
        f"It has the volume: {_fill(measures)}.",
    ]
    return Verdict("batch-ready", reasons, [])


def _bars(facts: Facts, measures: Measures) -> list[str]:
    spread = measures.length_p99 / measures.length_p50
    is_strict = facts.budget_ms is not None and facts.budget_ms <= INTERACTIVE.first_output_ms
    bars = {
        "Each request must be kept apart from every other.": facts.isolated,
        "It is urgent: each step of a loop waits for the last, so delays add up.": facts.urgent,
        "It streams: someone is waiting for its first output.": facts.streaming,
        f"Its budget of {duration(facts.target_ms)} leaves no time to wait for others.": is_strict,
        f"Its lengths are too far apart: 1% of its inputs are over {figure(spread)} times the "
        "median, and would hold up the rest.": spread >= EXTREME_SPREAD,
    }
    return [reason for reason, holds in bars.items() if holds]


def _needs(facts: Facts, measures: Measures, span_ms: float) -> dict[str, str]:
    needs = {}
    is_brief = span_ms < SHORTEST_TRACE_MS or measures.active_slices < FEWEST_SLICES
    if is_brief or measures.requests < FEWEST_REQUESTS:
        needs["more data"] = (
            f"It needs more data: {counted(measures.requests, 'request')}, in "
            f"{counted(measures.active_slices, 'slice')} of a trace of {duration(span_ms)}, do not "
            "show that it repeats."
        )
    if facts.budget_ms is None:
        needs["a budget"] = "It needs a budget: nothing says how long it may wait."
    if measures.urgency_mix > MOST_MIX:
        needs["priorities"] = (
            f"It needs priorities: {percent(measures.urgency_mix)} of its requests differ from the "
            "rest in tier, budget or streaming, and would share their wait."
        )
    if measures.padding > MOST_PADDING:
        needs["splitting by length"] = (
            f"It needs splitting by length: padding would be {percent(measures.padding)} as it "
            f"comes, and {percent(measures.padding_with_buckets)} in buckets, which Headway makes."
        )
    if measures.batch_fill < LEAST_FILL:
        needs["more volume"] = f"Waiting would not help at this volume: {_fill(measures)}."
    return needs


def _fill(measures: Measures) -> str:
    fill = figure(round(measures.batch_fill, 1))
    return f"a window of {duration(measures.window_ms)} would gather batches of {fill}"
