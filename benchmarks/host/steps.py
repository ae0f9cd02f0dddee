"""How busy the steps of an 8B decoder keep the device."""

from functools import partial

import uvloop

from benchmarks.host import server
from benchmarks.host.profile import profiled
from benchmarks.host.scenarios import DECODER, PATIENT, decoding
from benchmarks.load import spread

PROMPT_TOKENS, MAX_ROUNDS = 512, 3


def steps(options):
    def measure(streams):
        return uvloop.run(decoding(ours, streams, PROMPT_TOKENS, options.seconds or 3))[0]

    with server.headway(DECODER + PATIENT) as ours:
        print(f"\nThe device's busy share while decoding, after prompts of {PROMPT_TOKENS} tokens")
        for streams in options.streams or (1, 32, 256):
            rounds = [measure(streams) for _ in range(min(options.rounds, MAX_ROUNDS))]
            busy = spread([100 * each.device_s / each.seconds for each in rounds], ".1f")
            rows = spread([each.rows / each.passes for each in rounds], ".0f")
            worker = spread([1000 * each.of("worker") / each.passes for each in rounds], ".2f")
            front = spread([100 * each.of("front") / each.seconds for each in rounds], ".0f")
            print(
                f"  {streams:>3} sequences: {busy}% busy\n"
                f"      a step has {rows} sequences, and takes the worker {worker} ms;"
                f" the front uses {front}% of a core",
                flush=True,
            )
            if options.profile:
                profiled(ours, options.profile, partial(measure, streams))
