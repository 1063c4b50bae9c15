"""Web search through Tavily."""

import asyncio
import math
import os
import ssl
import time
import uuid
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import copy
from email.utils import parsedate_to_datetime
from functools import cache
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from llama_index.core.schema import NodeWithScore, TextNode
from pydantic import SecretStr

from llama_index_crag import threads
from llama_index_crag.errors import SearchError
from llama_index_crag.keys import describe, redact
from llama_index_crag.sources.base import Source
from llama_index_crag.sources.rewrite import clip

if TYPE_CHECKING:
    import httpx

_NO_KEY = "Tavily needs an API key: set TAVILY_API_KEY, or pass TavilySource(api_key=...). Get one at app.tavily.com."
_DEPTHS = ("basic", "advanced", "fast", "ultra-fast")
_CAUSES = {
    400: "Tavily rejected the request",
    401: "Tavily rejected the API key; check TAVILY_API_KEY",
    403: "Tavily forbade the request; check the key's permissions",
    422: "Tavily rejected the request",
    429: "Tavily is throttling this key; search less often",
    432: "The Tavily plan's quota is used up; raise it, or wait for it to renew",
    433: "The Tavily pay-as-you-go limit is reached; raise it",
}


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
        replies: list[httpx.Response] = []
        try:
            body = await self._request(query, key, replies)
        except Exception as error:
            failure = self._failure(error, replies[-1] if replies else None, key)
        else:
            return _nodes(body.get("results"), key)[: self.max_results]
        # Raised out here, so that the original error, whose request holds the key, is not attached as its context.
        raise failure

    async def _request(self, query: str, key: str, replies: "list[httpx.Response]") -> Any:
        async def note(reply: "httpx.Response") -> None:
            replies.append(reply)  # Tavily's exceptions carry neither the status nor Retry-After.

        # A client belongs to one event loop, so each search has its own.
        http, client = await asyncio.wrap_future(threads.start(lambda: _connect(key, self.base_url)))
        http.event_hooks["response"].append(note)
        async with http, asyncio.timeout(self.timeout):
            return await client.search(
                query,
                search_depth=self.search_depth,
                max_results=self.max_results,
                include_domains=list(self.include_domains) or None,
                exclude_domains=list(self.exclude_domains) or None,
                timeout=self.timeout,
            )

    def _failure(self, error: Exception, reply: "httpx.Response | None", key: str) -> SearchError:
        import httpx
        from tavily import errors

        if isinstance(error, TimeoutError | errors.TimeoutError):
            return SearchError(f"The Tavily search timed out (timeout={self.timeout:g} seconds).", transient=True)
        if reply is None or isinstance(error, httpx.TransportError):
            transient = isinstance(error, httpx.TransportError)
            return SearchError(f"The connection to Tavily failed: {describe(error, key)}", transient=transient)
        status = reply.status_code
        if status == 200:
            return SearchError("Tavily's reply is not the JSON object of a search; check base_url.", transient=True)
        cause = _CAUSES.get(status, "Tavily's server failed" if status >= 500 else "Tavily gave an unexpected reply")
        detail = redact(str(error), key) if type(error).__module__ == errors.__name__ else ""
        return SearchError(
            f"{cause} (HTTP {status}{': ' + detail if detail else ''}).",
            transient=status in (408, 429) or status >= 500,
            retry_after=_seconds(reply.headers.get("Retry-After", "")),
        )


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


def _seconds(retry_after: str) -> float | None:
    with suppress(ValueError):
        return seconds if 0 <= (seconds := float(retry_after)) < math.inf else None
    with suppress(ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return None


def _nodes(results: object, key: str) -> list[NodeWithScore]:
    if not isinstance(results, list | None):
        raise SearchError("Tavily's reply has no list of results; check base_url.", transient=True)
    found: dict[str, NodeWithScore] = {}
    for result in results or ():
        if not isinstance(result, dict):
            continue
        text, title, url = (_text(result.get(name), key) for name in ("content", "title", "url"))
        if text:
            id_ = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{url}\n{text}"))
            node = TextNode(id_=id_, text=text, metadata={"title": " ".join(title.split()), "url": url})
            score = result.get("score")
            usable = isinstance(score, int | float) and 0 <= score <= 1
            found.setdefault(id_, NodeWithScore(node=node, score=score if usable else None))
    return list(found.values())


def _text(value: object, key: str) -> str:
    if not isinstance(value, str):
        return ""
    text = value.encode(errors="replace").decode().strip()
    # A placeholder key, such as a proxy takes, may be an ordinary word.
    return text.replace(key, "[key]") if len(key) >= 12 else text
