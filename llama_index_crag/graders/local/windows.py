"""What the models read of a node: windows of its text, each under the node's metadata and the headings above it.

The cross-encoder and the embedder learnt from short passages, and overlook a sentence deep in a long one. Short windows
are also cheaper, since attention grows with the square of the length.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from llama_index_crag.cleaning import visible
from llama_index_crag.encoder.tokens import Tokenizer
from llama_index_crag.nodes import Span
from llama_index_crag.strips import Passage
from llama_index_crag.strips.needs import needs_of
from llama_index_crag.strips.splitting import RULER, Kind

_WINDOW_TOKENS = 160
_LONGEST_PIECE = 1000
"""Characters. A longer strip, such as a block of code, is read in several pieces."""
_LONGEST_LEAD = 400
_LONGEST_LABEL = 240
"""Characters of metadata that stand above every window. Longer metadata gets windows of its own as well."""

_PIECE = re.compile(rf"\S(?:.{{0,{_LONGEST_PIECE // 2}}}(?=\s|\Z)|.{{{_LONGEST_PIECE // 2}}})", re.DOTALL)
_LINK_TARGET = re.compile(r"(?<=\])\(https?://[^\s()]{1,500}\)")
_LOOSE_LIGATURE = re.compile(r" (ff[il]?) (?=[a-z])|(?<= )(f[il]) (?=[a-z])")


@dataclass(frozen=True, eq=False)
class Window:
    """A run of one node's text. `text` is what the models read, and `span` its place in the original."""

    node: int
    span: Span
    text: str


class _Piece(NamedTuple):
    strip: int
    span: Span
    tokens: int
    is_heading: bool


def windows_of(node: int, passage: Passage, metadata: Sequence[str], tokenizer: Tokenizer) -> list[Window]:
    """The windows of a node. `metadata` has a line for each entry that the generator sees."""
    label = _label(metadata)
    needs = needs_of(passage)
    windows = []
    for run in _runs(list(_pieces(passage, tokenizer))):
        span = run[0].span[0], run[-1].span[1]
        body = fold(passage.text[slice(*span)])
        if any(map(str.isalnum, body)):
            lead = fold(_lead(passage, run[0].strip, needs))
            windows.append(Window(node, span, " ".join(filter(None, [label, lead, body]))))
    if len(whole := fold(" ".join(metadata))) > _LONGEST_LABEL or not windows:
        windows += [Window(node, (0, 0), piece) for piece in _PIECE.findall(whole)]
    return windows


def fold(text: str) -> str:
    """The text on one line, with ligatures as plain letters, and without link targets and table rulers."""
    if not text.isascii():
        # In pieces, because normalising is quadratic in a run of combining marks.
        text = "".join(unicodedata.normalize("NFKC", text[i : i + 256]) for i in range(0, len(text), 256))
    lines = (line for line in visible(text).splitlines() if not RULER.fullmatch(line))
    words = " ".join(_LINK_TARGET.sub("", " ".join(lines)).split())
    return _LOOSE_LIGATURE.sub(lambda found: found[1] or found[2], words)


def _label(metadata: Sequence[str]) -> str:
    """The entries that fit above a window, the shortest first if not all do."""
    lines = [line for line in map(fold, metadata) if line]
    room, fitting = _LONGEST_LABEL, set()
    for line in sorted(lines, key=len):
        if (room := room - len(line)) >= 0:
            fitting.add(line)
    return " ".join(f"{line.rstrip('.')}." for line in lines if line in fitting)


def _lead(passage: Passage, first: int, needs: Sequence[Sequence[int]]) -> str:
    """What a window's first strip needs from before it: its heading, a table's header, a list's lead-in."""
    above = sorted(i for i in set(needs[first]) if i < first)
    return "\n".join(passage.text[slice(*passage.strips[i])][-_LONGEST_LEAD:] for i in above)


def _pieces(passage: Passage, tokenizer: Tokenizer) -> Iterator[_Piece]:
    for strip, (start, end) in enumerate(passage.strips):
        is_long = end - start > _LONGEST_PIECE
        for span in (
            (piece.span() for piece in _PIECE.finditer(passage.text, start, end)) if is_long else [(start, end)]
        ):
            yield _Piece(
                strip,
                span,
                tokenizer.count(fold(passage.text[slice(*span)])),
                passage.layout[strip].kind is Kind.HEADING,
            )


def _runs(pieces: Sequence[_Piece]) -> Iterator[Sequence[_Piece]]:
    """Runs of about equal length, near the window's size. One that is half full ends early at a heading."""
    left = sum(piece.tokens for piece in pieces)
    size = left / max(1, -(-left // _WINDOW_TOKENS))
    start, filled = 0, 0
    for i, piece in enumerate(pieces):
        is_full = filled > size / 2 if piece.is_heading else filled + piece.tokens / 2 > size
        if filled and is_full and left - filled > size / 3 and not (pieces[i - 1].is_heading and filled < 1.5 * size):
            yield pieces[start:i]
            start, left, filled = i, left - filled, 0
        filled += piece.tokens
    if pieces:
        yield pieces[start:]
