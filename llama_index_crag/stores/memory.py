"""A store for one process."""

import math
import time
from typing import NamedTuple

from cachetools import TLRUCache
from pydantic import PositiveInt

from llama_index_crag.runtime.options import checked
from llama_index_crag.runtime.secrets import PickledAsNew
from llama_index_crag.stores.base import Clock, ForkLock, Store, StoreError


class _Entry(NamedTuple):
    value: str
    expires: float


@checked
class MemoryStore(PickledAsNew, Store):
    """A store for one process, which any number of threads may share. A pickle of it holds no entries.

    Args:
        max_entries: The most cached results to keep, by latest use. Budgets and breakers do not count.
        clock: A function that gives the time in seconds since the epoch, for tests.
    """

    blocking = False
    _pickled = "max_entries", "clock"

    def __init__(self, max_entries: PositiveInt = 1024, *, clock: Clock = time.time) -> None:
        self.max_entries = max_entries
        self.clock = clock
        self._lock = ForkLock()
        self._evictable: TLRUCache[str, _Entry] = TLRUCache(max_entries, _expiry_of, timer=clock)
        self._lasting: TLRUCache[str, _Entry] = TLRUCache(math.inf, _expiry_of, timer=clock)

    def get(self, key: str) -> str | None:
        with self._lock:
            entry = self._live(key)
            return entry.value if entry else None

    def set(self, key: str, value: str, ttl: float, *, evictable: bool = False) -> None:
        with self._lock:
            self._put(key, _Entry(value, self.clock() + ttl), evictable=evictable)

    def delete(self, key: str) -> None:
        with self._lock:
            self._drop(key)

    def add(self, key: str, value: str, ttl: float) -> bool:
        with self._lock:
            if self._live(key):
                return False
            self._put(key, _Entry(value, self.clock() + ttl))
            return True

    def increment(self, key: str, amount: int, ttl: float, limit: int | None = None) -> int | None:
        with self._lock:
            entry = self._live(key) or _Entry("0", self.clock() + ttl)
            try:
                count = int(entry.value) + amount
            except ValueError:
                raise StoreError(f"The entry {key!r} is not a count.") from None
            if limit is not None and count > limit:
                return None
            self._put(key, _Entry(str(count), entry.expires))
            return count

    def __repr__(self) -> str:
        return f"MemoryStore(max_entries={self.max_entries})"

    def _live(self, key: str) -> _Entry | None:
        return self._evictable.get(key) or self._lasting.get(key)

    def _drop(self, key: str) -> None:
        self._evictable.pop(key, None)
        self._lasting.pop(key, None)

    def _put(self, key: str, entry: _Entry, *, evictable: bool = False) -> None:
        self._drop(key)
        entries = self._evictable if evictable else self._lasting
        entries[key] = entry


def _expiry_of(key: str, entry: _Entry, now: float) -> float:
    return entry.expires
