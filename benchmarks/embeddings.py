"""Throughput and single-request latency against Infinity and sentence-transformers."""

import asyncio
import time
from statistics import median

import torch
from sentence_transformers import SentenceTransformer

from benchmarks import servers, workload
from benchmarks.load import compare, drive, requests_of

ROUNDS = 5


def throughput(server, size, clients):
    def measure(seed):
        requests = requests_of(size, workload.mixed(seed=seed))
        return drive(server, lambda client: client.drain(requests, clients))

    return measure


def lone_query(server):
    async def scenario(client, texts):
        times = []
        for text in texts:
            times.append((await client.embed([text])).ms)
            await asyncio.sleep(0.03)
        return median(times)

    def measure(seed):
        texts = workload.between(workload.SHORT, 60, seed)
        return drive(server, lambda client: scenario(client, texts))

    return measure


def in_process(model, size):
    def measure(seed):
        texts, began = workload.mixed(seed=seed), time.perf_counter()
        for request in requests_of(size, texts):
            model.encode([text.text for text in request])
        return sum(text.tokens for text in texts) / (time.perf_counter() - began)

    return measure


def ceiling(_):
    """An upper bound on tokens a second: only the model's matrix products, at peak speed."""
    x, weight, repeats = torch.randn(1024, 384), torch.randn(384, 1536), 200
    out, began = torch.empty(1024, 1536), time.perf_counter()
    for _ in range(repeats):
        torch.mm(x, weight, out=out)
    products_a_token = 6 * 3  # six layers, each worth three of this product
    return repeats * len(x) / products_a_token / (time.perf_counter() - began)


def main():
    with (
        servers.headway() as headway,
        servers.infinity(tuned=False) as defaults,
        servers.infinity(tuned=True) as tuned,
    ):
        named = {"Headway": headway, "Infinity, defaults": defaults, "Infinity, tuned": tuned}
        singles = {name: throughput(server, 1, 32) for name, server in named.items()}
        compare("32 clients, one text each", "tokens/s", singles, ROUNDS)
        compare("A lone query", "ms", {n: lone_query(s) for n, s in named.items()}, ROUNDS)
        model = SentenceTransformer(workload.MODEL, device="cpu")
        contenders = {
            "Headway": throughput(headway, 100, 1),
            "encode, 100 texts a call": in_process(model, 100),
            "encode, all 600 in one call": in_process(model, 600),
            "matrix products alone": ceiling,
        }
        compare("One client, requests of 100 texts", "tokens/s", contenders, ROUNDS)


if __name__ == "__main__":
    main()
