"""What every store is."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self, TypeVar

from llama_index_crag import threads
from llama_index_crag.calls import Calls
from llama_index_crag.errors import CragError

T = TypeVar("T")
Clock = Callable[[], float]
"""Seconds since the epoch, as `time.time` gives them."""


class StoreError(CragError):
    """A store could not be reached, read or written."""


class Store(ABC):
    """Text under keys, each expiring after `ttl` seconds. Every method is atomic, and fails with `StoreError`."""

    blocking: bool = True
    """Whether a call may wait for a disk or a network, and so must be kept off an event loop."""

    @abstractmethod
    def get(self, key: str) -> str | None: ...

    @abstractmethod
    def set(self, key: str, value: str, ttl: float, *, evictable: bool = False) -> None:
        """Only `evictable` entries count towards the store's size, and only they are dropped to keep to it."""

    @abstractmethod
    def delete(self, key: str) -> None: ...

    @abstractmethod
    def add(self, key: str, value: str, ttl: float) -> bool:
        """Set the key unless it is there, and say whether it was set."""

    @abstractmethod
    def increment(self, key: str, amount: int, ttl: float, limit: int | None = None) -> int | None:
        """The new count, or None, with nothing changed, if it would pass `limit`. `ttl` runs from the first count."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A copy with counts of its own would double every budget.
        return self


async def use(calls: Calls, store: Store, work: Callable[[], T], seconds: float | None = None) -> T:
    """Run `work`, which uses `store`, without blocking an event loop. After `seconds` it is left to end by itself."""
    if not store.blocking:
        return work()

    async def run() -> T:
        return await calls.either(work, lambda: threads.run(work))

    try:
        return await (run() if seconds is None else calls.within(seconds, run))
    except TimeoutError:
        raise StoreError(f"{type(store).__name__} did not answer in time.") from None


def digest(*parts: object) -> str:
    """A short name for JSON-like values, the same in every process. Other values count by their `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]
