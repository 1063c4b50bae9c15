"""Text that chunking spread over several nodes. A part of a list or a table would pass for the whole."""

import re
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations

from llama_index_crag.strips.blocks import blocks_of, is_data
from llama_index_crag.strips.passage import Passage
from llama_index_crag.strips.splitting import NUMBER, RULER, Kind

_SEAM = 100
"""Characters at a node's end or start that may be a page's footer or header."""
_OVERLAP = range(15, 4000)
"""Characters by which chunks may overlap."""
_LONGEST_RECORD = 2000
_KEY = re.compile(r"""(?:^|[,;|{.])\s{0,8}["']?(\w[\w ()/%-]{0,40}?)["']? ?[:=]""", re.MULTILINE)


@dataclass(eq=False)
class _Block:
    at: int
    """The index of its passage."""
    passage: Passage
    strips: range

    @property
    def start(self) -> int:
        return self.passage.strips[self.strips[0]][0]

    @property
    def end(self) -> int:
        return self.passage.strips[self.strips[-1]][1]

    @cached_property
    def text(self) -> str:
        return self.passage.text[self.start : self.end]

    @cached_property
    def structure(self) -> Kind | None:
        """ITEM for a list, ROW for a table or other data, CODE for code, and None for prose."""
        kinds = {self.passage.layout[i].kind for i in self.strips}
        if Kind.ROW in kinds or is_data(self.text):
            return Kind.ROW
        if kinds & {Kind.ITEM, Kind.PROCEDURE} or any(NUMBER.match(self.passage.body(i)) for i in self.strips):
            return Kind.ITEM
        return Kind.CODE if Kind.CODE in kinds else None

    @cached_property
    def shape(self) -> Hashable:
        """What the parts of one table share: its header, or in a node of one row its keys or its count of cells."""
        rows = [i for i in self.strips if self.passage.layout[i].kind is Kind.ROW]
        if len(rows) > 1:
            return self.passage.body(rows[0])
        if len(self.strips) < len(self.passage.strips) or len(self.text) > _LONGEST_RECORD:
            return None
        if len(keys := _KEY.findall(self.text)) > 1:
            return tuple(keys[:2])
        marks = [mark for mark in "|\t;," if mark in self.text]
        is_row = marks and "\n" not in self.text and not self.text.endswith((".", "!", "?"))
        return (marks[0], self.text.count(marks[0])) if is_row else None


def continuations(passages: Sequence[Passage], chosen: Mapping[int, Collection[int]]) -> dict[int, set[int]]:
    """By passage, the further strips that carry on from the `chosen` ones, or lead up to them."""
    by_passage = [[_Block(at, passages[at], strips) for strips in blocks_of(passages[at])] for at in chosen]
    blocks = [block for own in by_passage for block in own]
    links: defaultdict[_Block, list[_Block]] = defaultdict(list)
    for above, below in permutations(filter(None, by_passage), 2):
        for end, start in _seams(above, below):
            links[end].append(start)
            links[start].append(end)
    alike: defaultdict[Hashable, list[_Block]] = defaultdict(list)
    for block in blocks:
        if block.shape:
            alike[block.shape].append(block)

    waiting = [block for block in blocks if block.strips[0] in chosen[block.at]]
    kept = set(waiting)
    found: dict[int, set[int]] = {}
    while waiting:
        block = waiting.pop()
        for other in (*links[block], *alike.pop(block.shape, ())):
            if other not in kept:
                kept.add(other)
                waiting.append(other)
                found.setdefault(other.at, set()).update(other.strips)
    return found


def _seams(above: Sequence[_Block], below: Sequence[_Block]) -> Iterator[tuple[_Block, _Block]]:
    """Each block at the end of one passage, with the block of another that may carry on from it."""
    upper, lower = above[0].passage, below[0].passage
    if lower.follows(upper):
        yield above[-1], below[0]
    if upper.is_from_another_document(lower):
        return
    end = next((b for b in reversed(above[-3:]) if b.structure and len(upper.text) - b.end < _SEAM), above[-1])
    last_words = end.text[-_SEAM:].rpartition("\n")[2]
    if (
        end.structure
        and len(last_words) >= _OVERLAP.start
        and (place := lower.text.find(last_words, 0, _OVERLAP.stop)) >= 0
    ):
        yield end, next(block for block in below if block.end > place)
    start = next((block for block in below[:3] if block.structure and block.start < _SEAM), None)
    if start and _carries_on(end, start):
        yield end, start


def _carries_on(end: _Block, start: _Block) -> bool:
    """Whether the list or table with which a passage starts belongs to the block with which another ends."""
    upper, lower = end.passage, start.passage
    opening = lower.body(0)
    is_announced = opening.startswith("#") or opening.endswith((":", "："))
    if is_announced and "continue" not in opening.lower() and opening not in upper.text[: _OVERLAP.stop]:
        return False
    if end.structure is None:  # A caption or a lead-in, cut off from what it announces.
        is_caption = (len(upper.strips) == 1 and start.structure is Kind.ROW) or end.text.endswith((":", "："))
        return is_caption and lower.layout[0].kind is not Kind.SENTENCE
    has_own_header = any(RULER.fullmatch(lower.body(i)) for i in start.strips[1:3])
    return end.structure is start.structure and not has_own_header
