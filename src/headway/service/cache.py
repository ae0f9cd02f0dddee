"""One model's cache, bounded in bytes and age. A tenant sees only its own entries."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

from msgspec import json

from headway.config import CacheConfig
from headway.scheduling.ranking import Ranking

ENTRY_BYTES = 700  # Python's overhead for an entry
SWEEP_S = 1


class CachePolicy(NamedTuple):
    """Whether a request may read from the cache, and write to it."""

    reads: bool = True
    writes: bool = True


@dataclass(eq=False, slots=True)
class CacheEntry:
    partition: "TenantCache"
    key: bytes
    group: bytes | None
    value: Any
    size: int
    expires: float


@dataclass(eq=False, slots=True)
class TenantCache:
    """One tenant's entries."""

    tenant: str
    serial: int
    size: int = 0
    entries: OrderedDict[bytes, CacheEntry] = field(default_factory=OrderedDict)  # least used first
    groups: dict[bytes, dict[CacheEntry, None]] = field(default_factory=dict)


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(json.encode(parts), digest_size=20).digest()


class Cache:
    """When full, it evicts the least recently used entry of the tenant that holds the most."""

    def __init__(self, config: CacheConfig) -> None:
        self.config, self.size = config, 0
        self.in_flight: dict[Hashable, asyncio.Future[Any]] = {}  # what is being computed
        self._partitions: dict[str, TenantCache] = {}
        self._fullest: Ranking[TenantCache] = Ranking()
        self._by_age: OrderedDict[CacheEntry, None] = OrderedDict()
        self._serials = count()
        self._sweep: asyncio.TimerHandle | None = None

    def get(self, tenant: str, key: bytes) -> Any:
        partition = self._partitions.get(tenant)
        entry = partition.entries.get(key) if partition else None
        if entry is None or entry.expires <= monotonic():
            return None
        entry.partition.entries.move_to_end(key)
        return entry.value

    def group(self, tenant: str, group: bytes) -> Iterator[CacheEntry]:
        """The entries of one group, newest first."""
        partition = self._partitions.get(tenant)
        return reversed(partition.groups.get(group, {}) if partition else {})

    def put(
        self, tenant: str, key: bytes, value: object, size: int, group: bytes | None = None
    ) -> None:
        if tenant in self._partitions and (old := self._partitions[tenant].entries.get(key)):
            self._remove(old)
        if (size := size + ENTRY_BYTES) > self.config.max_bytes:
            return
        partition = self._partitions.get(tenant) or TenantCache(tenant, next(self._serials))
        entry = CacheEntry(partition, key, group, value, size, monotonic() + self.config.max_age_s)
        self._partitions[tenant] = partition
        partition.entries[key], self._by_age[entry] = entry, None
        if group:
            partition.groups.setdefault(group, {})[entry] = None
        self._resize(partition, size)
        while self.size > self.config.max_bytes:
            self._remove(next(iter(self._fullest.first().entries.values())))
        self._sweep = self._sweep or asyncio.get_running_loop().call_later(SWEEP_S, self._expire)

    def _expire(self) -> None:
        """Runs on a timer, so that expired entries leave memory even when there are no requests."""
        now = monotonic()
        while self._by_age and (oldest := next(iter(self._by_age))).expires <= now:
            self._remove(oldest)
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(SWEEP_S, self._expire) if self._by_age else None

    def _remove(self, entry: CacheEntry) -> None:
        partition = entry.partition
        del partition.entries[entry.key], self._by_age[entry]
        if entry.group:
            del partition.groups[entry.group][entry]
            if not partition.groups[entry.group]:
                del partition.groups[entry.group]
        self._resize(partition, -entry.size)

    def _resize(self, partition: TenantCache, change: int) -> None:
        self.size += change
        partition.size += change
        if partition.size:
            self._fullest.put(partition, (-partition.size, partition.serial))
        else:
            self._fullest.discard(partition)
            del self._partitions[partition.tenant]
