"""A long prompt arriving among streams, with a short one behind it; and the prefix cache."""

import asyncio
import random
import sys
from itertools import pairwise

import numpy as np

from benchmarks import llama_cpp, servers
from benchmarks.completions import MODEL, Stream, prompts, tokenizer
from benchmarks.load import drive, spread

STREAMS, LONG, SHORT, SYSTEM = 4, 2000, 40, 1000


async def one_round(client, seed):
    """No prompt is sent twice, so the prefix cache plays no part."""
    (long_idle, long), (*shorts_idle, short) = prompts(2, LONG, seed), prompts(4, SHORT, seed)
    idle_ms = [(await Stream().run(client, 1, prompt=ids)).first_ms for ids in shorts_idle]
    alone_ms = (await Stream().run(client, 1, prompt=long_idle)).first_ms
    streams = [Stream() for _ in range(STREAMS)]
    running = [
        asyncio.create_task(stream.run(client, 1900, prompt=ids))
        for stream, ids in zip(streams, prompts(STREAMS, 32, seed), strict=True)
    ]
    while not all(len(stream.times) > 8 for stream in streams):
        await asyncio.sleep(0.01)
    arriving = asyncio.create_task(Stream().run(client, 1, prompt=long))
    await asyncio.sleep(random.Random(seed).uniform(0.02, 0.8) * alone_ms / 1000)
    behind, long = await Stream().run(client, 1, prompt=short), await arriving
    await asyncio.sleep(0.2)
    for task in running:
        task.cancel()
    await asyncio.sleep(0.2)
    gaps_ms = [
        1000 * (b - a)
        for stream in streams
        for a, b in pairwise(stream.times)
        if b > long.sent and a < long.times[0]
    ]
    return np.median(idle_ms), behind.first_ms, alone_ms, long.first_ms, gaps_ms


def interference(name, server, rounds):
    results = [drive(server, lambda c, s=seed: one_round(c, s)) for seed in range(rounds + 1)][1:]
    idle, behind, alone, among, gaps = zip(*results, strict=True)
    p95, gaps = np.percentile(behind, 95), np.concatenate(gaps)
    print(
        f"{name}, {rounds} rounds\n"
        f"  short prompt: idle {np.median(idle):.0f} ms, behind the long one p95 {p95:,.0f} ms; "
        f"ratio {p95 / np.median(idle):.1f}\n"
        f"  gaps while the long prompt runs: median {np.median(gaps):,.0f} ms, "
        f"p99 {np.percentile(gaps, 99):,.0f}, worst {gaps.max():,.0f}\n"
        f"  long prompt: alone {np.median(alone):,.0f} ms, among streams {np.median(among):,.0f} ms"
        f"; ratio {spread(np.divide(among, alone), '.2f')}",
        flush=True,
    )


async def repeated_system_prompt(client, seed):
    async def ask(question):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
        return await Stream().run(client, 1, "/v1/chat/completions", messages=messages)

    system = tokenizer().decode(prompts(1, SYSTEM, seed)[0])
    cold, warm = await ask("What is this about?"), await ask("Who would want to read it?")
    cached = warm.usage["prompt_tokens_details"]["cached_tokens"] / warm.usage["prompt_tokens"]
    return cold.first_ms, warm.first_ms, 100 * cached, 100 * (1 - warm.first_ms / cold.first_ms)


def main():
    with servers.headway(MODEL) as server:
        interference("Headway", server, 40)
        rounds = [
            drive(server, lambda c, s=seed: repeated_system_prompt(c, s)) for seed in range(9)
        ]
    cold, warm, cached, saved = zip(*rounds, strict=True)
    print(
        f"A repeated system prompt: first token in {spread(cold, '.0f')} ms, then "
        f"{spread(warm, '.0f')} ms\n"
        f"  cached {spread(cached, '.1f')}% of the prompt; time saved {spread(saved, '.1f')}%"
    )
    if "--no-peers" not in sys.argv:
        with llama_cpp.server(MODEL, "f16", slots=8, context=2048) as server:
            interference("llama.cpp f16", server, 8)


if __name__ == "__main__":
    main()
