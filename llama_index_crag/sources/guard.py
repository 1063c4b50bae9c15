"""A timeout, retries, a cache, a breaker and a budget around a source."""

import asyncio
import json
import logging
import os
import time
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar
from weakref import WeakKeyDictionary

from llama_index.core.schema import NodeWithScore
from llama_index.core.storage.docstore.utils import doc_to_json, json_to_doc
from pydantic import PositiveInt, SecretStr

from llama_index_crag.errors import SearchError
from llama_index_crag.runtime.calls import Calls, start_thread
from llama_index_crag.runtime.nodes import copy_of
from llama_index_crag.runtime.options import Seconds, SecondsOrZero, checked
from llama_index_crag.runtime.scope import Spending, current_scope, current_tenant, spend
from llama_index_crag.runtime.secrets import CopiedShallowly, PickledAsNew
from llama_index_crag.sources.attempts import (
    Allowance,
    BlockedError,
    Breaker,
    BreakerState,
    Budget,
    CutShortError,
    counting_hung_threads,
    fetch_with_retries,
    refuse_if_hung,
)
from llama_index_crag.sources.base import Source, TwoModeSource
from llama_index_crag.stores import MemoryStore
from llama_index_crag.stores.base import Clock, ForkLock, Store, StoreError, digest, use_store

logger = logging.getLogger(__name__)

T = TypeVar("T")
_SharedResult = list[NodeWithScore] | SearchError | None
"""None tells the waiters that the leader stopped for a reason of its own, and that one of them must take over."""
_GRACE = 0.015
"""Seconds for which a search that is out of time still waits for its store to record that."""

_LAST_ANSWER_SECONDS = "last answer seconds"
_CACHE_FORMAT = 1
_MAX_ENTRY = 2_000_000
"""Characters of JSON."""


@checked
@dataclass(frozen=True, kw_only=True)
class Guard:
    """The settings that keep a slow, failing or costly source from harming your queries.

    Pass one as `guard=` to `TavilySource`, `WikipediaSource` or `GuardedSource`. A search meets the cache first, then
    the circuit breaker, then the budget, and only then the source.

    Attributes:
        attempts: How often a search is tried if it fails in a way that may pass, such as HTTP 429 or 5xx, a dropped
            connection or a timeout.
        backoff: The longest wait before the second attempt, in seconds. It doubles with each further attempt, and is
            added to any `Retry-After`.
        cache_ttl: The seconds for which a result is cached. 0 turns the cache off. `None` means one hour, except that
            `GuardedSource` then has no cache.
        cache_size: How many searches are cached if no `store` is given. A store has its own `max_entries`.
        breaker_threshold: How many failed searches in a row open the breaker. `None` turns the breaker off.
        breaker_cooldown: The seconds for which searches then fail at once, before one is let through as a probe.
        budget: A daily limit on searches or credits. By default there is none.
        store: Where the cache, the breaker and the budget are kept, so that workers can share them. By default each
            source has a `MemoryStore` of its own.
        clock: A function that gives the time in seconds since the epoch, for tests.
    """

    attempts: PositiveInt = 3
    backoff: SecondsOrZero = 0.25
    cache_ttl: SecondsOrZero | None = None
    cache_size: PositiveInt = 256
    breaker_threshold: PositiveInt | None = 5
    breaker_cooldown: Seconds = 30.0
    budget: Budget | None = None
    store: Store | None = None
    clock: Clock = field(default=time.time, repr=False)


@checked
class Guarded(CopiedShallowly, TwoModeSource):
    """A source with a timeout, retries, a cache, a breaker and a budget. Subclass it and write `fetch`.

    A failed or blocked search raises `SearchError`. A copy shares the cache, the breaker and the budget. A pickle holds
    none of their state, and holds `None` for each `SecretStr` that is an attribute or a value in a dict.

    Args:
        name: The `origin` of its evidence. It also keys the budget.
        timeout: The seconds that one whole search may take, with its retries and waits. A nearer deadline shortens it.
        guard: The other settings. The default is `Guard()`.
    """

    default_cache_ttl: float = 3600.0

    def __init__(self, name: str, timeout: Seconds = 10.0, guard: Guard | None = None) -> None:
        self.name = name
        self.timeout = timeout
        self.guard = guard or Guard()
        self._private = MemoryStore(self.guard.cache_size, clock=self.guard.clock)
        self._flights = _Flights()
        self._claim = _NameClaim()

    @property
    def identity(self) -> object:
        """What keys the cache besides the name and the query, as JSON-like values: options and address, never a key."""
        return type(self).__qualname__

    @property
    def cost(self) -> float:
        """The credits that one search reserves."""
        return 1

    @property
    def shared(self) -> bool:
        """Whether one tenant's results may be served to another."""
        return False

    @abstractmethod
    async def fetch(self, calls: Calls, query: str, timeout: float) -> list[NodeWithScore]:
        """One attempt, which awaits only through `calls`. A `SearchError` that is `transient` is tried again.

        A sync caller stops waiting after `timeout` seconds, but only `fetch` itself can stop the work.
        """

    async def search_with(self, calls: Calls, query: str) -> list[NodeWithScore]:
        store = self._private if self.guard.store is None or self._claim.is_contested else self.guard.store
        return await _GuardedSearch(calls, self, query, store=store, private=self._private).run(self._flights)

    def __getstate__(self) -> object:
        return _without_secrets(vars(self))


@checked
class GuardedSource(Guarded):
    """Gives a source of your own a timeout, retries and a breaker, and on request a cache and a budget.

    Args:
        source: The source to guard. Tavily and Wikipedia are guarded already. To be cached in a store, it needs a name
            that no other source has, as in `RetrieverSource(retriever, "archive")` or `source.name = "archive"`.
        timeout: The seconds that one whole search may take, with its retries and waits. A nearer deadline shortens it.
        guard: The other settings. Results are cached only with `Guard(cache_ttl=...)`, and then for each tenant apart.
    """

    default_cache_ttl = 0.0

    def __init__(self, source: Source, timeout: Seconds = 10.0, guard: Guard | None = None) -> None:
        if isinstance(source, Guarded):
            raise ValueError(f"{source.name} is guarded already, and retries would multiply. Give it guard= instead.")
        super().__init__(source.name, timeout, guard)
        if self.guard.store is not None and self.guard.cache_ttl:
            if "name" not in vars(source) and type(source).name is Source.name:
                raise ValueError(
                    f"A store keys its cache by name, so any other source with the default name {source.name!r} would "
                    "be served this one's results. Give it a name that no other has, the same in every worker, as in "
                    "source.name = 'archive'."
                )
            self._claim.stake(self.guard.store, source)
        self.source = source
        self.external = source.external
        self.retry = source.retry
        self.condenser = source.condenser

    @property
    def identity(self) -> object:
        return type(self.source).__qualname__

    async def fetch(self, calls: Calls, query: str, timeout: float) -> list[NodeWithScore]:
        return await calls.either(self.source.search, self.source.asearch, query)

    def __repr__(self) -> str:
        return f"GuardedSource({self.name!r}, timeout={self.timeout})"


class _NameClaim:
    """A source's claim to the entries that a store keeps under its name. Copies of the source share it."""

    is_contested = False
    """Whether another source has claimed them too. Neither can then tell whose they are."""

    def stake(self, store: Store, source: Source) -> None:
        entries = store.address, type(source).__qualname__, source.name
        # Two wrappers around the very same function or retriever are one source.
        parts = {name: part if isinstance(part, str) else id(part) for name, part in vars(source).items()}
        with _claims_lock:
            rivals = [claim for claim, (held, by) in _claims.items() if held == entries and by != parts]
            _claims[self] = entries, parts
        if not rivals:
            return
        if not any(rival.is_contested for rival in rivals):
            logger.warning(
                "Two sources are named %r in one store, so each keeps its cache and breaker to itself. "
                "Give them different names, or build the source once.",
                source.name,
            )
        for claim in [*rivals, self]:
            claim.is_contested = True


_claims: WeakKeyDictionary[_NameClaim, tuple[object, object]] = WeakKeyDictionary()
_claims_lock = ForkLock()


class _Flights(PickledAsNew):
    """The searches under way, so that identical ones wait for the first and share its result."""

    def __init__(self) -> None:
        self._lock = ForkLock()
        # A forked child has no thread that would land its parent's flights, hence the process id.
        self._flying: dict[tuple[int, str], Future[_SharedResult]] = {}

    def join(self, key: str) -> Future[_SharedResult] | None:
        """The flight to wait for. With None the caller leads, and must call `land`."""
        with self._lock:
            flight = self._flying.get((os.getpid(), key))
            if flight is None:
                self._flying[os.getpid(), key] = new = Future[_SharedResult]()
                new.set_running_or_notify_cancel()  # Now a cancelled waiter cannot cancel it for the rest.
            return flight

    def land(self, key: str, outcome: _SharedResult) -> None:
        with self._lock:
            flight = self._flying.pop((os.getpid(), key))
        flight.set_result(outcome)


class _GuardedSearch:
    """One search on its way past the cache, the breaker and the budget to the source."""

    def __init__(self, calls: Calls, source: Guarded, query: str, *, store: Store, private: Store) -> None:
        self.calls = calls
        self.source = source
        self.query = query
        self.guard = source.guard
        self.store = store
        self.private = private
        self.allowance = Allowance(source.name, source.timeout)
        self.ttl = source.default_cache_ttl if self.guard.cache_ttl is None else self.guard.cache_ttl
        self.whose = digest(source.name, source.identity)
        audience = source.shared or [current_tenant()]
        self.key = f"search:v1:{digest(self.whose, audience, query)}"

    async def run(self, flights: _Flights) -> list[NodeWithScore]:
        try:
            # An uncached source of the user's may answer each caller differently.
            may_share = self.ttl or self.source.shared
            found = await (self._search_once_for_all(flights) if may_share else self._pass_breaker())
        except BlockedError as error:
            spend(Spending(blocked=error.by))
            raise
        return [copy_of(node) for node in found]

    async def _search_once_for_all(self, flights: _Flights) -> list[NodeWithScore]:
        while flight := flights.join(self.key):
            theirs = await self._wait_for(flight)
            if isinstance(theirs, SearchError):
                raise copy(theirs)
            if theirs is not None:
                spend(Spending(cached=True))
                return theirs
        outcome: _SharedResult = None
        try:
            outcome = await self._recall()
            if outcome is None:
                outcome = await self._pass_breaker()
                await self._keep(outcome)
            return outcome
        except SearchError as error:
            if not isinstance(error, BlockedError | CutShortError):  # Those are this caller's own.
                outcome = error
            raise
        finally:
            flights.land(self.key, outcome)

    async def _wait_for(self, flight: Future[_SharedResult]) -> _SharedResult:
        left = max(self.allowance.left(), 0)
        try:
            return await self.calls.either(
                lambda: flight.result(left), lambda: asyncio.wait_for(asyncio.wrap_future(flight), left)
            )
        except TimeoutError:
            raise self.allowance.timeout_error() from None

    async def _recall(self) -> list[NodeWithScore] | None:
        entry = None
        if self.ttl:
            with suppress(StoreError):
                entry = await self._use_store(partial(self.store.get, self.key))
        found = read_cached_results(entry)
        if found is not None:
            spend(Spending(cached=True))
        return found

    async def _keep(self, found: list[NodeWithScore]) -> None:
        if self.ttl and (text := write_cached_results(found)):
            with suppress(StoreError):
                await self._use_store(partial(self.store.set, self.key, text, self.ttl, evictable=True))

    async def _pass_breaker(self) -> list[NodeWithScore]:
        if self.allowance.left() <= 0:
            raise self.allowance.timeout_error()
        if self.guard.breaker_threshold is None:
            return await self._fetch(self.guard.attempts)
        breaker, state = await self._enter_breaker(self.guard.breaker_threshold)
        had = self.allowance.left()
        try:
            found = await self._fetch(1 if state == "half-open" else self.guard.attempts)
        except SearchError as error:
            failed = self._is_the_sources_fault(error, had)
            await self._leave_breaker(breaker, state, succeeded=False if failed else None)
            raise
        except BaseException:
            # The deadline may cancel a search just before the search itself notices that its time is up.
            failed = self.allowance.left() <= 0 and self._is_the_sources_fault(self.allowance.timeout_error(), had)
            if failed or state == "half-open":  # Cancelled, so it may wait for nothing.
                leave = partial(breaker.leave, state, succeeded=False if failed else None)
                if breaker.store.blocking:
                    start_thread(leave)
                else:
                    leave()
            raise
        self.private.set(_LAST_ANSWER_SECONDS, str(had - self.allowance.left()), self.guard.breaker_cooldown)
        await self._leave_breaker(breaker, state, succeeded=True)
        return found

    def _is_the_sources_fault(self, error: SearchError, had: float) -> bool:
        """Missing the deadline is, unless the search `had` fewer seconds than the source lately needed to answer.

        Nor is it if the time went on our own overloaded models.
        """
        if isinstance(error, CutShortError):
            if any(spent.total.out_of_time or spent.total.waited > max(had, 0) for spent in current_scope().ledgers):
                return False
            return had > float(self.private.get(_LAST_ANSWER_SECONDS) or 0)
        return not (error.bad_request or isinstance(error, BlockedError))

    async def _enter_breaker(self, threshold: int) -> tuple[Breaker, BreakerState]:
        """While the shared store is down, this process keeps a breaker of its own."""
        cooldown = self.guard.breaker_cooldown
        breaker = Breaker(self.store, key=f"breaker:v1:{self.whose}", threshold=threshold, cooldown=cooldown)
        try:
            state = await self._use_store(partial(breaker.enter, self.source.timeout))
        except StoreError:
            breaker = replace(breaker, store=self.private)
            state = breaker.enter(self.source.timeout)
        spend(Spending(breaker=state))
        if state == "open":
            raise BlockedError(
                f"The breaker of {self.source.name} is open after Guard(breaker_threshold={threshold}) failed "
                f"searches. It lets one through after breaker_cooldown={cooldown:g} seconds.",
                by="breaker",
            )
        return breaker, state

    async def _leave_breaker(self, breaker: Breaker, state: BreakerState, succeeded: bool | None) -> None:
        with suppress(StoreError):
            after = await self._use_store(partial(breaker.leave, state, succeeded), breaker.store)
            if after == "open":
                spend(Spending(breaker=after))

    async def _fetch(self, attempts: int) -> list[NodeWithScore]:
        async def fetch(seconds: float) -> list[NodeWithScore]:
            found = await self.source.fetch(self.calls, self.query, seconds)
            if not isinstance(found, list | tuple) or not all(isinstance(node, NodeWithScore) for node in found):
                raise SearchError(f"{self.source.name} must return a list of NodeWithScore.")
            return list(found)

        refuse_if_hung(self.source)
        await self._reserve_budget()
        with counting_hung_threads(self.source):
            return await fetch_with_retries(self.calls, fetch, self.allowance, attempts, backoff=self.guard.backoff)

    async def _reserve_budget(self) -> None:
        if (budget := self.guard.budget) is None:
            return
        name = self.source.name
        store = self.private if self.guard.store is None else self.guard.store  # One name has one budget.
        reserve = partial(budget.reserve, store, name, current_tenant(), cost=self.source.cost, now=self.guard.clock())
        try:
            spend(Spending(budget_left=await self._use_store(reserve, store)))
        except BlockedError:
            spend(Spending(budget_left=0))
            raise
        except StoreError as error:
            raise BlockedError(f"{name} was not searched, as its {budget!r} cannot be checked: {error}") from None

    async def _use_store(self, work: Callable[[], T], store: Store | None = None) -> T:
        # A store that hangs must leave time for the search itself.
        return await use_store(self.calls, store or self.store, work, max(self.allowance.left() / 3, _GRACE))


def write_cached_results(nodes: list[NodeWithScore]) -> str | None:
    """An entry for a store. None for results that are too large, or that would not come back from JSON as they are."""
    try:
        rows = [{"node": doc_to_json(found.node), "score": found.score} for found in nodes]
        text = json.dumps({"version": _CACHE_FORMAT, "nodes": rows})
        return text if len(text) <= _MAX_ENTRY and read_cached_results(text) == nodes else None
    except Exception:
        return None


def read_cached_results(text: str | None) -> list[NodeWithScore] | None:
    """The results in an entry. None for a missing or damaged entry, or one of another version."""
    try:
        entry = json.loads(text or "")
        if entry["version"] != _CACHE_FORMAT:
            return None
        return [NodeWithScore(node=json_to_doc(row["node"]), score=row["score"]) for row in entry["nodes"]]
    except Exception:
        return None


def _without_secrets(value: object) -> object:
    if type(value) is dict:
        return {name: _without_secrets(item) for name, item in value.items()}
    return None if isinstance(value, SecretStr) else value
