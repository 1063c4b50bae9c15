"""Whose request this is."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_tenant: ContextVar[str | None] = ContextVar("crag_tenant", default=None)


@contextmanager
def tenant(name: str) -> Iterator[None]:
    """Name the tenant for the queries made inside the block. Other threads and tasks are not affected."""
    if not isinstance(name, str) or not name.strip():
        raise ValueError(f"A tenant's name is a string that is not blank; got {name!r}.")
    token = _tenant.set(name)
    try:
        yield
    finally:
        _tenant.reset(token)


def current_tenant() -> str | None:
    return _tenant.get()
