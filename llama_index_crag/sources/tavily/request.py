"""Requests to Tavily."""

import asyncio
import math
import os
from typing import Any

import httpx

from llama_index_crag import ledger
from llama_index_crag.sources.tavily.failures import failure_from
from llama_index_crag.sources.wire import Client, tls


class Connection:
    """One search's connection. Building it blocks, since it imports Tavily's client."""

    def __init__(self, key: str, base_url: str | None) -> None:
        from tavily import AsyncTavilyClient

        # Tavily reads its proxy variables only for a client that it builds itself.
        proxies = {f"{scheme}://": os.environ.get(f"TAVILY_{scheme.upper()}_PROXY") for scheme in ("http", "https")}
        mounts = {at: httpx.AsyncHTTPTransport(proxy=proxy, verify=tls()) for at, proxy in proxies.items() if proxy}
        self.http = Client(mounts=mounts)
        self._client = AsyncTavilyClient(api_key=key, api_base_url=base_url, client=self.http)
        self._key = key

    async def request(self, action: str, timeout: float, price: float, **options: Any) -> object:
        """The `results` of "search" or "extract". Every failure is a `SearchError`, or the builtin TimeoutError.

        The credits that the reply reports are noted, or else `price`.
        """
        try:
            async with asyncio.timeout(timeout):
                # Extract sends its timeout to the server too, which takes 1 to 60 seconds.
                patience = min(max(timeout, 1), 60) if action == "extract" else timeout + 1
                body = await getattr(self._client, action)(timeout=patience, include_usage=True, **options)
            results, usage = body.get("results"), body.get("usage")
        except TimeoutError:
            failure: Exception = TimeoutError()
        except Exception as error:
            failure = failure_from(error, self.http.last, self._key)
        else:
            spent = usage.get("credits") if isinstance(usage, dict) else None
            ledger.add("credits", spent if isinstance(spent, int | float) and 0 <= spent < math.inf else price)
            return results
        # Raised out here, so that the original error, whose request holds the key, is not attached as its context.
        raise failure
