"""Which strips are worth keeping: the best-matching ones of each window that comes near to the most promising."""

import math
import re
from collections.abc import Container, Sequence

from llama_index_crag.graders.local.clues import computes
from llama_index_crag.graders.local.reading import Reading
from llama_index_crag.strips import Passage
from llama_index_crag.strips.kept import touched
from llama_index_crag.strips.refiner import is_short_retrieval
from llama_index_crag.words import content_words

_ALWAYS_KEPT = 2
_REACH = 8.0
"""How many logits of promise a window may lie below the best one and still be kept."""
_LONGEST_RECORD = 200
"""Characters up to which a node may be one record among several, written as prose."""
_QUALIFIER = re.compile(r"\([^()]*\)")


def strip_scores(
    question: str, readings: Sequence[Reading], passages: Sequence[Passage], beyond_models: Container[int]
) -> list[list[float]]:
    """A score for each strip of each passage; 0.5 or more is kept.

    `readings` come most promising first. They say nothing of the passages `beyond_models`, which are kept.
    """
    rows = [[0.0] * len(passage.strips) for passage in passages]
    is_short, second_steps = is_short_retrieval(passages), _second_steps(question, readings, passages)
    leader, needs_records = passages[readings[0].window.node], computes(question)
    for rank, reading in enumerate(readings):
        node, shortfall = reading.window.node, readings[0].promise - reading.promise
        is_cheap = is_short or (needs_records and len(passages[node].text) <= _LONGEST_RECORD)
        if reading.is_off_topic:
            is_wanted = shortfall < _REACH / 2 or (is_cheap and not passages[node].is_from_another_document(leader))
        else:
            is_wanted = rank < _ALWAYS_KEPT or shortfall < _REACH or is_cheap
        is_wanted = is_wanted or reading in second_steps or node in beyond_models
        closeness = math.exp(-shortfall / _REACH)
        best = best_strips(question, passages[node], reading) if is_wanted else []
        for i in touched(passages[node], [reading.window.span]).union(best):
            rows[node][i] = max(rows[node][i], 0.5 + closeness / 2 if i in best else 0.49 * closeness)
    return rows


def best_strips(question: str, passage: Passage, reading: Reading) -> list[int]:
    """Of a window's strips, those that share the most words with the question; all, if none shares any."""
    asked = set(content_words(question))
    # A window of metadata has no strips, and stands for the start of its node.
    strips = sorted(touched(passage, [reading.window.span])) or range(len(passage.strips))[:1]
    shared = {i: len(asked.intersection(content_words(passage.body(i)))) for i in strips}
    most = max(shared.values(), default=0)
    return [i for i in strips if 2 * shared[i] >= most]


def _second_steps(question: str, readings: Sequence[Reading], passages: Sequence[Passage]) -> set[Reading]:
    """The best window of each node whose title the question or the best window of all names.

    The second passage of a two-step answer is tied to the first, and shares too little with the question to score.
    """
    best = readings[0].window
    named = set(content_words(f"{question} {passages[best.node].text[slice(*best.span)]}"))
    titles = [set(content_words(_QUALIFIER.sub("", passage.title))) for passage in passages]
    best_of_node = {reading.window.node: reading for reading in reversed(readings)}
    return {
        reading
        for node, reading in best_of_node.items()
        if titles[node] and titles[node] <= named and titles[node] != titles[best.node]
    }
