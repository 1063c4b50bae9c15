"""Grouping a passage's strips into blocks, which are kept or left out whole.

A block is a paragraph, a list or table with its lead-in, a function, a formula, a mail or an exchange in a transcript.
In doubt two strips share a block, since a needless join only costs tokens.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from llama_index_crag.strips.passage import Passage
from llama_index_crag.strips.sentences import LONGEST
from llama_index_crag.strips.splitting import Kind

_LONG_BLOCK = 1600
"""Characters above which a block of prose is cut into runs of sentences."""
_RUN = 400

_QUOTED_MAIL = re.compile(
    r"^>.*\n>|:\s*\n>|^-++ ?(?:original|forwarded) message|^[>* ]*+from:.{1,200}\n[>* ]*+(?:sent|date|to|subject):",
    re.IGNORECASE | re.MULTILINE,
)
# Taken for an opening fence, a closing one is followed by a blank line, by nothing, or by an opening one.
_MISREAD_FENCE = re.compile(r"(```|~~~)[ \t\r]*+(?:\Z|\n(?:[ \t\r]*+\n|(?!.*\1\Z)))", re.DOTALL)
_GOES_ON = re.compile(r"[a-z>}\])$\\@]|//")
"""How a paragraph starts that carries on the one above: a formula, its "where", a quotation, a line of code."""
_ENDS_SENTENCE = re.compile(r"[.!。！।][\"'”’)\]*_]{0,3}\Z")
_DATA_MARK = re.compile(r"[{}|]|\": ?")
_PROSE = (Kind.SENTENCE, Kind.FIELD)


def blocks_of(passage: Passage) -> list[range]:
    """The indices of each block's strips, in order."""
    count = len(passage.strips)
    if not count:
        return []
    if _QUOTED_MAIL.search(passage.text) or _starts_inside_fence(passage):
        return [range(count)]
    starts = [i for i in range(count) if not i or not _joins_previous(passage, i)]
    return [run for first, stop in pairwise([*starts, count]) for run in _cut_if_long(passage, range(first, stop))]


def is_data(text: str) -> bool:
    """Whether the text is JSON or delimited rows, in which a full stop ends nothing."""
    if len(_DATA_MARK.findall(text)) > len(text) / 100:
        return True
    lines = [re.sub(r'"[^"]*+"', "", line) for line in text.splitlines() if line.strip()]
    if len(lines) < 3:
        return False
    commonest = (Counter(line.count(mark) for line in lines).most_common(1)[0] for mark in ",;\t")
    return any(marks and rows > 0.8 * len(lines) for marks, rows in commonest)


def _starts_inside_fence(passage: Passage) -> bool:
    """Its code is then taken for prose and its prose for code, so no cut is safe."""
    code = (passage.body(i) for i, strip in enumerate(passage.layout) if strip.kind is Kind.CODE)
    return bool(_MISREAD_FENCE.match(next((body for body in code if body.startswith(("```", "~~~"))), "")))


def _joins_previous(passage: Passage, at: int) -> bool:
    above, strip = passage.layout[at - 1 : at + 1]
    if above.kind is Kind.HEADING or _is_indented(passage, at):
        return True
    if strip.kind is Kind.HEADING:
        return False
    if not strip.opens or passage.body(at - 1).rstrip("*_").endswith((":", "：", "?", "？")):
        return True
    if strip.kind is Kind.SENTENCE:
        return bool(_GOES_ON.match(passage.body(at)))
    return strip.kind is not Kind.FIELD or above.kind is Kind.FIELD


def _is_indented(passage: Passage, at: int) -> bool:
    line = passage.text.rfind("\n", 0, passage.strips[at][0]) + 1
    return passage.text.startswith(("  ", "\t"), line)


def _cut_if_long(passage: Passage, block: range) -> Iterator[range]:
    start, end = passage.strips[block[0]][0], passage.strips[block[-1]][1]
    first = block.start
    if end - start > _LONG_BLOCK and not is_data(passage.text[start:end]):
        for at in block[1:]:
            here = passage.strips[at][0]
            if min(here - passage.strips[first][0], end - here) >= _RUN and _parts_prose(passage, at):
                yield range(first, at)
                first = at
    yield range(first, block.stop)


def _parts_prose(passage: Passage, at: int) -> bool:
    """Whether a sentence ends before this strip, or else a line that runs on without any stop was cut there."""
    above, strip = passage.layout[at - 1 : at + 1]
    if above.kind not in _PROSE or strip.kind not in _PROSE or _is_indented(passage, at):
        return False
    runs_on = above.end - above.start > LONGEST // 2 and "\n" not in passage.text[above.start : strip.start]
    return runs_on or bool(_ENDS_SENTENCE.search(passage.body(at - 1)))
