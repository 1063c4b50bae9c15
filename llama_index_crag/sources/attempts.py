"""When a search may be tried: the daily budget, the circuit breaker, hung threads, and failures that may pass."""

import math
import os
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from pydantic import NonNegativeInt

from llama_index_crag.errors import SearchError
from llama_index_crag.runtime.calls import started_threads
from llama_index_crag.runtime.options import checked
from llama_index_crag.runtime.scope import setting
from llama_index_crag.runtime.secrets import describe_error
from llama_index_crag.sources.base import Source
from llama_index_crag.stores.base import Store, StoreError, digest

# By name, as httpx, requests, urllib and aiohttp share no base class.
_TRANSIENT = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "ClientConnectionError", "gaierror"}

BreakerState = Literal["closed", "open", "half-open"]
_FAILURES_KEPT = 86_400
"""Seconds after which a run of failures is forgotten."""

_DAY = 86_400
_PARTS = 1000
"""Counts are kept in thousandths, as a search may cost part of a credit."""

MAX_HUNG_THREADS = 32
_hung: dict[Future[Any], tuple[int, int]] = {}
"""Work that has outlived its search, with the ids of its process and its source."""


class BlockedError(SearchError):
    """A search was not made. `by` is "budget" or "breaker"."""

    def __init__(self, message: str = "", by: str = "budget") -> None:
        super().__init__(message)
        self.by = by


@checked
@dataclass(frozen=True, kw_only=True)
class Budget:
    """What a source may spend in one day, which ends at midnight UTC. Pass it as `Guard(budget=...)`.

    Give at least one limit. Each source name has its own count, and requests without a tenant count as one tenant.

    Attributes:
        tenant_searches: The most searches a day for each tenant.
        tenant_credits: The most credits a day for each tenant.
        searches: The most searches a day for all tenants together.
        credits: The most credits a day for all tenants together. A search is charged its source's `cost`, usually 1.
    """

    # The tenant's come first, so that a tenant who is denied never holds a part of the overall budget.
    tenant_searches: NonNegativeInt | None = None
    tenant_credits: NonNegativeInt | None = None
    searches: NonNegativeInt | None = None
    credits: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        if not self._limits():
            raise ValueError("A Budget needs a limit, such as Budget(searches=1000) or Budget(tenant_credits=50).")

    def reserve(self, store: Store, source: str, tenant: str | None, cost: float, now: float) -> int:
        """Take one search from every limit, or from none. Returns how many more the tightest allows."""
        taken: list[tuple[str, int]] = []
        left = []
        try:
            for name, limit in self._limits().items():
                whose = digest(source, tenant if "tenant" in name else None)
                key = f"budget:v1:{int(now // _DAY)}:{name}:{whose}"
                amount = math.ceil(round(cost * _PARTS, 6)) if "credits" in name else _PARTS
                spent = store.increment(key, amount, ttl=2 * _DAY, limit=limit * _PARTS)
                if spent is None:
                    raise BlockedError(
                        f"The daily budget of {source} is spent: Budget({name}={limit}). It renews at midnight UTC."
                    )
                taken.append((key, amount))
                left.append((limit * _PARTS - spent) // (amount or _PARTS))
        except (BlockedError, StoreError):
            with suppress(StoreError):
                for key, amount in taken:
                    store.increment(key, -amount, ttl=2 * _DAY)
            raise
        return min(left)

    def __repr__(self) -> str:
        return f"Budget({', '.join(f'{name}={limit}' for name, limit in self._limits().items())})"

    def _limits(self) -> dict[str, int]:
        return {name: limit for name, limit in asdict(self).items() if limit is not None}


@dataclass(frozen=True)
class Breaker:
    """Stops a source's searches for `cooldown` seconds once `threshold` in a row have failed."""

    store: Store
    key: str
    threshold: int
    cooldown: float

    def enter(self, timeout: float) -> BreakerState:
        """One caller gets "half-open", and is the probe. If it dies, another takes over after `timeout` seconds."""
        failures = self.store.get(f"{self.key}:failures") or ""
        if not failures.isdecimal() or int(failures) < self.threshold:
            return "closed"
        if self.store.get(f"{self.key}:open") or not self.store.add(f"{self.key}:probe", "1", timeout):
            return "open"
        return "half-open"

    def leave(self, entered: BreakerState, succeeded: bool | None) -> BreakerState:
        """The state after a search. None is a search that says nothing of the source, such as a cancelled one."""
        state = entered
        if succeeded:
            self.store.delete(f"{self.key}:failures")
            state = "closed"
        elif succeeded is not None:
            failures = self.store.increment(f"{self.key}:failures", 1, _FAILURES_KEPT + self.cooldown) or 0
            if failures >= self.threshold:
                self.store.set(f"{self.key}:open", "1", self.cooldown)
                state = "open"
        if entered == "half-open":
            self.store.delete(f"{self.key}:probe")
        return state


def refuse_if_hung(source: Source) -> None:
    """Raise `BlockedError` while too many threads still run searches of this source that nobody waits for."""
    if list(_hung.values()).count((os.getpid(), id(source))) >= MAX_HUNG_THREADS:
        raise BlockedError(
            f"{source.name} is not searched until one of its {MAX_HUNG_THREADS} hung searches ends. "
            "Give its client a timeout.",
            by="breaker",
        )


@contextmanager
def counting_hung_threads(source: Source) -> Iterator[None]:
    """Hold against the source each thread that the block leaves running, until that thread ends."""
    started: list[Future[Any]] = []
    try:
        with setting(started_threads, started):
            yield
    finally:
        for work in list(started):
            _hung[work] = os.getpid(), id(source)
            work.add_done_callback(_hung.pop)


def http_failure(message: str, status: int, headers: Mapping[str, str]) -> SearchError:
    """The error for an HTTP reply, which says whether another attempt may succeed, and when."""
    transient = status in (408, 429) or 500 <= status < 600
    bad_request = status in (400, 413, 414, 422)
    return SearchError(message, transient=transient, retry_after=retry_after(headers), bad_request=bad_request)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that the server asks us to wait."""
    header = str(headers.get("Retry-After", ""))
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None


def as_search_error(error: Exception) -> SearchError:
    """A user's source raises its own HTTP client's errors. httpx and requests hold a reply; the others are one."""
    if isinstance(error, SearchError):
        return error
    reply = getattr(error, "response", error)
    codes = (getattr(reply, name, None) for name in ("status_code", "status", "code"))
    status = next((code for code in codes if type(code) is int), 0)
    failure = http_failure(describe_error(error), status, getattr(reply, "headers", None) or {})
    causes = error, error.__cause__, getattr(error, "reason", None)
    failure.transient |= any(kind.__name__ in _TRANSIENT for cause in causes for kind in type(cause).__mro__)
    return failure
