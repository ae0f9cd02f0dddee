"""Ten short queries a second beside a flood of long texts."""

import asyncio
import sys
import time

import numpy as np

from benchmarks import servers, workload
from benchmarks.load import drive, requests_of, spread

ROUNDS, QUERIES, RATE, LEAD_S = 3, 150, 10, 1.5
TWO_TENANTS = """
[tenants.search]
keys = ["search"]
tier = "interactive"
[tenants.ingest]
keys = ["ingest"]
tier = "bulk"
"""


async def one_round(client, queries, requests, clients):
    search, ingest = client.with_key("search"), client.with_key("ingest")

    async def flood(seconds):
        began = time.perf_counter()
        replies = await ingest.flood(requests, clients, began + seconds)
        return sum(reply.tokens for reply in replies) / (time.perf_counter() - began)

    idle = await search.queries(queries[:60], RATE)
    solo = await flood(6)
    seconds = LEAD_S + sum(workload.poisson_gaps_s(len(queries), RATE))
    beside, flooded = await asyncio.gather(flood(seconds), search.queries(queries, RATE, LEAD_S))
    idle_ms = np.median([reply.ms for reply in idle])
    p95_ms = np.percentile([reply.ms for reply in flooded], 95)
    return idle_ms, p95_ms, p95_ms / idle_ms, 100 * beside / solo


def measure(name, server, size, clients):
    rounds = []
    for seed in range(ROUNDS):
        queries = workload.between(workload.SHORT, QUERIES, seed)
        requests = requests_of(size, workload.between(workload.LONG, 256, seed))
        rounds.append(drive(server, lambda c, q=queries, r=requests: one_round(c, q, r, clients)))
    idle, p95, ratio, kept = zip(*rounds, strict=True)
    print(
        f"{name}; flood of {clients} clients × {size} texts\n"
        f"  idle median {spread(idle, '.1f')} ms, flooded p95 {spread(p95, ',.1f')} ms\n"
        f"  ratio {spread(ratio, '.1f')}; the flood keeps {spread(kept, '.0f')}%",
        flush=True,
    )


def main():
    with servers.headway(config=TWO_TENANTS) as server:
        measure("Headway, two tenants", server, 16, 4)
    with servers.headway() as server:
        measure("Headway, no configuration", server, 16, 4)
        measure("Headway, no configuration", server, 1, 32)
    if "--no-peers" not in sys.argv:
        with servers.infinity(tuned=True) as server:
            measure("Infinity, tuned", server, 16, 4)


if __name__ == "__main__":
    main()
