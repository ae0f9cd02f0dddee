"""One lane for each core against one lane of all cores."""

import os

from benchmarks import servers
from benchmarks.embeddings import ROUNDS, lone_query, throughput
from benchmarks.load import compare


def main():
    cores = str(len(os.sched_getaffinity(0)))
    with servers.headway("--lanes", cores) as many, servers.headway("--lanes", "1") as one:
        named = {f"{cores} lanes of one thread": many, f"one lane of {cores} threads": one}
        for title, size, clients in [("32 clients, one text each", 1, 32), ("100 texts", 100, 1)]:
            contenders = {name: throughput(s, size, clients) for name, s in named.items()}
            compare(title, "tokens/s", contenders, ROUNDS)
        compare("A lone query", "ms", {n: lone_query(s) for n, s in named.items()}, ROUNDS)


if __name__ == "__main__":
    main()
