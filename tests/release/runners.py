"""Runners as a user of 0.1.0 could write them."""

import time
from pathlib import Path
from typing import ClassVar

import numpy as np


def vector(text):
    return [len(text), text.count(" "), text.count("e")]


class Plain:
    def run(self, texts):
        return list(map(vector, texts))


class Noting:
    """Notes each text in the folder that is its source, and holds or fails on request."""

    def __init__(self, source):
        self.folder = Path(source or "notes")

    def run(self, texts):
        with (self.folder / "seen").open("a") as seen:
            seen.write("".join(f"{text}\n" for text in texts))
        while "hold" in texts and not (self.folder / "go").exists():
            time.sleep(0.01)
        if "fail" in texts:
            raise ValueError("as asked")
        return list(map(vector, texts))


class Sleeping:
    """Its cost is the same on any machine."""

    def run(self, texts):
        time.sleep(0.2)
        return list(map(vector, texts))


class Ranking:
    task = "rerank"

    def run(self, pairs):
        yield
        return [len({*query.split()} & {*text.split()}) for query, text in pairs]


class Labelling:
    """It has all that is optional."""

    task, labels = "classify", ("length", "pair")
    padded, max_tokens, thread_safe = True, 32, True
    made: ClassVar = []

    def __init__(self, device, source):
        self.made.append((source, device))

    def run(self, inputs):
        return np.array([[len(each), not isinstance(each, str)] for each in inputs])
