"""What each tenant has open and has lately used, against its limits. It outlasts a reload."""

from collections import Counter
from time import monotonic

from headway.errors import Cause, overloaded
from headway.store.tenants import Caller

MINUTE_S = 60
PAUSED_RETRY_MS, BUSY_RETRY_MS = 30_000, 1000
# Of bodies and unsent answers. Past the second, only small ones are still taken.
MAX_TENANT_BYTES, MAX_BYTES, SMALL_BYTES = 256 * 2**20, 2**30, 2**16


class TokenBucket:
    """It holds a minute's worth, and refills evenly.

    Whoever has any left may take any amount, and go into debt. So nothing is refused for its size,
    and the time to retry is known before the size is.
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


class Limits:
    def __init__(self) -> None:
        self.paused: set[str] = set()
        self._open: Counter[str] = Counter()
        self._held: Counter[str] = Counter()
        self._all_held = 0
        self._allowances: dict[tuple[str, str], TokenBucket] = {}

    def allowances(self, caller: Caller) -> dict[str, TokenBucket]:
        """Of requests and of tokens, where it has a limit."""
        config, found = caller.config, {}
        rates = {"requests": config.requests_per_minute, "tokens": config.tokens_per_minute}
        for kind, rate in rates.items():
            if rate:
                key = (caller.tenant.name, kind)
                found[kind] = self._allowances[key] = self._allowances.get(key) or TokenBucket(rate)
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
        own = self.allowances(caller)
        waits = [(own[kind].seconds_until(1), kind) for kind in kinds if kind in own]
        wait_s, kind = max(waits, default=(0, ""))
        if wait_s:
            reason = f"This tenant has used its {own[kind].per_minute:,} {kind} a minute."
            cause = Cause.TOKEN_RATE if kind == "tokens" else Cause.REQUEST_RATE
            raise overloaded(reason, 1000 * wait_s, cause)

    def spend(self, caller: Caller, kind: str, amount: int) -> None:
        if allowance := self.allowances(caller).get(kind):
            allowance.spend(amount)

    def hold(self, caller: Caller, size: int) -> None:
        self._held[caller.tenant.name] += size
        self._all_held += size

    def check_memory(self, caller: Caller, own_bytes: int) -> None:
        """A request's own bytes do not count against it."""
        held = self._held[caller.tenant.name]
        is_full = self._all_held - own_bytes > MAX_BYTES and held > SMALL_BYTES
        if is_full or held - own_bytes > MAX_TENANT_BYTES:
            raise overloaded("Open requests and unread answers hold too much.", BUSY_RETRY_MS)
