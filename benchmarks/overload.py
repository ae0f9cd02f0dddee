"""A burst, and three times capacity: what is answered, and how soon the rest is refused."""

import asyncio
import gc
import random
import time
from dataclasses import dataclass, field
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
tenants.burst = { keys = ["burst"], tier = "limited" }
tiers.limited = { weight = 16, first_output_ms = 500, max_queue_ms = 8000 }
"""
ROUNDS, PEAK_S, SETTLE_S, LOAD_S = 3, 8, 8, 25
QUERIES_A_SECOND, TARGET_MS = 30, 500  # alone, they would take about a fifth of the device
BURST_REQUESTS, BURST_TEXTS, BURST_TOKENS, REFUSAL_MS = 120, 16, (400, 600), 200
CORES = len(psutil.Process().cpu_affinity())


async def peak(client, requests, processes):
    """Tokens a second for 32 clients that wait for their answers, and HTTP's part of the cores."""
    began, used_s = time.perf_counter(), processor_s(processes)
    replies = await client.flood(requests, 32, began + PEAK_S)
    took_s, used_s = time.perf_counter() - began, sum(processor_s(processes) - used_s)
    return np.array([sum(reply.tokens for reply in replies), used_s / CORES]) / took_s


@dataclass
class Outcomes:
    replies: list = field(default_factory=list)
    refusals_ms: list = field(default_factory=list)
    late: int = 0  # of the refusals, those of requests that had been admitted

    async def send(self, client, texts):
        sent = time.perf_counter()
        try:
            self.replies.append(await client.embed(texts))
        except Refusal as refusal:
            self.refusals_ms.append(1000 * (time.perf_counter() - sent))
            self.late += "did not start within" in str(refusal)


async def arrivals(client, requests, per_second, seed):
    """At random times, whatever the server does."""
    rng, outcomes, tasks = random.Random(seed), Outcomes(), []
    planned = began = time.perf_counter()
    for texts in cycle(requests):
        if (planned := planned + rng.expovariate(per_second)) > began + SETTLE_S + LOAD_S:
            break
        await asyncio.sleep(planned - time.perf_counter())
        tasks.append(asyncio.create_task(outcomes.send(client, texts)))
    await asyncio.gather(*tasks)
    return outcomes


def processor_s(processes):
    return np.array([sum(process.cpu_times()[:2]) for process in processes])


async def measured_parts(processes):
    """Each process's part of the cores, while the load is measured."""
    await asyncio.sleep(SETTLE_S)
    used_s = processor_s(processes)
    await asyncio.sleep(LOAD_S)
    return (processor_s(processes) - used_s) / CORES / LOAD_S


async def one_round(server, size, seed, client):
    def measured(replies):
        return [each for each in replies if 0 <= each.answered - began < LOAD_S]

    processes = [psutil.Process(), server.processes[0]]
    flood, steady = client.with_key("flood"), client.with_key("steady")
    requests, queries = requests_of(size, mixed(2000, seed)), requests_of(1, between(SHORT, 400))
    tokens_each = np.mean([sum(text.tokens for text in texts) for texts in requests])
    before, began = await peak(flood, requests, processes), time.perf_counter() + SETTLE_S
    flooded, asked, (client_part, front_part) = await asyncio.gather(
        arrivals(flood, requests, 3 * before[0] / tokens_each, seed),
        arrivals(steady, queries, QUERIES_A_SECOND, seed),
        measured_parts(processes),
    )
    most, http_at_peak = (before + await peak(flood, requests, processes)) / 2
    rate, steady_rate = (
        sum(e.tokens for e in measured(each.replies)) / LOAD_S for each in (flooded, asked)
    )
    steady_part = sum(each.device_ms for each in measured(asked.replies)) / 1000 / LOAD_S
    # The flood's device time is counted by what it yields. The server's own figure would include
    # the time for which HTTP takes a core from a running batch, and any loss from smaller batches.
    flood_part = rate / (most / (1 - http_at_peak))
    left = (1 - client_part - front_part) * (1 - steady_part)
    refusals_ms, answers_ms = flooded.refusals_ms, [each.ms for each in asked.replies]
    return {
        "peak, tokens/s": most,
        "answered, % of peak": 100 * (rate + steady_rate) / most,
        "device left to the flood, %": 100 * left,
        "flood's device time, % of that": 100 * flood_part / left,
        "flood's requests refused, %": 100 * len(refusals_ms) / len(refusals_ms + flooded.replies),
        "admitted, and refused later": flooded.late + asked.late,
        "longest answer, ms": max(each.ms for each in flooded.replies),
        "two cores: clients, %": 100 * client_part,
        "two cores: front, %": 100 * front_part,
        "refusal, median ms": np.median(refusals_ms),
        "refusal, p99 ms": np.percentile(refusals_ms, 99),
        "refusal, worst ms": max(refusals_ms),
        "steady tenant: % of device": 100 * steady_part,
        "steady tenant: refusals": len(asked.refusals_ms),
        "steady tenant: targets met, %": 100 * np.mean([ms <= TARGET_MS for ms in answers_ms]),
        "steady tenant: p99 ms": np.percentile(answers_ms, 99),
    }


async def burst(seed, client):
    """Each request opens a connection. Its time includes that, and the sending of its body."""
    requests = requests_of(BURST_TEXTS, between(BURST_TOKENS, BURST_REQUESTS * BURST_TEXTS, seed))
    client, outcomes = client.with_key("burst"), Outcomes()
    await asyncio.gather(*(outcomes.send(client, texts) for texts in requests))
    refusals_ms = outcomes.refusals_ms
    return {
        "refused": len(refusals_ms),
        f"refused within {REFUSAL_MS} ms, %": 100 * np.mean(np.array(refusals_ms) <= REFUSAL_MS),
        "refusal, median ms": np.median(refusals_ms),
        "refusal, p90 ms": np.percentile(refusals_ms, 90),
        "admitted, and refused later": outcomes.late,
        "longest answer, ms": max(each.ms for each in outcomes.replies),
    }


def report(title, server, scenario):
    rounds = [drive(server, partial(scenario, seed)) for seed in range(ROUNDS)]
    print(f"\n{title}")
    for name in rounds[0]:
        print(f"  {name:<34}{spread([each[name] for each in rounds], ',.1f')}", flush=True)


def main():
    gc.disable()  # or this process's pauses would count as the server's
    with servers.headway(MODEL, config=CONFIG) as server:
        report(f"A burst of {BURST_REQUESTS} requests of {BURST_TEXTS} long texts", server, burst)
        for size in (1, 8):
            report(f"A flood of requests of {size}", server, partial(one_round, server, size))


if __name__ == "__main__":
    main()
