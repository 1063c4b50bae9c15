"""HTTP for the built-in sources: bounded in size, and stoppable in both modes."""

import asyncio
import math
import ssl
import time
from concurrent.futures import Future
from contextlib import aclosing, suppress
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Any, TypeVar

import httpx

from llama_index_crag import threads
from llama_index_crag.calls import Calls, Work
from llama_index_crag.errors import SearchError

T = TypeVar("T")

MAX_REPLY = 10_000_000
"""Bytes, after decompression."""


class Client(httpx.AsyncClient):
    """Refuses a reply over `MAX_REPLY`. It belongs to one event loop, so each search has its own."""

    last: httpx.Response | None = None
    """The reply to the latest request, if one came."""

    def __init__(self, **options: Any) -> None:
        super().__init__(verify=tls(), **options)

    async def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        self.last, body = None, bytearray()
        async with aclosing(await super().send(request, **{**options, "stream": True})) as reply:
            async for chunk in reply.aiter_bytes():
                body += chunk
                if len(body) > MAX_REPLY:
                    raise SearchError(f"The reply from {request.url.host} is over the limit of {MAX_REPLY:,} bytes.")
        headers = [(name, value) for name, value in reply.headers.raw if name.lower() != b"content-encoding"]
        self.last = httpx.Response(reply.status_code, headers=headers, content=bytes(body), request=request)
        return self.last


@cache
def tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


async def on_a_loop(calls: Calls, work: Work[T]) -> T:
    """Run async requests for either kind of caller.

    A sync client times each read, so a trickling reply could hold it for ever. An async one can be cancelled.
    """

    def blocking() -> T:
        # The result is handed over before the loop closes, which waits for any name lookup that hangs.
        outcome: Future[T] = Future()

        async def run() -> None:
            try:
                outcome.set_result(await work())
            except BaseException as error:
                outcome.set_exception(error)

        threads.start(lambda: asyncio.run(run()))
        return outcome.result()

    return await calls.either(blocking, work)


def retry_after(reply: httpx.Response) -> float | None:
    """The seconds that the server asks us to wait."""
    header = reply.headers.get("Retry-After", "")
    with suppress(ValueError):
        return seconds if 0 <= (seconds := float(header)) < math.inf else None
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return None
