"""A deadline for one correction, which every slow call inside it keeps to."""

import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from llama_index_crag import ledger
from llama_index_crag.calls import Calls
from llama_index_crag.errors import DeadlineError

T = TypeVar("T")

_ends: ContextVar[float | None] = ContextVar("crag_deadline", default=None)
_MARGIN = 0.025
"""Seconds by which an inner call ends sooner, so that a cascade can still hand back its first grade."""


@contextmanager
def deadline(seconds: float | None) -> Iterator[None]:
    token = _ends.set(None if seconds is None else time.monotonic() + seconds)
    try:
        yield
    finally:
        _ends.reset(token)


def time_left() -> float | None:
    """Seconds, or None without a deadline."""
    ends = _ends.get()
    return None if ends is None else ends - time.monotonic()


async def in_time(calls: Calls, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
    """`work`, or `DeadlineError` at the deadline. The work may run on, so it must not touch the correction's state."""
    left = time_left()
    if left is None:
        return await work()

    async def boxed() -> tuple[T | None, Exception | None]:
        # A TimeoutError of the work's own must not be taken for the deadline.
        try:
            return await work(), None
        except Exception as error:
            return None, error

    try:
        if left <= 0:
            raise TimeoutError
        with deadline(left - _MARGIN):
            result, error = await calls.within(left, boxed)
    except TimeoutError:
        ledger.add("timeouts")
        raise DeadlineError("The correction reached its deadline, set by Limits(deadline=...).") from None
    if error is not None:
        raise error
    return result  # type: ignore[return-value]
