"""A priority queue that can be read in order and changed in the middle."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")
Key = tuple[float, ...]


class Ranking(Generic[T]):
    """Items in the order of their keys, which must be unique.

    It uses sorted lists: moving 100,000 pointers costs less than a heap's lazy deletions do.
    """

    __slots__ = ("_items", "_key_of", "_keys")

    def __init__(self) -> None:
        self._keys: list[Key] = []
        self._items: list[T] = []
        self._key_of: dict[T, Key] = {}

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[T]:
        return iter(self._items)

    def __contains__(self, item: object) -> bool:
        return item in self._key_of

    def first(self) -> T:
        return self._items[0]

    def first_key(self) -> Key:
        return self._keys[0]

    def put(self, item: T, key: Key) -> None:
        self.discard(item)
        at = bisect_left(self._keys, key)
        self._keys.insert(at, key)
        self._items.insert(at, item)
        self._key_of[item] = key

    def put_new(self, items: list[T], keys: list[Key]) -> None:
        """As `put` for items that are not here. It is quick if they all go to the end."""
        ordered = sorted(keys)
        if self._keys and ordered[0] < self._keys[-1]:
            for item, key in zip(items, keys, strict=True):
                self.put(item, key)
            return
        self._key_of.update(zip(items, keys, strict=True))
        self._keys += ordered
        self._items += items if ordered == keys else sorted(items, key=self._key_of.__getitem__)

    def discard_all(self, items: list[T]) -> None:
        """It is quick if they are the first items, in order."""
        if items == self._items[: len(items)]:
            del self._keys[: len(items)], self._items[: len(items)]
            for item in items:
                del self._key_of[item]
        else:
            for item in items:
                self.discard(item)

    def discard(self, item: T) -> None:
        key = self._key_of.pop(item, None)
        if key is not None:
            at = 0 if self._items[0] is item else bisect_left(self._keys, key)
            del self._keys[at], self._items[at]
