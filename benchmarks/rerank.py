"""Reranking against sentence-transformers' CrossEncoder."""

import time

from sentence_transformers import CrossEncoder

from benchmarks import servers, workload
from benchmarks.load import compare, drive, requests_of

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How does a loop decide when to stop?"
ROUNDS, PASSAGES = 5, 600


def passages(size, seed):
    return requests_of(size, [text.text for text in workload.mixed(PASSAGES, seed)])


def served(server):
    async def scenario(client, requests):
        began = time.perf_counter()
        for texts in requests:
            ranks, _ = await client.post("/rerank", {"query": QUERY, "texts": texts})
            assert len(ranks) == len(texts)
        return PASSAGES / (time.perf_counter() - began)

    def measure(seed):
        requests = passages(100, seed)
        return drive(server, lambda client: scenario(client, requests))

    return measure


def in_process(model, size):
    def measure(seed):
        requests, began = passages(size, seed), time.perf_counter()
        for texts in requests:
            model.predict([(QUERY, text) for text in texts])
        return PASSAGES / (time.perf_counter() - began)

    return measure


def main():
    model = CrossEncoder(MODEL, device="cpu")
    with servers.headway(MODEL) as server:
        contenders = {
            "Headway": served(server),
            "predict, 100 pairs a call": in_process(model, 100),
            "predict, all 600 in one call": in_process(model, 600),
        }
        compare("One client, requests of 100 passages", "pairs/s", contenders, ROUNDS)


if __name__ == "__main__":
    main()
