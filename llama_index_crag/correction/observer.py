"""Who is told of each query, and by whom."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Protocol, runtime_checkable

from llama_index_crag.correction.batch import failed
from llama_index_crag.correction.record import Correction


@runtime_checkable
class Observer(Protocol):
    @property
    def listening(self) -> bool:
        """Whether `observe` would do anything."""

    def observe(self, correction: Correction, answer: str | None = None, failure: str = "") -> None:
        """Called once for each query. It must not raise."""


def observe_failure(observer: Observer, question: object, error: BaseException, *, shadow: bool) -> None:
    """For a query that raised before it had a correction."""
    observer.observe(replace(failed(question, error), refused=False, shadow=shadow), failure=type(error).__name__)


_deferred: ContextVar[object] = ContextVar("crag_deferred", default=None)


@contextmanager
def deferring(corrector: object) -> Iterator[None]:
    """Inside the block this corrector tells its observer nothing: the caller will, once it has the answer."""
    token = _deferred.set(corrector)
    try:
        yield
    finally:
        _deferred.reset(token)


def is_deferred(corrector: object) -> bool:
    return _deferred.get() is corrector
