"""Settings of the Python interpreter, for processes that Headway owns."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

SWITCH_INTERVAL_S = 0.0005  # lanes and the event loop take the GIL back many times a request


@contextmanager
def frozen_gc() -> Iterator[None]:
    """Turns garbage collection off during large imports, where it takes a fifth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
