"""Cutting a text into strips: first into blocks by its lines, then its prose into sentences."""

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import NamedTuple

from llama_index_crag.nodes import Span
from llama_index_crag.strips.sentences import LONGEST, sentences, trimmed


class Kind(Enum):
    """The part that a strip plays in its text."""

    SENTENCE = auto()
    HEADING = auto()
    ROW = auto()
    ITEM = auto()
    FIELD = auto()
    PROCEDURE = auto()
    CODE = auto()


class Strip(NamedTuple):
    """`depth` is a heading's level or an item's indent. `opens` is true after a blank line."""

    start: int
    end: int
    kind: Kind
    depth: int = 0
    opens: bool = False


class _Line(NamedTuple):
    start: int
    end: int
    body: str
    indent: int
    opens: bool


RULER = re.compile(r"[-=_*|:+ \t]{3,}")
"""A line that only underlines a heading or a table's header."""

_LINE = re.compile(r"([^\r\n\f\u2028\u2029]*+)(?:\r\n|[\r\n\f\u2028\u2029]|\Z)")
_FENCE = re.compile(r"`{3,}+(?!.*`)|~{3,}")
_HASHES = re.compile(r"(#{1,6})\s")
_BULLET = re.compile(r"[-*+–]\s|[•◦▪‣●■・\uf0b7]|\(?[a-z]\)\s")
NUMBER = re.compile(r"(?:step\s)(\d{1,3})\b|\(?(\d{1,3})(?:[.)]\s|[、．）](?!\d))", re.IGNORECASE)
_FIELD = re.compile(r"[*_]{0,2}\w[\w'’/()%&-]{0,30}(?: [\w'’/()%&-]{1,30}){0,3}[*_]{0,2}(?::[*_]{0,2}(?:\s|$)|：)")
_COLUMN = re.compile(r"[^\s.!?:] {2,}+(?=\S)")
_CLOSED = (*".!?:。！？：؟।", '."', ".”", ".)")
_PLAIN_HEADING = 7


def split(text: str) -> list[Span]:
    """The strips of a text, in order. They cover everything but white space."""
    return [(strip.start, strip.end) for strip in lay_out(text)]


def lay_out(text: str) -> list[Strip]:
    """As `split`, with the part that each strip plays."""
    lines = list(_lines(text))
    strips: list[Strip] = []
    at = 0
    while at < len(lines):
        kind, stop, depth = _block(lines, at)
        start, end, opens = lines[at].start, lines[stop - 1].end, lines[at].opens
        if kind is Kind.SENTENCE or (end - start > LONGEST and kind in (Kind.ITEM, Kind.FIELD, Kind.HEADING)):
            strips.extend(Strip(a, b, Kind.SENTENCE, 0, opens and a == start) for a, b in sentences(text, start, end))
        else:
            strips.append(Strip(start, end, kind, depth, opens))
        at = stop
    return strips


def _lines(text: str) -> Iterator[_Line]:
    opens = True
    for match in _LINE.finditer(text):
        start, end = trimmed(text, *match.span(1))
        if start < end:
            yield _Line(start, end, text[start:end], len(text[match.start() : start].expandtabs(4)), opens)
        opens = start == end


def _block(lines: list[_Line], at: int) -> tuple[Kind, int, int]:
    """The kind of the block that starts at a line, the line after its last, and its depth."""
    line = lines[at]

    def run(goes_on: Callable[[int], object]) -> int:
        return next((i for i in range(at + 1, len(lines)) if not goes_on(i)), len(lines))

    if fence := _FENCE.match(line.body):
        return Kind.CODE, min(run(lambda i: not lines[i].body.startswith(fence[0])) + 1, len(lines)), 0
    if _is_indented_code(lines, at):
        return Kind.CODE, run(lambda i: lines[i].indent >= line.indent), 0
    if hashes := _HASHES.match(line.body):
        return Kind.HEADING, at + 1, len(hashes[1])
    if NUMBER.match(line.body):
        stop = run(lambda i: _continues_procedure(lines, i, line.indent))
        if any(NUMBER.match(other.body) for other in lines[at + 1 : stop]):
            return Kind.PROCEDURE, stop, 0
        if len(line.body) < LONGEST and line.body.startswith("1") and re.search(r" 2[.)] ", line.body):
            return Kind.PROCEDURE, stop, 0
    if _BULLET.match(line.body):
        return Kind.ITEM, run(lambda i: _wraps(lines, i, line.indent)), line.indent
    if _is_row(lines, at):
        return Kind.ROW, at + 1, 0
    if _is_underlined(lines, at):
        return Kind.HEADING, at + 2, 1 if lines[at + 1].body[0] == "=" else 2
    if _is_field(line.body) and not line.body.endswith(":"):
        stop = run(lambda i: _wraps(lines, i, line.indent))
        several = len(list(sentences(line.body, 0, len(line.body)))) > 1
        return Kind.SENTENCE if several else Kind.FIELD, stop, 0
    if _is_plain_heading(lines, at):
        return Kind.HEADING, at + 1, _PLAIN_HEADING
    return Kind.SENTENCE, run(lambda i: not _starts_block(lines, i)), 0


def _starts_block(lines: list[_Line], at: int) -> bool:
    line, closed = lines[at], lines[at - 1].body.endswith(_CLOSED)
    if line.opens or _FENCE.match(line.body) or _HASHES.match(line.body) or _BULLET.match(line.body):
        return True
    if number := NUMBER.match(line.body):
        return closed or (number[1] or number[2]) == "1"
    if _is_field(line.body):
        return closed or not line.body[0].islower() or _is_field(lines[at - 1].body)
    return _is_row(lines, at) or _is_underlined(lines, at) or (closed and _is_plain_heading(lines, at))


def _wraps(lines: list[_Line], at: int, indent: int) -> bool:
    """Whether a line carries on the item or field above it."""
    line, above = lines[at], lines[at - 1].body
    if _starts_block(lines, at) or NUMBER.match(line.body):
        return False
    unfinished = above.endswith(",") or (len(above) > 55 and not above.endswith(_CLOSED))
    return line.indent > indent or line.body[0].islower() or unfinished


def _continues_procedure(lines: list[_Line], at: int, indent: int) -> bool:
    line = lines[at]
    if NUMBER.match(line.body) or line.indent > indent or _wraps(lines, at, indent):
        return True
    # An unindented remark belongs to the procedure if a further step follows it directly.
    for other in lines[at : at + 4]:
        if other.opens or _HASHES.match(other.body):
            break
        if number := NUMBER.match(other.body):
            return (number[1] or number[2]) != "1"
    return False


def _is_underlined(lines: list[_Line], at: int) -> bool:
    return at + 1 < len(lines) and not lines[at + 1].opens and set(lines[at + 1].body) in ({"="}, {"-"})


def _is_field(body: str) -> bool:
    return bool(_FIELD.match(body))


def _is_indented_code(lines: list[_Line], at: int) -> bool:
    line = lines[at]
    if at == 0 or not line.opens or line.indent < lines[at - 1].indent + 4:
        return False
    return not (_BULLET.match(line.body) or line.body.endswith(".") or line.body.startswith("|"))


def _cells(body: str) -> tuple[str, int] | None:
    if len(body) > LONGEST:
        return None
    for mark in "|\t":
        if mark in body:
            return mark, 0
    if "  " in body and _COLUMN.search(body) and not body.endswith("."):
        return " ", 0
    for mark in ",;":
        if mark in body and mark + " " not in body and not body.endswith((mark, ".")) and len(body.split()) < 8:
            return mark, body.count(mark)
    return None


def _is_row(lines: list[_Line], at: int) -> bool:
    body = lines[at].body
    if body[0] == body[-1] == "|" or (body[0] == "+" and RULER.fullmatch(body)):
        return True
    cells = _cells(body)
    return cells is not None and any(
        0 <= i < len(lines) and not lines[max(i, at)].opens and _cells(lines[i].body) == cells for i in (at - 1, at + 1)
    )


def _is_plain_heading(lines: list[_Line], at: int) -> bool:
    body = lines[at].body
    if at + 1 == len(lines) or len(body) > 70 or len(body.split()) > 9 or RULER.fullmatch(body):
        return False
    if body[0].islower() or body.rstrip("*_").endswith((*_CLOSED, ",", ";", "-", "，", "、")) or "。" in body:
        return False
    below = lines[at + 1]
    if below.opens or body.startswith("**") or _BULLET.match(below.body) or _is_field(below.body):
        return True
    if below.body[0].islower() or (body.split()[-1].islower() and len(body.split()) > 4):
        return False
    return body.isupper() or len(body) < 0.6 * min(len(below.body), 80) or _is_row(lines, at + 1)
