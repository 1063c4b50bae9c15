"""Sync and async, written once.

An algorithm is an `async def` that reaches outside only through a `Calls`. With `AWAITING` it runs on the caller's
event loop. With `BLOCKING` it never suspends, so `finish` runs it on the caller's thread without any loop.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any, Protocol, TypeVar

from llama_index_crag import threads

T = TypeVar("T")
U = TypeVar("U")
Work = Callable[[], Coroutine[Any, Any, T]]


class Calls(Protocol):
    async def either(
        self, sync: Callable[..., T], async_: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T:
        """Call whichever of two twin methods suits the caller."""

    async def compute(self, work: Callable[..., T], /, *args: Any) -> T:
        """Run blocking work without blocking an event loop."""

    async def gather(self, works: Sequence[Work[T]], limit: int) -> list[T]:
        """The results in order, with at most `limit` works running at once. They must handle their own failures."""

    async def alongside(self, main: Work[T], side: Work[U]) -> tuple[T, U]:
        """Both at once. `main` stays on the caller's thread, to which a user's client may be tied."""

    async def within(self, seconds: float, work: Work[T]) -> T:
        """Raise the builtin TimeoutError after `seconds`. Blocking work cannot be stopped, and ends on its thread."""

    async def sleep(self, seconds: float) -> None: ...


class _Blocking:
    async def either(
        self, sync: Callable[..., T], async_: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T:
        return sync(*args, **kwargs)

    async def compute(self, work: Callable[..., T], /, *args: Any) -> T:
        return work(*args)

    async def gather(self, works: Sequence[Work[T]], limit: int) -> list[T]:
        if min(limit, len(works)) <= 1:
            return [await work() for work in works]

        def run(work: Work[T]) -> T:
            return finish(work())

        pool = ThreadPoolExecutor(limit, thread_name_prefix="crag-gather")
        try:
            futures = [pool.submit(copy_context().run, run, work) for work in works]
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    async def alongside(self, main: Work[T], side: Work[U]) -> tuple[T, U]:
        pending = threads.start(lambda: finish(side()))
        return await main(), pending.result()

    async def within(self, seconds: float, work: Work[T]) -> T:
        return threads.start(lambda: finish(work())).result(seconds)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251


class _Awaiting:
    async def either(
        self, sync: Callable[..., T], async_: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T:
        return await async_(*args, **kwargs)

    async def compute(self, work: Callable[..., T], /, *args: Any) -> T:
        # Through a coroutine, which turns StopIteration into RuntimeError: Python 3.11 would wait for ever on it.
        return await asyncio.to_thread(lambda: finish(BLOCKING.compute(work, *args)))

    async def gather(self, works: Sequence[Work[T]], limit: int) -> list[T]:
        slots = asyncio.Semaphore(limit)

        async def run(work: Work[T]) -> T:
            async with slots:
                return await work()

        return await asyncio.gather(*map(run, works))

    async def alongside(self, main: Work[T], side: Work[U]) -> tuple[T, U]:
        first, second = await asyncio.gather(main(), side())
        return first, second

    async def within(self, seconds: float, work: Work[T]) -> T:
        async with asyncio.timeout(seconds):
            return await work()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)


BLOCKING: Calls = _Blocking()
AWAITING: Calls = _Awaiting()


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that was given `BLOCKING` to its end, on this thread."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("A blocking call suspended: it awaited something other than its Calls.")
