"""The table that measured and simulated runs share."""

from collections.abc import Mapping

from headway.tools.number_formats import figure, percent
from headway.tools.outcomes import Summary
from headway.tools.reports.charts import Point
from headway.tools.reports.document import at


def table(
    title: str, summaries: Mapping[str, Summary], **more: Mapping[str, str]
) -> list[list[str]]:
    """`more` adds columns. Inter-token and total latency are shown only for streams."""
    streams = any(summary.gap_ms for summary in summaries.values())
    head = [title, "Requests", "Answered", "Requests/s", "Tokens/s", "First p50", "First p95"]
    rows = [[*head, *(["Gap p95", "Whole p95"] * streams), *more]]
    for name, each in summaries.items():
        row = [name, f"{each.requests:,}", percent(each.answered / max(each.requests, 1))]
        row += [figure(each.requests_per_second), figure(each.tokens_per_second)]
        row += [at(each.first_output_ms, "p50"), at(each.first_output_ms, "p95")]
        row += [at(each.gap_ms, "p95"), at(each.total_ms, "p95")] * streams
        rows.append([*row, *(column[name] for column in more.values())])
    return rows


def failures(summary: Summary) -> list[str]:
    errors = ", ".join(f"{count:,} {status}" for status, count in summary.errors.items())
    return [f"Not answered: {errors}."] if errors else []


def by_throughput(summaries: Mapping[str, Summary]) -> list[Point]:
    return [
        Point(each.tokens_per_second, each.first_output_ms.p95, label)
        for label, each in summaries.items()
        if each.first_output_ms
    ]
