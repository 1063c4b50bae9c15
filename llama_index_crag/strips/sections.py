"""Which blocks of a retrieval are surely irrelevant. Every other block stays."""

from collections.abc import Collection, Mapping, Sequence

from llama_index_crag.strips.context import blocks_of, introduced_by
from llama_index_crag.strips.passage import Kind, Passage
from llama_index_crag.text.words import content_words, possible_names

SHORT_PASSAGE = 1000
"""Characters up to which cutting a passage saves too little to be worth its risk."""
_SURELY_IRRELEVANT = 0.07
"""The score that every strip of a block must stay below."""
_MOST_TIED = 3
"""A name or number that more blocks than this hold is the subject of the text, and no reference to a place in it."""


def strips_in_doubt(
    passages: Sequence[Passage], worth: Mapping[int, Sequence[float]], best: Mapping[int, Collection[int]]
) -> dict[int, set[int]]:
    """By passage, the strips that there is no good reason to drop. `best` are those that bear on the question most."""
    blocks = {(at, block): _labels(passages[at], block) for at in worth for block in blocks_of(passages[at])}
    openings = [(at, block.start) for at, block in blocks if not set(block).isdisjoint(best[at])]
    places = [*openings, *((at, i) for at, strips in best.items() for i in strips)]
    answer = {label for at, i in places for label in _labels(passages[at], [i])}
    ties = {label for label in answer if sum(label in labels for labels in blocks.values()) <= _MOST_TIED}
    staying = {at: _sections_of(passages[at], best[at]) for at in worth}
    for (at, block), labels in blocks.items():
        is_spared = at == 0 or len(passages[at].text) <= SHORT_PASSAGE
        if is_spared or max(worth[at][i] for i in block) >= _SURELY_IRRELEVANT or not ties.isdisjoint(labels):
            staying[at].update(block)
    return staying


def _labels(passage: Passage, strips: Sequence[int]) -> set[str]:
    """The numbers and names by which one text may refer to another, such as "6.2" or "Notice Period"."""
    bodies = [passage.body(i) for i in strips]
    numbers = (word for body in bodies for word in content_words(body) if not word.isalpha())
    return {*numbers, *(name for body in bodies for name in possible_names(body.partition(" ")[2]))}


def _sections_of(passage: Passage, strips: Collection[int]) -> set[int]:
    """The whole section, with its subsections, under the nearest heading of each strip."""
    headings = [i for i, strip in enumerate(passage.layout) if strip.kind is Kind.HEADING]
    nearest = {max((heading for heading in headings if heading <= i), default=-1) for i in strips} - {-1}
    return {i for heading in nearest for i in (heading, *introduced_by(passage, heading))}
