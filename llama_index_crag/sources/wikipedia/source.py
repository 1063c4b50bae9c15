"""The source's options, and one search."""

import asyncio
import hashlib
import re
from collections.abc import Mapping

from llama_index.core.llms import LLM
from llama_index.core.schema import NodeWithScore

from llama_index_crag import threads
from llama_index_crag.calls import Calls
from llama_index_crag.errors import SearchError
from llama_index_crag.llm import LLMCaller
from llama_index_crag.sources.guard import Guard, Guarded
from llama_index_crag.sources.options import Credential, address, whole
from llama_index_crag.sources.pages import MAX_TEXT
from llama_index_crag.sources.rewrite import clip
from llama_index_crag.sources.wikipedia.api import Api
from llama_index_crag.sources.wikipedia.article import read
from llama_index_crag.sources.wikipedia.finding import find
from llama_index_crag.sources.wire import on_a_loop

USER_AGENT = "llama-index-crag/0.1 (fallback search for corrective retrieval-augmented generation) python-httpx"
_LANGUAGE = re.compile(r"simple|[a-z]{2,3}(?:-[a-z]{1,12}){0,2}")
_SPARE_PAGES = 2
"""Further hits to read when one is empty, or redirects to a page already read."""


class WikipediaSource(Guarded):
    """Searches a language's Wikipedia, or the wiki whose `api.php` is at `api_url`. Every failure is a `SearchError`.

    `timeout` bounds one whole search, retries included, in seconds. Each of `max_results` pages gives at most
    `page_size` characters. `token` and the values of `headers` are left out of a pickle.
    """

    shared = True

    def __init__(
        self,
        language: str = "en",
        api_url: str | None = None,
        *,
        timeout: float = 10.0,
        max_results: int = 3,
        page_size: int = 6000,
        tables: bool = False,
        user_agent: str = USER_AGENT,
        token: str | None = None,
        headers: Mapping[str, str] | None = None,
        condense_with: LLM | None = None,
        guard: Guard | None = None,
    ) -> None:
        super().__init__("wikipedia", timeout, guard)
        if not isinstance(language, str) or not _LANGUAGE.fullmatch(language.lower()):
            raise ValueError("language must be a Wikipedia's code, such as 'en' or 'de'. Give a URL as api_url=.")
        self.language = language.lower()
        self.api_url = address("api_url", api_url or f"https://{self.language}.wikipedia.org/w/api.php")
        self.max_results = whole("max_results", max_results, 1, 10)
        self.page_size = whole("page_size", page_size, 1500, MAX_TEXT)
        self.tables = tables
        self.user_agent = _header("user_agent", user_agent)
        self.condenser = None if condense_with is None else LLMCaller(condense_with)
        self._headers = {name: Credential(_header("headers", value)) for name, value in (headers or {}).items()}
        if token is not None:
            self._headers["Authorization"] = Credential(f"Bearer {_header('token', token)}")

    @property
    def identity(self) -> str:
        # Readers of a private wiki may see different pages, so they must not share results.
        reader = hashlib.sha256(repr(sorted((n, v.value) for n, v in self._headers.items())).encode()).hexdigest()
        return repr((self.api_url, self.language, self.max_results, self.page_size, self.tables, reader))

    async def fetch(self, calls: Calls, query: str, timeout: float) -> list[NodeWithScore]:
        headers = {name: credential.value for name, credential in self._headers.items()}
        if not all(headers.values()):
            raise SearchError("A pickle holds no token or headers; build this WikipediaSource again with them.")
        return await on_a_loop(calls, lambda: self._search(clip(query), headers, timeout))

    def __repr__(self) -> str:
        return f"WikipediaSource({self.language!r}, timeout={self.timeout}, max_results={self.max_results})"

    async def _search(self, query: str, headers: dict[str, str], timeout: float) -> list[NodeWithScore]:
        found: dict[str, NodeWithScore] = {}
        async with asyncio.timeout(timeout):
            api = await threads.run(lambda: Api(self.api_url, self.user_agent, headers))
            async with api.http:
                titles = await find(api, query, english=self.language in ("en", "simple"))
                for title in titles[: self.max_results + _SPARE_PAGES]:  # In series, as Wikimedia asks.
                    if node := await read(api, title, query, self.page_size, self.tables):
                        found.setdefault(node.node_id, node)
                    if len(found) == self.max_results:
                        break
        return list(found.values())


def _header(name: str, value: str) -> str:
    if not isinstance(value, str) or not (value := value.strip()) or not value.isascii() or not value.isprintable():
        raise ValueError(f"{name} must hold printable ASCII text on one line.")
    return value
