"""What remains of a passage."""

from collections.abc import Collection
from dataclasses import dataclass, field

from llama_index_crag.nodes import Span
from llama_index_crag.strips.passage import Passage
from llama_index_crag.strips.recomposing import merged


@dataclass(frozen=True)
class Kept:
    """`spans` are sorted and apart; none means that the passage is dropped, `((0, len(text)),)` that it is whole."""

    spans: tuple[Span, ...] = ()
    scores: tuple[float, ...] = field(default=(), compare=False, repr=False)
    """The worth of each of the passage's strips, for a budget to go by. Empty where they were not scored."""
    surroundings: frozenset[int] = field(default=frozenset(), compare=False, repr=False, kw_only=True)
    """The strips that are kept only for standing near better ones. A budget drops them first."""


def spans_of(passage: Passage, chosen: Collection[int]) -> tuple[Span, ...]:
    """The spans that the strips with these indices make up."""
    if chosen and len(chosen) == len(passage.strips):
        return ((0, len(passage.text)),)
    return merged(passage.text, (passage.strips[i] for i in chosen))


def touched(passage: Passage, spans: Collection[Span]) -> set[int]:
    """The indices of the strips that overlap any of the spans."""
    found: set[int] = set()
    at = 0
    for start, end in sorted(spans):
        while start < end and at < len(passage.strips) and passage.strips[at][0] < end:
            if passage.strips[at][1] > start:
                found.add(at)
            at += 1
    return found


def standing(passage: Passage) -> tuple[int, float]:
    """Orders passages from worst to best. One that was not graded stands with the Ambiguous ones."""
    return 1 if passage.verdict is None else passage.verdict.rank, 0.5 if passage.score is None else passage.score
