"""One guarded search: cache, shared flight, breaker, budget, attempts."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from llama_index.core.schema import NodeWithScore

from llama_index_crag import ledger, threads
from llama_index_crag.calls import Calls
from llama_index_crag.errors import SearchError
from llama_index_crag.nodes import copy_of
from llama_index_crag.sources.guard import entries
from llama_index_crag.sources.guard.attempts import Allowance, CutShortError, attempt
from llama_index_crag.sources.guard.breaker import Breaker, State
from llama_index_crag.sources.guard.budget import BlockedError
from llama_index_crag.sources.guard.flights import Flights, Outcome
from llama_index_crag.stores.base import Store, StoreError, digest, use
from llama_index_crag.tenancy import current_tenant

if TYPE_CHECKING:
    from llama_index_crag.sources.guard.guarded import Guarded

T = TypeVar("T")
_GRACE = 0.015
"""Seconds for which a search that is out of time still waits for its store to record that."""


class Search:
    def __init__(self, calls: Calls, source: "Guarded", query: str, private: Store) -> None:
        self.calls, self.source, self.query, self.guard = calls, source, query, source.guard
        self.private = private
        self.store = private if self.guard.store is None else self.guard.store
        self.allowance = Allowance(source.name, source.timeout)
        self.ttl = source.default_cache_ttl if self.guard.cache_ttl is None else self.guard.cache_ttl
        self.whose = digest(source.name, source.identity)
        self.key = f"search:v1:{digest(self.whose, source.shared or [current_tenant()], query)}"

    async def run(self, flights: Flights) -> list[NodeWithScore]:
        try:
            # An uncached source of the user's may answer each caller differently.
            found = await (self._share(flights) if self.ttl or self.source.shared else self._admit())
        except BlockedError as error:
            ledger.note("blocked", error.by)
            raise
        return [copy_of(node) for node in found]

    async def _share(self, flights: Flights) -> list[NodeWithScore]:
        while flight := flights.join(self.key):
            theirs = await self._wait(flight)
            if isinstance(theirs, SearchError):
                raise copy(theirs)
            if theirs is not None:
                ledger.note("cached", True)
                return theirs
        outcome: Outcome = None
        try:
            outcome = await self._cached()
            if outcome is None:
                outcome = await self._admit()
                await self._keep(outcome)
            return outcome
        except SearchError as error:
            if not isinstance(error, BlockedError | CutShortError):
                outcome = error
            raise
        finally:
            flights.land(self.key, outcome)

    async def _wait(self, flight: Future[Outcome]) -> Outcome:
        left = max(self.allowance.left(), 0)
        try:
            return await self.calls.either(
                lambda: flight.result(left), lambda: asyncio.wait_for(asyncio.wrap_future(flight), left)
            )
        except TimeoutError:
            raise self.allowance.spent() from None

    async def _cached(self) -> list[NodeWithScore] | None:
        with suppress(StoreError):
            if self.ttl and (found := entries.read(await self._use(partial(self.store.get, self.key)))) is not None:
                ledger.note("cached", True)
                return found
        return None

    async def _keep(self, found: list[NodeWithScore]) -> None:
        if self.ttl and (text := entries.write(found)):
            with suppress(StoreError):
                await self._use(partial(self.store.set, self.key, text, self.ttl, evictable=True))

    async def _admit(self) -> list[NodeWithScore]:
        if self.allowance.left() <= 0:
            raise self.allowance.spent()
        if self.guard.breaker_threshold is None:
            return await self._fetch(self.guard.attempts)
        breaker, state = await self._enter(self.guard.breaker_threshold)
        try:
            found = await self._fetch(1 if state == "half-open" else self.guard.attempts)
        except SearchError as error:
            await self._leave(breaker, state, None if isinstance(error, BlockedError | CutShortError) else False)
            raise
        except BaseException:
            if state == "half-open":  # Cancelled, so it may wait for nothing.
                free = partial(breaker.leave, state, None)
                _ = threads.start(free) if breaker.store.blocking else free()
            raise
        await self._leave(breaker, state, True)
        return found

    async def _enter(self, threshold: int) -> tuple[Breaker, State]:
        """While the shared store is down, this process keeps a breaker of its own."""
        cooldown, timeout = self.guard.breaker_cooldown, self.source.timeout
        breaker = Breaker(self.store, f"breaker:v1:{self.whose}", threshold, cooldown)
        try:
            state = await self._use(partial(breaker.enter, timeout))
        except StoreError:
            breaker = Breaker(self.private, breaker.key, threshold, cooldown)
            state = breaker.enter(timeout)
        ledger.note("breaker", state)
        if state == "open":
            raise BlockedError(
                f"The breaker of {self.source.name} is open after Guard(breaker_threshold={threshold}) failed "
                f"searches. It lets one through after breaker_cooldown={cooldown:g} seconds.",
                "breaker",
            )
        return breaker, state

    async def _leave(self, breaker: Breaker, state: State, succeeded: bool | None) -> None:
        with suppress(StoreError):
            after = await self._use(partial(breaker.leave, state, succeeded), breaker.store)
            if after == "open":
                ledger.note("breaker", after)

    async def _fetch(self, attempts: int) -> list[NodeWithScore]:
        async def fetch(seconds: float) -> list[NodeWithScore]:
            found = await self.source.fetch(self.calls, self.query, seconds)
            if not isinstance(found, list | tuple) or not all(isinstance(node, NodeWithScore) for node in found):
                raise SearchError(f"{self.source.name} must return a list of NodeWithScore.")
            return list(found)

        await self._reserve()
        return await attempt(self.calls, fetch, self.allowance, attempts, self.guard.backoff)

    async def _reserve(self) -> None:
        if (budget := self.guard.budget) is None:
            return
        name = self.source.name
        reserve = partial(budget.reserve, self.store, name, current_tenant(), self.source.cost, self.guard.clock())
        try:
            ledger.note("budget_left", await self._use(reserve))
        except BlockedError:
            ledger.note("budget_left", 0)
            raise
        except StoreError as error:
            raise BlockedError(f"{name} was not searched, as its {budget!r} cannot be checked: {error}") from None

    async def _use(self, work: Callable[[], T], store: Store | None = None) -> T:
        # A store that hangs must leave time for the search itself.
        return await use(self.calls, store or self.store, work, max(self.allowance.left() / 3, _GRACE))
