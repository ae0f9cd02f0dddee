"""Sequences over several LoRA adapters, against the same sequences on their base."""

import asyncio
import sys
import tempfile
from itertools import cycle
from pathlib import Path

from benchmarks import servers
from benchmarks.completions import MODEL, Stream, prompts
from benchmarks.load import compare, drive
from tests.adapters import save_adapter

ROUNDS, PROMPT, ANSWER, LONG_PROMPT = 5, 32, 48, 512
ADAPTERS, RANK, SEQUENCES = list("abcd"), 16, 16


def decode(server, models, sequences):
    async def scenario(client, batch):
        """Tokens a second, from when the last sequence has begun until the first has ended."""
        asked = zip(batch, cycle(models))
        runs = (Stream().run(client, ANSWER, prompt=ids, model=name) for ids, name in asked)
        streams = await asyncio.gather(*runs)
        began, ended = max(s.times[0] for s in streams), min(s.times[-1] for s in streams)
        return sum(began < at <= ended for s in streams for at in s.times) / (ended - began)

    return lambda seed: drive(server, lambda c: scenario(c, prompts(sequences, PROMPT, seed)))


def prefill(server, model):
    async def scenario(client, batch):
        streams = [await Stream().run(client, 1, prompt=ids, model=model) for ids in batch]
        return 1000 * LONG_PROMPT * len(batch) / sum(stream.first_ms for stream in streams)

    return lambda seed: drive(server, lambda c: scenario(c, prompts(2, LONG_PROMPT, seed)))


def main(quantization=""):
    with tempfile.TemporaryDirectory() as folder:
        settings = f'source = "{MODEL}"\nprefix_cache = "off"\nkv_cache_tokens = 8192\n'
        settings += f'quantization = "{quantization}"\n' if quantization else ""
        config = f"[models.alone]\n{settings}[models.base]\n{settings}"
        for seed, name in enumerate(ADAPTERS):
            adapter = save_adapter(Path(folder, name), MODEL, seed, spread=0.005, r=RANK)
            config += f'adapters.{name} = "{adapter}"\n'
        with servers.headway(config=config) as server:
            models = {
                "no adapters loaded": ["alone"],
                "4 adapters": ADAPTERS,
                "their base": ["base"],
            }
            contenders = {title: decode(server, each, SEQUENCES) for title, each in models.items()}
            compare(f"Decoding, {SEQUENCES} at once", "tokens/s", contenders, ROUNDS, True)
            models = {"no adapters loaded": "alone", "an adapter": "a"}
            contenders = {title: decode(server, [each], 1) for title, each in models.items()}
            compare("Decoding, 1 at once", "tokens/s", contenders, ROUNDS, True)
            contenders = {title: prefill(server, each) for title, each in models.items()}
            compare(f"Prefill of {LONG_PROMPT} tokens", "tokens/s", contenders, ROUNDS, True)


if __name__ == "__main__":
    main(*sys.argv[1:])
