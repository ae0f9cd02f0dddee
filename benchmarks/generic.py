"""The generic runner's length buckets against padded batches of 32 in arrival order."""

import time

import torch
from transformers import AutoModel, AutoTokenizer

from benchmarks import servers, workload
from benchmarks.load import compare, drive, requests_of

ROUNDS = 3


def served(server, size, clients, padding):
    def measure(seed):
        async def scenario(client):
            rate = await client.drain(requests, clients)
            padding.append(client.padding / (client.padding + tokens))
            return rate

        texts = workload.mixed(seed=seed)
        requests, tokens = requests_of(size, texts), sum(text.tokens for text in texts)
        return drive(server, scenario)

    return measure


def arrival_order(padding):
    tokenizer = AutoTokenizer.from_pretrained(workload.MODEL)
    model = AutoModel.from_pretrained(workload.MODEL)

    @torch.inference_mode()
    def measure(seed):
        texts, computed, began = workload.mixed(seed=seed), 0, time.perf_counter()
        for request in requests_of(32, texts):
            batch = tokenizer([text.text for text in request], padding=True, return_tensors="pt")
            (model(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1)
            computed += batch["input_ids"].numel()
        tokens = sum(text.tokens for text in texts)
        padding.append(1 - tokens / computed)
        return tokens / (time.perf_counter() - began)

    return measure


def main():
    padding = {"100": [], "1": [], "arrival": []}
    with servers.headway("--runner", "transformers") as server:
        contenders = {
            "batches of 32 in arrival order": arrival_order(padding["arrival"]),
            "Headway, requests of 100": served(server, 100, 1, padding["100"]),
            "Headway, 32 clients of one text": served(server, 1, 32, padding["1"]),
        }
        compare("The generic runner", "tokens/s", contenders, ROUNDS, first_is_baseline=True)
    for name, key in zip(contenders, ["arrival", "100", "1"], strict=True):
        print(f"  {name:<34}at most {max(padding[key]):.1%} of computed tokens are padding")


if __name__ == "__main__":
    main()
