"""Prefill and decoding against llama.cpp, OpenVINO GenAI and the hardware's upper bounds."""

import asyncio
import time

import torch

from benchmarks import llama_cpp, openvino_peer, servers
from benchmarks.completions import MODEL, Stream, prompts
from benchmarks.load import compare, drive
from headway.kernels import cpu
from headway.kernels.operands import Activation, Projection, Quantized

ROUNDS, PROMPT, ANSWER, LONG_PROMPT = 5, 128, 128, 512
SEQUENCES, REPEATS = (0, 1, 16, 32), 40
BODY, HEAD = 106_168_320, 28_311_552  # weights of the model's layers, and of its last product


def prefill(server):
    async def scenario(client, batch):
        streams = [await Stream().run(client, 1, prompt=ids) for ids in batch]
        return 1000 * LONG_PROMPT * len(batch) / sum(stream.first_ms for stream in streams)

    return lambda seed: drive(server, lambda c: scenario(c, prompts(4, LONG_PROMPT, seed)))


def decode(server, sequences, prompt=PROMPT, answer=ANSWER):
    async def scenario(client, batch):
        """Tokens a second, from when the last sequence has begun until the first has ended."""
        streams = await asyncio.gather(*(Stream().run(client, answer, prompt=ids) for ids in batch))
        began, ended = max(s.times[0] for s in streams), min(s.times[-1] for s in streams)
        return sum(began < at <= ended for s in streams for at in s.times) / (ended - began)

    return lambda seed: drive(server, lambda c: scenario(c, prompts(sequences, prompt, seed)))


def ceiling(sequences, int8):
    """As many products as the model has, in one call of Headway's kernel, and nothing else."""
    weight = torch.randn((BODY + HEAD * bool(sequences)) // 576, 576)
    stored = Quantized.of(weight) if int8 else weight.bfloat16()
    layer = cpu.CpuLinear(Projection(stored, activation=Activation.GATED), cpu.SETS[0])
    x = torch.randn(sequences or 48, 576)

    def measure(_):
        began = time.perf_counter()
        for _ in range(REPEATS):
            layer(x)
        return REPEATS * len(x) / (time.perf_counter() - began)

    return measure


def contest(headway, precision, sequences, openvino):
    """With no sequences, compares prefill, which llama.cpp does faster with 32 slots than 1."""

    def served(server):
        return decode(server, sequences) if sequences else prefill(server)

    def in_process(seed):
        if sequences:
            return openvino(prompts(sequences, PROMPT, seed), ANSWER)
        return openvino(prompts(4, LONG_PROMPT, seed), 1)

    with llama_cpp.server(MODEL, precision, slots=sequences or 32, context=640) as peer:
        contenders = {"Headway": served(headway), f"llama.cpp {precision}": served(peer)}
        if openvino:
            contenders["OpenVINO GenAI, in process"] = in_process
        contenders["matrix products alone"] = ceiling(sequences, int8=precision == "q8_0")
        title = f"Decoding, {sequences} at once" if sequences else "Prefill of 512 tokens"
        compare(title, "tokens/s", contenders, ROUNDS)


def main():
    uncached = (MODEL, "--prefix-cache", "off")
    with (
        servers.headway(*uncached) as headway,
        openvino_peer.started(llama_cpp.gguf(MODEL, "f16")) as openvino,
    ):
        for sequences in SEQUENCES:
            contest(headway, "f16", sequences, openvino)
    with servers.headway(*uncached, "--quantization", "int8") as headway:
        for sequences in SEQUENCES:
            contest(headway, "q8_0", sequences, None)


if __name__ == "__main__":
    main()
