"""Asking a grader, so that nothing it does can fail the query."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.deadline import in_time
from llama_index_crag.graders.base import Grade, Grader, Pair
from llama_index_crag.keys import describe
from llama_index_crag.nodes import text_of

AT_ONCE = 4
"""Sets of nodes, or LLM calls, in flight during a batch."""


async def ask_grader(calls: Calls, grader: Grader, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
    """One grade for each node. If the grader raises or returns anything else, all are "could not grade"."""
    try:
        grades = await in_time(calls, lambda: calls.either(grader.grade, grader.agrade, question, list(nodes)))
        return _checked(grader, grades, nodes)
    except Exception as error:
        return [Grade(None, describe(error))] * len(nodes)


async def ask_many(calls: Calls, grader: Grader, pairs: Sequence[Pair]) -> list[list[Grade]]:
    """`ask_grader` for a batch. If the batch fails each pair is asked alone, so that a bad one loses only itself."""
    if not pairs:
        return []
    try:
        rows = await calls.either(grader.grade_many, grader.agrade_many, list(pairs))
        return [_checked(grader, row, nodes) for row, (_, nodes) in zip(rows, pairs, strict=True)]
    except Exception:
        return await ask_each(calls, grader, pairs)


async def ask_each(calls: Calls, grader: Grader, pairs: Sequence[Pair]) -> list[list[Grade]]:
    """Grade the pairs separately, a few at once, and identical ones once."""
    unique, places = distinct(pairs)
    rows = await calls.gather([partial(ask_grader, calls, grader, *pair) for pair in unique], AT_ONCE)
    return [list(rows[place]) for place in places]


def distinct(pairs: Sequence[Pair]) -> tuple[list[Pair], list[int]]:
    """The pairs without repeats, and each pair's place among them."""
    seen: dict[Hashable, int] = {}
    unique: list[Pair] = []
    places = []
    for question, nodes in pairs:
        # A grader may look at any of these.
        key = question, tuple((n.node_id, n.score, text_of(n), repr(n.metadata)) for n in nodes)
        if key not in seen:
            seen[key] = len(unique)
            unique.append((question, nodes))
        places.append(seen[key])
    return unique, places


def _checked(grader: Grader, given: Iterable[Grade], nodes: Sequence[NodeWithScore]) -> list[Grade]:
    grades = list(given)
    if len(grades) != len(nodes) or not all(isinstance(grade, Grade) for grade in grades):
        raise TypeError(f"{type(grader).__name__}.grade must return one Grade for each of the {len(nodes)} nodes")
    return grades
