"""Two backlogged tenants weighted 3:1, with unequal texts and numbers of connections."""

import asyncio
import time

from benchmarks import servers, workload
from benchmarks.load import drive, requests_of

SECONDS, SETTLE_S = 40, 3
CONFIG = """
[tenants.three]
keys = ["three"]
weight = 3
[tenants.one]
keys = ["one"]
weight = 1
"""
# What a tenant sends: lengths, texts a request, connections. A batch is about 1,024 tokens.
FEW_LONG = (workload.LONG, 4, 4)
MANY_SHORT = (workload.SHORT, 16, 32)
BARELY_BACKLOGGED = (workload.LONG, 1, 9)


async def scenario(client, traffic):
    async def served(key, seconds):
        span, size, clients = traffic[key]
        requests = requests_of(size, workload.between(span, 256))
        began = time.perf_counter()
        replies = await client.with_key(key).flood(requests, clients, began + seconds)
        return [r for r in replies if began + SETTLE_S < r.answered < began + seconds]

    # The cross-check: tokens served, priced by how fast that tenant's traffic runs alone.
    alone = {key: sum(r.tokens for r in await served(key, 15)) for key in traffic}
    three, one = await asyncio.gather(served("three", SECONDS), served("one", SECONDS))
    by_time = sum(r.device_ms for r in three) / sum(r.device_ms for r in one)
    by_tokens = sum(r.tokens for r in three) / sum(r.tokens for r in one)
    return by_time, by_tokens, by_tokens * alone["one"] / alone["three"]


def main():
    with servers.headway(config=CONFIG) as server:
        for three, one in [
            (FEW_LONG, MANY_SHORT),
            (MANY_SHORT, FEW_LONG),
            (BARELY_BACKLOGGED, MANY_SHORT),
        ]:
            traffic = {"three": three, "one": one}
            by_time, by_tokens, priced = drive(server, lambda c, t=traffic: scenario(c, t))
            print(
                f"{three} against {one}: device time {by_time:.2f} to 1; "
                f"tokens {by_tokens:.2f} to 1, or {priced:.2f} priced at each one's solo rate",
                flush=True,
            )


if __name__ == "__main__":
    main()
