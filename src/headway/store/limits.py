"""Each tenant's rate, concurrency and memory limits. Their state outlasts a reload."""

from collections import Counter, defaultdict
from collections.abc import Callable
from time import monotonic
from typing import NamedTuple

from headway.errors import Cause, overloaded
from headway.store.tenants import Caller

MINUTE_S = 60
PAUSED_RETRY_MS, BUSY_RETRY_MS = 30_000, 1000
# Bytes of request bodies and unsent responses. Past MAX_BYTES, only small ones are accepted.
MAX_TENANT_BYTES, MAX_BYTES, SMALL_BYTES = 256 * 2**20, 2**30, 2**16


class TokenBucket:
    """Holds a minute's worth, and refills evenly.

    A bucket that is not empty may be overdrawn by any amount. So no request is refused for its
    size, and Retry-After is known before the size is.
    """

    def __init__(self, per_minute: int) -> None:
        self.per_minute = per_minute
        self._spent, self._at = 0.0, monotonic()

    @property
    def left(self) -> float:
        now = monotonic()
        self._spent = max(self._spent - (now - self._at) * self.per_minute / MINUTE_S, 0)
        self._at = now
        return self.per_minute - self._spent

    def seconds_until(self, amount: float) -> float:
        return max(amount - self.left, 0) * MINUTE_S / self.per_minute

    def spend(self, amount: float) -> None:
        self._spent = max(self.per_minute - self.left + amount, 0)


class SlotLimit(NamedTuple):
    """A fixed limit on how many of something may be open at once."""

    what: str
    per_tenant: int
    total: int


class Limits:
    def __init__(self) -> None:
        self.paused: set[str] = set()
        self._open: Counter[str] = Counter()
        self._held: Counter[str] = Counter()
        self._all_held = 0
        self._slots: defaultdict[SlotLimit, Counter[str]] = defaultdict(Counter)
        self._buckets: dict[tuple[str, str], TokenBucket] = {}

    def buckets(self, caller: Caller) -> dict[str, TokenBucket]:
        """The tenant's buckets of requests and of tokens, where it has such a limit."""
        config, found = caller.config, {}
        rates = {"requests": config.requests_per_minute, "tokens": config.tokens_per_minute}
        for kind, rate in rates.items():
            if rate:
                key = (caller.tenant.name, kind)
                found[kind] = self._buckets[key] = self._buckets.get(key) or TokenBucket(rate)
                found[kind].per_minute = rate
        return found

    def enter(self, caller: Caller) -> None:
        name, most = caller.tenant.name, caller.config.max_concurrent_requests
        self.check(caller, "requests", "tokens")
        if most and self._open[name] >= most:
            reason = f"This tenant may have {most:,} requests open at once."
            raise overloaded(reason, BUSY_RETRY_MS, Cause.CONCURRENCY)
        self._open[name] += 1
        self.spend(caller, "requests", 1)

    def leave(self, caller: Caller, held_bytes: int) -> None:
        self.hold(caller, -held_bytes)
        name = caller.tenant.name
        self._open[name] -= 1
        if not self._open[name]:
            del self._open[name], self._held[name]

    def check(self, caller: Caller, *kinds: str) -> None:
        if caller.tenant.name in self.paused:
            raise overloaded("An operator has paused this tenant.", PAUSED_RETRY_MS, Cause.PAUSED)
        own = self.buckets(caller)
        waits = [(own[kind].seconds_until(1), kind) for kind in kinds if kind in own]
        wait_s, kind = max(waits, default=(0, ""))
        if wait_s:
            reason = f"This tenant has used its {own[kind].per_minute:,} {kind} a minute."
            cause = Cause.TOKEN_RATE if kind == "tokens" else Cause.REQUEST_RATE
            raise overloaded(reason, 1000 * wait_s, cause)

    def spend(self, caller: Caller, kind: str, amount: int) -> None:
        if bucket := self.buckets(caller).get(kind):
            bucket.spend(amount)

    def take_slot(self, tenant: str, limit: SlotLimit) -> Callable[[], None]:
        """Returns the function that frees the slot."""

        def free() -> None:
            self._slots[limit] -= Counter([tenant])

        taken = self._slots[limit]
        if taken[tenant] >= limit.per_tenant or taken.total() >= limit.total:
            raise overloaded(f"Too many {limit.what} are open.", BUSY_RETRY_MS)
        taken[tenant] += 1
        return free

    def hold(self, caller: Caller, size: int) -> None:
        self._held[caller.tenant.name] += size
        self._all_held += size

    def check_memory(self, caller: Caller, own_bytes: int) -> None:
        """A request's own bytes do not count against that request."""
        held = self._held[caller.tenant.name]
        is_full = self._all_held - own_bytes > MAX_BYTES and held > SMALL_BYTES
        if is_full or held - own_bytes > MAX_TENANT_BYTES:
            raise overloaded("Open requests and unread answers hold too much.", BUSY_RETRY_MS)
