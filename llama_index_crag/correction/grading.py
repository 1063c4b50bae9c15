"""Grading private copies of nodes, so that nothing can change the caller's."""

from collections.abc import Sequence
from dataclasses import replace

from llama_index.core.schema import NodeWithScore

from llama_index_crag.calls import Calls
from llama_index_crag.correction.graded import Graded
from llama_index_crag.graders.asking import ask_grader
from llama_index_crag.graders.base import Grade, Grader
from llama_index_crag.nodes import copy_of, is_media, text_of


def admit(nodes: Sequence[NodeWithScore], grader: Grader) -> list[Graded]:
    """Private, still ungraded copies of the nodes, less the blank ones."""
    for node in nodes:
        if not isinstance(node, NodeWithScore):
            raise TypeError(f"Expected NodeWithScore objects, got {type(node).__name__}; use NodeWithScore(node=...).")
    return [
        Graded(copy_of(node), text, Grade(None, "" if text.strip() else "it has no text"), grader.thresholds)
        for node in nodes
        if (text := text_of(node)).strip() or is_media(node)
    ]


async def grade(calls: Calls, grader: Grader, question: str, admitted: Sequence[Graded]) -> list[Graded]:
    """Grade all nodes that have text in one call."""
    readable = [g for g in admitted if g.text.strip()]
    if not readable:
        return list(admitted)
    grades = await ask_grader(calls, grader, question, [copy_of(g.node) for g in readable])
    given = dict(zip(readable, grades, strict=True))
    return [
        replace(g, grade=given[g], thresholds=given[g].thresholds or grader.thresholds) if g in given else g
        for g in admitted
    ]
