"""This checkout against another: `python -m benchmarks.regression FOLDER`.

The other checkout needs its kernels built, and runs with this one's dependencies.
"""

import asyncio
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks import completions, servers, workload
from benchmarks.load import compare, drive, requests_of

ROUNDS, ANSWER_TOKENS = 7, 32
NO_SPECIAL_TOKENS = {str(id_): -100 for id_ in range(17)}  # they have no text to count


async def embed(size, clients, seed, client):
    requests = requests_of(size, workload.mixed(260, seed))
    return await client.drain(requests, clients), len(requests)


async def decode(streams, seed, client):
    prompts, began = completions.prompts(streams, 8, seed), time.perf_counter()
    asked = [{"prompt": prompt, "logit_bias": NO_SPECIAL_TOKENS} for prompt in prompts]
    await asyncio.gather(*(completions.Stream().run(client, ANSWER_TOKENS, **a) for a in asked))
    return streams * ANSWER_TOKENS / (time.perf_counter() - began), streams * ANSWER_TOKENS


def processor_us(process):
    """From Linux's clock for that process, since psutil's counters move in steps of 10 ms."""
    return 1e6 * time.clock_gettime(~process.pid << 3 | 2)


def both_measures(title, unit, scenario, contenders):
    def measure(name, seed):
        front = contenders[name].processes[0]
        before_us = processor_us(front)
        rate, count = drive(contenders[name], partial(scenario, seed))
        front_us[name, seed] = (processor_us(front) - before_us) / count
        return rate

    front_us = {}
    compare(title, "tokens/s", {name: partial(measure, name) for name in contenders}, ROUNDS)
    spent = {name: lambda seed, name=name: front_us[name, seed] for name in contenders}
    compare(f"The front's processor time for {unit}", "µs", spent, ROUNDS)


def main(folder):
    path = f"import sys; sys.path.insert(0, {str(Path(folder, 'src').absolute())!r})"
    inherited = "import os; os.environ['PYTHONPATH'] = sys.path[0]"  # by its workers
    other = ("-c", f"{path}; {inherited}; from headway.cli import main; main()")
    cases = {
        workload.MODEL: [
            ("32 clients, one text each", "a request", partial(embed, 1, 32)),
            ("4 clients, 32 texts each", "a request", partial(embed, 32, 4)),
        ],
        completions.MODEL: [
            ("One stream", "a token", partial(decode, 1)),
            ("16 streams", "a token", partial(decode, 16)),
        ],
    }
    for model, scenarios in cases.items():
        with servers.headway(model) as ours, servers.headway(model, program=other) as theirs:
            for scenario in scenarios:
                both_measures(*scenario, {"This checkout": ours, "The other": theirs})


if __name__ == "__main__":
    main(*sys.argv[1:])
