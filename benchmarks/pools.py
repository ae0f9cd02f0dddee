"""Two workers against one, Ray against local processes, and split against unsplit."""

import asyncio
import sys
import time
from itertools import count, pairwise
from statistics import median

import numpy as np

from benchmarks import completions, servers, workload
from benchmarks.completions import Stream, prompts
from benchmarks.load import compare, drive, requests_of, spread
from benchmarks.ray_cluster import ray_cluster

ROUNDS = 5
CHAT = (
    f'models."{completions.MODEL}" = {{ source = "{completions.MODEL}", prefix_cache = "off" }}\n'
)
SPLIT = (
    'workers.p = { role = "prefill", threads = 1 }\nworkers.d = { role = "decode", threads = 1 }'
)
STREAMS, TOKENS, FLOODING, LONG_PROMPT = 4, 150, 3, 1000


def one_core(replicas):
    return f"workers.main = {{ threads = 1, replicas = {replicas} }}\n"


def each(named, scenario):
    def way(server):
        return lambda seed: drive(server, lambda client: scenario(client, seed))

    return {name: way(server) for name, server in named.items()}


def scaling():
    async def large(client, seed):
        return await client.drain(requests_of(50, workload.mixed(600, seed)), 4)

    async def single(client, seed):
        return await client.drain(requests_of(1, workload.mixed(600, seed)), 32)

    with servers.headway(config=one_core(2)) as two, servers.headway(config=one_core(1)) as one:
        both = {"two workers": two, "one": one}
        compare("4 clients, requests of 50", "tokens/s", each(both, large), ROUNDS)
        compare("32 clients, one text each", "tokens/s", each(both, single), ROUNDS)


def ray():
    """Ray's processes run during both measurements, and so does the front that they need."""

    async def lone(client, seed):
        queries = workload.between(workload.SHORT, 150, seed)
        return median([(await client.embed([query])).ms for query in queries])

    def saturated(server):
        """The request rate that would fill the front's core, from its CPU time at peak load."""

        async def scenario(client, _):
            front, requests = server.processes[0], [[workload.Text("a", 1)]] * 3000
            used_s = sum(front.cpu_times()[:2])
            await client.drain(requests, 64)
            return len(requests) / (sum(front.cpu_times()[:2]) - used_s)

        return lambda seed: drive(server, lambda client: scenario(client, seed))

    workload.mixed(10)  # downloads the texts before the network is cut off
    with ray_cluster() as nodes:
        nodes.add()
        with (
            servers.headway(config=nodes.config + one_core(1), sleeps=False) as far,
            servers.headway(config=one_core(1)) as near,
        ):
            both = {"on Ray": far, "local": near}
            compare("A lone query", "ms", each(both, lone), ROUNDS)
            rates = {name: saturated(server) for name, server in both.items()}
            compare("Requests for each second of the front's core", "/s", rates, ROUNDS)


def gaps():
    async def scenario(client, seed):
        async def flood():
            while not streaming.done():
                await Stream().run(client, 1, prompt=prompts(1, LONG_PROMPT, next(seeds))[0])
                prefilled.append(time.perf_counter())

        seeds, prefilled, began = count(1000 * seed), [], time.perf_counter()
        streams = [Stream().run(client, TOKENS, prompt=p) for p in prompts(STREAMS, 20, seed)]
        streaming = asyncio.gather(*streams)
        await asyncio.gather(streaming, *(flood() for _ in range(FLOODING)))
        ms = [1000 * (b - a) for one in streaming.result() for a, b in pairwise(one.times)]
        return *np.percentile(ms, [50, 99]), LONG_PROMPT * len(prefilled) / (prefilled[-1] - began)

    with (
        servers.headway(config=CHAT + SPLIT) as split,
        servers.headway(config=CHAT + one_core(2)) as unsplit,
    ):
        ways = each({"split": split, "unsplit": unsplit}, scenario)
        rounds = [[way(seed) for way in ways.values()] for seed in range(3)]
    print("\nStreams beside a flood of long prompts: split; unsplit; ratio")
    for at, name in enumerate(("median gap, ms", "p99 gap, ms", "prompt tokens/s")):
        ours, theirs = np.array(rounds)[:, :, at].T
        figures = (spread(ours, ",.0f"), spread(theirs, ",.0f"), spread(ours / theirs, ".2f"))
        print(f"  {name:<20}", "; ".join(figures), flush=True)


if __name__ == "__main__":
    for part in (scaling, gaps, ray):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            part()
