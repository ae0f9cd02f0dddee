"""Writes trace.csv: 15 minutes of synthetic traffic with five workloads."""

import csv
import random
from pathlib import Path

SECONDS = 900
rng = random.Random(1)


def poisson(per_second, start=0, end=SECONDS):
    while (start := start + rng.expovariate(per_second)) < end:
        yield start


def length(median, spread, maximum):
    return min(max(round(rng.lognormvariate(0, spread) * median), 3), maximum)


def rows():
    """Time, workload, tenant, tokens in and out, whether it streams, and its budget."""
    for at in poisson(1.5):
        yield at, "search", "storefront", length(12, 0.4, 40), 0, False, 300
    for at in poisson(0.12):
        yield at, "assistant", "support", length(90, 0.4, 250), length(50, 0.5, 150), True, 2000
    for start in range(20, SECONDS, 110):
        for at in poisson(30, start, start + 5):
            yield at, "catalog-ingest", "catalog", length(170, 0.15, 256), 0, False, 60_000
    for start in range(60, SECONDS, 150):
        for at in poisson(6, start, start + 4):
            yield (
                at,
                "review-summaries",
                "insights",
                length(140, 0.2, 300),
                length(30, 0.2, 60),
                False,
                120_000,
            )
    for at in poisson(0.5):
        yield at, "ticket-triage", "support", length(40, 0.9, 256), 0, False, None


with Path(__file__).with_name("trace.csv").open("w", newline="") as file:
    writer = csv.writer(file, lineterminator="\n")
    head = "time_s,workload,tenant,input_tokens,output_tokens,stream,budget_ms"
    writer.writerows([head.split(","), *((f"{at:.3f}", *rest) for at, *rest in sorted(rows()))])
