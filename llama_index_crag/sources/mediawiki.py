"""MediaWiki's Action API: finding the pages that suit a query, and fetching one."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

from llama_index_crag.errors import SearchError
from llama_index_crag.runtime.secrets import describe_error, redact
from llama_index_crag.sources.attempts import http_failure, retry_after
from llama_index_crag.sources.query import clip
from llama_index_crag.sources.web import BoundedClient, json_objects, json_text
from llama_index_crag.text.words import content_words

_RETRIED = ("ratelimited", "readonly", "internal_api_error", "cirrussearch-too-busy", "cirrussearch-backend")
_GONE = ("missingtitle", "nosuchpageid")
"""The wiki's error codes that are worth another attempt, and those for a page that no longer exists."""
_PRIVATE = "The wiki refused access; a private wiki needs token= or headers=, and Wikipedia needs contact="
_THROTTLED = "The wiki is throttling us; search less often, and see that contact= or CRAG_WIKI_CONTACT is set"
_NO_WIKI = "The reply is not the JSON of a MediaWiki; api_url should end in api.php."
_CAUSES = {401: _PRIVATE, 403: _PRIVATE, 429: _THROTTLED}

_MAX_QUERY = 300
"""Characters: Wikipedia's limit."""
_HITS = 15
"""Enough for ten pages, after disambiguation pages are left out. A reply holds at most 20 openings."""
_MAX_PROBES = 6
_PROBE_HITS = 50
_DESCRIPTIONS = {"prop": "info|pageprops", "inprop": "url", "ppprop": "disambiguation"}
# As HTML, since plain text would turn 10<sup>24</sup> into 1024. A wiki without TextExtracts only warns of these.
_OPENINGS = {"prop": "info|pageprops|extracts", "exintro": "1", "exlimit": "max"}


@dataclass(frozen=True)
class Page:
    id: int
    title: str
    url: str
    opening: str | None
    """The HTML before the first heading, without tables. None if the wiki gave none."""


class WikiApi:
    """One search's connection to a wiki. Every failure is a `SearchError` without the values of `secret` headers."""

    def __init__(self, url: str, user_agent: str, secret: Mapping[str, str]) -> None:
        self.url = httpx.URL(url)
        self.http = BoundedClient(headers={"User-Agent": user_agent, **secret}, timeout=None)
        self.requests_made = 0
        # A server may echo a token without its scheme, or one cookie of several.
        parts = [part for value in secret.values() for part in value.replace(";", " ").replace("=", " ").split()]
        self._secrets = [*secret.values(), *(part for part in parts if len(part) >= 8)]

    async def get(self, action: str, **parameters: str | int) -> dict[str, Any]:
        """The reply's part for `action`. It is empty if nothing was found, or the page has gone since."""
        fixed: dict[str, str | int] = {"action": action, "format": "json", "formatversion": 2}
        self.requests_made += 1
        try:
            reply = await self.http.get(self.url.copy_merge_params(fixed | parameters))
        except httpx.HTTPError as error:
            failure = SearchError(
                f"The connection to the wiki failed: {describe_error(error, *self._secrets)}", transient=True
            )
        else:
            return self._read(reply, action)
        # Raised out here, so that the original error, whose request holds the token, is not attached as its context.
        raise failure

    def _read(self, reply: httpx.Response, action: str) -> dict[str, Any]:
        if (status := reply.status_code) != 200:
            other = "The wiki's server failed" if status >= 500 else "The wiki gave an unexpected reply; check api_url"
            raise http_failure(f"{_CAUSES.get(status, other)} (HTTP {status}).", status, reply.headers)
        try:
            body = reply.json()
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            raise SearchError(_NO_WIKI, transient=True)
        if isinstance(error := body.get("error"), dict):
            code = str(error.get("code"))
            if code in _GONE:
                return {}
            cause = _PRIVATE if code == "readapidenied" else "The wiki reported an error"
            detail = redact(f"{code}: {error.get('info')}", *self._secrets)
            raise SearchError(
                f"{cause} ({detail}).",
                transient=code.startswith(_RETRIED),
                retry_after=retry_after(reply.headers),
                bad_request=code.endswith(("too-long", "too_long", "missingparam")),
            )
        if "batchcomplete" in body and action not in body:
            return {}  # A search without a hit.
        if not isinstance(part := body.get(action), dict):
            raise SearchError(_NO_WIKI, transient=True)
        return part


async def find_pages(api: WikiApi, keywords: Sequence[str]) -> list[Page]:
    """The pages that have every keyword or, failing that, some of them. The best come first."""
    # In lower case, since AND, OR and NOT are operators.
    words = [word.lower() for word in keywords]
    pages = _pages_in(await _search(api, " ".join(words), _HITS, **_OPENINGS)) if words else []
    if pages or len(words) < 2:
        # MediaWiki's own search does not rank at all on SQLite. Wikipedia's puts such a page first by itself.
        return sorted(pages, key=lambda page: page.title.lower().split() != words)
    found = await _search(api, " OR ".join(words), _HITS, **_OPENINGS, meta="siteinfo", siprop="extensions")
    extensions = [extension.get("name") for extension in json_objects(found.get("extensions"))]
    knows_or = "CirrusSearch" in extensions or "extensions" not in found
    return _pages_in(found) or ([] if knows_or else await _search_word_by_word(api, keywords))


async def fetch_html(api: WikiApi, page: Page) -> str:
    """The whole page as the wiki renders it, or "" if it has gone since it was found."""
    parsed = await api.get("parse", pageid=page.id, prop="text", disableeditsection=1, disabletoc=1)
    return json_text(parsed.get("text"))


async def _search_word_by_word(api: WikiApi, words: Sequence[str]) -> list[Page]:
    """For MediaWiki's own search, which has no OR: search for the names together, and for each word alone.

    A page whose title is made of the words comes first. Otherwise a page gains more from a rarer word.
    """
    names = [word for word in words if not word.islower()]
    singles = sorted(words, key=lambda word: (word.islower(), -len(word)))[:_MAX_PROBES]
    probes = [[word] for word in singles]
    if 1 < len(names) < len(words):
        probes.insert(0, names)
    votes: defaultdict[Page, float] = defaultdict(float)
    for probe in probes:
        pages = _pages_in(await _search(api, " ".join(probe).lower(), _PROBE_HITS))
        for page in pages:
            votes[page] += (1 if probe[0].islower() else 2) * math.log(1 + _PROBE_HITS / len(pages))
    written = {word.lower() for word in words}
    asked = written.union(content_words(" ".join(words)))

    def rank(page: Page) -> tuple[int, float]:
        own: set[str] = set()
        for word in page.title.lower().split():
            own.update([word] if word in written else content_words(word))
        return len(own) if own <= asked else 0, votes[page]

    return sorted(votes, key=rank, reverse=True)


async def _search(api: WikiApi, terms: str, limit: int, **more: str) -> dict[str, Any]:
    """One request that searches, follows redirects and describes the pages."""
    terms = clip(terms, _MAX_QUERY).removesuffix(" OR")
    return await api.get(
        "query",
        generator="search",
        gsrsearch=terms,
        gsrwhat="text",
        gsrlimit=limit,
        redirects=1,
        **_DESCRIPTIONS | more,
    )


def _pages_in(found: Mapping[str, Any]) -> list[Page]:
    """The articles in the order of the search, which a reply gives only as each one's `index`."""
    rows = [row for row in json_objects(found.get("pages")) if isinstance(row.get("pageid"), int)]
    rows.sort(key=lambda row: row["index"] if isinstance(row.get("index"), int) else math.inf)
    return [
        Page(
            id=row["pageid"],
            title=json_text(row.get("title")),
            url=json_text(row.get("fullurl")),
            opening=json_text(row["extract"]) if "extract" in row else None,
        )
        for row in rows[:_PROBE_HITS]
        if not (isinstance(row.get("pageprops"), dict) and "disambiguation" in row["pageprops"])
    ]
