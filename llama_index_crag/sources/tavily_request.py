"""One request to Tavily."""

import asyncio
import os
import ssl
from functools import cache
from typing import TYPE_CHECKING, Any

from llama_index_crag import threads
from llama_index_crag.sources.tavily_failures import failure_from

if TYPE_CHECKING:
    import httpx


async def request(query: str, key: str, base_url: str | None, timeout: float, **options: Any) -> object:
    """The reply's `results`, within `timeout` seconds. Every failure is a `SearchError`."""
    replies: list[httpx.Response] = []

    async def note(reply: "httpx.Response") -> None:
        replies.append(reply)  # Tavily's exceptions carry neither the status nor Retry-After.

    try:
        # A client belongs to one event loop, so each search has its own.
        http, client = await threads.run(lambda: _connect(key, base_url))
        http.event_hooks["response"].append(note)
        async with http, asyncio.timeout(timeout):
            body = await client.search(query, timeout=timeout, **options)
        return body.get("results")
    except Exception as error:
        failure = failure_from(error, replies[-1] if replies else None, key, timeout)
    # Raised out here, so that the original error, whose request holds the key, is not attached as its context.
    raise failure


@cache
def _tls() -> ssl.SSLContext:
    import httpx

    return httpx.create_ssl_context()


def _connect(key: str, base_url: str | None) -> "tuple[httpx.AsyncClient, Any]":
    import httpx
    from tavily import AsyncTavilyClient

    # Tavily reads its proxy variables only for a client that it builds itself.
    proxies = {f"{scheme}://": os.environ.get(f"TAVILY_{scheme.upper()}_PROXY") for scheme in ("http", "https")}
    mounts = {at: httpx.AsyncHTTPTransport(proxy=proxy, verify=_tls()) for at, proxy in proxies.items() if proxy}
    http = httpx.AsyncClient(verify=_tls(), mounts=mounts)
    return http, AsyncTavilyClient(api_key=key, api_base_url=base_url, client=http)
