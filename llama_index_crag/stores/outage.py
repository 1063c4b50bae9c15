"""Leaving a failed store alone for a while."""

import logging

from llama_index_crag.stores.base import Clock, StoreError
from llama_index_crag.stores.forking import ForkLock

PAUSE = 5.0
_log = logging.getLogger("llama_index_crag")


class Outage:
    """After a failure, calls fail at once, but for one every `PAUSE` seconds."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._lock = ForkLock()
        self._why = ""
        self._tried = 0.0

    def check(self) -> None:
        with self._lock:
            if self._why:
                if 0 <= self._clock() - self._tried < PAUSE:
                    raise StoreError(self._why)
                self._tried = self._clock()

    def begin(self, why: str) -> StoreError:
        with self._lock:
            new, self._why, self._tried = not self._why, why, self._clock()
        if new:
            _log.warning("%s Until it is back, caches are bypassed and budgets deny.", why)
        return StoreError(why)

    def end(self) -> None:
        with self._lock:
            self._why = ""
