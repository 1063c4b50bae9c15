"""Letting identical concurrent searches share one request, across threads and event loops."""

import os
from concurrent.futures import Future
from typing import Any

from llama_index.core.schema import NodeWithScore

from llama_index_crag.errors import SearchError
from llama_index_crag.stores.forking import ForkLock

Outcome = list[NodeWithScore] | SearchError | None
"""None tells the waiters that the leader stopped for a reason of its own, and that one of them must take over."""


class Flights:
    def __init__(self) -> None:
        self._lock = ForkLock()
        # A forked child has no thread that would land its parent's flights, hence the process id.
        self._flying: dict[tuple[int, str], Future[Outcome]] = {}

    def join(self, key: str) -> Future[Outcome] | None:
        """The flight to wait for. With None the caller leads, and must call `land`."""
        with self._lock:
            flight = self._flying.get((os.getpid(), key))
            if flight is None:
                self._flying[os.getpid(), key] = new = Future[Outcome]()
                new.set_running_or_notify_cancel()  # Now a cancelled waiter cannot cancel it for the rest.
            return flight

    def land(self, key: str, outcome: Outcome) -> None:
        with self._lock:
            flight = self._flying.pop((os.getpid(), key))
        flight.set_result(outcome)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()
