"""The source's options, and one search."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Sequence

from llama_index.core.llms import LLM
from llama_index.core.schema import NodeWithScore

from llama_index_crag import threads
from llama_index_crag.calls import Calls
from llama_index_crag.errors import SearchError
from llama_index_crag.llm import LLMCaller
from llama_index_crag.sources.guard import Guard, Guarded
from llama_index_crag.sources.options import Credential, address, one_of, whole
from llama_index_crag.sources.pages import MAX_TEXT, string
from llama_index_crag.sources.rewrite import clip
from llama_index_crag.sources.tavily.domains import allowed, domain_list
from llama_index_crag.sources.tavily.request import Connection
from llama_index_crag.sources.tavily.results import nodes_from, with_pages
from llama_index_crag.sources.wire import on_a_loop

logger = logging.getLogger(__name__)

_NO_KEY = "Tavily needs an API key: set TAVILY_API_KEY, or pass TavilySource(api_key=...). Get one at app.tavily.com."
_PAGES_A_CREDIT = 5
_EXTRACT_SHARE = 0.7
"""Of the time left. The rest is for handing over the snippets, should the extract hang."""


class TavilySource(Guarded):
    """Searches the web. Every failure is a `SearchError`.

    `api_key` defaults to `TAVILY_API_KEY`, from which an unpickled source always takes it. `timeout` bounds one whole
    search, retries included, in seconds. A query is cut to 400 characters. The best `extract` results are fetched as
    pages, each of which gives at most `page_size` characters.
    """

    shared = True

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
        topic: str | None = None,
        time_range: str | None = None,
        extract: int = 0,
        page_size: int = 6000,
        condense_with: LLM | None = None,
        guard: Guard | None = None,
    ) -> None:
        super().__init__("tavily", timeout, guard)
        self.base_url = None if base_url is None else address("base_url", base_url)
        self.include_domains = domain_list("include_domains", include_domains, 300)
        self.exclude_domains = domain_list("exclude_domains", exclude_domains, 150)
        self.max_results = whole("max_results", max_results, 1, 20)
        self.search_depth = one_of("search_depth", search_depth, ("basic", "advanced", "fast", "ultra-fast"))
        self.topic = one_of("topic", topic, ("general", "news", "finance"))
        self.time_range = one_of("time_range", time_range, ("day", "week", "month", "year"))
        self.extract = whole("extract", extract, 0, max_results)
        self.page_size = whole("page_size", page_size, 1500, MAX_TEXT)
        self.condenser = None if condense_with is None else LLMCaller(condense_with)
        self._key = Credential(_read_key(api_key))

    @property
    def identity(self) -> str:
        return repr((self.base_url, self._options(), self.extract, self.page_size))

    @property
    def cost(self) -> float:
        """The most credits that one search can use."""
        return self._search_price + math.ceil(self.extract / _PAGES_A_CREDIT)

    async def fetch(self, calls: Calls, query: str, timeout: float) -> list[NodeWithScore]:
        if not (query := clip(" ".join(string(query).split()))):
            return []
        try:
            key = self._key.value or _read_key(None)
        except ValueError as error:
            raise SearchError(str(error)) from None
        end = time.monotonic() + timeout
        return await on_a_loop(calls, lambda: self._search(query, key, end))

    def __repr__(self) -> str:
        return f"TavilySource(timeout={self.timeout}, max_results={self.max_results})"

    @property
    def _search_price(self) -> int:
        return 2 if self.search_depth == "advanced" else 1

    def _options(self) -> dict[str, object]:
        return {
            "search_depth": self.search_depth,
            "max_results": self.max_results,
            "topic": self.topic,
            "time_range": self.time_range,
            "include_domains": list(self.include_domains) or None,
            "exclude_domains": list(self.exclude_domains) or None,
            "include_published_date": True,
        }

    async def _search(self, query: str, key: str, end: float) -> list[NodeWithScore]:
        tavily = await threads.run(lambda: Connection(key, self.base_url))
        async with tavily.http:
            left = end - time.monotonic()
            results = await tavily.request("search", left, self._search_price, query=query, **self._options())
            lists = self.include_domains, self.exclude_domains
            nodes = [n for n in nodes_from(results, key) if allowed(n.metadata["url"], *lists)][: self.max_results]
            if not (urls := list(dict.fromkeys(n.metadata["url"] for n in nodes if n.metadata["url"]))[: self.extract]):
                return nodes
            try:
                left = (end - time.monotonic()) * _EXTRACT_SHARE
                pages = await tavily.request("extract", left, len(urls) / _PAGES_A_CREDIT, urls=urls, format="markdown")
                return await asyncio.to_thread(with_pages, nodes, pages, key, query, self.page_size)
            except (SearchError, TimeoutError) as error:
                logger.warning("Tavily extracted no pages, so the snippets are used: %s", str(error) or "timed out")
                return nodes


def _read_key(given: str | None) -> str:
    key = (os.environ.get("TAVILY_API_KEY", "") if given is None else given).strip()
    if not key:
        raise ValueError(_NO_KEY)
    if not key.isascii() or not key.isprintable() or " " in key:
        raise ValueError("The Tavily API key holds a space or a character that no key has; copy it again.")
    return key
