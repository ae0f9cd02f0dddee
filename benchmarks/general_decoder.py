"""Decoding on the general path against the tuned one, for a model that both can run."""

import asyncio

from benchmarks import servers
from benchmarks.completions import MODEL, Stream, prompts
from benchmarks.load import compare, drive

# Short contexts, so that attention, which the paths share, hides little of their difference.
ROUNDS, PROMPT, ANSWER = 7, 16, 64


def decode(server, sequences):
    async def scenario(client, batch):
        """Tokens a second, from when the last sequence has begun until the first has ended."""
        streams = await asyncio.gather(*(Stream().run(client, ANSWER, prompt=ids) for ids in batch))
        began, ended = max(s.times[0] for s in streams), min(s.times[-1] for s in streams)
        return sum(began < at <= ended for s in streams for at in s.times) / (ended - began)

    return lambda seed: drive(server, lambda c: scenario(c, prompts(sequences, PROMPT, seed)))


def main():
    uncached = (MODEL, "--prefix-cache", "off")
    with (
        servers.headway(*uncached, "--runner", "transformers") as general,
        servers.headway(*uncached) as tuned,
    ):
        for sequences in (1, 16):
            paths = {"general path": decode(general, sequences), "tuned": decode(tuned, sequences)}
            compare(f"Decoding, {sequences} at once", "tokens/s", paths, ROUNDS)


if __name__ == "__main__":
    main()
