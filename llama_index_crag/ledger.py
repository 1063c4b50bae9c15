"""How a grader, an LLM call or a source tells the running correction what it spent, with no state between requests."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_open: ContextVar[tuple[dict[str, Any], ...]] = ContextVar("crag_ledgers", default=())
_lock = threading.Lock()


@contextmanager
def opened() -> Iterator[dict[str, Any]]:
    """Collect what is noted inside the block, in its threads and tasks too. Enclosing ledgers get it as well."""
    entries: dict[str, Any] = {}
    token = _open.set((*_open.get(), entries))
    try:
        yield entries
    finally:
        _open.reset(token)


def add(name: str, amount: float = 1) -> None:
    """Count towards a field of `Hop` or `Usage`."""
    with _lock:
        for entries in _open.get():
            entries[name] = entries.get(name, 0) + amount


def note(name: str, value: str | float | bool) -> None:
    """Set a field of `Hop`."""
    for entries in _open.get():
        entries[name] = value
