"""Encoders in int8 against float32: what is lost, and what is gained on this processor."""

import time
from unittest import mock

import numpy as np

from benchmarks import workload
from benchmarks.load import compare, requests_of
from headway.checkpoints.hub import fetch
from headway.kernels import cpu, selection
from tests.in_process import InProcessEncoder
from tests.server_process import cosines

MODELS = [workload.MODEL, "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"]


def embed(model, texts):
    return np.concatenate([model.embed([t.text for t in part]) for part in requests_of(16, texts)])


def rate(model):
    def measure(seed):
        texts, began = workload.mixed(100, seed), time.perf_counter()
        embed(model, texts)
        return sum(text.tokens for text in texts) / (time.perf_counter() - began)

    return measure


def main():
    verb = "would" if selection.int8_gains() else "would not"
    print(f"{cpu.SETS[0].name}: a server {verb} use int8")
    for name in MODELS:
        folder, texts = fetch(name, with_code=False), workload.mixed(200)
        with mock.patch.object(selection, "int8_gains", return_value=True):
            both = {
                "int8": InProcessEncoder(folder, quantization="int8"),
                "float32": InProcessEncoder(folder),
            }
        similarity = cosines(*(embed(model, texts) for model in both.values()))
        print(f"\n{name}: cosine at least {similarity.min():.5f}, mean {similarity.mean():.5f}")
        if name == workload.MODEL:
            compare(name, "tokens/s", {kind: rate(model) for kind, model in both.items()}, 5)


if __name__ == "__main__":
    main()
