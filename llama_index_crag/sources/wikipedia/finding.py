"""Finding pages for a question, on a wiki whose search wants every word and may not rank."""

import math
import re
import unicodedata
from collections import defaultdict

from llama_index_crag.language_words import FOREIGN
from llama_index_crag.sources.pages import string
from llama_index_crag.sources.rewrite import clip
from llama_index_crag.sources.wikipedia.api import Api, objects
from llama_index_crag.words import STOP_WORDS, content_words

_MAX_QUERY = 300
"""Characters: Wikipedia's limit."""
_MAX_PROBES = 6
_HITS = 50
_LOOSE_POINT = re.compile(r"(?<!\d)\.|\.(?!\d)")


async def find(api: Api, query: str, english: bool) -> list[str]:
    """Titles, best first. It takes one request if a page has every keyword, and otherwise at most eight."""
    words = keywords(query, english)
    titles = await _search(api, words) if words else []
    if not titles and len(words) > 1:
        titles = await _most_words(api, words)
    asked = set(content_words(query))

    def named(title: str) -> int:
        own = set(content_words(title))
        return len(own) if own <= asked else 0

    return sorted(titles, key=named, reverse=True)


def keywords(query: str, english: bool) -> list[str]:
    """The query's words as written, without function words or the punctuation that is search syntax."""
    plain = "".join(char if char == "." or unicodedata.category(char)[0] in "LMN" else " " for char in query)
    words = list(dict.fromkeys(_LOOSE_POINT.sub(" ", plain).split()))
    empty = STOP_WORDS if english else FOREIGN
    return [word for word in words if word.lower() not in empty or (word.isupper() and len(word) > 1)] or words


async def _most_words(api: Api, words: list[str]) -> list[str]:
    """Search for the names together and for each word alone. A page gains more from a rarer word."""
    names = [word for word in words if not word.islower()]
    singles = sorted(words, key=lambda word: (word.islower(), -len(word)))[:_MAX_PROBES]
    votes: defaultdict[str, float] = defaultdict(float)
    for probe in [names] * (1 < len(names) < len(words)) + [[word] for word in singles]:
        titles = await _search(api, probe)
        for title in titles:
            votes[title] += (1 if probe[0].islower() else 2) * math.log(1 + _HITS / len(titles))
    return sorted(votes, key=votes.__getitem__, reverse=True)


async def _search(api: Api, words: list[str]) -> list[str]:
    # In lower case, since AND, OR and NOT are operators.
    terms = clip(" ".join(words).lower(), _MAX_QUERY)
    found = await api.get("query", list="search", srsearch=terms, srwhat="text", srlimit=_HITS, srprop="", srinfo="")
    return [title for hit in objects(found.get("search"))[:_HITS] if (title := string(hit.get("title")))]
