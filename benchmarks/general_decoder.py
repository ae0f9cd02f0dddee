"""Decoding on the general path against the tuned one, for a model that both can run."""

from benchmarks import servers
from benchmarks.completions import MODEL
from benchmarks.generation import decode
from benchmarks.load import compare

# Short contexts, so that attention, which the paths share, hides little of their difference.
ROUNDS, PROMPT, ANSWER = 7, 16, 64


def main():
    uncached = (MODEL, "--prefix-cache", "off")
    with (
        servers.headway(*uncached, "--runner", "transformers") as general,
        servers.headway(*uncached) as tuned,
    ):
        for sequences in (1, 16):
            served = {"general path": general, "tuned": tuned}
            paths = {name: decode(each, sequences, PROMPT, ANSWER) for name, each in served.items()}
            compare(f"Decoding, {sequences} at once", "tokens/s", paths, ROUNDS)


if __name__ == "__main__":
    main()
