"""Searching the web through Tavily."""

import asyncio
import logging
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import httpx
from llama_index.core.llms import LLM
from llama_index.core.schema import NodeWithScore
from pydantic import Field, NonNegativeInt, SecretStr

from llama_index_crag.errors import SearchError
from llama_index_crag.runtime.calls import Calls, run_in_thread
from llama_index_crag.runtime.llm_caller import LLMCaller
from llama_index_crag.runtime.options import Seconds, check_url, checked
from llama_index_crag.runtime.scope import Spending, spend
from llama_index_crag.runtime.secrets import without_keys
from llama_index_crag.sources.guard import Guard, Guarded
from llama_index_crag.sources.query import clip
from llama_index_crag.sources.web import (
    JsonClient,
    PageSize,
    excerpt,
    json_objects,
    json_text,
    on_a_loop,
    page_node,
    tls_context,
)

logger = logging.getLogger(__name__)

_NO_KEY = "Tavily needs an API key: set TAVILY_API_KEY, or pass TavilySource(api_key=...). Get one at app.tavily.com."
_PAGES_A_CREDIT = 5
_EXTRACT_SHARE = 0.7
"""Of the time left. The rest is for handing over the snippets, should the extract hang."""
_CAUSES = {
    200: "Tavily's reply is not the JSON object of a search; check base_url.",
    401: "Tavily rejected the API key; check TAVILY_API_KEY",
    403: "Tavily forbade the request; check the key's permissions",
    429: "Tavily is throttling this key; search less often",
    432: "The Tavily plan's quota is used up; raise it, or wait for it to renew",
    433: "The Tavily pay-as-you-go limit is reached; raise it",
}
_HOST = re.compile(r"[a-z0-9_.-]{1,253}")
_IMAGE = re.compile(r"!\[[^\[\]\n]*+\]\([^()\n]*+\)")
_LINK = re.compile(r"\[([^\[\]\n]*+)\]\((?:[^()\n]++|\([^()\n]*+\))*+\)")
_WORD = re.compile(r"[^\W\d_]")


@checked
class TavilySource(Guarded):
    """Searches the web through Tavily. `fallback="tavily"` is `TavilySource()`.

    Each result becomes a node with `title` and `url` in its metadata, and `published_date` where Tavily gives one.

    Args:
        api_key: The key. The default is the environment variable `TAVILY_API_KEY`, which an unpickled source reads too.
        base_url: The address of a compatible server to use in place of Tavily's.
        timeout: The seconds that one whole search may take, with its retries.
        include_domains: Up to 300 domains to which results are limited. `example.org` covers `docs.example.org`.
        exclude_domains: Up to 150 domains to leave out.
        max_results: The most results that a search gives, from 1 to 20.
        search_depth: `"advanced"` costs two credits, and the others cost one.
        topic: The kind of pages to search. By default Tavily's own default applies.
        time_range: How recent the results must be. By default there is no limit.
        extract: How many of the best results to fetch as whole pages, at one credit for every five.
        page_size: The most characters kept of a fetched page, from 1,500 to 50,000.
        condense_with: An LLM that shortens the kept strips in one call. See `Source.condenser`.
        guard: The settings for retries, the cache, the breaker and the budget. The default is `Guard()`.
    """

    shared = True

    def __init__(
        self,
        api_key: str | None = None,
        *,
        base_url: str | None = None,
        timeout: Seconds = 10.0,
        include_domains: Iterable[str] | None = None,
        exclude_domains: Iterable[str] | None = None,
        max_results: Annotated[int, Field(ge=1, le=20)] = 5,
        search_depth: Literal["basic", "advanced", "fast", "ultra-fast"] | None = "basic",
        topic: Literal["general", "news", "finance"] | None = None,
        time_range: Literal["day", "week", "month", "year"] | None = None,
        extract: NonNegativeInt = 0,
        page_size: PageSize = 6000,
        condense_with: LLM | None = None,
        guard: Guard | None = None,
    ) -> None:
        if extract > max_results:
            raise ValueError(f"extract={extract} is more than max_results={max_results}; raise that too.")
        super().__init__("tavily", timeout, guard)
        self.base_url = None if base_url is None else check_url("base_url", base_url)
        self.include_domains = _check_domains("include_domains", include_domains, limit=300)
        self.exclude_domains = _check_domains("exclude_domains", exclude_domains, limit=150)
        self.max_results = max_results
        self.search_depth = search_depth
        self.topic = topic
        self.time_range = time_range
        self.extract = extract
        self.page_size = page_size
        self.condenser = None if condense_with is None else LLMCaller(condense_with)
        self._key: SecretStr | None = SecretStr(_read_key(api_key))

    @property
    def identity(self) -> str:
        return repr((self.base_url, self._options(), self.extract, self.page_size))

    @property
    def cost(self) -> float:
        """The most credits that one search can use."""
        return self._search_price + math.ceil(self.extract / _PAGES_A_CREDIT)

    async def fetch(self, calls: Calls, query: str, timeout: float) -> list[NodeWithScore]:
        query = clip(" ".join(json_text(query).split()))
        if not query:
            return []
        key = self._key.get_secret_value() if self._key else _read_key(None)
        end = time.monotonic() + timeout
        return await on_a_loop(calls, lambda: self._search(query, key, end), timeout)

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
        http, tavily = await run_in_thread(lambda: connect(key, self.base_url))
        async with http:
            reply = await tavily.search(query, timeout=self.timeout + 1, include_usage=True, **self._options())
            results = _results_in(reply, list_price=self._search_price)
            nodes = [node for node in _nodes_from(results, key) if self._allows(node.metadata["url"])]
            nodes = nodes[: self.max_results]
            distinct_urls = dict.fromkeys(node.metadata["url"] for node in nodes if node.metadata["url"])
            urls = list(distinct_urls)[: self.extract]
            if not urls:
                return nodes
            try:
                left = (end - time.monotonic()) * _EXTRACT_SHARE
                patience = min(max(left, 1), 60)  # The server is told too, and takes 1 to 60 seconds.
                async with asyncio.timeout(left):
                    reply = await tavily.extract(urls, format="markdown", timeout=patience, include_usage=True)
                pages = _results_in(reply, list_price=len(urls) / _PAGES_A_CREDIT)
                return await run_in_thread(lambda: _with_pages(nodes, pages, key, query, self.page_size))
            except (SearchError, TimeoutError) as error:
                logger.warning("Tavily extracted no pages, so the snippets are used: %s", str(error) or "timed out")
                return nodes

    def _allows(self, url: str) -> bool:
        """Whether the lists of domains allow the URL's host. An excluded entry with a path is left to Tavily."""
        host = _host(url)
        if self.include_domains and not _is_within(host, self.include_domains):
            return False
        whole_sites = [entry for entry in self.exclude_domains if "/" not in entry.split("://")[-1].rstrip("/")]
        return not _is_within(host, whole_sites)


def connect(key: str, base_url: str | None) -> tuple[JsonClient, Any]:
    """One search's connection, and Tavily's client over it. This blocks, since it imports that client."""
    from tavily import AsyncTavilyClient

    # Tavily reads its proxy variables only for a client that it builds itself.
    mounts = {}
    for scheme in ("http", "https"):
        if proxy := os.environ.get(f"TAVILY_{scheme.upper()}_PROXY"):
            mounts[f"{scheme}://"] = httpx.AsyncHTTPTransport(proxy=proxy, verify=tls_context())
    http = JsonClient("Tavily", _CAUSES, [key], mounts=mounts)
    return http, AsyncTavilyClient(api_key=key, api_base_url=base_url, client=http)


def _results_in(reply: dict[str, Any], list_price: float) -> list[dict[str, Any]]:
    """The reply's results. The credits that it reports are noted, or else the list price."""
    spent = (reply.get("usage") or {}).get("credits")
    spend(Spending(credits=spent if isinstance(spent, int | float) else list_price))
    if not isinstance(reply.get("results"), list | None):
        raise SearchError("Tavily's reply has no list of results; check base_url.", transient=True)
    return json_objects(reply.get("results"))


def _read_key(given: str | None) -> str:
    key = (os.environ.get("TAVILY_API_KEY", "") if given is None else given).strip()
    if not key:
        raise ValueError(_NO_KEY)
    if not key.isascii() or not key.isprintable() or " " in key:
        raise ValueError("The Tavily API key holds a space or a character that no key has; copy it again.")
    return key


def _check_domains(name: str, domains: Iterable[str] | None, limit: int) -> tuple[str, ...]:
    listed = (domains,) if isinstance(domains, str) else tuple(domains or ())
    if len(listed) > limit or not all(isinstance(domain, str) and _domain(domain) for domain in listed):
        raise ValueError(f"{name} must be a list of at most {limit} domain names, such as ['example.org'].")
    return tuple(domain.strip() for domain in listed)


def _is_within(host: str, entries: Sequence[str]) -> bool:
    return any(f".{host}".endswith(f".{_domain(entry)}") for entry in entries)


def _domain(entry: str) -> str:
    return _host("https://" + entry.strip().split("://", 1)[-1].removeprefix("*").removeprefix("."))


def _host(url: str) -> str:
    try:
        # A browser reads a backslash as a slash, and so ends the host there.
        parts = urlsplit(url.replace("\\", "/"))
        host = (parts.hostname or "")[:254].removesuffix(".").encode("idna").decode()
    except ValueError:
        return ""
    return host if parts.scheme in ("http", "https") and _HOST.fullmatch(host) else ""


def _nodes_from(results: list[Any], key: str) -> list[NodeWithScore]:
    found: dict[str, NodeWithScore] = {}
    for result in results:
        text, title, url, date = _read_fields(result, key, "content", "title", "url", "published_date")
        score = result["score"] if isinstance(result.get("score"), int | float) else None
        if text:
            node = page_node(text, title, url, score, published_date=date)
            found.setdefault(node.node_id, node)
    return list(found.values())


def _with_pages(nodes: list[NodeWithScore], results: list[Any], key: str, query: str, size: int) -> list[NodeWithScore]:
    """The nodes, each with its page's text in place of its snippet where that was extracted and says more."""
    pages = dict(_read_fields(page, key, "url", "raw_content") for page in results)
    filled = []
    for node in nodes:
        text = excerpt(_without_links(pages.pop(node.metadata["url"], "")), query, size)
        filled.append(page_node(text, score=node.score, **node.metadata) if len(text) > len(node.text) else node)
    return filled


def _without_links(markdown: str) -> str:
    """The page without images, links' addresses, or lines of nothing but links, which are menus."""
    lines = (_IMAGE.sub("", line) for line in markdown.splitlines())
    return "\n".join("" if _is_menu(line) else _LINK.sub(r"\1", line).rstrip() for line in lines)


def _is_menu(line: str) -> bool:
    rest, links = _LINK.subn("", line)
    return links > 0 and not line.startswith(("#", "|")) and not _WORD.search(rest)


def _read_fields(result: dict[str, object], key: str, *names: str) -> list[str]:
    """The named fields as text, without the API key, which a server may echo."""
    return [without_keys(json_text(result.get(name)), key) for name in names]
