"""Sync and async, written once.

An algorithm is an `async def` that reaches outside only through a `Calls`. With `AWAITING` it runs on the caller's
event loop. With `BLOCKING` it never suspends, so `run_blocking` runs it on the caller's thread without any loop.
"""

import asyncio
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")
Work = Callable[[], Coroutine[Any, Any, T]]

started_threads: ContextVar[list[Future[Any]] | None] = ContextVar("crag_started_threads", default=None)
"""Where set, `start_thread` lists its work here, so that the caller can tell what it left running."""


class Calls:
    """How a sync caller waits: on its own thread."""

    async def either(
        self, sync: Callable[..., T], async_: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T:
        """Call whichever of two twin methods suits the caller."""
        return sync(*args, **kwargs)

    async def compute(self, work: Callable[..., T], /, *args: Any) -> T:
        """Run blocking work without blocking an event loop."""
        return work(*args)

    async def gather(self, works: Sequence[Work[T]], limit: int) -> list[T]:
        """The results in order, with at most `limit` works running at once. They must handle their own failures."""
        if min(limit, len(works)) <= 1:
            return [await work() for work in works]
        pool = ThreadPoolExecutor(limit, thread_name_prefix="crag-gather")
        try:
            futures = [pool.submit(copy_context().run, lambda work: run_blocking(work()), work) for work in works]
            return [future.result() for future in futures]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    async def alongside(self, main: Work[T], side: Work[U]) -> tuple[T, U]:
        """Both at once. `main` stays on the caller's thread, to which a user's client may be tied."""
        pending = start_thread(lambda: run_blocking(side()))
        return await main(), pending.result()

    async def within(self, seconds: float, work: Work[T]) -> T:
        """Raise the builtin TimeoutError after `seconds`. Blocking work cannot be stopped, and ends on its thread."""
        return start_thread(lambda: run_blocking(work())).result(seconds)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251


class _Awaiting(Calls):
    """How an async caller waits: on its event loop."""

    async def either(
        self, sync: Callable[..., T], async_: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T:
        return await async_(*args, **kwargs)

    async def compute(self, work: Callable[..., T], /, *args: Any) -> T:
        # Through a coroutine, which turns StopIteration into RuntimeError: Python 3.11 would wait for ever on it.
        return await asyncio.to_thread(lambda: run_blocking(BLOCKING.compute(work, *args)))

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


BLOCKING = Calls()
AWAITING: Calls = _Awaiting()


def run_blocking(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that was given `BLOCKING` to its end, on this thread."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    coroutine.close()
    raise RuntimeError("A blocking call suspended: it awaited something other than its Calls.")


def start_thread(work: Callable[[], T]) -> Future[T]:
    """Run `work` on a new daemon thread, with the caller's context variables.

    A loop's default pool has only a few threads on a small machine, and slow replies would starve the local models.
    """
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()
    if (started := started_threads.get()) is not None:
        started.append(future)

    def settle() -> None:
        try:
            future.set_result(work())
        except StopIteration as error:  # Python 3.11 would await it for ever.
            future.set_exception(RuntimeError(f"{error!r} was raised"))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=copy_context().run, args=(settle,), name="crag-wait", daemon=True).start()
    return future


async def run_in_thread(work: Callable[[], T]) -> T:
    """`start_thread`, awaited."""
    return await asyncio.wrap_future(start_thread(work))


async def call_users_function(calls: Calls, function: Callable[..., Any], *args: Any) -> Any:
    """The result of a function that may be sync or async, for either kind of caller."""

    async def awaited(result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    def call() -> Any:
        result = function(*args)
        if not inspect.isawaitable(result):
            return result
        # On a thread of its own, since this one may already run a loop.
        return start_thread(lambda: asyncio.run(awaited(result))).result()

    async def acall() -> Any:
        if inspect.iscoroutinefunction(function):
            return await function(*args)
        return await awaited(await run_in_thread(lambda: function(*args)))

    return await calls.either(call, acall)
