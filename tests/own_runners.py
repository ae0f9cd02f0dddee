"""Runners that the server imports in tests/test_own_code.py."""

import threading
import time
from pathlib import Path


class Lengths:
    """Only the required method."""

    def run(self, texts):
        return [[len(text), text.count(" ")] for text in texts]


class Overlap:
    task = "rerank"

    def __init__(self):
        self.in_use = threading.Lock()

    def run(self, pairs):
        assert self.in_use.acquire(blocking=False), "two lanes shared one instance"
        time.sleep(0.002)
        self.in_use.release()
        yield
        return [len(set(query.split()) & set(text.split())) for query, text in pairs]


class Witness:
    """Notes each text in the folder that is its source, and misbehaves on request."""

    def __init__(self, source):
        self.folder = Path(source)

    def run(self, texts):
        with (self.folder / "seen").open("a") as seen:
            seen.write("".join(f"{text}\n" for text in texts))
        while "hold" in texts and not (self.folder / "go").exists():
            time.sleep(0.01)
        if "raise" in texts:
            raise RuntimeError("as asked")
        if "wide" in texts:
            return [[1, 2]] * len(texts)
        return [[float("nan") if text == "nan" else 1.0] for text in texts if text != "drop"]


class NoRun:
    pass
