"""Decoding on the general path against the tuned one, for a model that both can run."""

from benchmarks import servers
from benchmarks.completions import MODEL
from benchmarks.generation import ROUNDS, decode
from benchmarks.load import compare


def main():
    uncached = (MODEL, "--prefix-cache", "off")
    with (
        servers.headway(*uncached, "--runner", "transformers") as general,
        servers.headway(*uncached) as tuned,
    ):
        for sequences in (1, 16):
            paths = {"general path": decode(general, sequences), "tuned": decode(tuned, sequences)}
            compare(f"Decoding, {sequences} at once", "tokens/s", paths, ROUNDS)


if __name__ == "__main__":
    main()
