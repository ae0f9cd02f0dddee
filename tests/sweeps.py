"""The suite runs a sample of each sweep, and `make test-long` all of it."""

import os

IS_LONG = bool(os.environ.get("LONG_SWEEPS"))


def sampled(cases, count):
    return cases if IS_LONG else cases[:count]
