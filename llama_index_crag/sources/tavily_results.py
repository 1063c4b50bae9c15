"""Tavily's results as nodes."""

import uuid

from llama_index.core.schema import NodeWithScore, TextNode

from llama_index_crag.errors import SearchError


def nodes_from(results: object, key: str) -> list[NodeWithScore]:
    """One node for each distinct result that has text, with its title and URL."""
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
