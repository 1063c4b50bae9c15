"""Web pages as nodes of a bounded size."""

import re
import uuid
from collections import Counter
from collections.abc import Iterator

from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag.words import content_words

MAX_TEXT = 50_000
"""Characters in a node."""
_MAX_READ = 500_000
_MAX_LABEL = 2000
_BLOCK = 1000
_HEADING = re.compile(r"#{1,6} [^\n]{1,200}")


def page_node(text: str, title: str, url: str, score: float | None = None, **more: str) -> NodeWithScore:
    """Its id depends only on the URL and the text. Of `more`, what is not empty goes into the metadata."""
    labels = {"title": title, "url": url, **{name: value for name, value in more.items() if value}}
    metadata = {name: " ".join(value[:_MAX_LABEL].split()) for name, value in labels.items()}
    text = text[:MAX_TEXT]
    id_ = str(uuid.uuid5(uuid.NAMESPACE_URL, f"{url}\n{text}"))
    return NodeWithScore(node=TextNode(id_=id_, text=text, metadata=metadata), score=score)


def string(value: object) -> str:
    """A value from a server's JSON as text that can be encoded; "" if it is no string."""
    return value.encode(errors="replace").decode().strip() if isinstance(value, str) else ""


def excerpt(text: str, query: str, limit: int) -> str:
    """At most `limit` characters, in the page's order: its opening, then the paragraphs that match the query best.

    Each paragraph stays under its Markdown heading, and a heading with nothing under it goes.
    """
    blocks = list(_blocks(text[:_MAX_READ]))
    asked = set(content_words(query))
    matches = [asked.intersection(content_words(f"{heading} {body}")) for heading, body in blocks]
    counts = Counter(word for match in matches for word in match)
    ranked = sorted(range(len(blocks)), key=lambda at: (at > 0, -sum(1 / counts[w] for w in sorted(matches[at]))))
    kept = []
    for at in ranked:
        if (size := sum(map(len, blocks[at])) + 4) <= limit:
            kept.append(at)
            limit -= size
    parts, above = [], ""
    for heading, body in (blocks[at] for at in sorted(kept)):
        parts += [body] if heading == above else [heading, body]
        above = heading
    return "\n\n".join(parts)


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    heading = ""
    for paragraph in filter(None, map(str.strip, text.split("\n\n"))):
        if found := _HEADING.match(paragraph):
            heading = found[0]
        start = found.end() if found else 0
        while start < len(paragraph):
            end = _cut(paragraph, start)
            if body := paragraph[start:end].strip():
                yield heading, body
            start = end


def _cut(paragraph: str, start: int) -> int:
    end = start + _BLOCK
    if end >= len(paragraph):
        return end
    places = (paragraph.rfind(mark, start + _BLOCK // 4, end) for mark in ("\n", ". ", "。", " "))
    return next((place + 1 for place in places if place > 0), end)
