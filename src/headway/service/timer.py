"""Where one request's time went. Headers, the log, metrics and traces all report these times."""

from collections.abc import Iterable
from time import monotonic
from typing import Any

from headway.backends.handle import RequestHandle
from headway.telemetry.record import RequestRecord


class RequestTimer:
    """The moment that each phase began, by `time.monotonic()`, or 0 until it has."""

    def __init__(self) -> None:
        self.arrived = monotonic()
        self.received = self.queued = self.started = self.first_output = self.last_output = 0.0
        self._ran_s = self._waited_s = 0.0  # of released handles, after they had started

    def restart(self) -> None:
        """For a retry or a fallback. The time of earlier attempts counts as queue time."""
        self.queued = self.queued or monotonic()
        self.started = self.first_output = self.last_output = self._ran_s = self._waited_s = 0

    def add(self, handle: RequestHandle[Any]) -> None:
        self.started = self.started or handle.started or 0
        ran_s, waited_s = handle.split_time()
        self._ran_s, self._waited_s = self._ran_s + ran_s, self._waited_s + waited_s

    def queued_until(self, at: float, open_handles: Iterable[RequestHandle[Any]]) -> float:
        """The milliseconds before `at` that the request spent in the queue."""
        ran_s = self._ran_s + sum([handle.split_time()[0] for handle in open_handles])
        return round(1000 * max(at - self.queued - ran_s, 0), 3) if self.queued else 0

    def write(self, record: RequestRecord) -> None:
        def between(start: float, end: float) -> float:
            return round(1000 * max((end or now) - start, 0), 3) if start else 0

        now, record.started = monotonic(), bool(self.started)
        record.receive_ms = between(self.arrived, self.received)
        record.tokenize_ms = between(self.received, self.queued)
        # A speech's sentences overlap, so their times may add up to more than has passed.
        since_ms = between(self.started, now)
        record.model_ms = round(min(1000 * self._ran_s, since_ms), 3)
        later_ms = min(1000 * self._waited_s, since_ms - record.model_ms)
        record.queue_ms = round(between(self.queued, self.started) + later_ms, 3)
        if self.first_output:
            record.first_output_ms = between(self.received, self.first_output)
        record.device_ms = round(record.device_ms, 3)
