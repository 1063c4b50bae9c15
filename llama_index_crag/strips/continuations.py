"""Lists and tables that chunking spread over several nodes. A part of one would pass for the whole."""

import re
from collections.abc import Collection, Hashable, Mapping, Sequence

from llama_index_crag.strips.blocks import blocks_of, is_data
from llama_index_crag.strips.passage import Passage
from llama_index_crag.strips.splitting import NUMBER, RULER, Kind

_Place = tuple[int, range]
"""A block, as its passage's index and its strips."""

_LONGEST_RECORD = 2000
_KEY = re.compile(r"""(?:^|[,;|{.])\s{0,8}["']?(\w[\w ()/%-]{0,40}?)["']? ?[:=]""", re.MULTILINE)
_SHORTEST_OVERLAP = 15


def continuations(passages: Sequence[Passage], chosen: Mapping[int, Collection[int]]) -> dict[int, set[int]]:
    """By passage, the further strips that complete a list or table of which some are `chosen`."""
    blocks = {at: blocks_of(passages[at]) for at in chosen}
    places = [(at, block) for at, own in blocks.items() for block in own]
    structures = {(at, block): kind for at, block in places if (kind := _structure(passages[at], block))}
    shapes = {(at, block): _shape(passages[at], block, len(blocks[at])) for at, block in places}
    last = [(at, own[-1]) for at, own in blocks.items() if own]
    links: dict[_Place, list[_Place]] = {}
    for end in last:
        for other in structures:
            if other[0] != end[0] and _goes_on(passages, end, structures.get(end), other, structures[other]):
                links.setdefault(end, []).append(other)
                links.setdefault(other, []).append(end)
    alike: dict[Hashable, list[_Place]] = {}
    for place, shape in shapes.items():
        if shape:
            alike.setdefault(shape, []).append(place)

    waiting = [(at, block) for at, block in places if block[0] in chosen[at] or block[-1] in chosen[at]]
    kept = set(waiting)
    found: dict[int, set[int]] = {}
    while waiting:
        place = waiting.pop()
        for other in (*links.get(place, ()), *alike.pop(shapes[place], ())):
            if other not in kept:
                kept.add(other)
                waiting.append(other)
                found.setdefault(other[0], set()).update(other[1])
    return found


def _structure(passage: Passage, block: range) -> Kind | None:
    """ITEM for a list, ROW for a table or other data, CODE for code, and None for prose."""
    kinds = {passage.layout[i].kind for i in block}
    if Kind.ROW in kinds or is_data(_text(passage, block)):
        return Kind.ROW
    if Kind.ITEM in kinds or Kind.PROCEDURE in kinds or any(NUMBER.match(passage.body(i)) for i in block):
        return Kind.ITEM
    return Kind.CODE if Kind.CODE in kinds else None


def _goes_on(passages: Sequence[Passage], end: _Place, ending: Kind | None, other: _Place, structure: Kind) -> bool:
    """Whether the list or table `other` carries on from the block with which another passage ends."""
    above, below, block = passages[end[0]], passages[other[0]], other[1]
    if above.document and below.document and above.document != below.document:
        return False
    last_words = above.body(end[1][-1])[-100:]
    if ending and len(last_words) >= _SHORTEST_OVERLAP and last_words in _text(below, block):
        return True  # The chunks overlap.
    if block.start or below.layout[0].kind is Kind.HEADING or below.body(0).endswith((":", "：")):
        return False
    if ending is None:  # A caption or a lead-in, cut off from what it announces.
        is_bare = below.layout[0].kind is not Kind.SENTENCE
        is_caption = len(end[1]) == len(above.strips) == 1 or bool(above.document and below.document)
        return is_bare and (is_caption or last_words.endswith((":", "：")))
    has_own_header = len(block) > 1 and RULER.fullmatch(below.body(1))
    return ending is structure and not has_own_header


def _shape(passage: Passage, block: range, blocks: int) -> Hashable:
    """What the parts of one table share: its header, or in a node of one row its keys or its count of cells."""
    rows = [i for i in block if passage.layout[i].kind is Kind.ROW]
    if len(rows) > 1:
        return passage.body(rows[0])
    text = _text(passage, block)
    if blocks > 1 or len(text) > _LONGEST_RECORD:
        return None
    if len(keys := _KEY.findall(text)) > 1:
        return tuple(keys[:2])
    marks = [mark for mark in "|\t;," if mark in text]
    is_row = marks and "\n" not in text and not text.endswith((".", "!", "?"))
    return (marks[0], text.count(marks[0])) if is_row else None


def _text(passage: Passage, block: range) -> str:
    return passage.text[passage.strips[block[0]][0] : passage.strips[block[-1]][1]]
