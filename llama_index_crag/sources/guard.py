"""A timeout, retries, a cache, a breaker and a budget around a source."""

import asyncio
import json
import logging
import os
import random
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from llama_index.core.schema import NodeWithScore
from llama_index.core.storage.docstore.utils import doc_to_json, json_to_doc
from pydantic import PositiveInt, SecretStr

from llama_index_crag.errors import SearchError
from llama_index_crag.runtime.calls import Calls, start_thread
from llama_index_crag.runtime.options import Seconds, SecondsOrZero, checked
from llama_index_crag.runtime.scope import Spending, current_scope, current_tenant, spend, time_left
from llama_index_crag.runtime.secrets import CopiedShallowly
from llama_index_crag.sources.attempts import (
    BlockedError,
    Breaker,
    BreakerState,
    Budget,
    as_search_error,
    counting_hung_threads,
    refuse_if_hung,
)
from llama_index_crag.sources.base import Source, TwoModeSource
from llama_index_crag.stores import MemoryStore
from llama_index_crag.stores.base import Clock, ForkLock, Store, StoreError, digest, use_store

logger = logging.getLogger(__name__)

T = TypeVar("T")
_under_way: dict[tuple[int, int, str], Future[None]] = {}
_SLACK = 0.01
"""Seconds. A source's own timer may fire just before ours."""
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
        attempts: How often a search is tried if it fails in a way that may pass, such as HTTP 429, 5xx or a timeout.
        backoff: The longest wait before the second attempt, in seconds, besides any `Retry-After`. It then doubles.
        cache_ttl: The seconds for which a result is cached, or 0. By default one hour, and 0 for a `GuardedSource`.
        cache_size: How many searches are cached if no `store` is given.
        breaker_threshold: How many failed searches in a row open the breaker. `None` turns the breaker off.
        breaker_cooldown: The seconds for which searches then fail at once, before one is let through as a probe.
        budget: A daily limit on searches or credits. By default there is none.
        store: Where workers share the cache, the breaker and the budget. By default each source has its own memory.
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
        return await _GuardedSearch(calls, self, query).run()

    def __getstate__(self) -> object:
        return _without_secrets(vars(self))


@checked
class GuardedSource(Guarded):
    """Gives a source of your own a timeout, retries and a breaker, and on request a cache and a budget.

    Args:
        source: The source to guard. To be cached in a store, it needs a `name` that no other source has.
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
        self.entries = store.address, type(source).__qualname__, source.name
        # Two wrappers around the very same function or retriever are one source.
        self.parts = {name: part if isinstance(part, str) else id(part) for name, part in vars(source).items()}
        with _claims_lock:
            rivals = [claim for claim in _claims if claim.entries == self.entries and claim.parts != self.parts]
            _claims.add(self)
        if rivals and not any(rival.is_contested for rival in rivals):
            logger.warning("Two sources are named %r in one store, so neither uses its cache. Rename one.", source.name)
        for rival in rivals:
            rival.is_contested = True
            self.is_contested = True


_claims: WeakSet[_NameClaim] = WeakSet()
_claims_lock = ForkLock()


class _GuardedSearch:
    """One search on its way past the cache, the breaker and the budget to the source."""

    def __init__(self, calls: Calls, source: Guarded, query: str) -> None:
        self.calls = calls
        self.source = source
        self.query = query
        self.guard = source.guard
        self.private = source._private
        self.store = self.private if self.guard.store is None or source._claim.is_contested else self.guard.store
        self.whose = digest(source.name, source.identity)
        until_deadline = time_left()
        self.seconds = source.timeout if until_deadline is None else min(until_deadline, source.timeout)
        self.ends_at = time.monotonic() + self.seconds

    async def run(self) -> list[NodeWithScore]:
        ttl = self.source.default_cache_ttl if self.guard.cache_ttl is None else self.guard.cache_ttl
        audience = self.source.shared or [current_tenant()]
        key = f"search:v1:{digest(self.whose, audience, self.query)}"
        try:
            if not ttl:
                return await self._pass_breaker()
            async with self._turn_to_search(key):
                return await self._recall_or_search(key, ttl)
        except BlockedError as error:
            spend(Spending(blocked=error.by))
            raise

    @asynccontextmanager
    async def _turn_to_search(self, key: str) -> AsyncIterator[None]:
        """Identical searches take turns, so that all but the first find their results in the cache."""
        # A forked child has no thread that would end its parent's searches, hence the process id.
        place = os.getpid(), id(self.private), key
        own: Future[None] = Future()
        own.set_running_or_notify_cancel()  # So a waiter that is cancelled cannot cancel it for the rest.
        while (earlier := _under_way.setdefault(place, own)) is not own:
            await self._wait_for(earlier)
        try:
            yield
        finally:
            del _under_way[place]
            own.set_result(None)

    async def _wait_for(self, earlier: Future[None]) -> None:
        left = max(self._left(), 0)
        try:
            await self.calls.either(
                lambda: earlier.result(left), lambda: asyncio.wait_for(asyncio.wrap_future(earlier), left)
            )
        except TimeoutError:
            raise self._timeout_error() from None

    async def _recall_or_search(self, key: str, ttl: float) -> list[NodeWithScore]:
        with suppress(StoreError):
            cached = read_cached_results(await self._use_store(partial(self.store.get, key)))
            if cached is not None:
                spend(Spending(cached=True))
                return cached
        found = await self._pass_breaker()
        if entry := write_cached_results(found):
            with suppress(StoreError):
                await self._use_store(partial(self.store.set, key, entry, ttl, evictable=True))
        return found

    async def _pass_breaker(self) -> list[NodeWithScore]:
        if self._left() <= 0:
            raise self._timeout_error()
        if self.guard.breaker_threshold is None:
            return await self._fetch(self.guard.attempts)
        breaker, state = await self._enter_breaker(self.guard.breaker_threshold)
        had = self._left()
        try:
            found = await self._fetch(1 if state == "half-open" else self.guard.attempts)
        except SearchError as error:
            is_excused = error.bad_request or isinstance(error, BlockedError) or self._had_too_little_time(had)
            await self._leave_breaker(breaker, state, succeeded=None if is_excused else False)
            raise
        except BaseException:
            # The deadline may cancel a search just before the search itself notices that its time is up.
            failed = self._left() <= 0 and not self._had_too_little_time(had)
            leave = partial(breaker.leave, state, succeeded=False if failed else None)
            if breaker.store.blocking:  # A cancelled task may wait for nothing.
                start_thread(leave)
            else:
                leave()
            raise
        self.private.set(_LAST_ANSWER_SECONDS, str(had - self._left()), self.guard.breaker_cooldown)
        await self._leave_breaker(breaker, state, succeeded=True)
        return found

    def _had_too_little_time(self, had: float) -> bool:
        """Whether it met a deadline that was too near for the source, or whose time went on our overloaded models."""
        if self._left() >= _SLACK or self.seconds == self.source.timeout:
            return False
        if any(spent.total.out_of_time or spent.total.waited > max(had, 0) for spent in current_scope().ledgers):
            return True
        return had <= float(self.private.get(_LAST_ANSWER_SECONDS) or 0)

    async def _enter_breaker(self, threshold: int) -> tuple[Breaker, BreakerState]:
        cooldown = self.guard.breaker_cooldown
        breaker = Breaker(self.store, f"breaker:v1:{self.whose}", threshold, cooldown)
        try:
            state = await self._use_store(partial(breaker.enter, self.source.timeout))
        except StoreError:  # While the shared store is down, this process keeps a breaker of its own.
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
            if await self._use_store(partial(breaker.leave, state, succeeded), breaker.store) == "open":
                spend(Spending(breaker="open"))

    async def _fetch(self, attempts: int) -> list[NodeWithScore]:
        refuse_if_hung(self.source)
        if self.guard.budget:
            await self._reserve(self.guard.budget)
        made = 0
        while (left := self._left()) > 0:
            made += 1
            spend(Spending(attempts=1))
            try:
                with counting_hung_threads(self.source):
                    return list(await self.calls.within(left, partial(self.source.fetch, self.calls, self.query, left)))
            except Exception as error:
                failure = as_search_error(error)
            if failure.transient and self._left() < _SLACK:
                break
            longest_backoff = self.guard.backoff * 2 ** min(made - 1, 10)
            wait = max(failure.retry_after or 0, 0) + longest_backoff * random.uniform(0.5, 1)
            if not failure.transient or made == attempts or wait >= self._left():
                raise failure
            await self.calls.sleep(wait)
        raise self._timeout_error()

    async def _reserve(self, budget: Budget) -> None:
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
        return await use_store(self.calls, store or self.store, work, max(self._left() / 3, _GRACE))

    def _left(self) -> float:
        return self.ends_at - time.monotonic()

    def _timeout_error(self) -> SearchError:
        name = self.source.name
        if self.seconds < self.source.timeout:
            return SearchError(f"{name} had not answered by the correction's deadline.", transient=True)
        return SearchError(f"{name} did not answer within timeout={self.seconds:g} seconds.", transient=True)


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
