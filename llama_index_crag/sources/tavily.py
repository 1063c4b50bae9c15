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
from llama_index_crag.runtime.secrets import describe_error, redact, without_keys
from llama_index_crag.sources.attempts import http_failure
from llama_index_crag.sources.guard import Guard, Guarded
from llama_index_crag.sources.query import clip
from llama_index_crag.sources.web import (
    BoundedClient,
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
_MAX_RESULTS = 100
_CAUSES = {
    400: "Tavily rejected the request",
    401: "Tavily rejected the API key; check TAVILY_API_KEY",
    403: "Tavily forbade the request; check the key's permissions",
    422: "Tavily rejected the request",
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
    A failed search raises `SearchError`.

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
        search_depth: Literal["basic", "advanced", "fast", "ultra-fast"] = "basic",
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
        try:
            key = self._key.get_secret_value() if self._key else _read_key(None)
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
        tavily = await run_in_thread(lambda: Connection(key, self.base_url))
        async with tavily.http:
            left = end - time.monotonic()
            results = await tavily.request("search", left, self._search_price, query=query, **self._options())
            nodes = [node for node in _nodes_from(results, key) if self._allows(node.metadata["url"])]
            nodes = nodes[: self.max_results]
            distinct_urls = dict.fromkeys(node.metadata["url"] for node in nodes if node.metadata["url"])
            urls = list(distinct_urls)[: self.extract]
            if not urls:
                return nodes
            try:
                left = (end - time.monotonic()) * _EXTRACT_SHARE
                pages = await tavily.request("extract", left, len(urls) / _PAGES_A_CREDIT, urls=urls, format="markdown")
                return await asyncio.to_thread(_with_pages, nodes, pages, key, query, self.page_size)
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


class Connection:
    """One search's connection. Building it blocks, since it imports Tavily's client."""

    def __init__(self, key: str, base_url: str | None) -> None:
        from tavily import AsyncTavilyClient

        # Tavily reads its proxy variables only for a client that it builds itself.
        mounts = {}
        for scheme in ("http", "https"):
            if proxy := os.environ.get(f"TAVILY_{scheme.upper()}_PROXY"):
                mounts[f"{scheme}://"] = httpx.AsyncHTTPTransport(proxy=proxy, verify=tls_context())
        self.http = BoundedClient(mounts=mounts)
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
            results = body.get("results")
            usage = body.get("usage")
        except TimeoutError:
            failure: Exception = TimeoutError()
        except Exception as error:
            failure = _explain_failure(error, self.http.last, self._key)
        else:
            spent = usage.get("credits") if isinstance(usage, dict) else None
            spend(Spending(credits=spent if isinstance(spent, int | float) and 0 <= spent < math.inf else price))
            return results
        # Raised out here, so that the original error, whose request holds the key, is not attached as its context.
        raise failure


def _explain_failure(error: Exception, reply: httpx.Response | None, key: str) -> SearchError:
    """Name the cause and the remedy, without the key. `reply` is None if none came."""
    from tavily import errors

    if isinstance(error, SearchError):
        return error
    if reply is None or isinstance(error, httpx.TransportError):
        transient = isinstance(error, httpx.TransportError | errors.TimeoutError)
        return SearchError(f"The connection to Tavily failed: {describe_error(error, key)}", transient=transient)
    status = reply.status_code
    if status == 200:
        return SearchError("Tavily's reply is not the JSON object of a search; check base_url.", transient=True)
    cause = _CAUSES.get(status, "Tavily's server failed" if status >= 500 else "Tavily gave an unexpected reply")
    is_tavilys_own = type(error).__module__ == errors.__name__
    detail = f": {redact(str(error), key)}" if is_tavilys_own and str(error).strip() else ""
    return http_failure(f"{cause} (HTTP {status}{detail}).", status, reply.headers)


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


def _nodes_from(results: object, key: str) -> list[NodeWithScore]:
    """One node for each distinct result that has text, with its title, URL and any date."""
    found: dict[str, NodeWithScore] = {}
    for result in _results_in(results):
        text, title, url, date = _read_fields(result, key, "content", "title", "url", "published_date")
        if text:
            score = result.get("score")
            usable = score if isinstance(score, int | float) and 0 <= score <= 1 else None
            node = page_node(text, title, url, usable, published_date=date)
            found.setdefault(node.node_id, node)
    return list(found.values())


def _with_pages(nodes: list[NodeWithScore], results: object, key: str, query: str, size: int) -> list[NodeWithScore]:
    """The nodes, each with its page's text in place of its snippet where that was extracted and says more."""
    pages = dict(_read_fields(page, key, "url", "raw_content") for page in _results_in(results))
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


def _results_in(results: object) -> list[dict[str, object]]:
    if not isinstance(results, list | None):
        raise SearchError("Tavily's reply has no list of results; check base_url.", transient=True)
    return json_objects((results or [])[:_MAX_RESULTS])


def _read_fields(result: dict[str, object], key: str, *names: str) -> list[str]:
    """The named fields as text, without the API key, which a server may echo."""
    return [without_keys(json_text(result.get(name)), key) for name in names]
