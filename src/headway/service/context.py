"""One request from its arrival to its last byte: its limits, its deadline and its record."""

import asyncio
from collections.abc import Callable, Sequence
from math import inf
from time import monotonic

from headway.backends.handle import RequestHandle
from headway.backends.workers.backend import Dispatcher
from headway.errors import Cause, RequestError
from headway.protocol.messages import Routing
from headway.scheduling import Tier
from headway.store.limits import SMALL_BYTES, Limits
from headway.store.tenants import Caller
from headway.telemetry.record import RequestRecord
from headway.telemetry.telemetry import Telemetry

TURNED_AWAY = {Cause.OVERLOADED, Cause.QUEUE_TIMEOUT, Cause.TOKEN_RATE, Cause.UNAVAILABLE}


class RequestContext:
    route: Routing  # once it is directed

    def __init__(
        self, record: RequestRecord, dispatcher: Dispatcher, limits: Limits, telemetry: Telemetry
    ) -> None:
        self.record, self.dispatcher = record, dispatcher
        self._limits, self._telemetry = limits, telemetry
        self.error: RequestError | None = None  # what ended it
        self.aborted: RequestError | None = None  # which no retry undoes
        self.interrupt: Callable[[], None] | None = None  # whatever it does before it answers
        self.has_fallback = False  # so that it would rather be refused than wait
        self.calls: set[RequestHandle] = set()
        self.began = monotonic()
        self._caller: Caller | None = None
        self._held = self._spent = 0
        self._ran_s = self._waited_s = 0.0  # by its released calls, once they had started
        self._timer: asyncio.TimerHandle | None = None
        self._read = self._queued = self._started = self._first = self._last = 0.0

    @property
    def state(self) -> str:
        if self._started or any(call.started for call in self.calls):
            return "running"
        return "queued" if self._queued else "preparing" if self._read else "receiving"

    def enter(self, caller: Caller, tier: Tier, *, is_limited: bool) -> None:
        self.record.tenant = caller.tenant.name
        self._set_tier(tier)
        if is_limited:
            self._limits.enter(caller)
            self._caller = caller

    def hold(self, size: int, *, may_refuse: bool) -> None:
        """Counts bytes of its body or its answer, until it ends."""
        if self._caller:
            self._held += size
            self._limits.hold(self._caller, size)
            if may_refuse:
                self._limits.check_memory(self._caller, self._held)

    def note_read(self) -> None:
        self._read = monotonic()

    def direct(self, route: Routing) -> None:
        self.route = route
        self._set_tier(route.tier)

    def charge(self, lengths: Sequence[int]) -> None:
        """For inputs that are about to be queued. Only its first can be refused."""
        if self._caller and not self._queued:
            self._limits.check(self._caller, "tokens")
        self._queued = self._queued or monotonic()
        self.record.lengths += lengths
        self._spend(sum(lengths))

    def correct(self, lengths: list[int]) -> None:
        """For inputs that were charged by an estimate."""
        self._spend(sum(lengths) - sum(self.record.lengths))
        self.record.lengths = lengths

    def start_over(self) -> None:
        """After its worker was lost, or with another model. The time until then is queueing."""
        self._spend(-self._spent)
        record, self.error = self.record, self.aborted
        record.lengths, record.output_tokens, record.audio_ms = [], 0, 0
        self._queued = self._queued or monotonic()
        self._started = self._first = self._last = self._ran_s = self._waited_s = 0

    def follow(self, call: RequestHandle) -> RequestHandle:
        self.calls.add(call)
        if self.aborted:
            self.abort(self.aborted)
        return call

    async def take(self, call: RequestHandle) -> list[tuple[int, bytes]]:
        try:
            return await call.take()
        except RequestError as error:
            self.error = self.error or error
            raise

    def note_output(self, at: float) -> None:
        if not self._first:
            ran_s = self._ran_s + sum([call.split()[0] for call in self.calls])
            self.record.first_queue_ms = round(1000 * max(at - self._queued - ran_s, 0), 3)
        self._first, self._last = self._first or at, at

    def note_tokens(self, tokens: int, answers: int, at: float) -> None:
        """They came since the last were taken, for so many answers."""
        gap_ms = 1000 * (at - self._last) / max(tokens / answers, 1) if self._last else None
        self._telemetry.add_tokens(self.record, tokens, gap_ms, self.route.tier.gap_ms)
        self.record.output_tokens += tokens
        self._spend(tokens)
        self.note_output(at)

    def release(self, call: RequestHandle) -> None:
        if call in self.calls:
            self.calls.remove(call)
            call.close()
            self.record.device_ms += call.device_ms
            self._started = self._started or call.started or 0
            ran_s, waited_s = call.split()
            self._ran_s, self._waited_s = self._ran_s + ran_s, self._waited_s + waited_s

    def abort(self, error: RequestError) -> None:
        """Its work stops now, and its client is told as soon as it can be."""
        self.error, self.aborted = self.error or error, error
        for call in self.calls:
            call.fail(error)
            call.close()
        if interrupt := self.interrupt:
            self.interrupt = None
            interrupt()

    def note_answered(self, size: int) -> None:
        """With a whole answer, which is not late however slowly it is read."""
        if self._timer:
            self._timer.cancel()
        self.hold(size, may_refuse=size > SMALL_BYTES)

    def end(self, status: int) -> None:
        if self._timer:
            self._timer.cancel()
        for call in list(self.calls):
            self.release(call)
        if self._caller:
            if not self._started:
                self._spend(-self._spent)
                if self.error and self.error.cause in TURNED_AWAY:
                    self._limits.spend(self._caller, "requests", -1)
            self._limits.leave(self._caller, self._held)
        self._complete_record(status)
        self._telemetry.add_request(self.record)

    def _set_tier(self, tier: Tier) -> None:
        self.record.tier = tier.name
        self.record.target_ms = tier.first_output_ms if tier.first_output_ms < inf else None
        if self._timer:
            self._timer.cancel()
        if tier.timeout_ms < inf:
            late = RequestError(Cause.TIMEOUT, f"The request took over {tier.timeout_ms:,.0f} ms.")
            left_s = self.began + tier.timeout_ms / 1000 - monotonic()
            self._timer = asyncio.get_running_loop().call_later(max(left_s, 0), self.abort, late)

    def _spend(self, tokens: int) -> None:
        self._spent += tokens
        if self._caller and self._caller.config.tokens_per_minute:
            self._limits.spend(self._caller, "tokens", tokens)

    def _complete_record(self, status: int) -> None:
        def between(start: float, end: float) -> float:
            return round(1000 * max((end or now) - start, 0), 3) if start else 0

        record, now = self.record, monotonic()
        record.status, record.started = status, bool(self._started)
        record.cause = self.error.cause.name.lower() if self.error else None
        record.receive_ms = between(self.began, self._read)
        record.tokenize_ms = between(self._read, self._queued)
        # A speech's sentences overlap, so their times may add up to more than has passed.
        since_ms = between(self._started, now)
        record.model_ms = round(min(1000 * self._ran_s, since_ms), 3)
        later_ms = min(1000 * self._waited_s, since_ms - record.model_ms)
        record.queue_ms = round(between(self._queued, self._started) + later_ms, 3)
        record.first_output_ms = between(self._read, self._first) if self._first else None
        record.total_ms = between(self.began, now)
        record.device_ms = round(record.device_ms, 3)
        # Their tracebacks lead back here, and hold the request's text.
        self.error = self.aborted = None
