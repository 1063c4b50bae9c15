"""Trying a search again, within its time."""

import random
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from llama_index_crag import deadline, ledger
from llama_index_crag.calls import Calls
from llama_index_crag.errors import SearchError
from llama_index_crag.keys import describe

T = TypeVar("T")
_SLACK = 0.01
"""Seconds. A source's own timer may fire just before ours."""
# By name, as httpx, requests, urllib and aiohttp share no base class.
_PASSING = {"ConnectionError", "TimeoutError", "Timeout", "TransportError", "ClientConnectionError", "gaierror"}


class CutShortError(SearchError):
    """The caller's deadline ended a search, which says nothing of the source."""


class Allowance:
    """The time that one search has: its timeout, or less if the correction's deadline is nearer."""

    def __init__(self, name: str, timeout: float) -> None:
        left = deadline.time_left()
        self._name, self._timeout = name, timeout
        self.shortened = left is not None and left < timeout
        self._ends = time.monotonic() + (timeout if left is None else min(left, timeout))

    def left(self) -> float:
        return self._ends - time.monotonic()

    def spent(self) -> SearchError:
        if self.shortened:
            return CutShortError(f"{self._name} had not answered by the correction's deadline.", transient=True)
        return SearchError(f"{self._name} did not answer within timeout={self._timeout:g} seconds.", transient=True)


async def attempt(
    calls: Calls, fetch: Callable[[float], Awaitable[T]], allowance: Allowance, attempts: int, backoff: float
) -> T:
    """What `fetch(seconds)` returns. Every failure is a `SearchError`."""

    async def once() -> T | SearchError:
        try:
            return await fetch(max(allowance.left(), _SLACK))
        except SearchError as error:
            return error
        except Exception as error:
            return _failure(error)

    made = 0
    while allowance.left() > 0:
        made += 1
        ledger.add("attempts")
        try:
            outcome = await calls.within(allowance.left(), once)
        except TimeoutError:
            break
        if not isinstance(outcome, SearchError):
            return outcome
        if outcome.transient and allowance.left() < _SLACK:
            break
        wait = max(outcome.retry_after or 0, 0) + backoff * 2 ** min(made - 1, 10) * random.uniform(0.5, 1)
        if not outcome.transient or made >= attempts or wait >= allowance.left():
            raise outcome
        await calls.sleep(wait)
    raise allowance.spent()


def _failure(error: Exception) -> SearchError:
    """A user's source raises its own HTTP client's errors. httpx and requests hold a reply; the others are one."""
    reply = getattr(error, "response", error)
    status = next((s for name in ("status_code", "status", "code") if type(s := getattr(reply, name, None)) is int), 0)
    wait = str((getattr(reply, "headers", None) or {}).get("Retry-After", ""))
    transient = status in (408, 429) or 500 <= status < 600 or _may_pass(error)
    return SearchError(describe(error), transient=transient, retry_after=float(wait) if wait.isdecimal() else None)


def _may_pass(error: Exception) -> bool:
    causes = error, error.__cause__, getattr(error, "reason", None)
    return any(kind.__name__ in _PASSING for cause in causes for kind in type(cause).__mro__)
