"""Cutting a passage into pieces that can be ranked, and that can be understood without the rest."""

from dataclasses import dataclass

from llama_index_crag.strips.context import blocks_of, needs_of, with_needs
from llama_index_crag.strips.passage import Passage, strips_touched

_SHORTEST = 500
"""Characters. Blocks are joined until they have this many."""
_SURROUNDINGS = 250
"""Characters on each side of a piece. Each strip that comes within them goes with it."""


@dataclass(frozen=True)
class Piece:
    """A run of whole blocks. `with_context` adds the strips around it, and such as its heading or a table's header."""

    strips: range
    with_context: frozenset[int]


def pieces_of(passage: Passage) -> list[Piece]:
    runs: list[range] = []
    for block in blocks_of(passage):
        start, end = passage.extent(runs[-1]) if runs else (0, _SHORTEST)
        if end - start < _SHORTEST:
            runs[-1] = range(runs[-1].start, block.stop)
        else:
            runs.append(block)
    needs = needs_of(passage)
    pieces = []
    for run in runs:
        start, end = passage.extent(run)
        around = strips_touched(passage, [(start - _SURROUNDINGS, end + _SURROUNDINGS)])
        pieces.append(Piece(run, frozenset(with_needs(around, needs))))
    return pieces
