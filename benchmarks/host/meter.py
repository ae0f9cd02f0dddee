"""The stand-in device's counters, in a file that the worker and the benchmark both map."""

import mmap
import time
from pathlib import Path

LAUNCHED_S, FREE_AT, PASSES, ROWS = range(4)
FILE_BYTES = 4 * 8


class Meter:
    def __init__(self, file):
        if not Path(file).exists():
            Path(file).write_bytes(bytes(FILE_BYTES))
        with Path(file).open("r+b") as opened:
            self._counters = memoryview(mmap.mmap(opened.fileno(), FILE_BYTES)).cast("d")

    def add_work(self, seconds, free_at):
        self._counters[LAUNCHED_S] += seconds
        self._counters[FREE_AT] = free_at

    def add_pass(self, rows):
        self._counters[PASSES] += 1
        self._counters[ROWS] += rows

    def read(self):
        """The device's busy seconds until now, its forward passes, and their texts or sequences."""
        launched_s, free_at, passes, rows = self._counters.tolist()
        return launched_s - max(free_at - time.monotonic(), 0), passes, rows
