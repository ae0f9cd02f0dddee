"""Prefill and decoding against llama.cpp, with OpenVINO GenAI and the ceilings beside them."""

import asyncio
import sys
import time
from contextlib import ExitStack

import torch

from benchmarks import llama_cpp, openvino_peer, servers
from benchmarks.completions import MODEL, Stream, prompts
from benchmarks.load import compare, drive
from headway.runners.kernels import cpu
from headway.runners.kernels.operands import Projection, Quantized

ROUNDS, PROMPT, ANSWER, LONG_PROMPT = 5, 128, 128, 512
BODY, HEAD = 106_168_320, 28_311_552  # weights of the model's layers, and of its last product


def prefill(server):
    async def scenario(client, batch):
        streams = [await Stream().run(client, 1, prompt=ids) for ids in batch]
        return 1000 * LONG_PROMPT * len(batch) / sum(stream.first_ms for stream in streams)

    return lambda seed: drive(server, lambda c: scenario(c, prompts(4, LONG_PROMPT, seed)))


def decode(server, sequences):
    async def scenario(client, batch):
        """Tokens a second, from when the last sequence has begun until the first has ended."""
        streams = await asyncio.gather(*(Stream().run(client, ANSWER, prompt=ids) for ids in batch))
        began, ended = max(s.times[0] for s in streams), min(s.times[-1] for s in streams)
        return sum(began < at <= ended for s in streams for at in s.times) / (ended - began)

    return lambda seed: drive(server, lambda c: scenario(c, prompts(sequences, PROMPT, seed)))


def ceiling(sequences, int8):
    """The weights' products alone: bound by reading them from memory, or by arithmetic."""

    def linear(columns):
        weight = torch.randn(columns, 576)
        return cpu.Linear(
            Projection(Quantized.of(weight) if int8 else weight.bfloat16()), cpu.SETS[0]
        )

    def measure(_):
        layer, x = linear((BODY + HEAD * bool(sequences)) // 576), torch.randn(rows, 576)
        layer(x)
        began = time.perf_counter()
        for _ in range(repeats):
            layer(x)
        return repeats * rows / (time.perf_counter() - began)

    rows, repeats = (sequences, 30) if sequences else (48, 20)
    return measure


def main():
    for precision, flags in [("f16", []), ("q8_0", ["--quantization", "int8"])]:
        with ExitStack() as stack:
            headway = stack.enter_context(servers.headway(MODEL, "--prefix-cache", "off", *flags))
            peer = stack.enter_context(llama_cpp.server(MODEL, precision, slots=32, context=640))
            openvino = None
            if precision == "f16" and "--no-openvino" not in sys.argv:
                openvino = stack.enter_context(openvino_peer.started(llama_cpp.gguf(MODEL, "f16")))
            for sequences in (0, 1, 16, 32):
                named = {f"Headway {' '.join(flags[1:])}": headway, f"llama.cpp {precision}": peer}
                contenders = {
                    name: decode(server, sequences) if sequences else prefill(server)
                    for name, server in named.items()
                }
                if openvino:
                    count, length = (sequences, PROMPT) if sequences else (4, LONG_PROMPT)
                    contenders["OpenVINO GenAI, in process"] = (
                        lambda seed, c=count, n=length, s=sequences, run=openvino: run(
                            prompts(c, n, seed), ANSWER if s else 1
                        )
                    )
                contenders["matrix products alone"] = ceiling(sequences, bool(flags))
                title = f"Decoding, {sequences} at once" if sequences else "Prefill of 512 tokens"
                compare(title, "tokens/s", contenders, ROUNDS)


if __name__ == "__main__":
    main()
