"""Keeping retrieved text from passing for a part of the prompt."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llama_index_crag.cleaning import hidden, visible
from llama_index_crag.nodes import Span
from llama_index_crag.strips.addressing import addresses_model, may_address_model
from llama_index_crag.strips.recomposing import merged, recompose
from llama_index_crag.strips.sentences import trimmed
from llama_index_crag.strips.splitting import split

# LlamaIndex's chat templates read a content_block tag as an attachment.
_TAG = r"(?:context|web[\s_-]?quote(?:_[0-9a-f]{1,16})?|content_block)"
_DELIMITER = re.compile(
    rf"[<＜][\s/／\\]*+{_TAG}[\s/]*+[>＞]"
    # With attributes or unfinished, only the bracket goes. "n < context length" is no tag.
    rf"|[<＜](?:\s*+[/／\\][\s/／\\]*+)?(?={_TAG}(?![\w:.-]))"
    r"|<[|｜][\w▁]{1,40}[|｜]>|<</?SYS>>",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Screened:
    """`spans` may be shown to an LLM; none means that nothing is left. `dropped` addressed the model."""

    spans: tuple[Span, ...]
    dropped: tuple[Span, ...] = ()


def screen(text: str, spans: Iterable[Span]) -> Screened:
    """The spans, broken around invisible characters and our prompts' delimiters, less strips that address the model."""
    spans = tuple(spans)
    unseen = hidden(text)
    seen = visible(text) if unseen else text
    tags = [tag.span() for tag in _DELIMITER.finditer(seen)] if "<" in seen or "＜" in seen else []
    orders = [s for s in split(seen) if addresses_model(seen[s[0] : s[1]])] if may_address_model(seen) else []
    if not (unseen or tags or orders):
        return Screened(spans)
    tags, orders = _in_original(text, unseen, tags), _in_original(text, unseen, orders)
    spans = merged(text, spans)
    kept = _without(spans, sorted([*tags, *orders]))
    if kept != list(spans):
        kept = [trimmed(text, *span) for span in kept]
    kept = _without(kept, unseen)
    dropped = _without(spans, _without([(0, len(text))], orders))
    return Screened(tuple(kept) if any(text[a:b].strip() for a, b in kept) else (), tuple(dropped))


def screened(text: str) -> str:
    """What an LLM may see of a whole text, such as a title."""
    whole = ((0, len(text)),)
    spans = screen(text, whole).spans
    return text if spans == whole else recompose(text, spans)


def _in_original(text: str, unseen: Sequence[Span], spans: Sequence[Span]) -> list[Span]:
    """Spans of the visible text, as spans of the text itself."""
    places, shifts = [], [0]
    for start, end in unseen if spans else ():
        # A control character that is white space is replaced, and so moves nothing.
        if not text[start].isspace():
            places.append(start - shifts[-1])
            shifts.append(shifts[-1] + end - start)
    return [(a + shifts[bisect_right(places, a)], b + shifts[bisect_right(places, b - 1)]) for a, b in spans]


def _without(spans: Sequence[Span], cuts: Sequence[Span]) -> list[Span]:
    """Both are sorted. Cuts may overlap."""
    left: list[Span] = []
    at = reach = 0
    for start, end in spans:
        start = max(start, reach)
        while at < len(cuts) and cuts[at][0] < end:
            left.append((start, cuts[at][0]))
            reach = max(reach, cuts[at][1])
            start, at = max(start, reach), at + 1
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]
