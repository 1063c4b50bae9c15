"""What code inside a request can learn without being handed it: the deadline, the tenant, and where to count costs.

`Grader.grade(question, nodes)` and `Source.search(query)` take no context, so these travel in context variables,
which follow the request into its threads and tasks.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from llama_index_crag.errors import DeadlineError
from llama_index_crag.runtime.calls import Calls, Work
from llama_index_crag.runtime.options import NotBlank, checked

if TYPE_CHECKING:
    from llama_index.core.callbacks import CallbackManager

T = TypeVar("T")
_MARGIN = 0.025
"""Seconds by which an inner call ends sooner, so that a cascade can still hand back its first grade."""


@dataclass(frozen=True)
class Spending:
    """What some work cost, and what a source's guard did. `Usage` and `Hop` are filled from it."""

    llm_calls: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    credits: float = 0
    grade_cache_hits: int = 0
    timeouts: int = 0
    attempts: int = 0
    settled: int = 0
    """Sets of nodes that a cascade's second grader graded."""
    kept_seconds: float = 0
    """The time that reused grades first took."""
    waited: float = 0
    """Seconds in the queue for the local models."""
    out_of_time: int = 0
    """Gradings that the local models gave up, or did not start, because of the deadline."""
    unread_windows: int = 0
    # The rest are not summed: the latest that was given stands.
    cached: bool | None = None
    breaker: str | None = None
    budget_left: float | None = None
    blocked: str | None = None
    queue_depth: int | None = None

    def __add__(self, later: "Spending") -> "Spending":
        combined = {
            name: value if getattr(Spending, name) is None else getattr(self, name) + value
            for name, value in vars(later).items()
            if value is not None
        }
        return replace(self, **combined)


@dataclass(eq=False)
class Ledger:
    """Collects the spending inside `counting(ledger)`."""

    total: Spending = Spending()


@dataclass(frozen=True)
class Scope:
    ends_at: float | None = None
    """The deadline, on the clock of `time.monotonic`."""
    ledgers: frozenset[Ledger] = frozenset()
    callbacks: "CallbackManager | None" = None
    is_background: bool = False
    """Whether nobody waits for this work, so that the models serve it last."""
    departures: tuple[threading.Event, ...] = ()
    """Each is set when a caller stops waiting for the thread that does this work."""

    @property
    def caller_has_left(self) -> bool:
        return any(departure.is_set() for departure in self.departures)


_scope: ContextVar[Scope] = ContextVar("crag_scope", default=Scope())  # noqa: B039
_tenant: ContextVar[str | None] = ContextVar("crag_tenant", default=None)
_ledger_lock = threading.Lock()


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Give the variable this value inside the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextmanager
@checked
def tenant(name: NotBlank) -> Iterator[None]:
    """Name the tenant, such as a customer, for whom the queries inside a `with` block are made.

    The name selects the tenant's search budget, caches and chat facts, and shows as `Correction.tenant`. It **does not
    filter retrieval**. An asyncio task that is started in the block inherits the name, but a thread does not.
    """
    with setting(_tenant, name):
        yield


def current_tenant() -> str | None:
    return _tenant.get()


@contextmanager
def counting(ledger: Ledger | None = None, callbacks: "CallbackManager | None" = None) -> Iterator[Ledger]:
    """Add what the block spends to the ledger, and to those of enclosing blocks. `callbacks` hear of its LLM calls."""
    scope = _scope.get()
    ledger = ledger or Ledger()
    with setting(_scope, replace(scope, ledgers=scope.ledgers | {ledger}, callbacks=callbacks or scope.callbacks)):
        yield ledger


def current_scope() -> Scope:
    return _scope.get()


@contextmanager
def waiting_for_thread() -> Iterator[None]:
    """Tell a thread that was started inside the block when the block is left, as by a cancelled task."""
    scope = _scope.get()
    departure = threading.Event()
    try:
        with setting(_scope, replace(scope, departures=(*scope.departures, departure))):
            yield
    finally:
        departure.set()


def spend(spending: Spending) -> None:
    with _ledger_lock:
        for ledger in _scope.get().ledgers:
            ledger.total += spending


def current_callbacks() -> "CallbackManager | None":
    """The request's callback manager, if it has any handler."""
    callbacks = _scope.get().callbacks
    return callbacks if callbacks and callbacks.handlers else None


def in_background() -> AbstractContextManager[None]:
    """Mark the work inside the block as work that no user is waiting for."""
    return setting(_scope, replace(_scope.get(), is_background=True))


def deadline(seconds: float | None) -> AbstractContextManager[None]:
    """Give the slow calls inside the block this long in all. None means no limit."""
    ends_at = None if seconds is None else time.monotonic() + seconds
    return setting(_scope, replace(_scope.get(), ends_at=ends_at))


def time_left() -> float | None:
    """Seconds until the deadline, or None without one."""
    ends_at = _scope.get().ends_at
    return None if ends_at is None else ends_at - time.monotonic()


async def within_deadline(calls: Calls, work: Work[T]) -> T:
    """The result of `work`, or `DeadlineError` at the deadline. The work may run on, so it must not touch the run."""
    left = time_left()
    if left is None:
        return await work()
    if left > 0:
        ends_at = time.monotonic() + left - _MARGIN
        try:
            with deadline(left - _MARGIN):
                return await calls.within(left, work)
        except TimeoutError:
            if time.monotonic() < ends_at:  # It is the work's own.
                raise
    spend(Spending(timeouts=1))
    raise DeadlineError("The correction reached its deadline, set by Limits(deadline=...).")
