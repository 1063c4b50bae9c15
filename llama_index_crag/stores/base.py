"""The `Store` interface, and what stores share: keys, locks that survive a fork, and pausing in an outage."""

import hashlib
import json
import logging
import math
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Self, TypeVar
from weakref import WeakSet

from llama_index_crag.errors import CragError
from llama_index_crag.runtime.calls import Calls, run_in_thread

T = TypeVar("T")
Clock = Callable[[], float]
"""Seconds since the epoch, as `time.time` gives them."""

_PAUSE = 5.0
_LOG_EVERY = 60.0
_log = logging.getLogger("llama_index_crag")


class StoreError(CragError):
    """A store could not be reached, read or written."""


class Store(ABC):
    """Where caches, breakers and budgets keep their state: text under keys, each of which expires.

    Pass one to `Guard` or `CachedGrader`. In a subclass, each method must be atomic and fail with `StoreError`.
    """

    blocking: bool = True
    """Whether a call may wait for a disk or a network, and so must be kept off an event loop."""

    @property
    def address(self) -> object:
        """Equal for two stores that hold the same entries."""
        return id(self)

    @abstractmethod
    def get(self, key: str) -> str | None:
        """The value under the key, or `None` if there is none or it has expired."""

    @abstractmethod
    def set(self, key: str, value: str, ttl: float, *, evictable: bool = False) -> None:
        """Keep the value for `ttl` seconds. Only `evictable` entries, those of caches, may be dropped early."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Remove the key, if it is there."""

    @abstractmethod
    def add(self, key: str, value: str, ttl: float) -> bool:
        """Keep the value for `ttl` seconds unless the key is already there, and return whether it was kept."""

    @abstractmethod
    def increment(self, key: str, amount: int, ttl: float, limit: int | None = None) -> int | None:
        """Add `amount` to the count under the key, which starts at 0 and expires `ttl` seconds after its first use.

        Returns the new count, or `None`, with nothing changed, if that would exceed `limit`.
        """

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # A copy with counts of its own would double every budget.
        return self


async def use_store(calls: Calls, store: Store, work: Callable[[], T], seconds: float | None = None) -> T:
    """Run `work`, which uses `store`, without blocking an event loop. After `seconds` it is left to end by itself."""
    if not store.blocking:
        return work()

    async def run() -> T:
        return await calls.either(work, lambda: run_in_thread(work))

    try:
        return await (run() if seconds is None else calls.within(seconds, run))
    except TimeoutError:
        raise StoreError(f"{type(store).__name__} did not answer in time.") from None


def digest(*parts: object) -> str:
    """A short name for JSON-like values, the same in every process. Other values count by their `str`."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:32]


class ForkLock:
    """A lock that a fork waits for, so that no child inherits it held. `before_fork` runs under it."""

    def __init__(self, before_fork: Callable[[], None] | None = None) -> None:
        self.lock = threading.Lock()
        self.before_fork = before_fork
        with _registry:
            _locks.add(self)

    def __enter__(self) -> None:
        self.lock.acquire()

    def __exit__(self, *error: object) -> None:
        self.lock.release()


_registry = threading.Lock()
_locks: WeakSet[ForkLock] = WeakSet()
_held: list[ForkLock] = []


def _hold_all_locks() -> None:
    _registry.acquire()
    for lock in list(_locks):
        lock.lock.acquire()
        _held.append(lock)
        if lock.before_fork:
            lock.before_fork()


def _release_all_locks() -> None:
    while _held:
        _held.pop().lock.release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold_all_locks, after_in_parent=_release_all_locks, after_in_child=_release_all_locks)


class Outage:
    """After a failure, calls fail at once, but for one every `_PAUSE` seconds."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._why = ""
        self._tried = 0.0
        self._logged = -math.inf

    def check(self) -> None:
        if why := self._why:
            if 0 <= self._clock() - self._tried < _PAUSE:
                raise StoreError(why)
            self._tried = self._clock()

    def begin(self, why: str) -> StoreError:
        self._why = why
        self._tried = self._clock()
        return self.report(why)

    def end(self) -> None:
        self._why = ""

    def report(self, why: str) -> StoreError:
        """The error for a failure, which is logged once a minute."""
        if self._clock() - self._logged >= _LOG_EVERY:
            self._logged = self._clock()
            _log.warning("%s Until it is back, caches are bypassed and budgets deny.", why)
        return StoreError(why)
