"""One model's cache, bounded in bytes and age."""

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

ENTRY_BYTES = 700  # what Python takes to keep one, beside its content
SWEEP_S = 1


class Use(NamedTuple):
    """What a request allows."""

    reads: bool = True
    writes: bool = True


@dataclass(eq=False, slots=True)
class Entry:
    shelf: "Shelf"
    key: bytes
    group: bytes | None
    value: Any
    size: int
    expires: float


@dataclass(eq=False, slots=True)
class Shelf:
    """One tenant's entries."""

    tenant: str
    serial: int
    size: int = 0
    entries: OrderedDict[bytes, Entry] = field(default_factory=OrderedDict)  # least used first
    groups: dict[bytes, dict[Entry, None]] = field(default_factory=dict)


def digest(*parts: object) -> bytes:
    return hashlib.blake2b(json.encode(parts), digest_size=20).digest()


class Cache:
    """When it is full, the tenant that holds the most gives way."""

    def __init__(self, config: CacheConfig) -> None:
        self.config, self.size = config, 0
        self.underway: dict[Hashable, asyncio.Future[Any]] = {}  # what is being computed
        self._shelves: dict[str, Shelf] = {}
        self._fullest: Ranking[Shelf] = Ranking()
        self._by_age: OrderedDict[Entry, None] = OrderedDict()
        self._serials = count()
        self._sweep: asyncio.TimerHandle | None = None

    def get(self, tenant: str, key: bytes) -> Any:
        shelf = self._shelves.get(tenant)
        entry = shelf.entries.get(key) if shelf else None
        if entry is None or entry.expires <= monotonic():
            return None
        entry.shelf.entries.move_to_end(key)
        return entry.value

    def group(self, tenant: str, group: bytes) -> Iterator[Entry]:
        """The newest first."""
        shelf = self._shelves.get(tenant)
        return reversed(shelf.groups.get(group, {}) if shelf else {})

    def put(
        self, tenant: str, key: bytes, value: object, size: int, group: bytes | None = None
    ) -> None:
        if tenant in self._shelves and (old := self._shelves[tenant].entries.get(key)):
            self._remove(old)
        if (size := size + ENTRY_BYTES) > self.config.max_bytes:
            return
        shelf = self._shelves.get(tenant) or Shelf(tenant, next(self._serials))
        entry = Entry(shelf, key, group, value, size, monotonic() + self.config.max_age_s)
        self._shelves[tenant], shelf.entries[key], self._by_age[entry] = shelf, entry, None
        if group:
            shelf.groups.setdefault(group, {})[entry] = None
        self._resize(shelf, size)
        while self.size > self.config.max_bytes:
            self._remove(next(iter(self._fullest.first().entries.values())))
        self._sweep = self._sweep or asyncio.get_running_loop().call_later(SWEEP_S, self._expire)

    def _expire(self) -> None:
        """On a timer, so that what is too old leaves memory even if nobody asks."""
        now = monotonic()
        while self._by_age and (oldest := next(iter(self._by_age))).expires <= now:
            self._remove(oldest)
        loop = asyncio.get_running_loop()
        self._sweep = loop.call_later(SWEEP_S, self._expire) if self._by_age else None

    def _remove(self, entry: Entry) -> None:
        shelf = entry.shelf
        del shelf.entries[entry.key], self._by_age[entry]
        if entry.group:
            del shelf.groups[entry.group][entry]
            if not shelf.groups[entry.group]:
                del shelf.groups[entry.group]
        self._resize(shelf, -entry.size)

    def _resize(self, shelf: Shelf, change: int) -> None:
        self.size += change
        shelf.size += change
        if shelf.size:
            self._fullest.put(shelf, (-shelf.size, shelf.serial))
        else:
            self._fullest.discard(shelf)
            del self._shelves[shelf.tenant]
