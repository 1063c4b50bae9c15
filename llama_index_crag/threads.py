"""Waiting for the network on a thread of its own."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def start(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a new daemon thread, with the caller's context variables.

    A loop's default pool has only a few threads on a small machine, and slow replies would starve the local models.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def settle() -> None:
        try:
            future.set_result(work())
        except StopIteration as error:  # Python 3.11 would await it for ever.
            future.set_exception(RuntimeError(f"{error!r} was raised"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(settle,), name="crag-wait", daemon=True).start()
    return future


async def run(work: Callable[[], T]) -> T:
    """`start`, awaited."""
    return await asyncio.wrap_future(start(work))
