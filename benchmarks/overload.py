"""Three times capacity: what is still answered, how soon the rest is refused, and for whom."""

import asyncio
import gc
import random
import time
from functools import partial
from itertools import cycle

import numpy as np
import psutil

from benchmarks import servers
from benchmarks.load import Refusal, drive, requests_of, spread
from benchmarks.workload import MODEL, SHORT, between, mixed

CONFIG = """
tenants.flood = { keys = ["flood"], tier = "interactive" }
tenants.steady = { keys = ["steady"], tier = "interactive" }
"""
ROUNDS, PEAK_S, SETTLE_S, LOAD_S = 3, 8, 8, 25
QUERIES_A_SECOND, TARGET_MS = 30, 500  # alone, they would take about a fifth of the device


async def peak(client, requests):
    """Tokens a second for 32 clients that wait for their answers."""
    began = time.perf_counter()
    replies = await client.flood(requests, 32, began + PEAK_S)
    return sum(reply.tokens for reply in replies) / (time.perf_counter() - began)


async def arrivals(client, requests, per_second, seed):
    """At random times, whatever the server does. Returns replies, and the ms that refusals took."""

    async def send(texts):
        sent = time.perf_counter()
        try:
            replies.append(await client.embed(texts))
        except Refusal:
            refusals_ms.append(1000 * (time.perf_counter() - sent))

    rng, replies, refusals_ms, tasks = random.Random(seed), [], [], []
    planned = began = time.perf_counter()
    for texts in cycle(requests):
        if (planned := planned + rng.expovariate(per_second)) > began + SETTLE_S + LOAD_S:
            break
        await asyncio.sleep(planned - time.perf_counter())
        tasks.append(asyncio.create_task(send(texts)))
    await asyncio.gather(*tasks)
    return replies, refusals_ms


def processor_s(processes):
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


async def one_round(server, size, seed, client):
    processes = [psutil.Process(), server.processes[0]]
    flood, steady = client.with_key("flood"), client.with_key("steady")
    requests, queries = requests_of(size, mixed(2000, seed)), requests_of(1, between(SHORT, 400))
    tokens_each = np.mean([sum(text.tokens for text in texts) for texts in requests])
    before, began = await peak(flood, requests), time.perf_counter() + SETTLE_S
    used_s = processor_s(processes)
    (flooded, refusals_ms), (answers, refused) = await asyncio.gather(
        arrivals(flood, requests, 3 * before / tokens_each, seed),
        arrivals(steady, queries, QUERIES_A_SECOND, seed),
    )
    client_part, front_part = 50 * (processor_s(processes) - used_s) / (SETTLE_S + LOAD_S)
    inside = [each for each in flooded + answers if 0 <= each.answered - began < LOAD_S]
    rate, most = (
        sum(each.tokens for each in inside) / LOAD_S,
        (before + await peak(flood, requests)) / 2,
    )
    return {
        "peak, tokens/s": most,
        "answered, % of peak": 100 * rate / most,
        "flood's requests refused, %": 100 * len(refusals_ms) / (len(refusals_ms) + len(flooded)),
        "two cores: clients, %": client_part,
        "two cores: front, %": front_part,
        "refusal, median ms": np.median(refusals_ms),
        "refusal, p99 ms": np.percentile(refusals_ms, 99),
        "refusal, worst ms": max(refusals_ms),
        "steady tenant: % of device": sum(e.device_ms for e in answers) / 10 / (SETTLE_S + LOAD_S),
        "steady tenant: refusals": len(refused),
        "steady tenant: targets met, %": 100 * np.mean([each.ms <= TARGET_MS for each in answers]),
        "steady tenant: p99 ms": np.percentile([each.ms for each in answers], 99),
    }


def main():
    gc.disable()  # or this process's pauses would count as the server's
    with servers.headway(MODEL, config=CONFIG) as server:
        for size in (1, 8):
            rounds = [
                drive(server, partial(one_round, server, size, seed)) for seed in range(ROUNDS)
            ]
            print(f"\nA flood of requests of {size}")
            for name in rounds[0]:
                print(f"  {name:<34}{spread([each[name] for each in rounds], ',.1f')}", flush=True)


if __name__ == "__main__":
    main()
