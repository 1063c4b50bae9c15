"""Cutting passages into windows of whole strips.

The cross-encoder learnt from short passages, and overlooks a sentence deep in a long one. Short windows are also
cheaper, since attention grows with the square of the length.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from llama_index_crag.encoder.pairs import Text
from llama_index_crag.encoder.tokens import Tokenizer
from llama_index_crag.nodes import Span
from llama_index_crag.strips import Passage
from llama_index_crag.strips.needs import needs_of
from llama_index_crag.strips.splitting import Kind

_TOKENS = 160
_MAX_LEAD = 400


@dataclass(frozen=True, eq=False)
class Window:
    """Consecutive strips of one passage, with the strips that each of the passage's strips needs."""

    owner: int
    passage: Passage
    strips: range
    needs: Sequence[Sequence[int]]

    @property
    def span(self) -> Span:
        return self.passage.strips[self.strips[0]][0], self.passage.strips[self.strips[-1]][1]

    @cached_property
    def lead(self) -> str:
        """What the first strip needs from before the window: a heading, a table's header, an antecedent."""
        return self._lines(i for i in self.needs[self.strips[0]] if i < self.strips[0])

    @property
    def text(self) -> Text:
        return Text(self.lead + self.passage.text[slice(*self.span)], self.passage.title)

    @property
    def titled(self) -> str:
        """`text` as one string, for an embedder."""
        body, title = self.text.body, self.text.title
        return f"{title}. {body}" if title else body

    def body(self, index: int) -> str:
        return self.passage.text[slice(*self.passage.strips[index])]

    def strip(self, index: int) -> Text:
        """One strip, under its heading or its table's header."""
        above = (i for i in self.needs[index] if i < index and self.passage.layout[i].kind in (Kind.HEADING, Kind.ROW))
        return Text(self._lines(above) + self.body(index), self.passage.title)

    def _lines(self, indices: Iterable[int]) -> str:
        return "".join(f"{self.body(i)[-_MAX_LEAD:]}\n" for i in sorted(set(indices)))

    def locate(self, span: Span | None) -> Span | None:
        """Offsets in `text` as offsets in the passage; None for what lies in the lead."""
        if span is None or span[1] <= len(self.lead):
            return None
        shift = self.span[0] - len(self.lead)
        return max(span[0], len(self.lead)) + shift, span[1] + shift


def windows_of(owner: int, passage: Passage, tokenizer: Tokenizer) -> list[Window]:
    lengths = [tokenizer.count(passage.text[start:end]) for start, end in passage.strips]
    needs = needs_of(passage)
    return [Window(owner, passage, group, needs) for group in _groups(lengths)]


def _groups(lengths: Sequence[int]) -> Iterator[range]:
    """Runs of about equal length, as few as keep them near the window's size."""
    total = sum(lengths)
    size = total / max(1, -(-total // _TOKENS))
    start, filled = 0, 0
    for i, length in enumerate(lengths):
        if filled and filled + length / 2 > size and total - filled > size / 3:
            yield range(start, i)
            start, total, filled = i, total - filled, 0
        filled += length
    if lengths:
        yield range(start, len(lengths))
