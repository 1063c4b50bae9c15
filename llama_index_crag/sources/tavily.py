"""Web search through Tavily."""

import asyncio
import math
import os
from collections.abc import Sequence
from concurrent.futures import Future
from copy import copy
from typing import Any
from urllib.parse import urlsplit

from llama_index.core.schema import NodeWithScore
from pydantic import SecretStr

from llama_index_crag import threads
from llama_index_crag.errors import SearchError
from llama_index_crag.keys import redact
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.rewrite import clip
from llama_index_crag.sources.tavily_request import request
from llama_index_crag.sources.tavily_results import nodes_from

_NO_KEY = "Tavily needs an API key: set TAVILY_API_KEY, or pass TavilySource(api_key=...). Get one at app.tavily.com."
_DEPTHS = ("basic", "advanced", "fast", "ultra-fast")


class TavilySource(Source):
    """Searches the web. Every failure is a `SearchError`; nothing is retried.

    `api_key` defaults to `TAVILY_API_KEY`, from which an unpickled source always takes it. `timeout` bounds one whole
    search, in seconds. `max_results` is from 1 to 20. A query is cut to 400 characters.
    """

    def __init__(
        self,
        api_key: str | None = None,
        *,
        base_url: str | None = None,
        timeout: float = 10.0,
        include_domains: Sequence[str] | None = None,
        exclude_domains: Sequence[str] | None = None,
        max_results: int = 5,
        search_depth: str = "basic",
    ) -> None:
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise ValueError(f"timeout must be a positive number of seconds; got {timeout!r}.")
        if not isinstance(max_results, int) or not 1 <= max_results <= 20:
            raise ValueError(f"max_results must be from 1 to 20; got {max_results!r}.")
        if search_depth not in _DEPTHS:
            raise ValueError(f"search_depth must be one of {', '.join(_DEPTHS)}; got {search_depth!r}.")
        if base_url is not None and urlsplit(base_url).scheme not in ("http", "https"):
            raise ValueError(f"base_url must start with https:// or http://; got {redact(base_url)!r}.")
        self.name = "tavily"
        self.base_url = base_url
        self.timeout = timeout
        self.include_domains = _domains("include_domains", include_domains, 300)
        self.exclude_domains = _domains("exclude_domains", exclude_domains, 150)
        self.max_results = max_results
        self.search_depth = search_depth
        self._key: SecretStr | None = _read_key(api_key)

    def search(self, query: str) -> list[NodeWithScore]:
        # The sync client times each read, so a trickling reply could hold it for ever; the async one can be cancelled.
        # Its result is handed over before the loop closes, which waits for any name lookup that hangs.
        outcome: Future[list[NodeWithScore]] = Future()

        async def run() -> None:
            try:
                outcome.set_result(await self._search(query))
            except BaseException as error:
                outcome.set_exception(error)

        threads.start(lambda: asyncio.run(run()))
        return outcome.result()

    async def asearch(self, query: str) -> list[NodeWithScore]:
        return await self._search(query)

    def __repr__(self) -> str:
        return f"TavilySource(timeout={self.timeout}, max_results={self.max_results})"

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_key": None}

    def __copy__(self) -> "TavilySource":
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> "TavilySource":
        return copy(self)

    async def _search(self, query: str) -> list[NodeWithScore]:
        query = clip(" ".join(query.encode(errors="replace").decode().split()))
        if not query:
            return []
        try:
            key = (self._key or _read_key(None)).get_secret_value()
        except ValueError as error:
            raise SearchError(str(error)) from None
        results = await request(
            query,
            key,
            self.base_url,
            self.timeout,
            search_depth=self.search_depth,
            max_results=self.max_results,
            include_domains=list(self.include_domains) or None,
            exclude_domains=list(self.exclude_domains) or None,
        )
        return nodes_from(results, key)[: self.max_results]


def _read_key(given: str | None) -> SecretStr:
    key = (os.environ.get("TAVILY_API_KEY", "") if given is None else given).strip()
    if not key:
        raise ValueError(_NO_KEY)
    if not key.isascii() or not key.isprintable() or " " in key:
        raise ValueError("The Tavily API key holds a space or a character that no key has; copy it again.")
    return SecretStr(key)


def _domains(name: str, domains: Sequence[str] | None, limit: int) -> tuple[str, ...]:
    listed = (domains,) if isinstance(domains, str) else tuple(domains or ())
    if len(listed) > limit or not all(isinstance(domain, str) and domain.strip() for domain in listed):
        raise ValueError(f"{name} must be a list of at most {limit} domain names, such as ['example.org'].")
    return tuple(domain.strip() for domain in listed)
