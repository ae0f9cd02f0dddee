"""Keeps a request that crashes or hangs a worker from doing so again.

Every request that had started when a worker stopped is a suspect. A suspect's next attempt is a
*trial*: the worker runs nothing else while it computes that request. Only a stop during a trial is
blamed on anyone, so a request cannot be blamed for another that ran beside it.
"""

import asyncio
import hashlib
import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable
from functools import partial
from time import monotonic
from typing import Any, Generic, NamedTuple, TypeVar

from msgspec import json

from headway.backends.handle import Crash
from headway.errors import Cause, RequestError, overloaded, quoted
from headway.peers.group import Peers
from headway.service.context import RequestContext
from headway.service.request import ServiceRequest

log = logging.getLogger(__name__)
K = TypeVar("K", bound=Hashable)
Sender = tuple[str, str]  # a tenant, and a model
RequestKey = tuple[Sender, bytes]

MEMORY_S = 3600  # of a request that has stopped a worker, or may have
HOLD_AFTER, HOLD_S = 3, 600  # stops caused within MEMORY_S; how long the tenant is then refused
# A stream that has begun is not retried, and its next input may differ. So a tenant that was near
# this many unexplained stops has all of its requests tried, briefly, since trials are not batched.
TRY_ALL_AFTER, TRY_ALL_S = 3, 120
MAX_ENTRIES = 10_000
INLINE_BYTES = 256 * 1024
UNREAD_FIELDS = ("model", "user", "service_tier", "metadata")  # no model sees them


class RecentCounts(Generic[K]):
    """A key is forgotten `memory_s` after it was last counted, or sooner if there are too many."""

    def __init__(self, memory_s: float, clock: Callable[[], float]) -> None:
        self._memory_s, self._clock = memory_s, clock
        self.entries: OrderedDict[K, tuple[int, float]] = OrderedDict()

    def __contains__(self, key: K) -> bool:
        return self.left_s(key) > 0

    def left_s(self, key: K) -> float:
        return self.entries[key][1] - self._clock() if key in self.entries else 0

    def add(self, key: K) -> int:
        count = 1 + (self.entries[key][0] if key in self else 0)
        self.entries[key] = (count, self._clock() + self._memory_s)
        self.entries.move_to_end(key)
        if len(self.entries) > MAX_ENTRIES:
            self.entries.popitem(last=False)
        return count


class Suspicion(NamedTuple):
    """A request had started when its worker stopped."""

    sender: Sender
    digest: bytes
    was_in_trial: bool


class Quarantine:
    """Nothing is shared between tenants, so one cannot get another's request refused."""

    def __init__(
        self, on_blame: Callable[[str, str, str], None], clock: Callable[[], float] = monotonic
    ) -> None:
        self._on_blame = on_blame
        self._suspected = RecentCounts[RequestKey](MEMORY_S, clock)
        self._refused = RecentCounts[RequestKey](MEMORY_S, clock)
        self._involved = RecentCounts[Sender](MEMORY_S, clock)  # only their requests are hashed
        self._unexplained = RecentCounts[Sender](HOLD_S, clock)
        self._all_tried = RecentCounts[Sender](TRY_ALL_S, clock)
        self._caused = RecentCounts[Sender](MEMORY_S, clock)
        self._held = RecentCounts[Sender](HOLD_S, clock)
        self._on_suspicion: Callable[[Suspicion], None] = lambda _: None

    def share(self, peers: Peers) -> None:
        """Or a request that is sent again could stop the worker from each front in turn."""

        async def learn(suspicions: list[Suspicion]) -> None:
            for each in suspicions:
                self._count(each)

        self._on_suspicion = peers.news("suspicions", learn, Suspicion)

    async def screen(
        self, request: ServiceRequest[Any, Any], context: RequestContext, model: str
    ) -> None:
        """Call it before each attempt. It refuses the request, or decides whether it is a trial."""
        sender = (context.record.tenant, model)
        context.on_crash = partial(self._on_crash, sender, context.record.id, request)
        if sender not in self._involved:
            return
        if (left_s := self._held.left_s(sender)) > 0:
            reason = "This tenant's requests keep stopping the model's worker."
            raise overloaded(reason, 1000 * left_s, Cause.PAUSED)
        is_small = request.size <= INLINE_BYTES
        key = (sender, _digest(request) if is_small else await asyncio.to_thread(_digest, request))
        if key in self._refused:
            raise _refusal(self._refused.left_s(key))
        if key in self._suspected or sender in self._all_tried:
            context.put_on_trial()
        if entry := self._suspected.entries.get(key):
            context.defer(partial(self._acquit_if_served, key, entry, context))

    def release(self, tenant: str) -> None:
        for counts in (self._involved, self._caused, self._held):
            for sender in [each for each in counts.entries if each[0] == tenant]:
                del counts.entries[sender]
        for key in [each for each in self._refused.entries if each[0][0] == tenant]:
            del self._refused.entries[key]

    def _acquit_if_served(self, key: RequestKey, entry: object, context: RequestContext) -> None:
        has_crashed_since = self._suspected.entries.get(key) is not entry
        if context.timer.first_output and not context.error and not has_crashed_since:
            del self._suspected.entries[key]

    def _on_crash(
        self, sender: Sender, id_: str, request: ServiceRequest[Any, Any], crash: Crash
    ) -> RequestError | None:
        """Returns the error that ends the request, if it must not be retried."""
        suspicion = Suspicion(sender, _digest(request), crash.was_in_trial)
        self._on_suspicion(suspicion)
        is_held, is_refused = self._count(suspicion)
        if not crash.was_in_trial:
            if sender not in crash.counted and self._unexplained.add(sender) >= TRY_ALL_AFTER:
                self._all_tried.add(sender)
            crash.counted.add(sender)
        tenant, model = map(quoted, sender)
        if is_held:
            self._on_blame(*sender, "tenant")
            log.error("%s keeps stopping the worker of %s: held for %d s", tenant, model, HOLD_S)
        if not is_refused:
            return None
        self._on_blame(*sender, "request")
        log.error("request %s of %s stops the worker of %s: quarantined", id_, tenant, model)
        return _refusal(MEMORY_S)

    def _count(self, suspicion: Suspicion) -> tuple[bool, bool]:
        """Returns whether it gets the tenant held, and whether it gets the request refused."""
        sender, key = suspicion.sender, (suspicion.sender, suspicion.digest)
        self._involved.add(sender)
        stops = self._suspected.add(key)
        if not suspicion.was_in_trial:
            return False, False
        self._unexplained.entries.clear()
        for other in self._all_tried.entries.keys() - {sender}:
            del self._all_tried.entries[other]
        if is_held := self._caused.add(sender) >= HOLD_AFTER:
            self._held.add(sender)
        if stops == 1:  # it takes two stops: an operator may have caused one
            self._all_tried.add(sender)
        else:
            self._refused.add(key)
        return is_held, stops > 1


def _digest(request: ServiceRequest[Any, Any]) -> bytes:
    digest = hashlib.sha256(type(request).__name__.encode())
    fields = request.original or {"": repr(request)}  # a cache's question has no JSON
    for name in sorted(fields.keys() - UNREAD_FIELDS):
        digest.update(json.encode((name, fields[name])))
    return digest.digest()


def _refusal(left_s: float) -> RequestError:
    message = "The worker process stopped each time that it ran this request."
    return RequestError(Cause.MODEL_FAILED, f"{message} It is refused for {left_s:,.0f} s.")
