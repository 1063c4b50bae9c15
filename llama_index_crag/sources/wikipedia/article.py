"""An article's text, without markup."""

import asyncio
import re
from html import escape
from html.parser import HTMLParser

from llama_index.core.schema import NodeWithScore

from llama_index_crag.corpus.markup import read_html
from llama_index_crag.sources.pages import excerpt, page_node, string
from llama_index_crag.sources.wikipedia.api import Api, objects

_MAX_HTML = 2_000_000
_HEADING = re.compile(r"(={2,6}) (.{1,200}) \1")
_VOID = frozenset({"img", "br", "hr", "link", "meta", "input", "wbr"})
_FURNITURE = frozenset(
    {"reference", "references", "reflist", "mw-editsection", "toc", "navbox", "sidebar", "hatnote", "noprint"}
    | {"metadata", "error", "redirectMsg"}
)


async def read(api: Api, title: str, query: str, size: int, tables: bool) -> NodeWithScore | None:
    """The part of a page that suits the query, or None if it has no text. Redirects are followed."""
    # TextExtracts gives one whole article a request. A wiki without it only warns of an unknown property.
    extract = {} if tables else {"prop": "info|extracts", "explaintext": "1", "exsectionformat": "wiki"}
    found = await api.get("query", titles=title, redirects=1, inprop="url", **({"prop": "info"} | extract))
    page = next(iter(objects(found.get("pages"))), {})
    if not isinstance(page.get("pageid"), int):
        return None
    text = "\n\n".join(map(_markdown, string(page.get("extract")).split("\n")))
    if not text:
        parsed = await api.get("parse", pageid=page["pageid"], prop="text", disableeditsection=1, disabletoc=1)
        text = await asyncio.to_thread(plain_text, string(parsed.get("text")))
    text = await asyncio.to_thread(excerpt, text, query, size)
    return page_node(text, string(page.get("title")), string(page.get("fullurl"))) if text else None


def plain_text(html: str) -> str:
    """Rendered HTML as text with its tables and lists, without footnotes, navigation boxes or notices."""
    content = _Content()
    content.feed(html[:_MAX_HTML] + "<p>")
    return read_html("".join(content.parts).encode("utf-8-sig")).pages[0]


def _markdown(line: str) -> str:
    heading = _HEADING.fullmatch(line)
    return f"{'#' * len(heading[1])} {heading[2]}" if heading else line


class _Content(HTMLParser):
    """Copies HTML, leaving out the furniture. MediaWiki closes every tag, so counting them finds an element's end."""

    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []
        self._skipped = ""
        self._depth = 0

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        if self._depth:
            self._depth += tag == self._skipped
        elif tag not in _VOID and _is_furniture(dict(attrs)):
            self._skipped, self._depth = tag, 1
        else:
            self.parts.append(self.get_starttag_text() or "")

    def handle_endtag(self, tag: str) -> None:
        if self._depth:
            self._depth -= tag == self._skipped
        else:
            self.parts.append(f"</{tag}>")

    def handle_data(self, data: str) -> None:
        if not self._depth:
            self.parts.append(escape(data, quote=False))

    def parse_marked_section(self, i: int, report: bool = True) -> int:
        return self.parse_bogus_comment(i, report)


def _is_furniture(attributes: dict[str, str | None]) -> bool:
    hidden = "display:none" in (attributes.get("style") or "").replace(" ", "")
    return hidden or not _FURNITURE.isdisjoint((attributes.get("class") or "").split())
