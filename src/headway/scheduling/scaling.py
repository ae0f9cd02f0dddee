"""Autoscaling: decides when a pool gains or loses a replica."""

from dataclasses import dataclass
from math import inf

SUSTAINED_MS = 2000  # a burst would be over before a new worker had loaded
SPARE = 0.5  # the fraction of their time that the remaining replicas must have free


@dataclass
class Scaler:
    min_replicas: int
    max_replicas: int
    wait_ms: float  # the predicted wait that calls for another replica
    quiet_ms: float  # how long a replica must have been unneeded before it is removed
    _overloaded_since: float = inf
    _underused_since: float = inf

    def change(self, now: float, ready: int, starting: int, wait_ms: float, demand: float) -> int:
        """The change in replicas. `wait_ms` is the least loaded one's; `demand` is in workers."""
        count = ready + starting
        is_overloaded = wait_ms > self.wait_ms and not starting
        is_underused = wait_ms <= self.wait_ms and demand <= (1 - SPARE) * (count - 1)
        self._overloaded_since = min(self._overloaded_since, now) if is_overloaded else inf
        self._underused_since = min(self._underused_since, now) if is_underused else inf
        if count < self.max_replicas and now >= self._overloaded_since + SUSTAINED_MS:
            self._overloaded_since = inf
            return 1
        if count > self.min_replicas and now >= self._underused_since + self.quiet_ms:
            self._underused_since = inf
            return -1
        return 0
