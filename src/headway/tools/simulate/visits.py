"""One request on its way through the simulator. Its jobs may be at several workers."""

from collections.abc import Callable
from math import inf

from headway.scheduling.placement import Assignment
from headway.scheduling.worker_load import PlacementRequest
from headway.tools.outcomes import REFUSED, TIMED_OUT, Outcome
from headway.tools.simulate.replay import Part, Replay
from headway.tools.simulate.setting import Setting


class Visit:
    def __init__(
        self,
        outcome: Outcome,
        ask: PlacementRequest,
        setting: Setting,
        now: float,
        on_end: Callable[[Outcome], None],
    ) -> None:
        self.bookings: list[Assignment] = []
        self.started_ms = inf
        self._outcome, self._ask, self._on_end = outcome, ask, on_end
        self._parts: list[tuple[Replay, Part]] = []
        self._unfinished, model = len(ask.lengths), setting.profile.models[ask.model]
        outcome.tokens, outcome.output = sum(ask.lengths), ask.growth * len(ask.lengths)
        # The clock, less the request's own time: the front's part is added here.
        self._ahead_ms = now - model.front_ms - model.front_token_ms * outcome.tokens

    def submit(
        self,
        worker: Replay,
        ask: PlacementRequest,
        digests: list[bytes],
        booking: Assignment | None,
        then: Callable[[float], None] | None = None,
    ) -> None:
        """With `then`, the jobs are only a step on the way."""
        self.bookings += filter(None, [booking])
        part = Part(ask, digests, booking, self._start, self._give, then or self._finish)
        self._parts.append((worker, part))
        if self._outcome.status == REFUSED or not worker.submit(part):
            self._refuse(worker.agenda.now)

    def expire(self) -> None:
        if self.started_ms == inf and self._parts:
            self._refuse(self._parts[0][0].agenda.now)

    def _refuse(self, now: float) -> None:
        outcome, is_news = self._outcome, self._outcome.status != REFUSED
        outcome.status, outcome.total_ms, outcome.first_ms = REFUSED, now - self._ahead_ms, inf
        outcome.tokens = outcome.output = 0
        for worker, part in self._parts:
            worker.cancel(part)
        self._end(is_news)

    def _start(self, now: float, cached: int) -> None:
        if self.started_ms == inf:
            self.started_ms, self._outcome.cached = now, cached

    def _give(self, at_ms: float) -> None:
        self._outcome.first_ms = min(self._outcome.first_ms, at_ms - self._ahead_ms)

    def _finish(self, at_ms: float) -> None:
        outcome, self._unfinished = self._outcome, self._unfinished - 1
        outcome.total_ms = max(outcome.total_ms, at_ms - self._ahead_ms)
        if not self._unfinished:
            outcome.first_ms = min(outcome.first_ms, outcome.total_ms)
            if outcome.total_ms > self._ask.tier.timeout_ms:
                outcome.status = TIMED_OUT
            self._end(True)

    def _end(self, is_news: bool) -> None:
        for booking in self.bookings:
            booking.release()
        self._parts = []
        if is_news:
            self._on_end(self._outcome)
