"""Asking a grader, so that nothing it does can fail the query."""

from collections.abc import Sequence

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.keys import describe


async def ask_grader(calls: Calls, grader: Grader, question: str, nodes: Sequence[NodeWithScore]) -> list[Grade]:
    """One grade for each node. If the grader raises or returns anything else, all are "could not grade"."""
    try:
        grades = list(await calls.either(grader.grade, grader.agrade, question, list(nodes)))
        if len(grades) != len(nodes) or not all(isinstance(grade, Grade) for grade in grades):
            raise TypeError(f"{type(grader).__name__}.grade must return one Grade for each of the {len(nodes)} nodes")
    except Exception as error:
        return [Grade(None, describe(error))] * len(nodes)
    return grades
