"""A pool of threads on which owners take turns."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

log = logging.getLogger(__name__)


class RoundRobinExecutor:
    """Each owner's tasks run in order, one at a time, so no owner can take every thread."""

    def __init__(self, threads: int, name: str) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._queues: dict[Hashable, deque[Callable[[], None]]] = {}
        self._lock = threading.Lock()

    def submit(self, owner: Hashable, task: Callable[[], None]) -> None:
        with self._lock:
            self._queues.setdefault(owner, deque()).append(task)
            if len(self._queues[owner]) == 1:
                self._queue_turn(owner)

    def close(self) -> None:
        """Drops the tasks that have not begun."""
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _queue_turn(self, owner: Hashable) -> None:
        with suppress(RuntimeError):  # it is closed
            self._threads.submit(self._take_turn, owner)

    def _take_turn(self, owner: Hashable) -> None:
        queue = self._queues[owner]
        try:
            queue[0]()
        except Exception:
            log.exception("the worker hit a bug")
        with self._lock:
            queue.popleft()
            if queue:
                self._queue_turn(owner)
            else:
                del self._queues[owner]
