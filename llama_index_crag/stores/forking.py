"""Keeping locks and connections sound across a fork."""

import os
import threading
from collections.abc import Callable
from weakref import WeakSet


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


def _hold() -> None:
    _registry.acquire()
    for lock in list(_locks):
        lock.lock.acquire()
        _held.append(lock)
        if lock.before_fork:
            lock.before_fork()


def _release() -> None:
    while _held:
        _held.pop().lock.release()
    _registry.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_release, after_in_child=_release)
