"""Tavily's results as nodes."""

import re

from llama_index.core.schema import NodeWithScore

from llama_index_crag.errors import SearchError
from llama_index_crag.sources.pages import excerpt, page_node, string

_MAX_RESULTS = 100
_IMAGE = re.compile(r"!\[[^\[\]\n]*+\]\([^()\n]*+\)")
_LINK = re.compile(r"\[([^\[\]\n]*+)\]\((?:[^()\n]++|\([^()\n]*+\))*+\)")
_WORD = re.compile(r"[^\W\d_]")


def nodes_from(results: object, key: str) -> list[NodeWithScore]:
    """One node for each distinct result that has text, with its title, URL and any date."""
    found: dict[str, NodeWithScore] = {}
    for result in _objects(results):
        text, title, url, date = (_text(result.get(n), key) for n in ("content", "title", "url", "published_date"))
        if text:
            score = result.get("score")
            usable = score if isinstance(score, int | float) and 0 <= score <= 1 else None
            node = page_node(text, title, url, usable, published_date=date)
            found.setdefault(node.node_id, node)
    return list(found.values())


def with_pages(nodes: list[NodeWithScore], results: object, key: str, query: str, size: int) -> list[NodeWithScore]:
    """The nodes, each with its page's text in place of its snippet where that was extracted and says more."""
    pages = {_text(page.get("url"), key): _text(page.get("raw_content"), key) for page in _objects(results)}
    filled = []
    for node in nodes:
        text = excerpt(_cleaned(pages.pop(node.metadata["url"], "")), query, size)
        filled.append(page_node(text, score=node.score, **node.metadata) if len(text) > len(node.text) else node)
    return filled


def _cleaned(markdown: str) -> str:
    """Without images, links' addresses, or lines of nothing but links, which are menus."""
    lines = (_IMAGE.sub("", line) for line in markdown.splitlines())
    return "\n".join("" if _is_menu(line) else _LINK.sub(r"\1", line).rstrip() for line in lines)


def _is_menu(line: str) -> bool:
    rest, links = _LINK.subn("", line)
    return links > 0 and not line.startswith(("#", "|")) and not _WORD.search(rest)


def _objects(results: object) -> list[dict[str, object]]:
    if not isinstance(results, list | None):
        raise SearchError("Tavily's reply has no list of results; check base_url.", transient=True)
    return [result for result in (results or [])[:_MAX_RESULTS] if isinstance(result, dict)]


def _text(value: object, key: str) -> str:
    # A placeholder key, such as a proxy takes, may be an ordinary word.
    return string(value).replace(key, "[key]") if len(key) >= 12 else string(value)
